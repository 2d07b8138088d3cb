//! Which handler serves which path, and behind which guards.

use axum::extract::State as Shared;
use axum::http::{Method, StatusCode, Uri};
use axum::response::IntoResponse;
use axum::routing::{MethodRouter, get, post};
use axum::{Extension, Router, middleware};
use serde_json::Value;

use crate::embeddings::{self, rerank, vectors};
use crate::error::ApiError;
use crate::exchange::{self, Decoder};
use crate::model::Model;
use crate::openai::{chat, completions};
use crate::server::{Server, State};
use crate::{anthropic, guard, images, info, llama, log, metrics, page, responses, tokens};

pub(crate) fn router(server: &'static Server) -> Router {
    let count_chat = answer(|model, body| tokens::count(model, chat::completion(model, body)?));
    let count_response =
        answer(|model, body| tokens::count(model, responses::completion(model, body)?));
    let count_message =
        answer(|model, body| tokens::count(model, anthropic::completion(model, body)?));
    // These are served with and without `/v1`, as base URLs are written both ways.
    let openai = Router::new()
        .route("/chat/completions", generate(chat::decode))
        .route("/chat/completions/input_tokens", count_chat)
        .route("/responses", generate(responses::decode))
        .route("/responses/input_tokens", count_response)
        .route("/responses/{id}", get(responses::retrieve).delete(responses::delete))
        .route("/rerank", embed(rerank::decode))
        .route("/reranking", embed(rerank::decode))
        .route("/images/generations", post(images::generate))
        .route("/models", get(info::models));
    Router::new()
        .nest("/v1", openai.clone())
        .merge(openai)
        .route("/v1/completions", generate(completions::decode))
        .route("/v1/models/{*name}", get(info::model))
        .route(anthropic::PATH, generate(anthropic::decode))
        .route("/v1/messages/count_tokens", count_message)
        .route("/completion", generate(llama::completion))
        .route("/completions", generate(llama::completion))
        .route("/infill", generate(llama::infill))
        .route("/v1/embeddings", embed(vectors::openai))
        .route("/embedding", embed(vectors::llama))
        .route("/embeddings", embed(vectors::llama))
        .route("/apply-template", answer(tokens::apply_template))
        .route("/tokenize", answer(tokens::tokenize))
        .route("/detokenize", answer(tokens::detokenize))
        .route("/props", get(info::props))
        .route("/slots", get(info::slots))
        .route("/metrics", get(metrics::metrics))
        .route("/markdown", post(page::markdown))
        .route_layer(middleware::from_fn_with_state(server, guard::key))
        .route("/health", get(info::health))
        .route("/v1/health", get(info::health))
        .merge(if server.policy.page { page::router() } else { Router::new() })
        .fallback(async |uri: Uri| {
            ApiError::new(StatusCode::NOT_FOUND, format!("there is no {}", uri.path()))
        })
        .method_not_allowed_fallback(async |method: Method, uri: Uri| {
            let message = format!("{} does not take {method}", uri.path());
            ApiError::new(StatusCode::METHOD_NOT_ALLOWED, message)
        })
        .layer(middleware::from_fn_with_state(server, guard::origin))
        .layer(middleware::from_fn(anthropic::errors))
        .layer(middleware::from_fn(log::requests))
        .with_state(server)
}

/// A route that runs a model.
fn generate(decoder: Decoder) -> MethodRouter<&'static Server> {
    post(async move |Shared(server): State, Extension(line), body| {
        exchange::respond(server, line, body, decoder).await
    })
}

/// A route that runs an embedder.
fn embed(decoder: embeddings::Decoder) -> MethodRouter<&'static Server> {
    post(async move |Shared(server): State, Extension(line), body| {
        embeddings::respond(server, line, body, decoder).await
    })
}

/// A route that needs a model's tokenizer and template, and not its weights.
fn answer<T: IntoResponse + 'static>(
    work: fn(&'static Model, &Value) -> Result<T, ApiError>,
) -> MethodRouter<&'static Server> {
    post(async move |Shared(server): State, body| {
        let (upload, _permit) = server.receive(body).await?;
        let model = server.model(upload.body["model"].as_str()).await?;
        let answer = move |body: &Value| Ok(work(model, body)?.into_response());
        server.threads.run(move || upload.read(answer)).await
    })
}
