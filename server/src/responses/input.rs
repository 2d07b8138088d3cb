//! From a request's items, and those that it refers to, to messages.

use std::collections::HashSet;

use serde::Deserialize;
use serde_json::{Value, json};
use whipcrack_engine::{Call, Message};

use super::tools::{CUSTOM_INPUT, qualified};
use crate::body::fields_at;
use crate::content::{Content, Text, ToolOutput};
use crate::conversation;
use crate::error::ApiError;
use crate::model::Model;

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string or an array of items")]
pub(super) enum Input {
    Text(String),
    Items(Vec<serde_json::Map<String, Value>>),
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Item {
    Message {
        role: Role,
        content: Content,
    },
    Reasoning {
        content: Option<Text>,
        summary: Option<Text>,
    },
    FunctionCall {
        call_id: String,
        name: String,
        namespace: Option<String>,
        arguments: String,
    },
    CustomToolCall {
        call_id: String,
        name: String,
        namespace: Option<String>,
        input: String,
    },
    #[serde(alias = "custom_tool_call_output")]
    FunctionCallOutput {
        call_id: String,
        output: ToolOutput,
    },
    /// They are read with the request's tools.
    AdditionalTools,
    #[serde(other)]
    Other,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Role {
    #[serde(alias = "developer")]
    System,
    User,
    Assistant,
}

/// The conversation as items, each with a type, and as messages. Only those have the instructions,
/// as a later response does not inherit them.
pub(super) fn read(
    model: &Model,
    instructions: Option<String>,
    previous: Option<String>,
    input: Option<Input>,
) -> Result<(Vec<Value>, Vec<Message>), ApiError> {
    let forgotten = || {
        let fault = "no response with this id is stored; send the whole conversation as input";
        ApiError::in_field("previous_response_id", fault)
            .with("code", "previous_response_not_found")
    };
    let earlier = previous.map(|id| model.server.responses.conversation(&id).ok_or_else(forgotten));
    let mut items = earlier.transpose()?.unwrap_or_default();
    let mut messages =
        Vec::from_iter(instructions.filter(|it| !it.is_empty()).map(Message::system));
    for item in &items {
        append(model, &mut messages, "previous_response_id", item)?;
    }

    let given = match input {
        None => Vec::new(),
        Some(Input::Text(text)) => vec![json!({"role": "user", "content": text})],
        Some(Input::Items(items)) => items.into_iter().map(Value::Object).collect(),
    };
    let mut referred = HashSet::new();
    for (index, mut item) in given.into_iter().enumerate() {
        let path = format!("input[{index}]");
        if item["type"].is_null() {
            item["type"] = if item["role"].is_null() { "item_reference" } else { "message" }.into();
        }
        if item["type"] == "item_reference" {
            // Repeated references would let a small body stand for any amount of text.
            let id = item["id"].as_str().filter(|&id| referred.insert(id.to_owned()));
            let unknown = || ApiError::in_field(&path, "it must name a stored item, and only once");
            item = id.and_then(|id| model.server.responses.item(id)).ok_or_else(unknown)?;
        }
        append(model, &mut messages, &path, &item)?;
        items.push(item);
    }
    if messages.is_empty() {
        return Err(ApiError::in_field("input", "there must be at least one message"));
    }
    Ok((items, messages))
}

/// The thinking, text and calls of a turn are separate items, and make one message.
fn append(
    model: &Model,
    messages: &mut Vec<Message>,
    path: &str,
    item: &Value,
) -> Result<(), ApiError> {
    let mut turn = Message::assistant("");
    match fields_at(path, item)? {
        Item::Message { role: Role::System, content } => turn = content.into_message("system"),
        Item::Message { role: Role::Assistant, content } => {
            turn = content.into_message("assistant")
        }
        Item::Message { role: Role::User, content } => {
            messages.push(content.into_message("user"));
            return Ok(());
        }
        Item::Reasoning { content, summary } => {
            let thought = content.into_iter().chain(summary).find(|text| !text.0.is_empty());
            let Some(Text(thought)) = thought else { return Ok(()) };
            turn.thought = thought;
        }
        Item::FunctionCall { call_id, name, namespace, arguments } => {
            let name = qualified(namespace.as_deref(), &name);
            turn.calls.push(Call { id: call_id, name, arguments });
        }
        Item::CustomToolCall { call_id, name, namespace, input } => {
            let (name, arguments) =
                (qualified(namespace.as_deref(), &name), json!({CUSTOM_INPUT: input}));
            turn.calls.push(Call { id: call_id, name, arguments: arguments.to_string() });
        }
        Item::FunctionCallOutput { call_id, output } => {
            messages.push(output.into_message(model, Some(call_id)));
            return Ok(());
        }
        Item::AdditionalTools => return Ok(()),
        Item::Other => {
            conversation::leave_out(model, "an item", item["type"].as_str().unwrap_or_default());
            return Ok(());
        }
    }
    conversation::join(messages, turn);
    Ok(())
}
