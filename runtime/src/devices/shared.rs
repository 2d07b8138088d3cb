//! The executor in which the host computes a share of the weights that are in its memory.
//!
//! A run with [handovers](Handover) is cut into [stages](Plan::stages). At each, the device sends the
//! activations and starts to fetch its own share, while the host multiplies by the rest.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use whipcrack_backend_cpu::{HostShare, Task};
use whipcrack_core::backend::{Backend, Error, Executor, Filled};
use whipcrack_core::graph::Counts;
use whipcrack_core::plan::{Handover, Plan, SumOrder, TRAFFIC};
use whipcrack_core::transfer::Span;

use super::balance::Balance;

/// A wait that is shorter than this means that the device had already finished.
const NO_WAIT: Duration = Duration::from_micros(15);

/// What the options say of the host's work.
#[derive(Clone, Copy)]
pub struct HostOptions {
    /// See [`Options::threads`](crate::Options::threads).
    pub threads: Option<usize>,
    /// See [`Offload::cpu_share`](crate::Offload::cpu_share).
    pub share: Option<f32>,
}

/// [`Backend::load`], with the host at hand for any plans that have handovers.
pub fn load(
    backend: &dyn Backend,
    plans: &[Arc<Plan>],
    options: HostOptions,
    filled: &Filled,
) -> Result<Box<dyn Executor>, Error> {
    if plans.iter().all(|plan| plan.handovers.is_empty()) {
        return backend.load(plans, filled);
    }
    let mut all = plans.to_vec();
    let mut cut = |plan: &Arc<Plan>| {
        let order = |handover: &Handover| backend.matvec_order(plan, &plan.steps[handover.matvec]);
        let orders = plan.handovers.iter().map(order).collect::<Option<Vec<_>>>();
        let (orders, first_stage) = (orders.filter(|it| !it.is_empty())?, all.len());
        all.extend(plan.stages().into_iter().map(Arc::new));
        Some(Cut { plan: plan.clone(), first_stage, orders, balance: Balance::new(options.share) })
    };
    let cuts = plans.iter().map(&mut cut).collect();
    let device = Device {
        executor: backend.load(&all, filled)?,
        in_flight: 0,
        results: VecDeque::new(),
        share: 0,
    };
    let host = HostShare::new(options.threads, plans.iter().map(|plan| &**plan));
    Ok(Box::new(Shared { device, host, cuts, misses: 0 }))
}

struct Shared {
    device: Device,
    host: HostShare,
    /// For each plan that has handovers.
    cuts: Vec<Option<Cut>>,
    /// The experts' matrices that missed the cache and did not cross the bus.
    misses: u64,
}

struct Cut {
    plan: Arc<Plan>,
    /// Its stages follow each other among the device's plans.
    first_stage: usize,
    /// For each handover.
    orders: Vec<SumOrder>,
    balance: Balance,
}

struct Device {
    executor: Box<dyn Executor>,
    /// The caller's runs that it has, and the results of those before them.
    in_flight: usize,
    results: VecDeque<Vec<u32>>,
    /// What [`Handover::SHARE`] holds.
    share: usize,
}

impl Device {
    fn set_share(&mut self, share: usize) -> Result<(), Error> {
        if std::mem::replace(&mut self.share, share) + share == 0 {
            return Ok(());
        }
        let dither = fastrand::u8(..);
        self.executor.write(Handover::SHARE, 0, &[share as u32, dither.into()])
    }

    fn settle(&mut self) -> Result<(), Error> {
        while self.in_flight > 0 {
            self.in_flight -= 1;
            self.results.push_back(self.executor.wait()?);
        }
        Ok(())
    }
}

impl Cut {
    /// Runs all stages but the last. Returns how many experts' matrices the host multiplied by.
    fn run(
        &mut self,
        device: &mut Device,
        host: &mut HostShare,
        counts: Counts,
    ) -> Result<usize, Error> {
        let (Device { executor, share, .. }, plan) = (device, &*self.plan);
        let (mut ended_first, mut misses) = ([0, 0], 0);
        let stages = (self.first_stage..).step_by(2);
        for ((handover, &order), stage) in plan.handovers.iter().zip(&self.orders).zip(stages) {
            executor.submit(stage, counts)?;
            executor.submit(stage + 1, counts)?;
            let message = &executor.wait()?;
            let (sums, matrices) = match message.is_empty() {
                true => (None, 0),
                false => {
                    let pinned =
                        |id| executor.pinned(&plan[id].allocation()).expect("they are pinned");
                    host.sums(&Task {
                        plan,
                        handover,
                        order,
                        message,
                        share: *share,
                        pinned: &pinned,
                    })
                }
            };
            let done = Instant::now();
            executor.wait()?;
            if sums.is_some() || handover.slots == 0 {
                ended_first[usize::from(done.elapsed() < NO_WAIT)] += 1;
            }
            sums.map_or(Ok(()), |sums| executor.write(Handover::SUMS, 0, &sums))?;
            misses += matrices;
        }
        self.balance.weigh(ended_first[0], ended_first[1]);
        Ok(misses)
    }
}

impl Executor for Shared {
    fn write(&mut self, state: &str, offset: usize, words: &[u32]) -> Result<(), Error> {
        self.device.executor.write(state, offset, words)
    }

    fn read(&mut self, state: &str, offset: usize, words: &mut [u32]) -> Result<(), Error> {
        self.device.executor.read(state, offset, words)?;
        // The second 64-bit count is of misses, and the device leaves out those that the host took.
        if let (TRAFFIC, 0, [_, _, low, high, ..]) = (state, offset, words) {
            let misses = (u64::from(*high) << 32 | u64::from(*low)) + self.misses;
            (*low, *high) = (misses as u32, (misses >> 32) as u32);
        }
        Ok(())
    }

    fn write_all(&mut self, spans: Vec<Span<&[u32]>>) -> Result<(), Error> {
        self.device.executor.write_all(spans)
    }

    fn read_all(&mut self, spans: Vec<Span<&mut [u32]>>) -> Result<(), Error> {
        self.device.executor.read_all(spans)
    }

    fn submit(&mut self, mut plan: usize, counts: Counts) -> Result<(), Error> {
        let (device, mut trial) = (&mut self.device, None);
        if let Some(cut) = &mut self.cuts[plan] {
            let turn = cut.balance.turn();
            if turn.is_trial || turn.share > 0 {
                device.settle()?;
            }
            let start = Instant::now();
            device.set_share(turn.share)?;
            if turn.share > 0 {
                self.misses += cut.run(device, &mut self.host, counts)? as u64;
                plan = cut.first_stage + 2 * cut.orders.len();
            }
            trial = turn.is_trial.then_some((&mut cut.balance, turn, start));
        }
        device.executor.submit(plan, counts)?;
        device.in_flight += 1;
        if let Some((balance, turn, start)) = trial {
            device.settle()?;
            balance.record(turn, start.elapsed());
        }
        Ok(())
    }

    fn wait(&mut self) -> Result<Vec<u32>, Error> {
        self.device.results.pop_front().map(Ok).unwrap_or_else(|| {
            self.device.in_flight -= 1;
            self.device.executor.wait()
        })
    }

    fn profile(&mut self, plan: usize, counts: Counts) -> Result<Vec<Duration>, Error> {
        self.device.set_share(0)?;
        self.device.executor.profile(plan, counts)
    }
}
