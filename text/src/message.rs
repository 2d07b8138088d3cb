//! The messages of a conversation.

use serde_json::{Value, json};

use super::{Call, Image};

/// One turn of a conversation. Start from one of the constructors and change fields.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Message {
    /// Who speaks: `system`, `user`, `assistant`, `tool`, or another role that the template knows.
    pub role: String,
    /// The text.
    pub content: String,
    /// The images in it, in order, each with the offset of the byte of `content` that it comes before.
    pub images: Vec<(usize, Image)>,
    /// The assistant's thinking before its answer. Most templates show it only within the latest
    /// turn.
    pub thought: String,
    /// The tools that the assistant called.
    pub calls: Vec<Call>,
    /// In a tool's message, the id of the call that it answers.
    pub call_id: Option<String>,
}

impl Message {
    /// A turn of any role.
    pub fn new(role: impl Into<String>, content: impl Into<String>) -> Self {
        Self { role: role.into(), content: content.into(), ..Self::default() }
    }

    /// Instructions for the assistant.
    pub fn system(content: impl Into<String>) -> Self {
        Self::new("system", content)
    }

    /// A turn of the user.
    pub fn user(content: impl Into<String>) -> Self {
        Self::new("user", content)
    }

    /// An earlier turn of the assistant.
    pub fn assistant(content: impl Into<String>) -> Self {
        Self::new("assistant", content)
    }

    /// Adds an image after the text so far.
    pub fn push_image(&mut self, image: Image) {
        self.images.push((self.content.len(), image));
    }

    /// As templates expect it. They ask whether a key is present, so an empty one is left out.
    pub(super) fn to_json(&self) -> Value {
        let mut message = json!({"role": self.role, "content": self.content});
        if !self.thought.is_empty() {
            message["reasoning_content"] = self.thought.as_str().into();
        }
        if !self.calls.is_empty() {
            let call = |call: &Call| {
                let function = json!({"name": call.name, "arguments": call.object()});
                json!({"id": call.id, "type": "function", "function": function})
            };
            message["tool_calls"] = self.calls.iter().map(call).collect();
        }
        if let Some(id) = &self.call_id {
            message["tool_call_id"] = id.as_str().into();
        }
        message
    }
}

impl Call {
    /// Templates expect the arguments as an object, even when they were truncated.
    pub(super) fn object(&self) -> Value {
        match serde_json::from_str(&self.arguments) {
            Ok(object @ Value::Object(_)) => object,
            _ if self.arguments.trim().is_empty() => json!({}),
            _ => json!({"malformed": self.arguments}),
        }
    }
}
