//! Timing a plan that is run over and over.

use std::time::Instant;

use whipcrack_core::backend::{Executor, IN_FLIGHT};
use whipcrack_core::graph::Counts;

use crate::Error;

/// Runs are timed in bursts, which stop early on a slow device.
const BURSTS: usize = 5;
const BURST_RUNS: usize = 32;
const BURST_SECONDS: f64 = 0.02;

/// The best rate of the first plan in several bursts.
pub(super) fn runs_per_second(executor: &mut dyn Executor, counts: Counts) -> Result<f64, Error> {
    let mut best: f64 = 0.0;
    for _ in 0..BURSTS {
        let (start, mut runs) = (Instant::now(), IN_FLIGHT);
        (0..IN_FLIGHT).try_for_each(|_| executor.submit(0, counts))?;
        while runs < BURST_RUNS && start.elapsed().as_secs_f64() < BURST_SECONDS {
            executor.wait()?;
            executor.submit(0, counts)?;
            runs += 1;
        }
        (0..IN_FLIGHT).try_for_each(|_| executor.wait().map(drop))?;
        best = best.max(runs as f64 / start.elapsed().as_secs_f64());
    }
    Ok(best)
}
