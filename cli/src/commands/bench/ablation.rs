//! What each optimization is worth: the same tests again without it.

use std::time::Instant;

use anyhow::{Result, ensure};
use serde::Serialize;
use whipcrack_engine::{Role, measure};

use super::report::Speed;
use super::runner::{Runner, Workload};

/// No switch turns this off, as kernels are compiled for a plan that stays. What it saves is
/// reckoned from the time that planning takes.
pub const PLAN_CACHE: &str = "plan-cache";

#[derive(Serialize)]
pub struct Ablation {
    pub without: String,
    pub load: Option<f64>,
    /// For each test, its median over the median with nothing left out.
    pub relative_speeds: Vec<f64>,
    /// Why the model does not run this way.
    pub error: Option<String>,
}

pub fn check(name: &str) -> Result<()> {
    ensure!(
        name == PLAN_CACHE || whipcrack_engine::switches().iter().any(|&(known, _)| known == name),
        "cannot ablate `{name}`; name {PLAN_CACHE}, or any that `whip devices --switches` lists"
    );
    Ok(())
}

/// Leaves out each of the names in turn, or with none, all that can matter on the device.
pub fn run(runner: Runner, names: &[String], speeds: &[Speed]) -> Result<Vec<Ablation>> {
    let (workload, mut names) = (runner.workload, Vec::from_iter(names.iter().map(String::as_str)));
    if names.is_empty() {
        names = [measure::switches(runner.blueprint()), vec![PLAN_CACHE]].concat();
        names.retain(|name| workload.options.disabled.iter().all(|off| off != name));
    }
    let replanned = names.contains(&PLAN_CACHE).then(|| replanning(&runner, speeds)).transpose()?;
    drop(runner);
    let switched = names.into_iter().filter(|&name| name != PLAN_CACHE).map(|name| {
        let mut ablation = Ablation::new(name);
        ablation.error = ablation.measure(workload, speeds).err().map(|error| error.to_string());
        eprintln!("without {name}: {:.2?}", ablation.relative_speeds);
        ablation
    });
    Ok(switched.chain(replanned).collect())
}

fn replanning(runner: &Runner, speeds: &[Speed]) -> Result<Ablation> {
    let (options, mut ablation) = (&runner.workload.options, Ablation::new(PLAN_CACHE));
    for Speed { test, tokens_per_second, .. } in speeds {
        let rows = if test.role == Role::Prompt { test.tokens } else { test.sequences };
        let each = measure::planning_time(runner.blueprint(), options, test.role, rows)?;
        let runs = test.tokens.div_ceil(if test.role == Role::Prompt { options.chunk } else { 1 });
        let seconds = (test.tokens * test.sequences) as f64 / tokens_per_second.median;
        ablation.relative_speeds.push(seconds / (seconds + runs as f64 * each.as_secs_f64()));
    }
    Ok(ablation)
}

impl Ablation {
    fn new(without: &str) -> Self {
        Self { without: without.into(), load: None, relative_speeds: Vec::new(), error: None }
    }

    fn measure(&mut self, workload: &Workload, speeds: &[Speed]) -> Result<()> {
        let (mut workload, start) = (workload.clone(), Instant::now());
        workload.options.disabled.push(self.without.clone());
        let mut runner = Runner::load(&workload)?;
        self.load = Some(start.elapsed().as_secs_f64());
        for speed in speeds {
            let rate = runner.rate(speed.test)?;
            self.relative_speeds.push(rate.median / speed.tokens_per_second.median);
        }
        Ok(())
    }
}
