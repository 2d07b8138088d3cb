//! `/v1/rerank`, in Jina's and Cohere's shape, or with `texts` in that of Text Embeddings Inference.

use serde::Deserialize;
use serde_json::{Value, json};
use whipcrack_engine::Pooling;

use super::{Target, Task};
use crate::body::{fields, fields_at};
use crate::error::ApiError;

#[derive(Deserialize)]
struct Request {
    query: String,
    top_n: Option<usize>,
    #[serde(default, alias = "return_text")]
    return_documents: bool,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string, or an object with a text")]
enum Document {
    Bare(String),
    Object { text: String },
}

/// Scores are the classifier's logits, and the best comes first.
pub(crate) fn decode(target: Target, body: &Value) -> Result<Task, ApiError> {
    if target.pooling != Pooling::Rank {
        return Err(ApiError::invalid(
            "this model is no reranker; use one such as a cross-encoder",
        ));
    }
    let (request, is_bare): (Request, _) = (fields(body)?, body.get("texts").is_some());
    let field = if is_bare { "texts" } else { "documents" };
    let documents = fields_at::<Vec<Document>>(field, &body[field])?.into_iter();
    let mut documents =
        Vec::from_iter(documents.map(|(Document::Bare(text) | Document::Object { text })| text));
    let settings = &target.model.settings;
    let texts = target
        .gather(field, settings.tokenizer.encode_pairs(&request.query, &documents).map(Ok))?;
    documents.retain(|_| request.return_documents);

    let Request { top_n, .. } = request;
    let encode = move |scores: Vec<Vec<f32>>, tokens: usize| {
        let mut ranked = Vec::from_iter(scores.iter().map(|labels| labels[0]).enumerate());
        ranked.sort_by(|a, b| b.1.total_cmp(&a.1));
        let result = |(index, score): (usize, f32)| match (is_bare, documents.get(index)) {
            (true, None) => json!({"index": index, "score": score}),
            (true, Some(text)) => json!({"index": index, "score": score, "text": text}),
            (false, None) => json!({"index": index, "relevance_score": score}),
            (false, Some(text)) => {
                json!({"index": index, "relevance_score": score, "document": {"text": text}})
            }
        };
        let results =
            Value::from_iter(ranked.into_iter().take(top_n.unwrap_or(usize::MAX)).map(result));
        let usage = json!({"prompt_tokens": tokens, "total_tokens": tokens});
        match is_bare {
            true => results.to_string(),
            false => json!({"object": "list", "model": settings.name, "results": results, "usage": usage}).to_string(),
        }
    };
    Ok(Task { texts, encode: Box::new(encode) })
}
