//! llama-server's own replies: an object for each choice, after any chunks of it.

use axum::response::sse;
use serde::Deserialize;
use serde_json::{Value, json};
use whipcrack_engine::Tokenizer;
use whipcrack_engine::completion::{StopReason, Usage};

use crate::body::fields;
use crate::error::ApiError;
use crate::exchange::{Encoder, Step, data};
use crate::model::Model;
use crate::output::{Output, timings};
use crate::raw::{Raw, raw, with};

/// Each may copy a field as long as the prompt.
const MAX_RESPONSE_FIELDS: usize = 64;
const PROBABILITIES: &str = "completion_probabilities";

#[derive(Deserialize)]
struct Body {
    return_tokens: Option<bool>,
    timings_per_token: Option<bool>,
    post_sampling_probs: Option<bool>,
    response_fields: Option<Vec<String>>,
}

pub(super) struct Replies {
    tokenizer: &'static Tokenizer,
    body: Body,
    /// For each choice, its [summary] so far.
    summaries: Vec<Value>,
}

/// What is known at the start of the fields that only a choice's last object has.
pub(super) fn summary(model: &Model, prompt: &[u32], settings: Value) -> Value {
    json!({
        "model": model.settings.name,
        "prompt": model.settings.tokenizer.decode(prompt),
        "generation_settings": settings,
        "has_new_line": false,
    })
}

impl Replies {
    pub fn new(
        model: &'static Model,
        body: &Value,
        summaries: Vec<Value>,
    ) -> Result<Self, ApiError> {
        let body: Body = fields(body)?;
        if body.response_fields.as_ref().is_some_and(|paths| paths.len() > MAX_RESPONSE_FIELDS) {
            let fault = format!("there may be {MAX_RESPONSE_FIELDS}");
            return Err(ApiError::in_field("response_fields", fault));
        }
        Ok(Self { tokenizer: &model.settings.tokenizer, body, summaries })
    }

    fn chunk(&mut self, index: usize, output: &Output, usage: &Usage) -> Value {
        let content = output.text();
        if content.contains('\n') {
            self.summaries[index]["has_new_line"] = true.into();
        }
        let mut chunk = json!({
            "index": index,
            "content": content,
            "tokens": Vec::from_iter(output.tokens.iter().map(|token| token.id)),
            "stop": false,
            "id_slot": -1,
            "tokens_predicted": usage.generated,
            "tokens_evaluated": usage.prompt,
        });
        if self.body.timings_per_token == Some(true) {
            chunk["timings"] = timings(usage);
        }
        chunk
    }

    /// An object with its output's probabilities, if there are any.
    fn with_probabilities(&self, object: &Value, output: &Output) -> Raw {
        let listed = output.log_probabilities(self.tokenizer).map(|mut token| {
            if self.body.post_sampling_probs == Some(true) {
                exponentiate(&mut token);
            }
            raw(&token)
        });
        match &Vec::from_iter(listed)[..] {
            [] => raw(object),
            listed => with(object, PROBABILITIES, &listed),
        }
    }

    /// Makes a chunk a choice's last object.
    fn finish(&mut self, index: usize, mut last: Value, output: &Output) -> Raw {
        let (stop_type, word) = match &output.reason {
            Some(StopReason::End) => ("eos", ""),
            Some(StopReason::Stop(word)) => ("word", word.as_str()),
            _ => ("limit", ""),
        };
        let ending = json!({
            "stop": true,
            "stop_type": stop_type,
            "stopping_word": word,
            "truncated": output.reason == Some(StopReason::Context),
            "tokens_cached": output.usage.cached,
            "timings": timings(&output.usage),
        });
        for fields in [self.summaries[index].take(), ending] {
            fields.as_object().into_iter().flatten().for_each(|(key, it)| last[key] = it.clone());
        }
        match self.body.response_fields.as_deref() {
            None | Some([]) => self.with_probabilities(&last, output),
            Some(paths) => {
                let field = |path: &String| {
                    Some((path.clone(), last.pointer(&format!("/{path}"))?.clone()))
                };
                let kept = Value::Object(paths.iter().filter_map(field).collect());
                match paths.iter().any(|path| path == PROBABILITIES) {
                    true => self.with_probabilities(&kept, output),
                    false => raw(&kept),
                }
            }
        }
    }
}

impl Encoder for Replies {
    fn whole(&mut self, outputs: Vec<Output>) -> Raw {
        let mut replies = Vec::new();
        for (index, output) in outputs.iter().enumerate() {
            let mut reply = self.chunk(index, output, &output.usage);
            if self.body.return_tokens != Some(true) {
                reply["tokens"] = json!([]);
            }
            replies.push(self.finish(index, reply, output));
        }
        if replies.len() == 1 { replies.swap_remove(0) } else { raw(&replies) }
    }

    fn progress(&mut self, choice: usize, progress: Value) -> Option<sse::Event> {
        let mut chunk = self.chunk(choice, &Output::default(), &Usage::default());
        (chunk["tokens_evaluated"], chunk["prompt_progress"]) =
            (progress["total"].clone(), progress);
        Some(data(&chunk))
    }

    /// A chunk has one token. Text that was held back until the end is in the last object.
    fn events(&mut self, Step { choice, deltas, usage, .. }: Step) -> Vec<sse::Event> {
        let (mut output, mut events) = (Output::default(), Vec::new());
        output.extend(deltas);
        if !output.tokens.is_empty() {
            let chunk = self.chunk(choice, &output, &usage);
            events.push(data(&self.with_probabilities(&chunk, &output)));
            (output.tokens, output.blocks) = Default::default();
        }
        if output.reason.is_some() {
            let last = self.chunk(choice, &output, &usage);
            events.push(data(&self.finish(choice, last, &output)));
        }
        events
    }
}

/// Turns a token's `logprob` and `top_logprobs` into `prob` and `top_probs`.
fn exponentiate(token: &mut Value) {
    let Value::Object(token) = token else { return };
    let logprob = token.shift_remove("logprob").and_then(|it| it.as_f64());
    token.insert("prob".into(), logprob.map_or(0.0, f64::exp).into());
    if let Some(Value::Array(mut likeliest)) = token.shift_remove("top_logprobs") {
        likeliest.iter_mut().for_each(exponentiate);
        token.insert("top_probs".into(), likeliest.into());
    }
}
