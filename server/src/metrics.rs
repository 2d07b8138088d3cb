//! `/metrics`, in Prometheus's text format.

use std::fmt::Write;
use std::sync::Mutex;
use std::time::Duration;

use axum::extract::State as Shared;
use axum::http::header;
use axum::response::IntoResponse;
use whipcrack_engine::Statistics;

use crate::server::{State, locked};

type Reading = (&'static str, fn(&Statistics) -> u64, &'static str);

const GAUGES: [Reading; 2] = [
    ("requests_running", |it| it.running as u64, "Requests that are running"),
    ("requests_waiting", |it| it.waiting as u64, "Requests that are waiting"),
];

const COUNTERS: [Reading; 12] = [
    ("requests_total", |it| it.requests, "Requests that were queued"),
    ("prompt_tokens_total", |it| it.prefilled, "Prompt tokens that were computed"),
    ("cached_tokens_total", |it| it.cached, "Prompt tokens that were found in the cache"),
    ("encoded_images_total", |it| it.images, "Images that were encoded"),
    ("generated_tokens_total", |it| it.generated, "Tokens that were generated"),
    ("decode_steps_total", |it| it.steps, "Decode steps, each for all running requests"),
    ("draft_tokens_total", |it| it.drafted, "Draft tokens that were proposed"),
    ("accepted_draft_tokens_total", |it| it.accepted, "Draft tokens that were accepted"),
    (
        "preemptions_total",
        |it| it.preemptions,
        "Times that a request was preempted for lack of KV cache",
    ),
    (
        "expert_lookups_total",
        |it| it.traffic.lookups,
        "Matrices of experts in host memory that steps chose",
    ),
    ("expert_misses_total", |it| it.traffic.misses, "Those that were not cached on the device"),
    ("bus_bytes_total", |it| it.traffic.bytes, "Bytes of weights that were read from host memory"),
];

/// The upper bounds of a histogram's buckets, in seconds.
const BOUNDS: [f64; 13] =
    [0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 120.0];

#[derive(Default)]
pub(crate) struct Metrics {
    pub queue_time: Histogram,
    pub first_token_time: Histogram,
    /// The counts of the models that have been unloaded.
    retired: Mutex<[u64; COUNTERS.len()]>,
}

/// The times up to each bound, all of them, and their sum.
#[derive(Default)]
pub(crate) struct Histogram(Mutex<([u64; BOUNDS.len()], u64, f64)>);

impl Metrics {
    pub fn retire(&self, statistics: Statistics) {
        let mut retired = locked(&self.retired);
        retired.iter_mut().zip(COUNTERS).for_each(|(sum, (_, read, _))| *sum += read(&statistics));
    }
}

impl Histogram {
    pub fn observe(&self, time: Duration) {
        let ((buckets, count, sum), seconds) = (&mut *locked(&self.0), time.as_secs_f64());
        buckets.iter_mut().zip(BOUNDS).for_each(|(n, bound)| *n += u64::from(seconds <= bound));
        (*count, *sum) = (*count + 1, *sum + seconds);
    }

    fn write(&self, text: &mut String, name: &str, help: &str) {
        let (buckets, count, sum) = *locked(&self.0);
        describe(text, name, "histogram", help);
        let bounds = BOUNDS.map(|bound| bound.to_string()).into_iter().chain(["+Inf".into()]);
        for (bound, count) in bounds.zip(buckets.into_iter().chain([count])) {
            _ = writeln!(text, "whipcrack_{name}_bucket{{le=\"{bound}\"}} {count}");
        }
        _ = writeln!(text, "whipcrack_{name}_sum {sum}\nwhipcrack_{name}_count {count}");
    }
}

fn describe(text: &mut String, name: &str, kind: &str, help: &str) {
    _ = writeln!(text, "# HELP whipcrack_{name} {help}.\n# TYPE whipcrack_{name} {kind}");
}

pub(crate) async fn metrics(Shared(server): State) -> impl IntoResponse {
    let live =
        Vec::from_iter(server.residents.all().iter().map(|it| it.worker.snapshot().statistics));
    let Metrics { queue_time, first_token_time, retired } = &server.metrics;
    let gauges = GAUGES.map(|reading| (reading, "gauge", 0));
    let counters = COUNTERS.into_iter().zip(*locked(retired)).map(|(it, sum)| (it, "counter", sum));
    let mut text = String::new();
    for ((name, read, help), kind, retired) in gauges.into_iter().chain(counters) {
        describe(&mut text, name, kind, help);
        _ = writeln!(text, "whipcrack_{name} {}", retired + live.iter().map(read).sum::<u64>());
    }
    queue_time.write(&mut text, "queue_seconds", "From a request's arrival to its turn");
    first_token_time.write(&mut text, "first_token_seconds", "From its arrival to its first token");
    ([(header::CONTENT_TYPE, "text/plain; version=0.0.4")], text)
}
