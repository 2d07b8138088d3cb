//! Checks every operation, format, fusion and family, on every backend and kernel path present,
//! against the reference and each other; and checks the promises about equal bits.

mod attention;
mod bits;
mod case;
mod comparison;
mod families;
mod graphs;
mod measures;
mod operations;
#[cfg(test)]
mod planted;
mod products;
#[cfg(test)]
mod random;
mod sampling;
mod self_test;
mod serving;
mod tensors;
mod tiny;

use std::collections::BTreeSet;
use std::sync::Arc;

pub use comparison::{Comparison, compare};
#[doc(hidden)]
pub use measures::mean_divergence;
use rayon::prelude::*;
pub(crate) use self_test::{SELF_TEST, open_trusted};
#[doc(hidden)]
pub use tiny::tiny_model;
use whipcrack_backend_cpu::Reference;
use whipcrack_core::backend::{Backend, Capabilities, Device, Kind};
use whipcrack_core::plan::Plan;

use self::case::{Case, Subject};
use crate::{BackendChoice, Blueprint, Error, Model, Options, Session, backends};

/// One case's result on one kernel path.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Outcome {
    /// The case, as `group/name`.
    pub case: String,
    /// The device and the kernel path.
    pub device: Device,
    /// What was found.
    pub verdict: Verdict,
}

/// What became of a case.
#[derive(Clone, Debug)]
pub enum Verdict {
    /// How far it was from what is expected, and from the first path that passed, if any has.
    Measured(Deviation, Option<Deviation>),
    /// Why it gave no result.
    Broken(String),
    /// It is not run on this path.
    Skipped,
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

impl Deviation {
    fn passes(&self) -> bool {
        self.value <= self.limit
    }
}

impl Verdict {
    /// Whether the case broke or went over a limit.
    pub fn is_failure(&self) -> bool {
        match self {
            Self::Measured(own, mutual) => !(own.passes() && mutual.iter().all(Deviation::passes)),
            Self::Broken(_) => true,
            Self::Skipped => false,
        }
    }
}

/// Runs the cases whose names contain one of the `filters`, or all if there are none, on every kernel
/// path of `choices`, or else of the options' backend. It shows `report` each outcome, path by path.
pub fn run(
    options: &Options,
    choices: &[BackendChoice],
    filters: &[String],
    report: impl FnMut(Outcome),
) -> Result<(), Error> {
    let options = &sharing_cores(options);
    check(backends::paths(options, choices)?, options, filters, report)
}

/// Runs every case on the one kernel path that a session with these options takes.
pub fn run_in_use(options: &Options, report: impl FnMut(Outcome)) -> Result<(), Error> {
    check(vec![open_trusted(&sharing_cores(options))?], options, &[], report)
}

/// Cases run side by side, so each takes only enough threads to have to share out its work.
fn sharing_cores(options: &Options) -> Options {
    Options { threads: options.threads.or(Some(2)), ..options.clone() }
}

fn check(
    paths: Vec<Arc<dyn Backend>>,
    options: &Options,
    filters: &[String],
    mut report: impl FnMut(Outcome),
) -> Result<(), Error> {
    let mut cases = cases();
    if let Some(filter) =
        filters.iter().find(|&filter| !cases.iter().any(|case| case.name.contains(filter)))
    {
        return Err(Error::Invalid(format!("no case has {filter:?} in its name")));
    }
    cases.retain(|case| {
        filters.is_empty() || filters.iter().any(|filter| case.name.contains(filter))
    });
    let mut seen = BTreeSet::new();
    for backend in paths {
        // A software GPU is slow, and its lesser paths differ from its first in a few kernels.
        let Device { kind, uuid, .. } = *backend.device();
        let thorough = seen.insert(uuid) || kind != Kind::Software;
        let subject = Subject { backend, disabled: options.disabled.clone(), thorough };
        let outcome = |case: &mut Case| Outcome {
            case: case.name.clone(),
            device: subject.backend.device().clone(),
            verdict: case.judge(&subject),
        };
        cases.par_iter_mut().map(outcome).collect::<Vec<_>>().into_iter().for_each(&mut report);
    }
    Ok(())
}

/// The plans that a device of these capabilities would run, so that its kernels can be checked
/// where there is no such device.
#[doc(hidden)]
pub fn plans(
    capabilities: &Capabilities,
    model: &Model,
    options: &Options,
) -> Result<Vec<Arc<Plan>>, Error> {
    Ok(Blueprint::on(Arc::new(Reference::new()), capabilities, model, options)?.plans)
}

/// A session on a backend that the caller has opened, perhaps with a fault.
#[doc(hidden)]
pub fn session_on(
    backend: Arc<dyn Backend>,
    model: &Model,
    options: &Options,
) -> Result<Session, Error> {
    Session::load(Blueprint::on(backend.clone(), backend.capabilities(), model, options)?)
}

fn cases() -> Vec<Case> {
    [
        operations::cases,
        products::cases,
        attention::cases,
        families::cases,
        bits::cases,
        sampling::cases,
        serving::cases,
        tensors::cases,
    ]
    .into_iter()
    .flat_map(|cases| cases())
    .collect()
}

/// Values of mean zero and deviation `scale`.
fn noise(rng: &mut fastrand::Rng, len: usize, scale: f32) -> Vec<f32> {
    (0..len).map(|_| (rng.f32() + rng.f32() + rng.f32() - 1.5) * 2.0 * scale).collect()
}
