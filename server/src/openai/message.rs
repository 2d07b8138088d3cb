//! `/v1/chat/completions`: the assistant's message, whole or in deltas.

use serde_json::{Value, json};
use whipcrack_engine::{Call, Tokenizer};

use super::choices::Writer;
use crate::output::{Block, Output};
use crate::raw::{Raw, raw, with};
use crate::settings::ReasoningFormat;

#[derive(Clone)]
pub(super) struct MessageWriter {
    tokenizer: &'static Tokenizer,
    reasoning_format: ReasoningFormat,
    /// Whether a call is written as the older `function_call`.
    is_older: bool,
    /// Whether `content` has a `<think>` that is not closed yet.
    is_thinking: bool,
    calls: usize,
}

impl MessageWriter {
    pub fn new(tokenizer: &'static Tokenizer, format: ReasoningFormat, is_older: bool) -> Self {
        Self { tokenizer, reasoning_format: format, is_older, is_thinking: false, calls: 0 }
    }

    /// The tag that `content` needs before thinking, or before anything else.
    fn tag(&mut self, is_thinking: bool) -> &'static str {
        match (std::mem::replace(&mut self.is_thinking, is_thinking), is_thinking) {
            (false, true) => "<think>",
            (true, false) => "</think>",
            _ => "",
        }
    }

    fn tool_call(&mut self, Call { id, name, arguments }: &Call, streams: bool) -> Value {
        let mut call = json!({});
        if !name.is_empty() {
            call = json!({"id": id, "type": "function", "function": {"name": name}});
            self.calls += 1;
        }
        call["function"]["arguments"] = arguments.as_str().into();
        if streams {
            call["index"] = (self.calls - 1).into();
        }
        call
    }
}

impl Writer for MessageWriter {
    const ID_PREFIX: &str = "chatcmpl-";
    const OBJECTS: [&str; 2] = ["chat.completion", "chat.completion.chunk"];

    fn opening(&self) -> Option<Value> {
        Some(json!({"role": "assistant", "content": ""}))
    }

    fn reason_for_calls(&self) -> &'static str {
        if self.is_older { "function_call" } else { "tool_calls" }
    }

    fn write(&mut self, output: &Output, streams: bool) -> Value {
        let (mut content, mut thought, mut calls) = (String::new(), String::new(), Vec::new());
        for block in &output.blocks {
            match block {
                Block::Thinking(text) => {
                    if self.reasoning_format != ReasoningFormat::Inline {
                        thought += text;
                    }
                    if self.reasoning_format != ReasoningFormat::Separate {
                        content.extend([self.tag(true), text]);
                    }
                }
                Block::Text(text) => content.extend([self.tag(false), text]),
                Block::Call(call) => {
                    content += self.tag(false);
                    calls.push(self.tool_call(call, streams));
                }
            }
        }
        if output.reason.is_some() {
            content += self.tag(false);
        }

        let mut message =
            if streams { json!({}) } else { json!({"role": "assistant", "content": null}) };
        if !content.is_empty() || (!streams && calls.is_empty()) {
            message["content"] = content.into();
        }
        if !thought.is_empty() {
            message["reasoning_content"] = thought.into();
        }
        match calls.first_mut() {
            Some(call) if self.is_older => message["function_call"] = call["function"].take(),
            Some(_) => message["tool_calls"] = calls.into(),
            None => {}
        }
        json!({if streams { "delta" } else { "message" }: message})
    }

    fn logprobs(&mut self, output: &Output) -> Option<Raw> {
        let tokens = Vec::from_iter(output.log_probabilities(self.tokenizer).map(|it| raw(&it)));
        (!tokens.is_empty()).then(|| with(&json!({}), "content", &tokens))
    }
}
