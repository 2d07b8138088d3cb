//! `/v1/messages`: its requests.

use serde::Deserialize;
use serde_json::{Value, json};
use whipcrack_engine::completion::{Completion, Prompt};
use whipcrack_engine::{Call, Chat, Message};

use crate::body::{fields, fields_at};
use crate::content::{Content, Part, Text, ToolOutput};
use crate::conversation::{self, Choice, Offer};
use crate::error::ApiError;
use crate::model::Model;
use crate::parameters::{self, OwnFields, ResponseFormat};

/// Claude Code opens its system prompt with this, and values that change between requests.
const BILLING_HEADER: &str = "x-anthropic-billing-header:";

#[derive(Deserialize)]
struct Body {
    system: Option<Text>,
    messages: Vec<RequestMessage>,
    tools: Option<Vec<Value>>,
    tool_choice: Option<RequestToolChoice>,
    thinking: Option<Thinking>,
    output_config: Option<OutputConfig>,
    /// The older place of `output_config.format`.
    output_format: Option<ResponseFormat>,
    stop_sequences: Option<Vec<String>>,
}

#[derive(Deserialize)]
#[serde(expecting = "a message")]
struct RequestMessage {
    role: Role,
    content: Blocks,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Role {
    System,
    User,
    Assistant,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string or an array of blocks")]
enum Blocks {
    Text(String),
    List(Vec<Value>),
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Block {
    Thinking {
        thinking: String,
    },
    ToolUse {
        id: String,
        name: String,
        input: Value,
    },
    ToolResult {
        tool_use_id: String,
        content: Option<ToolOutput>,
        is_error: Option<bool>,
    },
    #[serde(other)]
    Other,
}

#[derive(Deserialize)]
struct RequestToolChoice {
    #[serde(flatten)]
    kind: ChoiceKind,
    disable_parallel_tool_use: Option<bool>,
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum ChoiceKind {
    Auto,
    Any,
    None,
    Tool { name: String },
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Thinking {
    Enabled {
        budget_tokens: Option<f64>,
    },
    Disabled,
    /// `adaptive` and its like leave it to the model.
    #[serde(other)]
    Other,
}

#[derive(Default, Deserialize)]
struct OutputConfig {
    effort: Option<String>,
    format: Option<ResponseFormat>,
}

pub(crate) fn completion(model: &Model, body: &Value) -> Result<Completion, ApiError> {
    let given: Body = fields(body)?;
    if given.messages.is_empty() {
        return Err(ApiError::in_field("messages", "there must be at least one"));
    }
    let Text(system) = given.system.unwrap_or_default();
    let system = Some(without_billing_header(&system)).filter(|text| !text.is_empty());
    let mut messages = Vec::from_iter(system.map(Message::system));
    for (index, message) in given.messages.into_iter().enumerate() {
        message.append_to(model, &mut messages, index)?;
    }

    let OutputConfig { effort, format } = given.output_config.unwrap_or_default();
    let mut chat = conversation::chat(model, body, messages)?;
    chat.continues = conversation::ends_with_answer(&chat);
    chat.reasoning_effort = effort.or(chat.reasoning_effort);
    given.thinking.inspect(|thinking| thinking.apply(&mut chat));
    let mut choice = Choice::Auto;
    if let Some(RequestToolChoice { kind, disable_parallel_tool_use }) = given.tool_choice {
        chat.parallel_calls = disable_parallel_tool_use != Some(true);
        choice = match kind {
            ChoiceKind::Auto => Choice::Auto,
            ChoiceKind::Any => Choice::Required,
            ChoiceKind::None => Choice::None,
            ChoiceKind::Tool { name } => Choice::Named(name),
        };
    }
    conversation::offer(&mut chat, offers(model, &given.tools.unwrap_or_default())?, choice)?;

    let format = format.or(given.output_format);
    let own = OwnFields { stops: given.stop_sequences, format, max_tokens: None };
    parameters::completion_with(model, body, Prompt::Chat(chat), own)
}

/// The header is a run of `name=value;`, and it would keep every request from reusing the last.
fn without_billing_header(system: &str) -> &str {
    let Some(mut rest) = system.strip_prefix(BILLING_HEADER) else { return system };
    let is_pair = |(pair, _): &(&str, &str)| {
        pair.contains('=') && !pair.trim_start_matches(' ').contains(char::is_whitespace)
    };
    while let Some((_, after)) = rest.split_once(';').filter(is_pair) {
        rest = after;
    }
    rest.trim_start()
}

/// A tool of another type than `custom` is Anthropic's own, and comes with no schema.
fn offers(model: &Model, tools: &[Value]) -> Result<Vec<Offer>, ApiError> {
    let mut offers = Vec::new();
    for (index, tool) in tools.iter().enumerate() {
        match tool["type"].as_str() {
            None | Some("custom") => offers.push(fields_at(&format!("tools[{index}]"), tool)?),
            Some(kind) => conversation::leave_out(model, "a tool", kind),
        }
    }
    Ok(offers)
}

impl RequestMessage {
    /// Tools' results become messages of their own, before the rest of the user's turn.
    fn append_to(
        self,
        model: &Model,
        messages: &mut Vec<Message>,
        index: usize,
    ) -> Result<(), ApiError> {
        let role = match self.role {
            Role::System => "system",
            Role::User => "user",
            Role::Assistant => "assistant",
        };
        let blocks = match self.content {
            Blocks::Text(text) => vec![json!({"type": "text", "text": text})],
            Blocks::List(blocks) => blocks,
        };
        let (mut parts, mut thought, mut calls) = (Vec::new(), String::new(), Vec::new());
        let before = messages.len();
        for (place, block) in blocks.iter().enumerate() {
            let path = format!("messages[{index}].content[{place}]");
            match fields_at(&path, block)? {
                Block::Thinking { thinking } => thought += &thinking,
                Block::ToolUse { id, name, input } => {
                    calls.push(Call { id, name, arguments: input.to_string() });
                }
                Block::ToolResult { tool_use_id, content, is_error } => {
                    let mut output = content.unwrap_or_default();
                    if is_error == Some(true) {
                        output.label("Error: ");
                    }
                    messages.push(output.into_message(model, Some(tool_use_id)));
                }
                Block::Other if is_anthropics_own(block) => {}
                Block::Other => {
                    parts.push(Part::read(block).map_err(|fault| ApiError::in_field(&path, fault))?)
                }
            }
        }
        if messages.len() == before || !parts.is_empty() {
            let mut message = Content(parts).into_message(role);
            (message.thought, message.calls) = (thought, calls);
            conversation::join(messages, message);
        }
        Ok(())
    }
}

/// Whether a block is what Anthropic's servers left in a conversation that was begun there.
fn is_anthropics_own(block: &Value) -> bool {
    let kind = block["type"].as_str().unwrap_or_default();
    kind == "redacted_thinking" || kind.ends_with("_tool_use") || kind.ends_with("_tool_result")
}

impl Thinking {
    fn apply(&self, chat: &mut Chat) {
        let thinks = match *self {
            Self::Enabled { budget_tokens } => {
                chat.thinking_budget = budget_tokens.map(|it| it as usize).or(chat.thinking_budget);
                true
            }
            Self::Disabled => false,
            Self::Other => return,
        };
        chat.variables.insert("enable_thinking".into(), thinks.into());
    }
}
