//! The steps of one run of a test, and the same as a Chrome trace.

use anyhow::Result;
use serde::Serialize;
use serde_json::json;
use whipcrack_engine::StepTime;

use super::report::Spread;
use super::runner::Runner;
use super::suite::Test;
use crate::output::Output;

#[derive(Serialize)]
pub struct Profile {
    pub test: String,
    /// In the order that they run, each with its median time.
    pub steps: Vec<Step>,
}

#[derive(Clone, Serialize)]
pub struct Step {
    pub label: String,
    pub seconds: f64,
    pub bytes: usize,
    pub flop: usize,
}

impl Profile {
    pub fn take(runner: &mut Runner, test: Test) -> Result<Self> {
        let runs = runner.profile(test)?;
        let step = |(n, step): (usize, &StepTime)| Step {
            label: step.label.clone(),
            seconds: Spread::of(runs.iter().map(|run| run[n].time.as_secs_f64()).collect()).median,
            bytes: step.bytes,
            flop: step.operations,
        };
        Ok(Self { test: test.to_string(), steps: runs[0].iter().enumerate().map(step).collect() })
    }

    /// For each label, how many steps have it and their sum.
    pub fn by_label(&self) -> Vec<(usize, Step)> {
        let mut sums: Vec<(usize, Step)> = Vec::new();
        for step in &self.steps {
            let Some((count, sum)) = sums.iter_mut().find(|(_, sum)| sum.label == step.label)
            else {
                sums.push((1, step.clone()));
                continue;
            };
            *count += 1;
            sum.seconds += step.seconds;
            sum.bytes += step.bytes;
            sum.flop += step.flop;
        }
        sums
    }
}

/// A track for each test, with its steps end to end.
pub fn write_trace(mut file: Output, profiles: &[Profile]) -> Result<()> {
    let mut events = Vec::new();
    for (track, Profile { test, steps }) in profiles.iter().enumerate() {
        events.push(json!({
            "name": "thread_name", "ph": "M", "pid": 0, "tid": track, "args": { "name": test },
        }));
        let mut start = 0.0;
        for Step { label, seconds, bytes, flop } in steps {
            events.push(json!({
                "name": label, "ph": "X", "pid": 0, "tid": track, "ts": start, "dur": seconds * 1e6,
                "args": { "bytes": bytes, "flop": flop },
            }));
            start += seconds * 1e6;
        }
    }
    file.append(json!({ "traceEvents": events }).to_string().as_bytes());
    file.finish()
}
