//! `/v1/messages`: the assistant's message, whole or as events.

use axum::response::sse;
use serde_json::{Value, json};
use whipcrack_engine::Call;
use whipcrack_engine::completion::{StopReason, Usage};

use crate::error::ApiError;
use crate::exchange::{Encoder, Step, named};
use crate::ids::new_id;
use crate::model::Model;
use crate::output::{Block, Change, Output};
use crate::raw::{Raw, raw};

/// Clients drop thinking that has no signature. None is checked when it comes back.
const SIGNATURE: &str = "unsigned";

pub(super) struct Reply {
    id: String,
    model: &'static str,
    /// What a stream has had.
    output: Output,
}

impl Reply {
    pub fn new(model: &'static Model) -> Self {
        Self { id: new_id("msg_"), model: &model.settings.name, output: Output::default() }
    }

    fn message(&self, Output { blocks, reason, usage, .. }: &Output) -> Value {
        let (stop_reason, stop_sequence) = stop(reason.as_ref());
        json!({
            "id": self.id,
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": Vec::from_iter(blocks.iter().map(whole_block)),
            "stop_reason": stop_reason,
            "stop_sequence": stop_sequence,
            "usage": counts(usage),
        })
    }

    fn write(&self, change: Change) -> Vec<Value> {
        let Output { blocks, reason, usage, .. } = &self.output;
        let delta = |index: usize, kind: &str, field: &str, text: &str| json!({"type": "content_block_delta", "index": index, "delta": {"type": kind, field: text}});
        match change {
            Change::Started => {
                vec![json!({"type": "message_start", "message": self.message(&self.output)})]
            }
            Change::Opened(index) => {
                let block = empty_block(&blocks[index]);
                vec![json!({"type": "content_block_start", "index": index, "content_block": block})]
            }
            Change::Grew(index, more) => vec![match blocks[index] {
                Block::Thinking(_) => delta(index, "thinking_delta", "thinking", &more),
                Block::Text(_) => delta(index, "text_delta", "text", &more),
                Block::Call(_) => delta(index, "input_json_delta", "partial_json", &more),
            }],
            Change::Closed(index) => {
                let signature = matches!(blocks[index], Block::Thinking(_))
                    .then(|| delta(index, "signature_delta", "signature", SIGNATURE));
                let stop = json!({"type": "content_block_stop", "index": index});
                signature.into_iter().chain([stop]).collect()
            }
            Change::Finished => {
                let (stop_reason, stop_sequence) = stop(reason.as_ref());
                let delta = json!({"stop_reason": stop_reason, "stop_sequence": stop_sequence});
                vec![
                    json!({"type": "message_delta", "delta": delta, "usage": counts(usage)}),
                    json!({"type": "message_stop"}),
                ]
            }
        }
    }
}

impl Encoder for Reply {
    fn whole(&mut self, outputs: Vec<Output>) -> Raw {
        raw(&self.message(&outputs[0]))
    }

    fn events(&mut self, step: Step) -> Vec<sse::Event> {
        self.output.usage = step.usage;
        let mut events = Vec::new();
        for delta in step.deltas {
            for change in self.output.follow(delta) {
                events.extend(self.write(change).iter().map(named));
            }
        }
        events
    }

    fn failure(&mut self, error: ApiError) -> Vec<sse::Event> {
        vec![named(&super::error_json(&error))]
    }
}

fn empty_block(block: &Block) -> Value {
    match block {
        Block::Thinking(_) => json!({"type": "thinking", "thinking": "", "signature": ""}),
        Block::Text(_) => json!({"type": "text", "text": ""}),
        Block::Call(Call { id, name, .. }) => {
            json!({"type": "tool_use", "id": id, "name": name, "input": {}})
        }
    }
}

/// A call that was cut short has no input.
fn whole_block(block: &Block) -> Value {
    let mut json = empty_block(block);
    match block {
        Block::Thinking(text) => {
            (json["thinking"], json["signature"]) = (json!(text), json!(SIGNATURE))
        }
        Block::Text(text) => json["text"] = json!(text),
        Block::Call(call) => json["input"] = call.arguments.parse().unwrap_or_else(|_| json!({})),
    }
    json
}

/// The reason, and the stop string if that was it.
fn stop(reason: Option<&StopReason>) -> (Option<&'static str>, Option<&str>) {
    match reason {
        None => (None, None),
        Some(StopReason::End) => (Some("end_turn"), None),
        Some(StopReason::ToolCalls) => (Some("tool_use"), None),
        Some(StopReason::Stop(text)) => (Some("stop_sequence"), Some(text)),
        Some(StopReason::Context) => (Some("model_context_window_exceeded"), None),
        Some(_) => (Some("max_tokens"), None),
    }
}

/// The three counts of input add up to the prompt.
fn counts(usage: &Usage) -> Value {
    json!({
        "input_tokens": usage.prompt - usage.cached,
        "cache_read_input_tokens": usage.cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.generated,
    })
}
