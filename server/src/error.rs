//! Responses of JSON, and errors in OpenAI's shape.

use std::fmt::Display;

use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};
use whipcrack_engine::{Error, TextError};

const MAX_REASON_BYTES: usize = 160;

pub(crate) struct Json<T = Value>(pub T);

impl<T: Display> IntoResponse for Json<T> {
    fn into_response(self) -> Response {
        ([(header::CONTENT_TYPE, "application/json")], self.0.to_string()).into_response()
    }
}

/// Its response also carries it as an extension, for a protocol that writes errors in another shape.
#[derive(Clone)]
pub(crate) struct ApiError {
    pub status: StatusCode,
    pub fields: Box<Value>,
    /// The message for the log, which ends before anything that it quotes of the request.
    pub reason: String,
}

impl ApiError {
    pub fn new(status: StatusCode, message: impl Display) -> Self {
        let kind = match status {
            StatusCode::UNAUTHORIZED => "authentication_error",
            StatusCode::FORBIDDEN => "permission_error",
            StatusCode::NOT_FOUND => "not_found_error",
            StatusCode::SERVICE_UNAVAILABLE => "unavailable_error",
            StatusCode::NOT_IMPLEMENTED => "not_supported_error",
            _ if status.is_client_error() => "invalid_request_error",
            _ => "server_error",
        };
        let message = message.to_string();
        let reason = before(&message, &['"', '`', ';']);
        let fields = json!({"message": message, "type": kind, "param": null, "code": null});
        Self { status, fields: fields.into(), reason }
    }

    pub fn invalid(message: impl Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub fn panicked() -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, "the request's thread panicked")
    }

    pub fn in_field(field: &str, fault: impl Display) -> Self {
        Self::invalid(format!("{field}: {fault}")).with("param", field)
    }

    pub fn with(mut self, key: &str, value: impl Into<Value>) -> Self {
        self.fields[key] = value.into();
        self
    }

    pub fn to_json(&self) -> Value {
        json!({"error": self.fields})
    }
}

impl From<Error> for ApiError {
    fn from(error: Error) -> Self {
        match error {
            Error::ContextFull { needed, available } => Self::invalid(format!(
                "the prompt has {needed} tokens, which exceeds the context size of {available}; \
                 shorten it, or start the server with a larger -c"
            ))
            .with("code", "context_length_exceeded")
            .with("n_prompt_tokens", needed)
            .with("n_ctx", available),
            Error::Invalid(message) => Self::invalid(message),
            other => Self::new(StatusCode::INTERNAL_SERVER_ERROR, other),
        }
    }
}

impl From<TextError> for ApiError {
    fn from(error: TextError) -> Self {
        // What follows the colon is a template's or a grammar's own text.
        let error = Self::invalid(error);
        Self { reason: before(&error.reason, &[':']), ..error }
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let mut response = (self.status, Json(self.to_json())).into_response();
        let status = self.status;
        response.extensions_mut().insert(self);
        let (name, value) = match status {
            StatusCode::UNAUTHORIZED => (header::WWW_AUTHENTICATE, "Bearer"),
            StatusCode::SERVICE_UNAVAILABLE => (header::RETRY_AFTER, "1"),
            _ => return response,
        };
        response.headers_mut().insert(name, HeaderValue::from_static(value));
        response
    }
}

fn before(message: &str, ends: &[char]) -> String {
    let start = message.split(ends).next().unwrap_or_default();
    start[..start.floor_char_boundary(MAX_REASON_BYTES)].trim_end().into()
}
