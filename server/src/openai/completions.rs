//! `/v1/completions`.

use serde::Deserialize;
use serde_json::{Value, json};
use whipcrack_engine::{Grammar, Tokenizer};

use super::choice::{Delta, Odds};
use super::exchange::{Format, Order};
use super::parameters::{Parameters, Prompt};
use crate::app::{App, fields};
use crate::error::ApiError;

pub(super) static FORMAT: Format =
    Format { id_prefix: "cmpl", objects: ["text_completion"; 2], opening: None, choice };

#[derive(Deserialize)]
struct Body {
    prompt: Prompts,
    logprobs: Option<usize>,
    echo: Option<bool>,
    suffix: Option<String>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string, an array of token ids, or an array of either")]
enum Prompts {
    One(Text),
    Many(Vec<Text>),
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Text {
    Spelled(String),
    Tokens(Vec<u32>),
}

pub(super) fn order(app: &'static App, body: &Value) -> Result<Order, ApiError> {
    let (parameters, body): (Parameters, Body) = (fields(body)?, fields(body)?);
    // To pass over these would give an answer to another question.
    if body.echo == Some(true) {
        return Err(ApiError::in_field("echo", "it is not supported"));
    }
    if body.suffix.is_some_and(|suffix| !suffix.is_empty()) {
        return Err(ApiError::in_field(
            "suffix",
            "it is not supported; put the markers in the prompt",
        ));
    }
    let tokenizer = &app.settings.tokenizer;
    let grammar =
        parameters.schema().map(|schema| Grammar::json(tokenizer, &schema)).transpose()?;
    let texts = match body.prompt {
        Prompts::One(text) => vec![text],
        Prompts::Many(texts) => texts,
    };
    parameters.check_choices(app, texts.len())?;
    let prompt = |text: Text| {
        let tokens = match text {
            Text::Spelled(text) => tokenizer.encode(&text),
            Text::Tokens(tokens) => tokens,
        };
        Prompt { tokens, grammar: grammar.clone(), calls: None }
    };
    parameters.order(app, texts.into_iter().map(prompt).collect(), body.logprobs)
}

fn choice(Delta { text, odds, .. }: &Delta, tokenizer: &Tokenizer, _streams: bool) -> Value {
    let spelled = |token: u32| tokenizer.decode(&[token]);
    let column = |cell: &dyn Fn(&Odds) -> Value| Value::from_iter(odds.iter().map(cell));
    let likeliest = |odds: &Odds| {
        // Tokens that are parts of characters are spelled alike, and the likeliest must win.
        odds.logarithms.likeliest.iter().rev().map(|&(token, it)| (spelled(token), it)).collect()
    };
    let logprobs = (!odds.is_empty()).then(|| {
        json!({
            "tokens": column(&|odds| spelled(odds.token).into()),
            "token_logprobs": column(&|odds| odds.logarithms.chosen.into()),
            "top_logprobs": column(&likeliest),
            "text_offset": column(&|odds| odds.offset.into()),
        })
    });
    json!({"text": text, "logprobs": logprobs})
}
