//! Reading a request's JSON, as real clients write it.

use axum::http::StatusCode;
use serde::Deserialize;
use serde_json::Value;

use crate::error::ApiError;

/// Two bytes of JSON, such as `1,`, take 72 as a `Value`. This is twice the ids of the longest context.
const MAX_VALUES: usize = 1 << 21;

/// Parses an object. A byte-order mark is skipped, and half of a surrogate pair, which a client
/// leaves by cutting a string, becomes U+FFFD.
pub(crate) fn parse(bytes: &[u8]) -> Result<Value, ApiError> {
    let bytes = bytes.strip_prefix("\u{FEFF}".as_bytes()).unwrap_or(bytes);
    if bytes.iter().filter(|byte| b",[{".contains(byte)).count() > MAX_VALUES {
        let message = format!("a body may have at most {MAX_VALUES} commas and opening brackets");
        return Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, message));
    }
    let parsed = serde_json::from_slice(bytes)
        .or_else(|_| serde_json::from_slice(&without_lone_surrogates(bytes)))
        .map_err(|error| ApiError::invalid(format!("the body is not usable JSON: {error}")))?;
    let Value::Object(mut body) = parsed else {
        return Err(ApiError::invalid("the body must be a JSON object"));
    };
    // llama-server takes its own fields in this object where a protocol has no place for them.
    if let Some(Value::Object(extra)) = body.shift_remove("extra_params") {
        body.extend(extra);
    }
    body.retain(|_, value| !value.is_null());
    body.values_mut().for_each(float_to_integer);
    Ok(body.into())
}

/// The fields of a body that `T` knows.
pub(crate) fn fields<'a, T: Deserialize<'a>>(body: &'a Value) -> Result<T, ApiError> {
    fields_at("", body)
}

/// The same for the part of a body at `path`.
pub(crate) fn fields_at<'a, T: Deserialize<'a>>(
    path: &str,
    part: &'a Value,
) -> Result<T, ApiError> {
    serde_path_to_error::deserialize(part).map_err(|error| {
        let within = error.path().iter().next().map(|_| error.path().to_string());
        match (path, within) {
            ("", None) => ApiError::invalid(error.inner()),
            (_, None) => ApiError::in_field(path, error.inner()),
            ("", Some(within)) => ApiError::in_field(&within, error.inner()),
            (_, Some(within)) => ApiError::in_field(&format!("{path}.{within}"), error.inner()),
        }
    })
}

/// Makes `40.0` an integer, which a field of either type of number takes.
fn float_to_integer(value: &mut Value) {
    if let Some(number) = value.as_f64().filter(|_| value.is_f64())
        && number as i64 as f64 == number
    {
        *value = (number as i64).into();
    }
}

fn without_lone_surrogates(json: &[u8]) -> Vec<u8> {
    const ESCAPE: usize = r"\uFFFD".len();
    let unit = |at: usize| {
        let digits = json.get(at..at + ESCAPE)?.strip_prefix(br"\u")?;
        u16::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()
    };
    let (mut mended, mut at) = (json.to_vec(), 0);
    while at < json.len() {
        at += match unit(at) {
            Some(0xD800..=0xDBFF) if matches!(unit(at + ESCAPE), Some(0xDC00..=0xDFFF)) => {
                2 * ESCAPE
            }
            Some(0xD800..=0xDFFF) => {
                mended[at..at + ESCAPE].copy_from_slice(br"\uFFFD");
                ESCAPE
            }
            _ if json[at] == b'\\' => 2,
            _ => 1,
        };
    }
    mended
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn what_clients_send_is_read() {
        let text = r#"{"a": "\ud83d \ud83d\ude00 \ude00\\ud83d\ud83d", "n": 40.0, "t": [1.0]}"#;
        let body = parse(format!("\u{FEFF}{text}").as_bytes()).ok();
        let expected = json!({"a": "\u{FFFD} 😀 \u{FFFD}\\ud83d\u{FFFD}", "n": 40, "t": [1.0]});
        assert_eq!(body, Some(expected));
        assert!(parse(br#"{"a": "\ud83"#).is_err());
    }
}
