//! Plans, made ready to launch: their memory filled and their steps compiled.

use std::sync::Arc;

use rayon::prelude::*;
use whipcrack_core::backend::{Error, Filled};
use whipcrack_core::expr::BufferId;
use whipcrack_core::graph::Counts;
use whipcrack_core::plan::{Home, MAX_WORKGROUPS, Plan};
use whipcrack_lowering::Grid;

use crate::arch::Arch;
use crate::driver::{Address, Context, Event, Function, Stream};
use crate::memory::{Allocations, COUNTERS, Places, WORKSPACE, allocate};
use crate::mlir;
use crate::schedule::{self, Launch, Signature};

pub(crate) struct Program {
    /// Prefetches run in a stream of their own, from one barrier to the next.
    side: (Stream, Event),
    pub plans: Vec<Arc<Plan>>,
    pub memory: Allocations,
    /// By plan, in order.
    calls: Vec<Vec<Call>>,
    functions: Vec<Function>,
}

struct Call {
    step: usize,
    function: usize,
    grid: Grid,
    /// Whether it may start before the kernel before it has ended.
    overlaps: bool,
    /// The entry point's arguments after the row count and the clock.
    arguments: Vec<Address>,
}

/// The bytes of workspace and of counters that are enough for any step.
pub(crate) fn workspace_bytes(plans: &[Arc<Plan>], launches: &[Vec<Launch>]) -> [usize; 2] {
    let steps = plans.iter().zip(launches).flat_map(|(plan, launches)| {
        let rows = |launch: &Launch| plan.steps[launch.step].rows.len(plan.capacity);
        launches.iter().map(move |launch| (rows(launch), &launch.signature.schedule))
    });
    steps.fold([0, 0], |[workspace, counters], (rows, schedule)| {
        [
            workspace.max(rows * schedule.workspace.bytes_per_row),
            counters.max(rows * schedule.workspace.counters_per_row * size_of::<u32>()),
        ]
    })
}

impl Program {
    pub fn load(
        context: &Arc<Context>,
        arch: Arch,
        overlaps: bool,
        plans: &[Arc<Plan>],
        filled: &Filled,
    ) -> Result<Self, Error> {
        let launches: Vec<Vec<Launch>> =
            plans.par_iter().map(|plan| schedule::launches(plan, arch)).collect();
        let (signatures, numbers) = schedule::distinct(launches.iter().flatten());
        let compile = |signature: &&Signature| {
            let sizes =
                [signature.schedule.threads, signature.schedule.shared_bytes].map(|n| n as u32);
            Function::load(context, mlir::ptx(signature)?, mlir::entry_name(signature), sizes)
        };
        let (functions, memory) = rayon::join(
            || signatures.par_iter().map(compile).collect::<Result<Vec<Function>, Error>>(),
            || allocate(context, plans, workspace_bytes(plans, &launches), filled),
        );
        let (functions, memory) = (functions?, memory?);

        let mut numbers = numbers.into_iter();
        let mut calls: Vec<Vec<Call>> = Vec::new();
        for (plan, launches) in plans.iter().zip(&launches) {
            let steps = launches.iter().zip(&mut numbers).map(|(launch, function)| {
                let rows = plan.steps[launch.step].rows.len(plan.capacity);
                if launch.grid.groups(rows)[1..].iter().any(|&blocks| blocks > MAX_WORKGROUPS) {
                    return Err(Error::Unavailable(format!(
                        "a step of {rows} rows is more than the device can launch; use a smaller chunk (-ub)"
                    )));
                }
                let arguments = arguments(plan, launch, &memory.places);
                // A matmul may read its weights before it waits. One that reads a cache of experts
                // must first learn its expert, and so does not.
                let step = &plan.steps[launch.step];
                let is_fresh = |id: &BufferId| matches!(plan[*id].home, Home::Staged(..) | Home::Tiles(..));
                let overlaps = overlaps && !step.kernel.operands().iter().any(is_fresh);
                Ok(Call { step: launch.step, function, grid: launch.grid, overlaps, arguments })
            });
            calls.push(steps.collect::<Result<_, Error>>()?);
        }
        let side = (Stream::new(context)?, Event::new(context)?);
        Ok(Self { side, plans: plans.to_vec(), memory, calls, functions })
    }

    /// Puts one run in the stream. With a clock, each step leaves there the time at which it ends.
    pub fn launch(
        &self,
        stream: &Stream,
        plan: usize,
        counts: Counts,
        clock: Option<Address>,
    ) -> Result<(), Error> {
        // Steps read early what earlier runs wrote, so a run's first launch overlaps nothing. Nor
        // does one that follows an event.
        let (mut follows_kernel, mut is_forked, (side, event)) = (false, false, &self.side);
        for calls in self.calls[plan].chunk_by(|a, b| a.step == b.step) {
            let step = &self.plans[plan].steps[calls[0].step];
            let rows = step.rows.len(counts);
            if step.barrier && std::mem::take(&mut is_forked) {
                stream.wait_for(side, event)?;
                follows_kernel = false;
            }
            if step.is_prefetch() {
                side.wait_for(stream, event)?;
                (follows_kernel, is_forked) = (false, true);
            }
            for call in calls.iter().filter(|_| rows > 0) {
                let arguments = [
                    &[rows as u64, clock.map_or(0, |clock| clock + 8 * call.step as Address)],
                    &call.arguments[..],
                ]
                .concat();
                let blocks = call.grid.groups(rows).map(|blocks| blocks as u32);
                let (function, overlaps) =
                    (&self.functions[call.function], follows_kernel && call.overlaps);
                let queue = if step.is_prefetch() { side } else { stream };
                // SAFETY: these are the parameters that `mlir::entry` gives every kernel.
                unsafe { queue.launch(function, blocks, &arguments, overlaps) }?;
                follows_kernel = !step.is_prefetch();
            }
        }
        Ok(())
    }
}

fn arguments(plan: &Plan, launch: &Launch, places: &Places) -> Vec<Address> {
    let address =
        |&(id, start): &(BufferId, usize)| places[&plan[id].allocation()].0 + start as Address;
    let workspace = [WORKSPACE, COUNTERS].map(|key| places[&key].0);
    workspace.into_iter().chain(launch.buffers.iter().map(address)).collect()
}
