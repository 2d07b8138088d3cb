//! Plans, made ready to record: their memory filled, their steps compiled and bound.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use ash::vk;
use rayon::prelude::*;
use whipcrack_core::backend::{Error, Filled};
use whipcrack_core::graph::Counts;
use whipcrack_core::plan::{Allocation, Home, Memory, Plan};
use whipcrack_shaders::{Binding, Grid, Launch, Target};

use crate::buffer::{Buffer, MemoryLocation};
use crate::commands::{Clock, Recorder};
use crate::gpu::Gpu;
use crate::pipeline::{Descriptors, Pipeline};
use crate::transfer;

/// The workgroups along an axis that every device can launch.
const MOST_GROUPS: usize = 65535;

/// The plan's scratch allocations are numbered from zero, so these are free.
const WORKSPACE: Allocation = Allocation::Scratch(usize::MAX);
const COUNTERS: Allocation = Allocation::Scratch(usize::MAX - 1);

pub(crate) struct Program {
    pub plans: Vec<Arc<Plan>>,
    pub memory: BTreeMap<Allocation, Buffer>,
    /// By plan, then by step.
    dispatches: Vec<Vec<Vec<Dispatch>>>,
    _descriptors: Descriptors,
}

struct Dispatch {
    pipeline: Arc<Pipeline>,
    set: vk::DescriptorSet,
    grid: Grid,
    uses_workspace: bool,
}

/// The launches of each step.
pub(crate) fn all_launches(plan: &Plan, target: &Target) -> Vec<Vec<Launch>> {
    plan.steps.par_iter().map(|step| whipcrack_shaders::launches(plan, step, target)).collect()
}

impl Program {
    pub fn load(gpu: &Arc<Gpu>, plans: &[Arc<Plan>], filled: &Filled) -> Result<Self, Error> {
        let target = &gpu.adapter.target;
        let launches: Vec<Vec<Vec<Launch>>> =
            plans.iter().map(|plan| all_launches(plan, target)).collect();
        let flat = || launches.iter().flatten().flatten();
        let workspace = flat().map(|launch| launch.workspace).max().unwrap_or(0);
        let counters = flat().map(|launch| launch.counters).max().unwrap_or(0);
        let too_large = |what: &str| {
            Error::Unavailable(format!("{what}; use a smaller context (-c) or chunk (-ub)"))
        };
        if workspace > target.buffer_bytes {
            return Err(too_large(&format!(
                "attention needs {workspace} bytes in one buffer, more than the device allows"
            )));
        }

        let distinct: HashMap<&str, &Launch> =
            flat().map(|launch| (&launch.source[..], launch)).collect();
        let compile = |(&source, launch): (&&'_ str, &&Launch)| {
            Ok((source.to_owned(), Arc::new(Pipeline::compile(gpu, launch)?)))
        };
        let (pipelines, memory) = rayon::join(
            || {
                distinct
                    .par_iter()
                    .map(compile)
                    .collect::<Result<HashMap<String, Arc<Pipeline>>, Error>>()
            },
            || allocate(gpu, plans, workspace, counters, filled),
        );
        let (pipelines, memory) = (pipelines?, memory?);

        let mut descriptors = Descriptors::new(gpu, flat())?;
        let mut dispatch = |plan: &Plan, rows: usize, launch: &Launch| {
            if launch.grid.groups(rows).iter().any(|&groups| groups > MOST_GROUPS) {
                return Err(too_large(&format!(
                    "a step of {rows} rows is more than the device can launch"
                )));
            }
            let buffer = |binding: &Binding| match binding {
                Binding::Buffer(id) => &memory[&plan[*id].allocation()],
                Binding::Workspace => &memory[&WORKSPACE],
                Binding::Counters => &memory[&COUNTERS],
            };
            let pipeline = pipelines[&launch.source].clone();
            let set = descriptors
                .bind(&pipeline, &launch.bindings.iter().map(buffer).collect::<Vec<_>>())?;
            Ok(Dispatch { pipeline, set, grid: launch.grid, uses_workspace: launch.workspace > 0 })
        };
        let mut dispatches = Vec::new();
        for (plan, launches) in plans.iter().zip(&launches) {
            let steps = plan.steps.iter().zip(launches).map(|(step, launches)| {
                launches
                    .iter()
                    .map(|launch| dispatch(plan, step.rows.len(plan.capacity), launch))
                    .collect()
            });
            dispatches.push(steps.collect::<Result<_, Error>>()?);
        }
        Ok(Self { plans: plans.to_vec(), memory, dispatches, _descriptors: descriptors })
    }

    /// Records the host's writes. A later one may overwrite an earlier one.
    pub fn update(&self, record: &mut Recorder, writes: Vec<(Allocation, usize, Vec<u32>)>) {
        for (index, (allocation, offset, words)) in writes.iter().enumerate() {
            if writes[..index].iter().any(|(earlier, ..)| earlier == allocation) {
                record.full_barrier();
            }
            record.update(&self.memory[allocation], *offset, words);
        }
    }

    /// Records one run. With a clock, each step runs alone between two timestamps.
    pub fn record(
        &self,
        record: &mut Recorder,
        plan: usize,
        counts: Counts,
        clock: Option<&Clock>,
    ) {
        let steps = self.plans[plan].steps.iter().zip(&self.dispatches[plan]);
        // Whether anything has been launched since the last barrier, and whether one is due.
        let (mut running, mut due) = (false, false);
        clock.inspect(|clock| record.timestamp(clock, 0));
        for (index, (step, dispatches)) in steps.enumerate() {
            due |= step.barrier || clock.is_some();
            let rows = step.rows.len(counts);
            for dispatch in dispatches.iter().filter(|_| rows > 0) {
                // The planner knows nothing of the workspace.
                if running && (due || dispatch.uses_workspace) {
                    record.compute_barrier();
                }
                record.dispatch(&dispatch.pipeline, dispatch.set, rows, dispatch.grid.groups(rows));
                (running, due) = (true, false);
            }
            clock.inspect(|clock| record.timestamp(clock, index + 1));
        }
    }
}

fn allocate(
    gpu: &Arc<Gpu>,
    plans: &[Arc<Plan>],
    workspace: usize,
    counters: usize,
    filled: &Filled,
) -> Result<BTreeMap<Allocation, Buffer>, Error> {
    let (scratch, zeros) = (Home::Scratch(usize::MAX), Home::State(String::new()));
    let Memory(mut wanted) = Memory::of(plans);
    wanted.extend([(WORKSPACE, (workspace, &scratch)), (COUNTERS, (4 * counters, &zeros))]);
    let mut memory = BTreeMap::new();
    for (allocation, &(bytes, _)) in &wanted {
        memory.insert(allocation.clone(), Buffer::new(gpu, bytes, MemoryLocation::GpuOnly)?);
    }
    let homes = wanted.values().map(|&(_, home)| home);
    transfer::initialize(gpu, &memory.values().zip(homes).collect::<Vec<_>>(), filled)?;
    Ok(memory)
}
