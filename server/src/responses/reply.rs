//! `/v1/responses`: the response, whole or as events. Each block of a reply is an item.

use axum::response::sse;
use serde_json::{Value, json};
use whipcrack_engine::completion::{StopReason, Usage};

use super::store::Store;
use super::tools::{CUSTOM_INPUT, Declared, Tools};
use crate::error::ApiError;
use crate::exchange::{Encoder, Step, named};
use crate::ids::now;
use crate::output::{Block, Change, Output, timings};
use crate::raw::{Raw, raw};

pub(super) struct Reply {
    store: &'static Store,
    /// As it is before any output.
    response: Value,
    /// The items that it answers, if it is to be stored.
    history: Option<Vec<Value>>,
    tools: Tools,
    output: Output,
    events_sent: usize,
}

impl Reply {
    pub fn new(
        store: &'static Store,
        response: Value,
        history: Option<Vec<Value>>,
        tools: Tools,
    ) -> Self {
        Self { store, response, history, tools, output: Output::default(), events_sent: 0 }
    }

    fn is_cut(&self) -> bool {
        let is_own =
            |it: &_| matches!(it, StopReason::End | StopReason::ToolCalls | StopReason::Stop(_));
        self.output.reason.as_ref().is_some_and(|reason| !is_own(reason))
    }

    /// The final response, which is stored from now on.
    fn finish(&mut self) -> Value {
        let mut response = self.response.clone();
        response["output"] = (0..self.output.blocks.len()).map(|it| self.item(it, true)).collect();
        response["usage"] = counts(&self.output.usage);
        if self.is_cut() {
            response["status"] = "incomplete".into();
            response["incomplete_details"] = json!({"reason": "max_output_tokens"});
        } else {
            (response["status"], response["completed_at"]) = ("completed".into(), now().into());
        }
        if let Some(history) = self.history.take() {
            self.store.insert(history, &response);
        }
        response
    }

    fn item_id(&self, index: usize) -> String {
        let prefix = match &self.output.blocks[index] {
            Block::Thinking(_) => "rs",
            Block::Text(_) => "msg",
            Block::Call(_) if self.is_custom(index) => "ctc",
            Block::Call(_) => "fc",
        };
        let response = self.response["id"].as_str().unwrap_or_default();
        format!("{}{index:02x}", response.replacen("resp", prefix, 1))
    }

    fn is_custom(&self, index: usize) -> bool {
        matches!(&self.output.blocks[index], Block::Call(it) if self.tools.called(&it.name).is_custom)
    }

    /// A block's item: with all that it holds once it is done, and otherwise empty.
    fn item(&self, index: usize, is_done: bool) -> Value {
        let block = &self.output.blocks[index];
        let content = Vec::from_iter(part(block, is_done).filter(|_| is_done));
        let mut item = match block {
            Block::Thinking(_) => json!({"type": "reasoning", "summary": [], "content": content}),
            Block::Text(_) => json!({"type": "message", "role": "assistant", "content": content}),
            Block::Call(call) => {
                let Declared { name, namespace, is_custom } = self.tools.called(&call.name);
                let arguments = if is_done { call.arguments.as_str() } else { "" };
                let mut item = match is_custom {
                    true => json!({"type": "custom_tool_call", "input": custom_input(arguments)}),
                    false => json!({"type": "function_call", "arguments": arguments}),
                };
                (item["call_id"], item["name"]) = (json!(call.id), json!(name));
                if let Some(namespace) = namespace {
                    item["namespace"] = namespace.into();
                }
                item
            }
        };
        item["id"] = self.item_id(index).into();
        item["status"] = json!(match is_done {
            false => "in_progress",
            true if index + 1 == self.output.blocks.len() && self.is_cut() => "incomplete",
            true => "completed",
        });
        item
    }

    fn write(&mut self, change: Change) -> Vec<Value> {
        match change {
            Change::Started => {
                vec![json!({"type": "response.in_progress", "response": self.response})]
            }
            Change::Opened(index) => {
                let mut events = vec![self.about_item(index, false)];
                let part = part(&self.output.blocks[index], false);
                events.extend(part.map(|it| self.within(index, "content_part.added", "part", it)));
                events
            }
            // A custom tool's input is known only once its JSON is whole.
            Change::Grew(index, _) if self.is_custom(index) => Vec::new(),
            Change::Grew(index, more) => {
                let kind = match self.output.blocks[index] {
                    Block::Thinking(_) => "reasoning_text.delta",
                    Block::Text(_) => "output_text.delta",
                    Block::Call(_) => "function_call_arguments.delta",
                };
                vec![self.within(index, kind, "delta", more.into())]
            }
            Change::Closed(index) => self.close(index),
            Change::Finished => {
                let kind = if self.is_cut() { "response.incomplete" } else { "response.completed" };
                let timings = timings(&self.output.usage);
                vec![json!({"type": kind, "response": self.finish(), "timings": timings})]
            }
        }
    }

    fn close(&self, index: usize) -> Vec<Value> {
        let block = &self.output.blocks[index];
        let event = |kind, field, text: &str| self.within(index, kind, field, text.into());
        let mut events = match block {
            Block::Thinking(text) => vec![event("reasoning_text.done", "text", text)],
            Block::Text(text) => vec![event("output_text.done", "text", text)],
            Block::Call(call) if self.is_custom(index) => {
                let input = custom_input(&call.arguments);
                vec![
                    event("custom_tool_call_input.delta", "delta", &input),
                    event("custom_tool_call_input.done", "input", &input),
                ]
            }
            Block::Call(call) => {
                let mut done = event("function_call_arguments.done", "arguments", &call.arguments);
                done["name"] = self.tools.called(&call.name).name.into();
                vec![done]
            }
        };
        let part = part(block, true);
        events.extend(part.map(|part| self.within(index, "content_part.done", "part", part)));
        events.push(self.about_item(index, true));
        events
    }

    fn about_item(&self, index: usize, is_done: bool) -> Value {
        let kind = if is_done { "response.output_item.done" } else { "response.output_item.added" };
        json!({"type": kind, "output_index": index, "item": self.item(index, is_done)})
    }

    /// An event about what an item holds.
    fn within(&self, index: usize, kind: &str, field: &str, value: Value) -> Value {
        let mut event = json!({
            "type": format!("response.{kind}"),
            "item_id": self.item_id(index),
            "output_index": index,
            field: value,
        });
        if !matches!(self.output.blocks[index], Block::Call(_)) {
            event["content_index"] = 0.into();
        }
        if kind.starts_with("output_text") {
            event["logprobs"] = json!([]);
        }
        event
    }

    fn number(&mut self, events: Vec<Value>) -> Vec<sse::Event> {
        let number = |mut event: Value| {
            event["sequence_number"] = self.events_sent.into();
            self.events_sent += 1;
            named(&event)
        };
        events.into_iter().map(number).collect()
    }
}

impl Encoder for Reply {
    /// Codex knows only by such an event that it should compact the conversation.
    fn streams_overflow(&self) -> bool {
        true
    }

    fn whole(&mut self, mut outputs: Vec<Output>) -> Raw {
        self.output = outputs.swap_remove(0);
        raw(&self.finish())
    }

    fn opening(&mut self) -> Vec<sse::Event> {
        self.number(vec![json!({"type": "response.created", "response": self.response})])
    }

    fn events(&mut self, step: Step) -> Vec<sse::Event> {
        let mut events = Vec::new();
        for delta in step.deltas {
            for change in self.output.follow(delta) {
                events.extend(self.write(change));
            }
        }
        self.number(events)
    }

    fn failure(&mut self, ApiError { fields, .. }: ApiError) -> Vec<sse::Event> {
        let (code, message) =
            (fields["code"].as_str().unwrap_or("server_error"), &fields["message"]);
        let mut response = self.response.clone();
        response["status"] = "failed".into();
        response["error"] = json!({"code": code, "message": message});
        // The reference has the error's fields in the event, and clients look for them in `error`.
        let error = json!({"type": "error", "code": code, "message": message, "param": null, "error": fields});
        self.number(vec![error, json!({"type": "response.failed", "response": response})])
    }
}

/// The one part of an item of thinking or text.
fn part(block: &Block, is_done: bool) -> Option<Value> {
    let (mut part, text) = match block {
        Block::Thinking(text) => (json!({"type": "reasoning_text"}), text),
        Block::Text(text) => {
            (json!({"type": "output_text", "annotations": [], "logprobs": []}), text)
        }
        Block::Call(_) => return None,
    };
    part["text"] = if is_done { text.as_str() } else { "" }.into();
    Some(part)
}

/// A call that was cut short has none.
fn custom_input(arguments: &str) -> String {
    let arguments: Value = arguments.parse().unwrap_or_default();
    arguments[CUSTOM_INPUT].as_str().unwrap_or_default().into()
}

fn counts(usage: &Usage) -> Value {
    json!({
        "input_tokens": usage.prompt,
        "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
        "output_tokens": usage.generated,
        "output_tokens_details": {"reasoning_tokens": usage.thinking},
        "total_tokens": usage.prompt + usage.generated,
    })
}
