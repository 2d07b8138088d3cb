//! Faults planted in a sound backend, which the cases must find.

use whipcrack_backend_cpu::Cpu;
use whipcrack_core::backend::{self, Executor, Filled};
use whipcrack_core::cache::Cache;
use whipcrack_core::expr::{Prim, Type};
use whipcrack_core::plan::{Kernel, Step};

use super::*;

/// The CPU, claiming two schedules, and with each step changed before it is compiled.
struct Faulty {
    cpu: Cpu,
    device: Device,
    capabilities: Capabilities,
    fault: fn(&mut Step),
}

impl Backend for Faulty {
    fn device(&self) -> &Device {
        &self.device
    }

    fn capabilities(&self) -> &Capabilities {
        &self.capabilities
    }

    fn load(
        &self,
        plans: &[Arc<Plan>],
        filled: &Filled,
    ) -> Result<Box<dyn Executor>, backend::Error> {
        let mut plans = plans.to_vec();
        plans.iter_mut().flat_map(|plan| &mut Arc::make_mut(plan).steps).for_each(self.fault);
        self.cpu.load(&plans, filled)
    }
}

fn path(name: &str, fault: fn(&mut Step)) -> Arc<dyn Backend> {
    let cpu = Cpu::new(Some(1));
    let capabilities = Capabilities { schedules: 2, ..cpu.capabilities().clone() };
    let device = Device { path: name.into(), ..cpu.device().clone() };
    Arc::new(Faulty { cpu, device, capabilities, fault })
}

/// Whether each of the cases that `filter` names fails.
fn failures(filter: &str, fault: fn(&mut Step)) -> Vec<bool> {
    let mut failures = Vec::new();
    let report = |outcome: Outcome| failures.push(outcome.verdict.is_failure());
    check(vec![path("planted", fault)], &Options::default(), &[filter.into()], report).unwrap();
    failures
}

fn scale_matmuls(step: &mut Step, factor: f32) {
    if let Kernel::Matmul(matmul) = &mut step.kernel {
        let stores = matmul.segments.iter_mut().flat_map(|segment| &mut segment.stores);
        for store in stores.filter(|store| store.value.ty() == Type::F32) {
            store.value = store.value.binary(Prim::Mul, factor);
        }
    }
}

const MATMULS: &str = "format/Q4_K matmul";

#[test]
fn a_matmul_that_is_slightly_off_fails() {
    assert_eq!(failures(MATMULS, |_| ()), [false; 3]);
    assert_eq!(failures(MATMULS, |step| scale_matmuls(step, 1.02)), [true; 3]);
}

#[test]
fn an_output_that_is_never_written_fails() {
    let fault = |step: &mut Step| {
        if let Kernel::Matmul(matmul) = &mut step.kernel {
            matmul.segments[0].width -= 1;
        }
    };
    assert_eq!(failures(MATMULS, fault), [true; 3]);
}

#[test]
fn a_schedule_that_changes_a_bit_fails() {
    const CASE: &str = "every schedule, llama";
    let fault = |step: &mut Step| scale_matmuls(step, 1.0 + step.schedule as f32 * f32::EPSILON);
    assert_eq!([failures(CASE, |_| ()), failures(CASE, fault)], [[false], [true]]);
}

#[test]
fn the_self_test_takes_the_next_path_and_remembers_why() {
    let folder = tempfile::tempdir().unwrap();
    let chosen = |paths: &[Arc<dyn Backend>]| {
        let plainer = paths[1..].iter().cloned().map(Ok);
        let backend = devices::first_sound(paths[0].clone(), plainer, &Cache::at(folder.path()));
        backend.map(|backend| backend.device().path.clone()).map_err(|error| error.to_string())
    };
    let wrong = path("matrices", |step| scale_matmuls(step, 1.1));
    assert_eq!(chosen(&[wrong.clone(), wrong.clone(), path("plain", |_| ())]).unwrap(), "plain");
    let known = ["matrices", "plain"].map(|name| path(name, |_| panic!("a case ran again")));
    assert_eq!(chosen(&known).unwrap(), "plain");
    assert!(chosen(&[wrong]).unwrap_err().contains("fails its self-test (matmul/17 columns"));
}

#[test]
fn a_self_test_that_crashed_is_not_run_again() {
    let folder = tempfile::tempdir().unwrap();
    let start = || {
        let (crashing, plain) = (path("matrices", |_| panic!("a crash")), path("plain", |_| ()));
        let backend =
            devices::first_sound(crashing, [Ok(plain)].into_iter(), &Cache::at(folder.path()));
        backend.unwrap().device().path.clone()
    };
    assert!(std::panic::catch_unwind(start).is_err());
    assert_eq!([start(), start()], ["plain"; 2]);
}
