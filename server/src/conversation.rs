//! What the protocols of conversations share: messages, tools, and the fields for thinking.

use std::collections::HashSet;

use serde::Deserialize;
use serde_json::{Map, Value, json};
use whipcrack_engine::{Chat, Message, Tool, ToolChoice};

use crate::body::fields;
use crate::error::ApiError;
use crate::model::Model;

/// llama-server's fields, which it takes in every protocol.
#[derive(Deserialize)]
struct Body {
    chat_template_kwargs: Option<Map<String, Value>>,
    reasoning_effort: Option<String>,
    reasoning_budget_tokens: Option<i64>,
    thinking_budget_tokens: Option<i64>,
}

/// A tool that a request offers.
#[derive(Deserialize)]
pub(crate) struct Offer {
    pub name: String,
    pub description: Option<String>,
    /// Without any, it takes no arguments.
    #[serde(alias = "input_schema")]
    pub parameters: Option<Value>,
    /// Whether it is an error if a part of `parameters` cannot be enforced.
    pub strict: Option<bool>,
}

/// Which tools a reply may call, and whether it must.
pub(crate) enum Choice {
    None,
    Auto,
    Required,
    Named(String),
    /// Only these, of which it must call one if the flag is set.
    Allowed(HashSet<String>, bool),
}

/// A chat of these messages, with the body's fields over the server's defaults.
pub(crate) fn chat(model: &Model, body: &Value, messages: Vec<Message>) -> Result<Chat, ApiError> {
    let (body, options): (Body, _) = (fields(body)?, &model.options);
    let mut chat = Chat::new(messages);
    chat.variables = options.template_variables.clone();
    chat.variables.extend(body.chat_template_kwargs.unwrap_or_default());
    chat.reasoning_effort = body.reasoning_effort.or_else(|| options.reasoning_effort.clone());
    let budget = body.reasoning_budget_tokens.or(body.thinking_budget_tokens);
    chat.thinking_budget = budget.and_then(|it| it.try_into().ok()).or(options.reasoning_budget);
    Ok(chat)
}

/// Whether the last message is one that could be continued.
pub(crate) fn ends_with_answer(chat: &Chat) -> bool {
    chat.messages.last().is_some_and(|last| last.role == "assistant" && last.calls.is_empty())
}

/// Adds a message, as a part of the last if that has the same role.
pub(crate) fn join(messages: &mut Vec<Message>, message: Message) {
    let Some(last) = messages.last_mut().filter(|last| last.role == message.role) else {
        return messages.push(message);
    };
    let own = message.content.len();
    for (text, more) in [(&mut last.thought, message.thought), (&mut last.content, message.content)]
    {
        let gap = if text.is_empty() || more.is_empty() { "" } else { "\n\n" };
        text.extend([gap, &more]);
    }
    let start = last.content.len() - own;
    last.images.extend(message.images.into_iter().map(|(offset, image)| (start + offset, image)));
    last.calls.extend(message.calls);
}

/// Logs that the model is not shown something that only a vendor's servers understand.
pub(crate) fn leave_out(model: &Model, what: &str, kind: &str) {
    model
        .server
        .warn_once(format!("{what} of type {kind:?} is left out, as only its vendor provides it"));
}

/// Offers the model the tools that a choice leaves it.
pub(crate) fn offer(
    chat: &mut Chat,
    mut tools: Vec<Offer>,
    choice: Choice,
) -> Result<(), ApiError> {
    chat.tool_choice = match choice {
        Choice::None => return Ok(()),
        Choice::Auto => ToolChoice::Auto,
        Choice::Required => ToolChoice::Required,
        Choice::Named(name) => ToolChoice::Named(name),
        Choice::Allowed(names, is_required) => {
            let offered = HashSet::<_>::from_iter(tools.iter().map(|tool| &tool.name));
            if let Some(name) = names.iter().find(|name| !offered.contains(name)) {
                let fault = format!("{name:?} is not among the tools");
                return Err(ApiError::in_field("tool_choice", fault));
            }
            tools.retain(|tool| names.contains(&tool.name));
            if is_required { ToolChoice::Required } else { ToolChoice::Auto }
        }
    };
    if tools.is_empty() && chat.tool_choice != ToolChoice::Auto {
        return Err(ApiError::in_field("tool_choice", "there are no tools"));
    }
    for Offer { name, description, parameters, strict } in tools {
        chat.strict_tools.extend((strict == Some(true)).then(|| name.clone()));
        let parameters = parameters.unwrap_or_else(|| json!({"type": "object", "properties": {}}));
        chat.tools.push(Tool { name, description: description.unwrap_or_default(), parameters });
    }
    Ok(())
}
