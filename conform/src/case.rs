//! What a case is, and how its results are judged.

use std::sync::Arc;

use whipcrack_backend_cpu::Reference;
use whipcrack_core::Error;
use whipcrack_core::backend::{Backend, Kind};
use whipcrack_runtime::probes::{Batch, Harness, Outputs, Probe, relative_error};

use super::{Deviation, Verdict};

/// The backend under test, and the passes to leave out.
pub(super) struct Subject {
    pub backend: Arc<dyn Backend>,
    pub disabled: Vec<String>,
    /// Whether it runs the [lengthy](Case::lengthy) cases too.
    pub thorough: bool,
}

impl Subject {
    pub fn new(backend: impl Backend + 'static) -> Self {
        Self { backend: Arc::new(backend), disabled: Vec::new(), thorough: true }
    }

    pub fn is_reference(&self) -> bool {
        self.backend.device().backend == "reference"
    }

    /// Whether it is anything but a software GPU, on which whole models are slow to compile.
    pub fn is_hardware(&self) -> bool {
        self.backend.device().kind != Kind::Software
    }

    pub fn is_gpu(&self) -> bool {
        self.backend.device().kind > Kind::Processor
    }
}

/// How far a part may be from the reference's.
#[derive(Clone, Copy)]
pub(super) struct Tolerance {
    pub measure: &'static str,
    pub distance: fn(&[f32], &[f32]) -> f64,
    pub limit: f64,
}

impl Tolerance {
    pub fn relative(limit: f64) -> Self {
        Self { measure: "relative error", distance: relative_error, limit }
    }

    /// The distance of the worst part.
    fn deviation(self, expected: &Outputs, actual: &Outputs) -> Deviation {
        let distances = expected.iter().zip(actual).map(|(a, b)| (self.distance)(a, b));
        let value = distances.fold(0.0, f64::max);
        Deviation { measure: self.measure, value, limit: self.limit }
    }
}

type Run<T> = Box<dyn Fn(&Subject) -> Result<T, Error> + Send>;

pub(super) struct Case {
    pub name: String,
    check: Check,
    needs: fn(&Subject) -> bool,
}

enum Check {
    Alone(Run<Deviation>),
    Compared {
        run: Run<Outputs>,
        tolerance: Tolerance,
        /// The reference's outputs, once a path has needed them.
        expected: Option<Outputs>,
    },
}

impl Case {
    /// A case that judges a backend by itself.
    pub fn new(
        name: impl Into<String>,
        check: impl Fn(&Subject) -> Result<Deviation, Error> + Send + 'static,
    ) -> Self {
        Self { name: name.into(), check: Check::Alone(Box::new(check)), needs: |_| true }
    }

    /// A case whose outputs must be near the reference's.
    pub fn compared(
        name: String,
        tolerance: Tolerance,
        run: impl Fn(&Subject) -> Result<Outputs, Error> + Send + 'static,
    ) -> Self {
        let check = Check::Compared { run: Box::new(run), tolerance, expected: None };
        Self { name, check, needs: |_| true }
    }

    /// The case, skipped on backends that `needs` refuses.
    pub fn only(self, needs: fn(&Subject) -> bool) -> Self {
        Self { needs, ..self }
    }

    /// The case, left out where it would take long to show little that other cases do not.
    pub fn lengthy(self) -> Self {
        self.only(|subject| subject.thorough)
    }

    pub fn judge(&mut self, subject: &Subject) -> Verdict {
        if !(self.needs)(subject) {
            return Verdict::Skipped;
        }
        self.measure(subject).unwrap_or_else(|error| Verdict::Broken(error.to_string()))
    }

    fn measure(&mut self, subject: &Subject) -> Result<Verdict, Error> {
        let deviation = match &mut self.check {
            Check::Alone(check) => check(subject)?,
            Check::Compared { run, tolerance, expected } => {
                let expected = match expected {
                    Some(expected) => expected,
                    None => expected.insert(run(&Subject::new(Reference::new()))?),
                };
                tolerance.deviation(expected, &run(subject)?)
            }
        };
        Ok(Verdict::Measured(deviation, None))
    }
}

impl From<Probe> for Case {
    fn from(probe: Probe) -> Self {
        let tolerance = Tolerance::relative(probe.limit);
        Self::compared(probe.name.clone(), tolerance, move |subject| {
            probe.run(&*subject.backend, &subject.disabled)
        })
    }
}

/// Makes cases of [probes](Probe).
pub(super) trait Cases {
    fn case(self, name: &str, limit: f64, build: impl Fn(&Harness) + Send + Sync + 'static)
    -> Case;
}

impl Cases for Batch {
    fn case(
        self,
        name: &str,
        limit: f64,
        build: impl Fn(&Harness) + Send + Sync + 'static,
    ) -> Case {
        Probe::new(name, self, limit, build).into()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering};

    use whipcrack_backend_cpu::Cpu;

    use super::*;

    #[test]
    fn the_reference_and_each_path_run_once() {
        static RUNS: AtomicUsize = AtomicUsize::new(0);
        // The reference, then a path that is wrong, and two that are not.
        const RESULTS: [f32; 4] = [0.0, 3.0, 1.0, -0.5];
        let distance = |a: &[f32], b: &[f32]| f64::from(a[0] - b[0]).abs();
        let tolerance = Tolerance { measure: "distance", distance, limit: 1.0 };
        let mut case = Case::compared(String::new(), tolerance, |_| {
            Ok(vec![vec![RESULTS[RUNS.fetch_add(1, Ordering::Relaxed)]]])
        });
        let subject = Subject::new(Cpu::new(Some(1)));
        let found = [(); 3].map(|()| match case.judge(&subject) {
            Verdict::Measured(deviation, _) => (deviation.value, deviation.passes()),
            other => panic!("{other:?}"),
        });
        assert_eq!(found, [(3.0, false), (1.0, true), (0.5, true)]);
    }
}
