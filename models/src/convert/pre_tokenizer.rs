//! Identifies a byte-level pre-tokenizer: `tokenizer.json` has its patterns, and GGUF only a name.

use serde_json::Value;

use super::Error;

/// Each name, with its stages as [`stage`] spells them.
const KNOWN: &[(&str, &[&str])] = &[
    ("gpt-2", &[WORDS]),
    ("smollm", &[DIGITS, WORDS]),
    (
        "llama-bpe",
        &[concat!(
            r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}",
            r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
        )],
    ),
    (
        "qwen2",
        &[concat!(
            r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}",
            r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
        )],
    ),
    (
        "qwen35",
        &[concat!(
            r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}",
            r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
        )],
    ),
    (
        "tekken",
        &[concat!(
            r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+",
            r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}",
            r"| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
        )],
    ),
    (
        "gpt-4o",
        &[concat!(
            r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+",
            r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
            r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*",
            r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
            r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
        )],
    ),
    ("deepseek-llm", &["[\r\n]", ANY, ANY, r"\s+$", ANY, DIGITS]),
    (
        "deepseek-v3",
        &[r"\p{N}{1,3}", "[\u{4e00}-\u{9fa5}\u{3040}-\u{309f}\u{30a0}-\u{30ff}]+", ANY],
    ),
];
/// Stands for a long pattern of a pre-tokenizer that its other stages identify.
const ANY: &str = "any";
const WORDS: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";
const DIGITS: &str = r"\p{N}";

/// GGUF's name for the `pre_tokenizer` of a `tokenizer.json`.
pub fn name(pre_tokenizer: &Value) -> Result<&'static str, Error> {
    let steps = steps(pre_tokenizer, "pretokenizers");
    let byte_level = steps.iter().any(|step| step["type"] == "ByteLevel");
    let stages = Vec::from_iter(steps.iter().filter_map(stage));
    let agrees =
        |(&found, &known): (&&str, &&str)| found == known || known == ANY && !found.is_empty();
    let is_own =
        |known: &[&str]| known.len() == stages.len() && stages.iter().zip(known).all(agrees);
    let found = KNOWN.iter().find(|(_, known)| byte_level && is_own(known));
    let unknown = || Error::Unsupported(format!("the pre-tokenizer {pre_tokenizer}"));
    found.map(|&(name, _)| name).ok_or_else(unknown)
}

/// A sequence's steps, listed under `key`, or the one step that stands in its place.
pub fn steps<'a>(value: &'a Value, key: &str) -> &'a [Value] {
    value[key].as_array().map_or(std::slice::from_ref(value), Vec::as_slice)
}

/// The pattern whose matches a pre-tokenizer's step isolates; `None` if it splits nothing, and
/// empty if it does something else.
fn stage(step: &Value) -> Option<&str> {
    Some(match step["type"].as_str()? {
        "ByteLevel" if step["add_prefix_space"] == true => "",
        "ByteLevel" if step["use_regex"] == false => return None,
        "ByteLevel" => WORDS,
        "Digits" if step["individual_digits"] == true => DIGITS,
        // The patterns that are used in this way leave nothing between their matches.
        "Split"
            if step["behavior"] == "Isolated"
                || step["behavior"] == "Removed" && step["invert"] == true =>
        {
            step["pattern"]["Regex"].as_str().unwrap_or("")
        }
        _ => "",
    })
}
