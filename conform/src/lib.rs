//! Checks every operation, format, fusion and family, on every backend and kernel path present,
//! against the reference; and checks the promises about equal bits.
//!
//! This crate is internal, and has no stable API. Programs use `whipcrack-engine`.

#![forbid(unsafe_code)]

/// Struct update syntax, for the structs of other crates that are `non_exhaustive`.
macro_rules! with {
    ($base:expr, $($field:ident = $value:expr),*) => {{
        let mut changed = $base;
        $(changed.$field = $value;)*
        changed
    }};
}

mod attention;
mod bits;
mod case;
mod comparison;
mod delta;
mod diffusion;
mod embeddings;
mod experts;
mod families;
mod images;
mod matmuls;
mod offload;
mod operations;
#[cfg(test)]
mod planted;
#[cfg(test)]
mod random;
mod routing;
mod sampling;
mod serving;
mod split;
mod tensors;

use std::collections::BTreeSet;
use std::sync::Arc;

pub use comparison::{Comparison, compare};
use rayon::prelude::*;
pub use routing::Routing;
use whipcrack_backend_cpu::Reference;
use whipcrack_core::Error;
use whipcrack_core::backend::{Backend, Capabilities, Device, Kind};
use whipcrack_core::plan::Plan;
pub use whipcrack_models::tiny::{tiny_model, tiny_pipeline, tiny_projector};
use whipcrack_runtime::devices::{self, open_trusted};
pub use whipcrack_runtime::probes::mean_divergence;
use whipcrack_runtime::{BackendChoice, Blueprint, Model, Options, Session, probes};

use self::case::{Case, Subject};

/// Words that a filter may have for those in the cases' names.
const SYNONYMS: [(&str, &str); 3] = [("product", "matmul"), ("halves", "f16"), ("codes", "int8")];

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
    /// How far it was from what is expected. The second deviation is always absent.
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
            Self::Measured(deviation, _) => !deviation.passes(),
            Self::Broken(_) => true,
            Self::Skipped => false,
        }
    }
}

/// Runs the cases whose names contain one of the `filters`, or all if there are none, on every kernel
/// path of `choices`, or else of the options' backend. A filter that starts with `^` leaves its cases
/// out instead. It shows `report` each outcome, path by path.
pub fn run(
    options: &Options,
    choices: &[BackendChoice],
    filters: &[String],
    report: impl FnMut(Outcome),
) -> Result<(), Error> {
    let options = &sharing_cores(options);
    check(devices::paths(options, choices)?, options, filters, report)
}

/// Runs every case on the one kernel path that a session with these options takes.
pub fn run_in_use(options: &Options, report: impl FnMut(Outcome)) -> Result<(), Error> {
    check(vec![open_trusted(&sharing_cores(options))?], options, &[], report)
}

/// Runs the cases that `filters` name on a backend that the caller has opened.
pub fn run_on(
    backend: Arc<dyn Backend>,
    filters: &[String],
    report: impl FnMut(Outcome),
) -> Result<(), Error> {
    check(vec![backend], &Options::default(), filters, report)
}

/// Cases run side by side, so each takes only enough threads to have to share out its work.
fn sharing_cores(options: &Options) -> Options {
    with!(options.clone(), threads = options.threads.or(Some(2)))
}

fn check(
    paths: Vec<Arc<dyn Backend>>,
    options: &Options,
    filters: &[String],
    mut report: impl FnMut(Outcome),
) -> Result<(), Error> {
    let mut cases = cases();
    let matches = |case: &Case, filter: &String| {
        let filter = filter.strip_prefix('^').unwrap_or(filter);
        let synonym = SYNONYMS.iter().fold(filter.to_owned(), |text, (a, b)| text.replace(a, b));
        case.name.contains(filter) || case.name.contains(&synonym)
    };
    if let Some(filter) = filters.iter().find(|it| !cases.iter().any(|case| matches(case, it))) {
        return Err(Error::Invalid(format!("no case has {filter:?} in its name")));
    }
    let (unwanted, wanted): (Vec<_>, Vec<_>) = filters.iter().partition(|it| it.starts_with('^'));
    cases.retain(|case| wanted.is_empty() || wanted.iter().any(|it| matches(case, it)));
    cases.retain(|case| !unwanted.iter().any(|it| matches(case, it)));
    let mut seen = BTreeSet::new();
    for backend in paths {
        // A software GPU is slow, and its fallback paths differ from its first in a few kernels.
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
pub fn plans(
    capabilities: &Capabilities,
    model: &Model,
    options: &Options,
) -> Result<Vec<Arc<Plan>>, Error> {
    Ok(Blueprint::on(Arc::new(Reference::new()), capabilities, model, options)?.plans().to_vec())
}

/// A session on a backend that the caller has opened, perhaps with a fault.
pub fn session_on(
    backend: Arc<dyn Backend>,
    model: &Model,
    options: &Options,
) -> Result<Session, Error> {
    Session::load(Blueprint::on(backend.clone(), backend.capabilities(), model, options)?)
}

fn cases() -> Vec<Case> {
    [
        || probes::essential().into_iter().map(Case::from).collect(),
        operations::cases,
        matmuls::cases,
        experts::cases,
        attention::cases,
        delta::cases,
        families::cases,
        embeddings::cases,
        diffusion::cases,
        images::cases,
        bits::cases,
        offload::cases,
        split::cases,
        sampling::cases,
        serving::cases,
        tensors::cases,
    ]
    .into_iter()
    .flat_map(|cases| cases())
    .collect()
}
