//! A line in the log for each request. It never has a prompt, a key or a query.

use std::fmt::Write;
use std::sync::{Arc, Mutex};
use std::time::Instant;

use axum::extract::Request;
use axum::http::StatusCode;
use axum::middleware::Next;
use axum::response::Response;
use whipcrack_engine::completion::Usage;

use crate::error::ApiError;
use crate::server::locked;

/// The target of these lines, and of those about loading.
pub const TARGET: &str = "requests";
/// Programs call these all the time, so only their failures are logged.
const POLLED: [&str; 5] = ["/health", "/v1/health", "/metrics", "/slots", "/markdown"];
const MAX_PATH_BYTES: usize = 80;

/// A request's line. It is written when it is dropped, which for a stream is at the stream's end.
pub(crate) struct Line {
    pub arrival: Instant,
    route: String,
    is_polled: bool,
    outcome: Mutex<Outcome>,
}

#[derive(Default)]
struct Outcome {
    status: Option<StatusCode>,
    work: Option<(&'static str, Usage)>,
    /// An embedder's: its name, its texts and their tokens.
    texts: Option<(&'static str, usize, usize)>,
    reason: Option<String>,
}

impl Line {
    pub fn add_work(&self, model: &'static str, usage: Usage) {
        locked(&self.outcome).work = Some((model, usage));
    }

    pub fn add_texts(&self, model: &'static str, texts: usize, tokens: usize) {
        locked(&self.outcome).texts = Some((model, texts, tokens));
    }

    /// The first reason stands.
    pub fn add_reason(&self, reason: &str) {
        locked(&self.outcome).reason.get_or_insert_with(|| reason.into());
    }
}

impl Drop for Line {
    fn drop(&mut self) {
        let Outcome { status, work, texts, reason } = std::mem::take(&mut *locked(&self.outcome));
        if self.is_polled && status.is_some_and(|status| status.is_success()) {
            return;
        }
        let status = status.as_ref().map_or("closed", StatusCode::as_str);
        let seconds = self.arrival.elapsed().as_secs_f64();
        let mut line = format!("{} {status} in {seconds:.2} s", self.route);
        if let Some((model, usage @ Usage { prompt, cached, generated, .. })) = work {
            let prefill = if generated > 0 { usage.prefill_rate() } else { 0.0 };
            _ = write!(
                line,
                ", {}: {prompt} prompt tokens ({cached} cached) at {prefill:.0} tok/s, \
                 {generated} generated at {:.1} tok/s",
                model.escape_debug(),
                usage.decode_rate(),
            );
        }
        if let Some((model, texts, tokens)) = texts {
            _ = write!(line, ", {}: {texts} texts of {tokens} tokens in all", model.escape_debug());
        }
        let reason = reason.map(|it| format!(": {}", it.replace(char::is_control, " ")));
        tracing::info!(target: TARGET, "{line}{}", reason.unwrap_or_default());
    }
}

pub(crate) async fn requests(mut request: Request, next: Next) -> Response {
    let path = request.uri().path();
    let line = Arc::new(Line {
        arrival: Instant::now(),
        route: format!(
            "{} {}",
            request.method(),
            &path[..path.floor_char_boundary(MAX_PATH_BYTES)]
        ),
        is_polled: POLLED.contains(&path),
        outcome: Mutex::default(),
    });
    request.extensions_mut().insert(line.clone());
    let response = next.run(request).await;
    locked(&line.outcome).status = Some(response.status());
    response.extensions().get::<ApiError>().inspect(|error| line.add_reason(&error.reason));
    response
}
