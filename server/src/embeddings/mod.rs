//! Embeddings and reranking: from a request to texts, through the model, and to a response.

pub(crate) mod queue;
pub(crate) mod rerank;
pub(crate) mod vectors;

use std::sync::Arc;

use axum::body::Body;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde_json::Value;
use whipcrack_engine::Pooling;

use self::queue::Job;
use crate::error::ApiError;
use crate::log::Line;
use crate::model::Model;
use crate::server::Server;

/// OpenAI's limit.
const MAX_TEXTS: usize = 2048;
/// Over three times OpenAI's.
const MAX_TOKENS: usize = 1 << 20;
/// The most numbers in a response: a vector of 4,096 for each text.
const MAX_VALUES: usize = 1 << 23;

/// A loaded embedder, as a route sees it.
#[derive(Clone, Copy)]
pub(crate) struct Target {
    model: &'static Model,
    pooling: Pooling,
    width: usize,
}

/// What a request asks for.
pub(crate) struct Task {
    texts: Vec<Vec<u32>>,
    /// Writes the response, from the pooled vectors and the number of tokens.
    encode: Box<dyn FnOnce(Vec<Vec<f32>>, usize) -> String + Send>,
}

pub(crate) type Decoder = fn(Target, &Value) -> Result<Task, ApiError>;

impl Target {
    /// A request's texts, which are tokenized only while they are within the limits.
    fn gather(
        self,
        field: &str,
        texts: impl Iterator<Item = Result<Vec<u32>, ApiError>>,
    ) -> Result<Vec<Vec<u32>>, ApiError> {
        let (mut all, mut tokens) = (Vec::new(), 0);
        for text in texts {
            let text = text?;
            tokens += text.len();
            all.push(text);
            let vectors = if self.pooling == Pooling::None { tokens } else { all.len() };
            for (what, count, most) in [
                ("texts", all.len(), MAX_TEXTS),
                ("tokens", tokens, MAX_TOKENS),
                ("values in its vectors", vectors * self.width, MAX_VALUES),
            ] {
                if count > most {
                    let fault = format!("a request may have at most {most} {what}; send several");
                    return Err(ApiError::in_field(field, fault));
                }
            }
        }
        if all.is_empty() { Err(ApiError::in_field(field, "it is empty")) } else { Ok(all) }
    }
}

/// Answers a request of the route that `decoder` reads.
pub(crate) async fn respond(
    server: &'static Server,
    line: Arc<Line>,
    body: Body,
    decoder: Decoder,
) -> Result<Response, ApiError> {
    let stopped = || {
        let message = "the model has stopped; send the request again";
        ApiError::new(StatusCode::SERVICE_UNAVAILABLE, message)
    };
    let (upload, _permit) = server.receive(body).await?;
    server.model(upload.body["model"].as_str()).await?.require(true)?;
    let lease = server.lease(upload.body["model"].as_str()).await?;
    let (model, worker) = (lease.resident.model, &lease.resident.worker);
    let (pooling, width) = worker.vectors.ok_or_else(stopped)?;
    let decode = move |body: &Value| decoder(Target { model, pooling, width }, body);
    let Task { texts, encode } = server.threads.run(move || upload.read(decode)).await?;

    let (count, tokens) = (texts.len(), texts.iter().map(Vec::len).sum());
    let (job, reply) = Job::new(texts);
    worker.embed(job);
    let vectors = reply.await.map_err(|_| stopped())??;
    line.add_texts(&model.settings.name, count, tokens);
    let json = server.threads.run(move || Ok(encode(vectors, tokens))).await?;
    Ok(([(header::CONTENT_TYPE, "application/json")], json).into_response())
}
