//! One load of a model under some choice of schedules, and what it showed.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::blueprint::shape;
use crate::{Blueprint, Error, Role, Sampling, Sequence, Session};

/// Timed runs of each plan, after some that wake the device.
const RUNS: usize = 12;
const WARM_UP: usize = 3;
/// A prime, which spreads the tokens of a trial's text over the vocabulary.
const TOKEN_STRIDE: usize = 7919;

pub(super) struct Trial {
    /// For each plan, the time that all steps of a shape took between them.
    pub plans: Vec<BTreeMap<String, Times>>,
    /// The bits of the logits that each plan gave.
    pub logits: Vec<u32>,
}

/// Seconds, for each run.
#[derive(Clone, Debug)]
pub(super) struct Times(pub Vec<f64>);

impl Trial {
    /// Runs each plan as full as the sequences can make it, with `depth` tokens in each of them.
    pub fn run(blueprint: Blueprint, sequences: usize, depth: usize) -> Result<Self, Error> {
        let batches =
            Vec::from_iter(blueprint.step_plans().iter().map(|p| (p.role, p.capacity.tokens)));
        let (mut session, chunk) = (Session::load(blueprint)?, batches[0].1);
        let mut trial = Self { plans: Vec::new(), logits: Vec::new() };
        let vocabulary = session.blueprint().vocabulary;
        let text = |first: usize, len: usize| {
            Vec::from_iter((first..first + len).map(|at| (at * TOKEN_STRIDE % vocabulary) as u32))
        };
        let mut all: Vec<Sequence> = Vec::new();
        for n in 0..sequences {
            all.push(session.admit(room(depth, chunk), Sampling::GREEDY)?);
            session.prefill(&all[n], &text(n, depth + 1))?;
        }
        for &(role, rows) in &batches {
            let batch = Vec::from_iter(all.iter().take(rows));
            if role == Role::Decode {
                session.decode(&Vec::from_iter(batch.iter().map(|&sequence| (sequence, 0))))?;
                trial.logits.extend(session.logits()?.into_iter().map(f32::to_bits));
            }
            let runs = (0..WARM_UP + RUNS).map(|_| session.time_steps(&batch, role, rows));
            let runs = runs.collect::<Result<Vec<_>, _>>()?;
            let (plan, mut shapes) = (&runs[0].plan, BTreeMap::new());
            let steps = plan.steps.iter().enumerate();
            for (index, step) in steps.filter(|(_, step)| step.rows.len(runs[0].counts) > 0) {
                let Times(sums) = shapes.entry(shape(plan, step)).or_insert(Times(vec![0.0; RUNS]));
                for (sum, run) in sums.iter_mut().zip(&runs[WARM_UP..]) {
                    *sum += run.times.get(index).map_or(0.0, Duration::as_secs_f64);
                }
            }
            trial.plans.push(shapes);
        }
        // These come last, so that all timing is at one depth.
        for (_, rows) in batches.into_iter().filter(|&(role, _)| role == Role::Prompt) {
            session.prefill(&all[0], &text(0, rows))?;
            trial.logits.extend(session.logits()?.into_iter().map(f32::to_bits));
        }
        Ok(trial)
    }

    /// The times of a plan's whole runs.
    pub fn total(&self, plan: usize) -> Times {
        Times((0..RUNS).map(|run| self.plans[plan].values().map(|t| t.0[run]).sum()).collect())
    }
}

/// The positions that a trial's sequence needs: its depth, a token for each plan, and two chunks.
pub(super) fn room(depth: usize, chunk: usize) -> usize {
    depth.saturating_add(usize::BITS as usize).saturating_add(chunk.saturating_mul(2))
}

impl Times {
    /// The n-th quartile.
    pub fn quartile(&self, n: usize) -> f64 {
        let mut sorted = self.0.clone();
        sorted.sort_by(f64::total_cmp);
        sorted[((sorted.len() - 1) * n + 2) / 4]
    }

    pub fn median(&self) -> f64 {
        self.quartile(2)
    }
}
