//! A request while the model works on it, answered whole or as a stream, in any protocol. Dropping
//! it, as a client that hangs up does, cancels the work.

use std::convert::Infallible;
use std::fmt::Display;
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::body::Body;
use axum::http::StatusCode;
use axum::response::sse::{self, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use serde_json::{Value, json};
use tokio::sync::mpsc::{self, Receiver};
use whipcrack_engine::completion::{Delta, Stream, Usage};
use whipcrack_engine::{Event, Request};

use crate::error::{ApiError, Json};
use crate::job::Job;
use crate::lines::LineLimits;
use crate::log::Line;
use crate::model::Model;
use crate::output::{self, Output};
use crate::raw::Raw;
use crate::residents::Lease;
use crate::server::{Permit, Server};
use crate::worker::{Admission, Client, Notice};

/// A request is cancelled once its client is behind by so many tokens, beside any that are echoed.
const MAX_UNREAD: usize = 1 << 15;
/// The most log-probabilities in a response that is not a stream. Each takes most of a kilobyte.
const MAX_LISTED: usize = 1 << 19;
/// The longest silence in a stream.
const KEEP_ALIVE: Duration = Duration::from_secs(10);

/// One half of a protocol: from a body to a job.
pub(crate) type Decoder = fn(&'static Model, &Value) -> Result<Job, ApiError>;

/// The other half: from replies to a response.
pub(crate) trait Encoder: Send {
    /// Whether a stream reports a prompt that is too long as its failure, instead of by a status.
    fn streams_overflow(&self) -> bool {
        false
    }

    /// The response that is not a stream, from an output for each choice.
    fn whole(&mut self, outputs: Vec<Output>) -> Raw;

    /// What a stream has at once, even if its request must wait.
    fn opening(&mut self) -> Vec<sse::Event> {
        Vec::new()
    }

    /// What a stream has for a choice's latest deltas.
    fn events(&mut self, step: Step) -> Vec<sse::Event>;

    /// What it has for llama-server's `prompt_progress`, if its protocol has a place for that.
    fn progress(&mut self, _choice: usize, _progress: Value) -> Option<sse::Event> {
        None
    }

    /// What ends a stream that cannot go on.
    fn failure(&mut self, error: ApiError) -> Vec<sse::Event> {
        vec![data(&error.to_json())]
    }
}

/// What one of the scheduler's events has added to a choice.
pub(crate) struct Step {
    pub choice: usize,
    pub deltas: Vec<Delta>,
    /// The choice's, so far.
    pub usage: Usage,
    /// The progress of its prefill, if that is wanted and has changed.
    pub progress: Option<Value>,
    /// Whether every choice has now finished.
    pub is_last: bool,
}

/// An event that has no name.
pub(crate) fn data(json: &impl Display) -> sse::Event {
    sse::Event::default().data(json.to_string())
}

/// An event that is named after its `type`.
pub(crate) fn named(json: &Value) -> sse::Event {
    sse::Event::default().event(json["type"].as_str().unwrap_or_default()).data(json.to_string())
}

/// Answers a request of the protocol that `decoder` reads.
pub(crate) async fn respond(
    server: &'static Server,
    line: Arc<Line>,
    body: Body,
    decoder: Decoder,
) -> Result<Response, ApiError> {
    let (upload, permit) = server.receive(body).await?;
    server.model(upload.body["model"].as_str()).await?.require(false)?;
    let lease = server.lease(upload.body["model"].as_str()).await?;
    let model = lease.resident.model;
    let job = server.threads.run(move || upload.read(|body| decoder(model, body))).await?;
    let (streams, exchange) = (job.streams, Exchange::start(job, (permit, lease), line)?);
    if streams { Ok(exchange.stream()) } else { exchange.whole().await }
}

struct Exchange {
    work: Work,
    notices: Receiver<(usize, Notice)>,
    encoder: Box<dyn Encoder>,
}

/// Dropping this cancels what has not finished, and tells the log.
struct Work {
    model: &'static Model,
    choices: Vec<Choice>,
    line: Arc<Line>,
}

struct Choice {
    stream: Stream<'static>,
    lines: LineLimits,
    admission: Arc<Admission>,
    started: Instant,
    /// `None` unless progress is wanted; then the count of prompt tokens last reported, if any.
    reported: Option<Option<usize>>,
}

impl Drop for Work {
    fn drop(&mut self) {
        self.choices.iter().for_each(|choice| choice.admission.free());
        let usages = self.choices.iter().map(|choice| choice.stream.usage());
        self.line.add_work(&self.model.settings.name, output::total(usages, 1));
        if !self.is_finished() {
            self.line.add_reason("the client left, or stopped reading");
        }
    }
}

impl Work {
    fn is_finished(&self) -> bool {
        self.choices.iter().all(|choice| choice.stream.is_finished())
    }
}

impl Exchange {
    fn start(
        Job { choices, lines, has_progress, encoder, .. }: Job,
        (permit, lease): (Permit, Lease),
        line: Arc<Line>,
    ) -> Result<Self, ApiError> {
        let model = lease.resident.model;
        let others = (1..choices.len()).map(|_| model.server.enqueue());
        let permits: Vec<Permit> =
            [Ok(permit)].into_iter().chain(others).collect::<Result<_, _>>()?;
        let echoed = |(request, _): &(Request, _)| usize::from(request.echo) * request.prompt.len();
        let (sender, notices) =
            mpsc::channel(MAX_UNREAD + choices.iter().map(echoed).sum::<usize>());
        let submit = |(choice, ((request, stream), permit))| {
            let admission = Arc::new(Admission(Some((permit, lease.clone())).into()));
            let (notices, wants_progress) = (sender.clone(), has_progress);
            let client =
                Client { choice, notices, admission: Arc::clone(&admission), wants_progress };
            lease.resident.worker.submit(request, client);
            let reported = has_progress.then_some(None);
            Choice { stream, lines: lines.clone(), admission, started: line.arrival, reported }
        };
        let choices = choices.into_iter().zip(permits).enumerate().map(submit).collect();
        Ok(Self { work: Work { model, choices, line }, notices, encoder })
    }

    async fn whole(mut self) -> Result<Response, ApiError> {
        let mut outputs = Vec::from_iter(self.work.choices.iter().map(|_| Output::default()));
        let mut listed = 0;
        loop {
            let Step { choice, deltas, is_last, .. } = self.receive().await?;
            listed += deltas.iter().map(log_probabilities).sum::<usize>();
            if listed > MAX_LISTED {
                let fault = format!("only a stream can list more than {MAX_LISTED} in all");
                return Err(self.failed(ApiError::in_field("logprobs", fault)));
            }
            outputs[choice].extend(deltas);
            if is_last {
                let (mut encoder, threads) = (self.encoder, &self.work.model.server.threads);
                return threads.run(move || Ok(Json(encoder.whole(outputs)).into_response())).await;
            }
        }
    }

    fn stream(mut self) -> Response {
        let opening = self.encoder.opening();
        let rest = stream::unfold(Some(self), async |exchange| {
            let mut exchange = exchange?;
            let mut step = match exchange.receive().await {
                Ok(step) => step,
                Err(error) => return Some((exchange.encoder.failure(error), None)),
            };
            let (encoder, is_last) = (&mut exchange.encoder, step.is_last);
            let progress = step.progress.take().and_then(|it| encoder.progress(step.choice, it));
            let events = Vec::from_iter(progress.into_iter().chain(encoder.events(step)));
            Some((events, (!is_last).then_some(exchange)))
        });
        let events = stream::iter(opening).chain(rest.flat_map(stream::iter));
        let events = Sse::new(events.map(Ok::<_, Infallible>));
        // The header keeps nginx from holding tokens back.
        ([("x-accel-buffering", "no")], events.keep_alive(KeepAlive::new().interval(KEEP_ALIVE)))
            .into_response()
    }

    /// Waits for a notice that adds something to its choice.
    async fn receive(&mut self) -> Result<Step, ApiError> {
        let unavailable = |why: &str| ApiError::new(StatusCode::SERVICE_UNAVAILABLE, why);
        loop {
            let step = match self.notices.recv().await {
                None => {
                    Err(unavailable("the client stopped reading, and its request was cancelled"))
                }
                Some((_, Notice::Failure(message))) => Err(unavailable(&message)),
                Some((choice, Notice::Progress(done))) => {
                    Ok(self.step(choice, Vec::new(), Some(done)))
                }
                Some((choice, Notice::Event(event, time))) => self.take(choice, event, time),
            };
            let step = step.map_err(|error| self.failed(error))?;
            if !step.deltas.is_empty() || step.progress.is_some() {
                return Ok(step);
            }
        }
    }

    fn take(&mut self, choice: usize, event: Event, time: Instant) -> Result<Step, ApiError> {
        let Work { model, choices, line } = &mut self.work;
        let Choice { stream, lines, admission, started, .. } = &mut choices[choice];
        let (metrics, generated) = (&model.server.metrics, stream.usage().generated);
        let mut done = None;
        if let Event::Started { cached } = event {
            (*started, done) = (time, Some(cached));
            metrics.queue_time.observe(time - line.arrival);
        }
        let mut deltas = stream.push_at(event, time)?;
        if generated == 0 && stream.usage().generated > 0 {
            done = Some(stream.usage().prompt);
            metrics.first_token_time.observe(time - line.arrival);
        }
        lines.apply(stream, &mut deltas);
        if stream.is_finished() {
            admission.free();
        }
        Ok(self.step(choice, deltas, done))
    }

    /// `done` counts the prompt's tokens that have been prefilled, if that may have changed.
    fn step(&mut self, choice: usize, deltas: Vec<Delta>, done: Option<usize>) -> Step {
        let is_last = self.work.is_finished();
        let Choice { stream, started, reported, .. } = &mut self.work.choices[choice];
        let usage = stream.usage();
        let progress = reported.as_mut().filter(|reported| done > **reported).map(|reported| {
            *reported = done;
            let time = started.elapsed().as_millis() as u64;
            json!({"total": usage.prompt, "cache": usage.cached, "processed": done, "time_ms": time})
        });
        Step { choice, deltas, usage, progress, is_last }
    }

    fn failed(&self, error: ApiError) -> ApiError {
        self.work.line.add_reason(&error.reason);
        error
    }
}

fn log_probabilities(delta: &Delta) -> usize {
    match delta {
        Delta::Token { log_probabilities: Some(it), .. }
        | Delta::PromptToken { log_probabilities: Some(it), .. } => 1 + it.likeliest.len(),
        _ => 0,
    }
}
