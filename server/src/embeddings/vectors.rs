//! OpenAI's `/v1/embeddings`, and llama-server's `/embedding`.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use whipcrack_engine::completion::Prompt;
use whipcrack_engine::{Pooling, normalize};

use super::{Target, Task};
use crate::body::{fields, fields_at};
use crate::error::ApiError;
use crate::prompts::{Prompts, RawPrompt};

#[derive(Deserialize)]
struct Request {
    #[serde(default)]
    encoding_format: Encoding,
    dimensions: Option<usize>,
    embd_normalize: Option<i32>,
}

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Encoding {
    #[default]
    Float,
    Base64,
}

/// Vectors do not pass through a `Value`, which would take many times their size.
#[derive(Serialize)]
#[serde(untagged)]
enum Vector {
    Floats(Vec<f32>),
    Base64(String),
    Rows(Vec<Vec<f32>>),
}

#[derive(Serialize)]
struct Item {
    #[serde(skip_serializing_if = "Option::is_none")]
    object: Option<&'static str>,
    index: usize,
    embedding: Vector,
}

#[derive(Serialize)]
struct List {
    object: &'static str,
    model: &'static str,
    data: Vec<Item>,
    usage: Value,
}

pub(crate) fn openai(target: Target, body: &Value) -> Result<Task, ApiError> {
    if target.pooling == Pooling::None {
        return Err(ApiError::invalid("with --pooling none, only /embedding can answer"));
    }
    let (request, texts) = read(target, body)?;
    let encode = move |vectors: Vec<Vec<f32>>, tokens: usize| {
        let item = |(index, vector): (usize, Vec<f32>)| {
            let vector = request.finish(target, vector);
            let embedding = match request.encoding_format {
                Encoding::Float => Vector::Floats(vector),
                Encoding::Base64 => {
                    let bytes = Vec::from_iter(vector.into_iter().flat_map(f32::to_le_bytes));
                    Vector::Base64(BASE64_STANDARD.encode(bytes))
                }
            };
            Item { object: Some("embedding"), index, embedding }
        };
        to_json(&List {
            object: "list",
            model: &target.model.settings.name,
            data: vectors.into_iter().enumerate().map(item).collect(),
            usage: json!({"prompt_tokens": tokens, "total_tokens": tokens}),
        })
    };
    Ok(Task { texts, encode: Box::new(encode) })
}

/// A text's embedding is a list of vectors: one, or with no pooling one for each token.
pub(crate) fn llama(target: Target, body: &Value) -> Result<Task, ApiError> {
    let (request, texts) = read(target, body)?;
    let encode = move |vectors: Vec<Vec<f32>>, _| {
        let item = |(index, rows): (usize, &Vec<f32>)| {
            let rows = rows.chunks(target.width).map(|row| request.finish(target, row.into()));
            Item { object: None, index, embedding: Vector::Rows(rows.collect()) }
        };
        to_json(&Vec::from_iter(vectors.iter().enumerate().map(item)))
    };
    Ok(Task { texts, encode: Box::new(encode) })
}

/// Both routes take the texts under either name.
fn read(target: Target, body: &Value) -> Result<(Request, Vec<Vec<u32>>), ApiError> {
    if target.pooling == Pooling::Rank {
        return Err(ApiError::invalid("this model is a reranker; use /v1/rerank"));
    }
    let (request, width): (Request, _) = (fields(body)?, target.width);
    if request.dimensions.is_some_and(|count| !(1..=width).contains(&count)) {
        return Err(ApiError::in_field("dimensions", format!("it must be from 1 to {width}")));
    }
    let field = if body.get("content").is_some() { "content" } else { "input" };
    let tokenizer = &target.model.settings.tokenizer;
    let ids = |prompt: RawPrompt| match prompt.into_prompt(tokenizer)? {
        Prompt::Text(text) => Ok(tokenizer.encode_input(&text)),
        Prompt::Tokens(ids) => Ok(ids),
        _ => Err(ApiError::in_field(field, "only text is supported")),
    };
    let prompts = fields_at::<Prompts>(field, &body[field])?.into_list();
    Ok((request, target.gather(field, prompts.into_iter().map(ids))?))
}

impl Request {
    /// Cuts a vector to size, and then normalizes it if it is pooled.
    fn finish(&self, target: Target, mut vector: Vec<f32>) -> Vec<f32> {
        vector.truncate(self.dimensions.unwrap_or(target.width));
        if target.pooling != Pooling::None {
            let norm = self.embd_normalize.or(target.model.options.embedding_norm);
            normalize(&mut vector, norm.unwrap_or(2));
        }
        vector
    }
}

fn to_json(response: &impl Serialize) -> String {
    serde_json::to_string(response).expect("its keys are strings")
}
