//! Checks every operation, format, fusion and family, on every backend and kernel path present,
//! against the reference; and checks the promises about equal bits.

mod attention;
mod bits;
mod families;
mod graphs;
mod operations;
mod products;
mod sampling;
mod tiny;

use std::sync::Arc;

use rayon::prelude::*;
pub use tiny::tiny_model;
use whipcrack_backend_cpu::Reference;
use whipcrack_core::backend::{Backend, Capabilities, Device};
use whipcrack_core::plan::Plan;

use crate::{Blueprint, Error, Model, Options, backends};

/// One case's result on one kernel path.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Outcome {
    /// The case, as `group/name`.
    pub case: String,
    /// The device and the kernel path.
    pub device: Device,
    /// What was measured, or why the case could not run.
    pub result: Result<Deviation, String>,
}

/// How far a result was from the expected one.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Deviation {
    /// The name of the measure.
    pub measure: &'static str,
    /// Its value.
    pub value: f64,
    /// The most that passes.
    pub limit: f64,
}

impl Outcome {
    /// Whether the case ran and was within its limit.
    pub fn passed(&self) -> bool {
        self.result.as_ref().is_ok_and(|deviation| deviation.value <= deviation.limit)
    }
}

/// Runs the cases whose names contain `filter` on every path that the options allow, and shows
/// `report` each outcome, path by path.
pub fn run(options: &Options, filter: &str, mut report: impl FnMut(Outcome)) -> Result<(), Error> {
    let cases: Vec<Case> = cases().into_iter().filter(|case| case.name.contains(filter)).collect();
    if cases.is_empty() {
        return Err(Error::Invalid(format!("no case has {filter:?} in its name")));
    }
    for backend in backends::paths(options)? {
        let subject = Subject { backend, disabled: options.disabled.clone() };
        let outcome = |case: &Case| Outcome {
            case: case.name.clone(),
            device: subject.backend.device().clone(),
            result: (case.check)(&subject).map_err(|error| error.to_string()),
        };
        cases.par_iter().map(outcome).collect::<Vec<_>>().into_iter().for_each(&mut report);
    }
    Ok(())
}

/// The plans that a device of these capabilities would run, so that its kernels can be checked
/// where there is no such device.
pub fn plans(
    capabilities: &Capabilities,
    model: &Model,
    options: &Options,
) -> Result<Vec<Arc<Plan>>, Error> {
    Ok(Blueprint::on(Arc::new(Reference::new()), capabilities, model, options)?.plans)
}

fn cases() -> Vec<Case> {
    [
        operations::cases,
        products::cases,
        attention::cases,
        families::cases,
        bits::cases,
        sampling::cases,
    ]
    .into_iter()
    .flat_map(|cases| cases())
    .collect()
}

/// The backend under test, and the passes to leave out.
struct Subject {
    backend: Arc<dyn Backend>,
    disabled: Vec<String>,
}

type Check = dyn Fn(&Subject) -> Result<Deviation, Error> + Send + Sync;

struct Case {
    name: String,
    check: Box<Check>,
}

impl Case {
    fn new(
        name: impl Into<String>,
        check: impl Fn(&Subject) -> Result<Deviation, Error> + Send + Sync + 'static,
    ) -> Self {
        Self { name: name.into(), check: Box::new(check) }
    }
}

/// The mean Kullback-Leibler divergence of the rows of `actual` from those of `expected`, which are
/// logits over a vocabulary of this size.
pub fn mean_divergence(expected: &[f32], actual: &[f32], vocabulary: usize) -> f64 {
    let log_softmax = |row: &[f32]| -> Vec<f64> {
        let top = f64::from(row.iter().copied().fold(f32::MIN, f32::max));
        let total = top + row.iter().map(|&x| (f64::from(x) - top).exp()).sum::<f64>().ln();
        row.iter().map(|&x| f64::from(x) - total).collect()
    };
    assert_eq!(expected.len(), actual.len());
    let rows = expected.chunks(vocabulary).zip(actual.chunks(vocabulary));
    let divergence = |(p, q): (&[f32], &[f32])| -> f64 {
        log_softmax(p).into_iter().zip(log_softmax(q)).map(|(p, q)| p.exp() * (p - q)).sum()
    };
    rows.map(divergence).sum::<f64>() / (expected.len() / vocabulary) as f64
}

/// Values of mean zero and deviation `scale`.
fn noise(rng: &mut fastrand::Rng, len: usize, scale: f32) -> Vec<f32> {
    (0..len).map(|_| (rng.f32() + rng.f32() + rng.f32() - 1.5) * 2.0 * scale).collect()
}
