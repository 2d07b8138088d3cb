//! `/v1/chat/completions`: its requests.

use serde::Deserialize;
use serde_json::Value;
use whipcrack_engine::completion::{Completion, Prompt};
use whipcrack_engine::{Call, Message};

use super::choices::Choices;
use super::message::MessageWriter;
use crate::body::fields;
use crate::content::{Content, ToolOutput};
use crate::conversation::{self, Choice, Offer};
use crate::error::ApiError;
use crate::job::{self, Job};
use crate::model::Model;
use crate::parameters;
use crate::settings::ReasoningFormat;

#[derive(Deserialize)]
struct Body {
    messages: Vec<RequestMessage>,
    tools: Option<Vec<Function<Offer>>>,
    tool_choice: Option<RequestToolChoice>,
    parallel_tool_calls: Option<bool>,
    /// The older form of `tools`.
    functions: Option<Vec<Offer>>,
    /// The older form of `tool_choice`.
    function_call: Option<RequestToolChoice>,
    continue_final_message: Option<Value>,
    add_generation_prompt: Option<bool>,
    logprobs: Option<bool>,
    top_logprobs: Option<usize>,
}

#[derive(Deserialize)]
struct Presentation {
    reasoning_format: Option<ReasoningFormat>,
}

#[derive(Deserialize)]
#[serde(expecting = "a message")]
struct RequestMessage {
    role: Role,
    content: Option<Content>,
    reasoning_content: Option<String>,
    /// What vLLM and OpenRouter call it.
    reasoning: Option<Value>,
    tool_calls: Option<Vec<Function<FunctionCall>>>,
    tool_call_id: Option<String>,
    /// The older form of `tool_calls`, whose result refers to it by `name`.
    function_call: Option<FunctionCall>,
    name: Option<String>,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Role {
    System,
    Developer,
    User,
    Assistant,
    Tool,
    Function,
}

/// How OpenAI wraps a tool, a call and a choice of tool.
#[derive(Deserialize)]
struct Function<T> {
    id: Option<String>,
    function: T,
}

#[derive(Deserialize)]
struct FunctionCall {
    name: String,
    /// A string of JSON, though some clients send the object itself.
    arguments: Option<Value>,
}

#[derive(Deserialize)]
#[serde(
    rename_all = "snake_case",
    expecting = r#"expected "auto", "none", "required", a function or allowed_tools"#
)]
enum RequestToolChoice {
    Auto,
    None,
    Required,
    #[serde(untagged)]
    Named(Function<Name>),
    #[serde(untagged)]
    Allowed {
        allowed_tools: AllowedTools,
    },
    #[serde(untagged)]
    OlderNamed(Name),
}

#[derive(Deserialize)]
struct Name {
    name: String,
}

#[derive(Deserialize)]
struct AllowedTools {
    mode: Option<String>,
    tools: Vec<Function<Name>>,
}

pub(crate) fn decode(model: &'static Model, body: &Value) -> Result<Job, ApiError> {
    let copies = job::copies(model, body, 1)?;
    let prepared = job::prepare(model, completion(model, body)?)?;
    let format = fields::<Presentation>(body)?.reasoning_format;
    let format = format.unwrap_or(model.options.reasoning_format);
    let writer = MessageWriter::new(&model.settings.tokenizer, format, has_functions(body));
    Job::new(
        model,
        body,
        (vec![prepared], copies),
        Choices::new(model, body, vec![writer], copies)?,
    )
}

pub(crate) fn completion(model: &Model, body: &Value) -> Result<Completion, ApiError> {
    let given: Body = fields(body)?;
    if given.messages.is_empty() {
        return Err(ApiError::in_field("messages", "there must be at least one"));
    }
    let mut chat = conversation::chat(
        model,
        body,
        given.messages.into_iter().map(|it| message(model, it)).collect(),
    )?;
    chat.continues = match (given.continue_final_message, given.add_generation_prompt) {
        // llama-server also takes the name of the part to continue.
        (Some(Value::Bool(true) | Value::String(_)), Some(true)) => {
            let fault = "it cannot be true with continue_final_message";
            return Err(ApiError::in_field("add_generation_prompt", fault));
        }
        (Some(continues), _) => continues != false,
        (None, _) => model.options.prefill_assistant && conversation::ends_with_answer(&chat),
    };
    if given.add_generation_prompt == Some(false) && !chat.continues {
        chat.variables.insert("add_generation_prompt".into(), false.into());
    }
    let tools = given.tools.into_iter().flatten().map(|tool| tool.function);
    let tools = tools.chain(given.functions.into_iter().flatten());
    let choice = given.tool_choice.or(given.function_call).map_or(Choice::Auto, choice);
    conversation::offer(&mut chat, tools.collect(), choice)?;
    chat.parallel_calls = given.parallel_tool_calls.unwrap_or(true) && !has_functions(body);

    let mut completion = parameters::completion(model, body, Prompt::Chat(chat))?;
    completion.sampling.log_probabilities =
        (given.logprobs == Some(true)).then(|| given.top_logprobs.unwrap_or(0));
    Ok(completion)
}

/// Whether the request has the older `functions`, and so expects one `function_call`.
fn has_functions(body: &Value) -> bool {
    body["functions"].is_array() && body["tools"].is_null()
}

fn choice(choice: RequestToolChoice) -> Choice {
    match choice {
        RequestToolChoice::Auto => Choice::Auto,
        RequestToolChoice::None => Choice::None,
        RequestToolChoice::Required => Choice::Required,
        RequestToolChoice::Named(Function { function: Name { name }, .. })
        | RequestToolChoice::OlderNamed(Name { name }) => Choice::Named(name),
        RequestToolChoice::Allowed { allowed_tools: AllowedTools { mode, tools } } => {
            let names = tools.into_iter().map(|tool| tool.function.name);
            Choice::Allowed(names.collect(), mode.as_deref() == Some("required"))
        }
    }
}

fn message(model: &Model, request: RequestMessage) -> Message {
    let (role, call_id) = match request.role {
        Role::System | Role::Developer => ("system", None),
        Role::User => ("user", None),
        Role::Assistant => ("assistant", None),
        Role::Tool => ("tool", request.tool_call_id),
        Role::Function => ("tool", request.name),
    };
    let call = |Function { id, function: FunctionCall { name, arguments } }| {
        let arguments = match arguments {
            None => String::new(),
            Some(Value::String(text)) => text,
            Some(object) => object.to_string(),
        };
        Call { id: id.unwrap_or_default(), name, arguments }
    };
    let older =
        request.function_call.map(|it| Function { id: Some(it.name.clone()), function: it });
    let reasoning = request.reasoning.as_ref().and_then(Value::as_str).map(String::from);
    let mut message = match (role, request.content.unwrap_or_default()) {
        ("tool", content) => ToolOutput::from(content).into_message(model, call_id),
        (_, content) => content.into_message(role),
    };
    message.thought = request.reasoning_content.or(reasoning).unwrap_or_default();
    message.calls = request.tool_calls.into_iter().flatten().chain(older).map(call).collect();
    message
}
