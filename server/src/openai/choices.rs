//! The response around the choices of either kind of completion, whole or in chunks.

use axum::response::sse;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use whipcrack_engine::completion::{StopReason, Usage};

use crate::body::fields;
use crate::error::ApiError;
use crate::exchange::{Encoder, Step, data};
use crate::ids::{new_id, now};
use crate::model::Model;
use crate::output::{Output, timings, total};
use crate::raw::{Raw, with};

/// How one kind of completion writes a choice.
pub(super) trait Writer: Clone + Send {
    const ID_PREFIX: &str;
    /// The `object` of a whole response, and of a chunk.
    const OBJECTS: [&str; 2];

    /// The `delta` that opens the choice in a stream.
    fn opening(&self) -> Option<Value> {
        None
    }

    /// The `finish_reason` of a reply that calls a tool.
    fn reason_for_calls(&self) -> &'static str {
        "tool_calls"
    }

    /// The choice's own fields: all of them, or those of its next chunk.
    fn write(&mut self, output: &Output, streams: bool) -> Value;

    /// Its `logprobs`, of the same output.
    fn logprobs(&mut self, output: &Output) -> Option<Raw>;
}

#[derive(Deserialize)]
struct Body {
    stream: Option<bool>,
    stream_options: Option<StreamOptions>,
    timings_per_token: Option<bool>,
}

#[derive(Deserialize)]
struct StreamOptions {
    include_usage: Option<bool>,
}

pub(super) struct Choices<W> {
    /// The fields that every chunk has.
    head: Value,
    /// Each choice's writer, what it has not sent yet, and its usage.
    choices: Vec<(W, Output, Usage)>,
    /// How many choices in a row have the same prompt.
    copies: usize,
    ends_with_usage: bool,
    times_each_chunk: bool,
}

impl<W: Writer> Choices<W> {
    /// For `copies` choices of each writer's prompt.
    pub fn new(
        model: &Model,
        body: &Value,
        writers: Vec<W>,
        copies: usize,
    ) -> Result<Self, ApiError> {
        let body: Body = fields(body)?;
        let head = json!({
            "id": new_id(W::ID_PREFIX),
            "object": W::OBJECTS[usize::from(body.stream == Some(true))],
            "created": now(),
            "model": model.settings.name,
            "system_fingerprint": crate::BUILD,
        });
        let writers = writers.into_iter().flat_map(|writer| vec![writer; copies]);
        Ok(Self {
            head,
            choices: writers.map(|it| (it, Output::default(), Usage::default())).collect(),
            copies,
            ends_with_usage: body.stream_options.is_some_and(|it| it.include_usage == Some(true)),
            times_each_chunk: body.timings_per_token == Some(true),
        })
    }

    fn usage(&self) -> Usage {
        total(self.choices.iter().map(|&(.., usage)| usage), self.copies)
    }
}

impl<W: Writer> Encoder for Choices<W> {
    fn whole(&mut self, outputs: Vec<Output>) -> Raw {
        let mut choices = Vec::new();
        for ((writer, _, usage), output) in self.choices.iter_mut().zip(outputs) {
            *usage = output.usage;
            choices.push(write(writer, choices.len(), &output, false));
        }
        let (mut body, usage) = (self.head.clone(), self.usage());
        (body["usage"], body["timings"]) = (counts(&usage), timings(&usage));
        with(&body, "choices", &choices)
    }

    fn opening(&mut self) -> Vec<sse::Event> {
        let open = |(index, (writer, ..)): (usize, &(W, _, _))| {
            let choice = json!({"delta": writer.opening()?, "index": index, "finish_reason": null});
            Some(event(&self.head, &[choice]))
        };
        self.choices.iter().enumerate().filter_map(open).collect()
    }

    fn progress(&mut self, choice: usize, progress: Value) -> Option<sse::Event> {
        let empty = write(&mut self.choices[choice].0, choice, &Output::default(), true);
        let mut chunk = self.head.clone();
        chunk["prompt_progress"] = progress;
        Some(event(&chunk, &[empty]))
    }

    fn events(&mut self, step: Step) -> Vec<sse::Event> {
        let (writer, unsent, usage) = &mut self.choices[step.choice];
        unsent.extend(step.deltas);
        *usage = step.usage;
        let mut tokens = unsent.echo.iter().chain(&unsent.tokens);
        let is_scored = tokens.any(|token| token.log_probabilities.is_some());
        if unsent.blocks.is_empty() && unsent.reason.is_none() && !is_scored {
            return Vec::new();
        }
        let mut choices = vec![write(writer, step.choice, &unsent.take(), true)];
        let mut chunk = self.head.clone();
        if self.times_each_chunk {
            chunk["timings"] = timings(&self.usage());
        }
        if !step.is_last {
            return vec![event(&chunk, &choices)];
        }
        let (mut events, usage) = (Vec::new(), self.usage());
        if self.ends_with_usage {
            events.push(event(&chunk, &choices));
            (choices, chunk["usage"]) = (Vec::new(), counts(&usage));
        }
        chunk["timings"] = timings(&usage);
        events.extend([event(&chunk, &choices), sse::Event::default().data("[DONE]")]);
        events
    }
}

fn event(chunk: &Value, choices: &[impl Serialize]) -> sse::Event {
    data(&with(chunk, "choices", &choices))
}

fn write(writer: &mut impl Writer, index: usize, output: &Output, streams: bool) -> Raw {
    let mut choice = writer.write(output, streams);
    let finish_reason = output.reason.as_ref().map(|reason| match reason {
        StopReason::ToolCalls => writer.reason_for_calls(),
        StopReason::End | StopReason::Stop(_) => "stop",
        _ => "length",
    });
    (choice["index"], choice["finish_reason"]) = (index.into(), finish_reason.into());
    with(&choice, "logprobs", &writer.logprobs(output))
}

fn counts(usage: &Usage) -> Value {
    json!({
        "prompt_tokens": usage.prompt,
        "completion_tokens": usage.generated,
        "total_tokens": usage.prompt + usage.generated,
        "prompt_tokens_details": {"cached_tokens": usage.cached},
        "completion_tokens_details": {"reasoning_tokens": usage.thinking},
    })
}
