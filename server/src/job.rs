//! From a request in no protocol's terms to work for the scheduler, within the server's limits.

use serde::Deserialize;
use serde_json::Value;
use whipcrack_engine::Request;
use whipcrack_engine::completion::{Completion, Prompt, Stream};

use crate::body::fields;
use crate::error::ApiError;
use crate::exchange::Encoder;
use crate::lines::LineLimits;
use crate::model::Model;

const MAX_CHOICES: usize = 64;
const MAX_STOPS: usize = 64;
const MAX_STOP_BYTES: usize = 1024;
const MAX_TOP_LOGPROBS: usize = 100;

/// What the scheduler runs for one choice, and what reads its events.
pub(crate) type Prepared = (Request, Stream<'static>);

/// A request that has been decoded and checked.
pub(crate) struct Job {
    /// At least one.
    pub choices: Vec<Prepared>,
    pub streams: bool,
    /// Whether a stream reports the progress of prefill.
    pub has_progress: bool,
    pub lines: LineLimits,
    pub encoder: Box<dyn Encoder>,
}

#[derive(Deserialize)]
struct Body {
    stream: Option<bool>,
    return_progress: Option<bool>,
    n: Option<usize>,
    n_cmpl: Option<usize>,
}

impl Job {
    /// Each prompt gets `copies` choices, with consecutive seeds.
    pub fn new(
        model: &Model,
        body: &Value,
        (prompts, copies): (Vec<Prepared>, usize),
        encoder: impl Encoder + 'static,
    ) -> Result<Self, ApiError> {
        let Body { stream, return_progress, .. } = fields(body)?;
        let streams = stream == Some(true);
        let has_progress = streams && return_progress == Some(true);
        // The scheduler checks each request again, and its refusal comes in the stream.
        let context =
            if streams && encoder.streams_overflow() { usize::MAX } else { model.context() };
        let mut choices = Vec::new();
        for prepared in prompts {
            prepared.0.check(model.settings.vocabulary, context)?;
            for (offset, (mut request, stream)) in (0..).zip(vec![prepared; copies]) {
                request.sampling.seed = request.sampling.seed.wrapping_add(offset);
                choices.push((request, stream));
            }
        }
        Ok(Self {
            choices,
            streams,
            has_progress,
            lines: fields(body)?,
            encoder: Box::new(encoder),
        })
    }
}

/// How many choices a body asks for each of its prompts, if they are not too many.
pub(crate) fn copies(model: &Model, body: &Value, prompts: usize) -> Result<usize, ApiError> {
    let Body { n, n_cmpl, .. } = fields(body)?;
    let copies = n_cmpl.or(n).unwrap_or(1);
    let limit = MAX_CHOICES.min(model.server.policy.capacity());
    if !(1..=limit).contains(&copies.saturating_mul(prompts)) {
        let fault = format!("a request may have from 1 to {limit} choices");
        return Err(ApiError::in_field("n", fault));
    }
    Ok(copies)
}

/// Renders and tokenizes a prompt, and compiles its grammar. It may yet be too long to run.
pub(crate) fn prepare(
    model: &'static Model,
    mut completion: Completion,
) -> Result<Prepared, ApiError> {
    completion.projector = model.options.projector.clone();
    let Completion { prompt, stops, sampling, .. } = &completion;
    if stops.len() > MAX_STOPS || stops.iter().any(|stop| stop.len() > MAX_STOP_BYTES) {
        let fault = format!("there may be {MAX_STOPS} strings of up to {MAX_STOP_BYTES} bytes");
        return Err(ApiError::in_field("stop", fault));
    }
    if sampling.log_probabilities > Some(MAX_TOP_LOGPROBS) {
        let fault = format!("at most {MAX_TOP_LOGPROBS} tokens can be listed");
        return Err(ApiError::in_field("logprobs", fault));
    }
    let template = model.settings.template.as_ref();
    if matches!(prompt, Prompt::Chat(_)) && template.is_none() {
        let cause = model.options.template_error.as_deref();
        let cause = cause.unwrap_or("the model has no chat template");
        return Err(ApiError::invalid(format!("{cause}; use /v1/completions")));
    }
    Ok(completion.prepare(&model.settings.tokenizer, template)?)
}
