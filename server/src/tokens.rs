//! From text to ids and back, as llama-server offers it.

use axum::body::Body;
use axum::extract::State as Shared;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::app::{App, State, fields};
use crate::error::{ApiError, Json};

#[derive(Deserialize)]
struct Text<'a> {
    content: &'a str,
    add_special: Option<bool>,
    parse_special: Option<bool>,
    with_pieces: Option<bool>,
}

#[derive(Deserialize)]
struct Ids {
    tokens: Vec<u32>,
}

pub(crate) async fn tokenize(Shared(app): State, body: Body) -> Result<Json, ApiError> {
    Ok(app.prepare(body, encode).await?.0)
}

pub(crate) async fn detokenize(Shared(app): State, body: Body) -> Result<Json, ApiError> {
    Ok(app.prepare(body, decode).await?.0)
}

fn encode(app: &App, body: &Value) -> Result<Json, ApiError> {
    let (text, tokenizer): (Text, _) = (fields(body)?, &app.settings.tokenizer);
    let ids = match (text.add_special.unwrap_or(false), text.parse_special.unwrap_or(true)) {
        (true, true) => tokenizer.encode(text.content),
        (true, false) => tokenizer.encode_plain(text.content),
        (false, controls) => tokenizer.encode_bare(text.content, controls),
    };
    let with_piece = |&id: &u32| match String::from_utf8(tokenizer.piece(id)) {
        Ok(piece) => json!({"id": id, "piece": piece}),
        Err(partial) => json!({"id": id, "piece": partial.as_bytes()}),
    };
    let tokens: Value = match text.with_pieces {
        Some(true) => ids.iter().map(with_piece).collect(),
        _ => ids.into(),
    };
    Ok(Json(json!({"tokens": tokens})))
}

fn decode(app: &App, body: &Value) -> Result<Json, ApiError> {
    let (Ids { tokens }, vocabulary) = (fields(body)?, app.settings.vocabulary);
    if let Some(token) = tokens.iter().find(|&&token| token as usize >= vocabulary) {
        let fault = format!("token {token} is not among this model's {vocabulary}");
        return Err(ApiError::in_field("tokens", fault));
    }
    Ok(Json(json!({"content": app.settings.tokenizer.decode(&tokens)})))
}
