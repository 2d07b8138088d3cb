//! `/v1/completions`.

use serde::Deserialize;
use serde_json::{Value, json};
use whipcrack_engine::completion::Prompt;
use whipcrack_engine::{Infill, LogProbabilities, Tokenizer};

use super::choices::{Choices, Writer};
use crate::body::fields;
use crate::error::ApiError;
use crate::job::{self, Job};
use crate::model::Model;
use crate::output::Output;
use crate::parameters;
use crate::prompts::Prompts;
use crate::raw::{Raw, raw, with};

#[derive(Deserialize)]
struct Body {
    prompt: Prompts,
    logprobs: Option<usize>,
    echo: Option<bool>,
    suffix: Option<String>,
}

pub(crate) fn decode(model: &'static Model, body: &Value) -> Result<Job, ApiError> {
    let (Body { prompt, logprobs, echo, suffix }, tokenizer) =
        (fields(body)?, &model.settings.tokenizer);
    let suffix = suffix.filter(|suffix| !suffix.is_empty());
    if suffix.is_some() && echo == Some(true) {
        return Err(ApiError::in_field("echo", "it cannot be true with a suffix"));
    }
    let prompts = prompt.into_list();
    let copies = job::copies(model, body, prompts.len())?;
    let (mut prepared, mut writers) = (Vec::new(), Vec::new());
    for prompt in prompts {
        let prompt = match (prompt.into_prompt(tokenizer)?, &suffix) {
            (prompt, None) => prompt,
            (Prompt::Text(prefix), Some(suffix)) => {
                let mut infill = Infill::new(prefix, suffix);
                infill.suffix_first = model.options.spm_infill;
                Prompt::Infill(infill)
            }
            _ => return Err(ApiError::in_field("suffix", "the prompt must be a string")),
        };
        let mut completion = parameters::completion(model, body, prompt)?;
        (completion.sampling.log_probabilities, completion.echo) = (logprobs, echo == Some(true));
        let echo = match &completion.prompt {
            Prompt::Text(text) if completion.echo => text.clone(),
            Prompt::Tokens(tokens) if completion.echo => tokenizer.decode(tokens),
            _ => String::new(),
        };
        let (start, scores) = (echo.chars().count(), logprobs.is_some());
        writers.push(Text { tokenizer, echo, start, echo_offset: 0, scores });
        prepared.push(job::prepare(model, completion)?);
    }
    Job::new(model, body, (prepared, copies), Choices::new(model, body, writers, copies)?)
}

#[derive(Clone)]
struct Text {
    tokenizer: &'static Tokenizer,
    /// The prompt, if it has yet to be echoed.
    echo: String,
    /// Characters before the generated text.
    start: usize,
    /// Characters before the prompt's next token.
    echo_offset: usize,
    scores: bool,
}

impl Writer for Text {
    const ID_PREFIX: &str = "cmpl-";
    const OBJECTS: [&str; 2] = ["text_completion"; 2];

    fn write(&mut self, output: &Output, _streams: bool) -> Value {
        json!({"text": std::mem::take(&mut self.echo) + &output.text()})
    }

    /// The first token of a prompt has `null` for its own and for the likeliest.
    fn logprobs(&mut self, Output { echo, tokens, .. }: &Output) -> Option<Raw> {
        if !self.scores || echo.is_empty() && tokens.is_empty() {
            return None;
        }
        let text_of = |token: u32| self.tokenizer.decode(&[token]);
        let mut offsets = Vec::new();
        for token in echo {
            offsets.push(self.echo_offset.min(self.start));
            // A character counts at its first byte. A BOS is not part of the text.
            let piece = self.tokenizer.piece(token.id);
            let characters = piece.iter().filter(|&&byte| byte & 0xC0 != 0x80).count();
            self.echo_offset += if Some(token.id) == self.tokenizer.bos() { 0 } else { characters };
        }
        offsets.extend(tokens.iter().map(|token| self.start + token.offset));
        let all = || echo.iter().chain(tokens);
        let scores = || all().map(|token| token.log_probabilities.as_ref());
        // Partial UTF-8 tokens all decode to U+FFFD. The likeliest goes last, to keep the key.
        let likeliest = |values: &LogProbabilities| {
            raw(&Value::from_iter(values.likeliest.iter().rev().map(|&(id, it)| (text_of(id), it))))
        };
        let columns = json!({
            "tokens": Vec::from_iter(all().map(|token| text_of(token.id))),
            "token_logprobs": Vec::from_iter(scores().map(|values| values.map(|it| it.chosen))),
            "text_offset": offsets,
        });
        Some(with(&columns, "top_logprobs", &Vec::from_iter(scores().map(|it| it.map(likeliest)))))
    }
}
