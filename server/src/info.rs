//! The routes for health, models, properties and slots.

use axum::extract::rejection::QueryRejection;
use axum::extract::{Path, Query, State as Shared};
use axum::http::StatusCode;
use serde::Deserialize;
use serde_json::{Value, json};
use whipcrack_engine::ChatTemplate;
use whipcrack_engine::completion::Prompt;

use crate::error::{ApiError, Json};
use crate::server::{Server, State, locked};
use crate::{model, parameters};

#[derive(Default, Deserialize)]
pub(crate) struct Params {
    model: Option<String>,
    fail_on_no_slot: Option<String>,
}

type MaybeParams = Result<Query<Params>, QueryRejection>;

pub(crate) async fn health() -> Json {
    Json(json!({"status": "ok"}))
}

pub(crate) async fn models(Shared(server): State) -> Result<Json, ApiError> {
    let listed = names(server).await?.into_iter().map(|name| describe(server, &name));
    Ok(Json(json!({"object": "list", "data": Vec::from_iter(listed)})))
}

pub(crate) async fn model(
    Shared(server): State,
    Path(name): Path<String>,
) -> Result<Json, ApiError> {
    let resolved = server.resolve_name(Some(&name));
    let name = names(server).await?.into_iter().find(|it| Some(it.as_str()) == resolved);
    Ok(Json(describe(server, &name.ok_or_else(model::not_listed)?)))
}

async fn names(server: &'static Server) -> Result<Vec<String>, ApiError> {
    server.threads.run(|| Ok(server.models.names())).await
}

fn describe(server: &Server, name: &str) -> Value {
    let is_loaded = server.residents.find(Some(name)).is_some();
    let meta = server.models.opened(name).map(|model| {
        json!({
            "n_vocab": model.settings.vocabulary,
            "n_ctx": Some(model.context()).filter(|&context| context > 0),
            "n_ctx_train": model.options.trained_context,
        })
    });
    json!({
        "id": name,
        "object": "model",
        "created": server.started,
        "owned_by": "whipcrack",
        // Anthropic's clients need these. The epoch stands for an unknown date of release.
        "type": "model",
        "display_name": name,
        "created_at": "1970-01-01T00:00:00Z",
        "lifecycle": "active",
        "status": {"value": if is_loaded { "loaded" } else { "unloaded" }},
        "meta": meta,
    })
}

/// This loads no model. The device and the context are those of its latest load, if it has had one.
pub(crate) async fn props(Shared(server): State, query: MaybeParams) -> Result<Json, ApiError> {
    let model = server.model(query.unwrap_or_default().model.as_deref()).await?;
    let (settings, tokenizer) = (&model.settings, &model.settings.tokenizer);
    let defaults = parameters::completion(model, &json!({}), Prompt::Tokens(Vec::new()))?;
    let mut params = parameters::to_json(&defaults);
    // llama-server's -1, as it prints it.
    params["seed"] = settings.seed.unwrap_or(u32::MAX).into();
    let spelling = |token: Option<u32>| tokenizer.decode(token.as_slice());
    // A template that lacks one of these has the conversation adapted to it.
    let chats = settings.template.is_some();
    let (device, context) = locked(&model.placement).clone().unzip();
    Ok(Json(json!({
        "model_alias": settings.name,
        "model_path": model.options.model_path.as_ref().map(|path| path.to_string_lossy()),
        "device": device,
        "total_slots": server.policy.parallel,
        "default_generation_settings": {"n_ctx": context, "params": params},
        "modalities": {"vision": model.options.projector.is_some(), "audio": false},
        "chat_template": settings.template.as_ref().map_or("", ChatTemplate::source),
        "chat_template_caps": {
            "supports_system_role": chats,
            "supports_tools": chats,
            "supports_tool_calls": chats,
        },
        "bos_token": spelling(tokenizer.bos()),
        "eos_token": spelling(tokenizer.ends().first().copied()),
        "endpoint_slots": server.policy.slots,
        "endpoint_metrics": true,
        "endpoint_props": false,
        "is_sleeping": server.residents.find(Some(&settings.name)).is_none(),
        "build_info": crate::BUILD,
    })))
}

/// A slot for each request that can run, those in use first. Any may take the whole context.
pub(crate) async fn slots(Shared(server): State, query: MaybeParams) -> Result<Json, ApiError> {
    if !server.policy.slots {
        let message = "the server was started with --no-slots";
        return Err(ApiError::new(StatusCode::NOT_IMPLEMENTED, message));
    }
    let (query, count) = (query.unwrap_or_default(), server.policy.parallel);
    let model = server.model(query.model.as_deref()).await?;
    let resident = server.residents.find(Some(&model.settings.name));
    let running = resident.map(|it| it.worker.snapshot().running).unwrap_or_default();
    if query.fail_on_no_slot.is_some() && running.len() >= count {
        return Err(ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "no slot is free"));
    }
    let slot = |id: usize| {
        let mut slot =
            json!({"id": id, "n_ctx": model.context(), "is_processing": id < running.len()});
        if let Some(request) = running.get(id) {
            (slot["id_task"], slot["n_prompt_tokens"]) = (request.id.into(), request.prompt.into());
            slot["next_token"] = json!([{"has_next_token": true, "n_decoded": request.generated}]);
        }
        slot
    };
    Ok(Json((0..count).map(slot).collect()))
}
