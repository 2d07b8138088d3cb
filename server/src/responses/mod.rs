//! OpenAI's Responses API, in which a conversation is a list of *items*.

mod input;
mod reply;
mod store;
mod tools;

use axum::extract::{Path, State as Shared};
use axum::http::StatusCode;
use serde::Deserialize;
use serde_json::{Value, json};
use whipcrack_engine::completion::{Completion, Prompt};

use self::input::Input;
use self::reply::Reply;
pub(crate) use self::store::Store;
use self::tools::{RequestToolChoice, Tools};
use crate::body::fields;
use crate::conversation;
use crate::error::{ApiError, Json};
use crate::ids::{new_id, now};
use crate::job::{self, Job};
use crate::model::Model;
use crate::parameters::{self, OwnFields, ResponseFormat};
use crate::server::State;

#[derive(Deserialize)]
struct Body {
    input: Option<Input>,
    instructions: Option<String>,
    previous_response_id: Option<String>,
    tools: Option<Vec<Value>>,
    tool_choice: Option<RequestToolChoice>,
    parallel_tool_calls: Option<bool>,
    reasoning: Option<Reasoning>,
    text: Option<TextOptions>,
    max_output_tokens: Option<i64>,
}

#[derive(Deserialize)]
struct Reasoning {
    effort: Option<String>,
}

#[derive(Deserialize)]
struct TextOptions {
    format: Option<ResponseFormat>,
}

/// A request that has been read.
struct Decoded {
    completion: Completion,
    /// The whole conversation, without the instructions.
    items: Vec<Value>,
    tools: Tools,
}

pub(crate) fn decode(model: &'static Model, body: &Value) -> Result<Job, ApiError> {
    let Decoded { completion, items, tools } = read(model, body)?;
    let response = opening(model, body, &completion);
    let history = (response["store"] != false).then_some(items);
    let reply = Reply::new(&model.server.responses, response, history, tools);
    Job::new(model, body, (vec![job::prepare(model, completion)?], 1), reply)
}

pub(crate) fn completion(model: &Model, body: &Value) -> Result<Completion, ApiError> {
    Ok(read(model, body)?.completion)
}

pub(crate) async fn retrieve(
    Shared(server): State,
    Path(id): Path<String>,
) -> Result<Json, ApiError> {
    server
        .threads
        .run(move || server.responses.response(&id).map(Json).ok_or_else(not_stored))
        .await
}

pub(crate) async fn delete(
    Shared(server): State,
    Path(id): Path<String>,
) -> Result<Json, ApiError> {
    let deleted = Json(json!({"id": id, "object": "response", "deleted": true}));
    server.responses.remove(&id).then_some(deleted).ok_or_else(not_stored)
}

fn not_stored() -> ApiError {
    ApiError::new(StatusCode::NOT_FOUND, "no response with this id is stored")
}

fn read(model: &Model, body: &Value) -> Result<Decoded, ApiError> {
    let given: Body = fields(body)?;
    // To pass over these would give an answer to another question.
    for field in ["background", "conversation", "prompt"] {
        if !matches!(body[field], Value::Null | Value::Bool(false)) {
            return Err(ApiError::in_field(field, "it is not supported"));
        }
    }
    if body["top_logprobs"].as_u64() > Some(0) {
        model
            .server
            .warn_once("a request for a response sets top_logprobs, which has no effect".into());
    }
    let (items, messages) =
        input::read(model, given.instructions, given.previous_response_id, given.input)?;

    let mut tools = Tools::default();
    tools.add(model, "tools", &given.tools.unwrap_or_default())?;
    for item in items.iter().filter(|item| item["type"] == "additional_tools") {
        tools.add(
            model,
            "additional_tools",
            item["tools"].as_array().map_or(&[], Vec::as_slice),
        )?;
    }
    let mut chat = conversation::chat(model, body, messages)?;
    tools.offer(&mut chat, given.tool_choice)?;
    chat.parallel_calls = given.parallel_tool_calls.unwrap_or(true);
    chat.reasoning_effort = given.reasoning.and_then(|it| it.effort).or(chat.reasoning_effort);

    let format = given.text.and_then(|text| text.format);
    let own = OwnFields { max_tokens: given.max_output_tokens, format, stops: None };
    let completion = parameters::completion_with(model, body, Prompt::Chat(chat), own)?;
    Ok(Decoded { completion, items, tools })
}

/// The response before it has any output. It repeats the request's settings.
fn opening(model: &Model, body: &Value, completion: &Completion) -> Value {
    let given = |field: &str, default: Value| body.get(field).cloned().unwrap_or(default);
    json!({
        "id": new_id("resp_"),
        "object": "response",
        "created_at": now(),
        "status": "in_progress",
        "model": model.settings.name,
        "output": [],
        "usage": null,
        "error": null,
        "incomplete_details": null,
        "instructions": body["instructions"],
        "previous_response_id": body["previous_response_id"],
        "max_output_tokens": completion.max_tokens,
        "temperature": completion.sampling.temperature,
        "top_p": completion.sampling.top_p,
        "reasoning": body["reasoning"],
        "text": given("text", json!({"format": {"type": "text"}})),
        "tools": given("tools", json!([])),
        "tool_choice": given("tool_choice", json!("auto")),
        "parallel_tool_calls": given("parallel_tool_calls", json!(true)),
        "truncation": "disabled",
        "store": given("store", json!(true)),
        "metadata": given("metadata", json!({})),
    })
}
