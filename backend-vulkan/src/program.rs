//! Plans, made ready to record: their memory filled, their steps compiled and bound.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;

use ash::vk;
use rayon::prelude::*;
use whipcrack_core::backend::{Error, Filled};
use whipcrack_core::expr::Codebook;
use whipcrack_core::graph::Counts;
use whipcrack_core::plan::{Allocation, Home, MAX_WORKGROUPS, Memory, Plan, Step};
use whipcrack_core::tensor::Tensor;
use whipcrack_lowering::Grid;
use whipcrack_shaders::{Binding, Launch, Target};

use crate::buffer::Buffer;
use crate::commands::{Clock, Commands, Recorder};
use crate::gpu::Gpu;
use crate::heaps::Heaps;
use crate::pace::{self, Piece, Work};
use crate::pipeline::{Descriptors, Pipeline};
use crate::transfer;

/// The plan's scratch allocations are numbered from zero, so these are free.
const WORKSPACE: Allocation = Allocation::Scratch(usize::MAX);
const COUNTERS: Allocation = Allocation::Scratch(usize::MAX - 1);

pub(crate) struct Program {
    pub plans: Vec<Arc<Plan>>,
    pub memory: BTreeMap<Allocation, Buffer>,
    /// By plan, then by step.
    dispatches: Vec<Vec<Vec<Dispatch>>>,
    _descriptors: Descriptors,
    gpu: Arc<Gpu>,
}

struct Dispatch {
    pipeline: Arc<Pipeline>,
    set: vk::DescriptorSet,
    grid: Grid,
    work: Work,
    uses_workspace: bool,
}

/// A part of a run.
enum Call<'a> {
    Barrier,
    Dispatch(&'a Dispatch, usize, Piece),
    Timestamp(&'a Clock, usize),
}

/// The launches of each step. Those that can exceed a submission's budget run in pieces.
pub(crate) fn all_launches(plan: &Plan, target: &Target, budget: usize) -> Vec<Vec<Launch>> {
    let launches = |step: &Step| {
        let rows = step.rows.len(plan.capacity);
        let paced = |launch: Launch| match Work::of(&launch, target).of_rows(rows) > budget {
            true => launch.in_pieces(),
            false => launch,
        };
        whipcrack_shaders::launches(plan, step, target).into_iter().map(paced).collect()
    };
    plan.steps.par_iter().map(launches).collect()
}

/// The first launch of each shader.
pub(crate) fn distinct<'a>(launches: impl Iterator<Item = &'a Launch>) -> Vec<&'a Launch> {
    let mut seen: HashSet<&str> = HashSet::new();
    launches.filter(|launch| seen.insert(&launch.source)).collect()
}

impl Program {
    pub fn load(gpu: &Arc<Gpu>, plans: &[Arc<Plan>], filled: &Filled) -> Result<Self, Error> {
        let target = &gpu.target;
        let launches: Vec<Vec<Vec<Launch>>> =
            plans.iter().map(|plan| all_launches(plan, target, gpu.budget)).collect();
        let flat = || launches.iter().flatten().flatten();
        let workspace = flat().map(|launch| launch.workspace).max().unwrap_or(0);
        let counters = flat().map(|launch| launch.counters).max().unwrap_or(0);
        let too_large = |what: &str| {
            Error::Unavailable(format!("{what}; use a smaller context (-c) or chunk (-ub)"))
        };
        if workspace > target.buffer_bytes {
            return Err(too_large(&format!(
                "a step needs {workspace} bytes in one buffer, more than the device allows"
            )));
        }

        let codebooks = flat().flat_map(|launch| &launch.bindings).filter_map(|binding| {
            if let Binding::Codebook(codebook) = binding { Some(*codebook) } else { None }
        });
        let mut own = Vec::from_iter(HashSet::<_>::from_iter(codebooks).into_iter().map(entries));
        own.push((WORKSPACE, workspace, Home::Scratch(usize::MAX)));
        own.push((COUNTERS, 4 * counters, Home::State(String::new())));

        let compile = |launch: &Launch| {
            let pipeline = Pipeline::compile(gpu, launch, vk::PipelineCreateFlags::empty())?;
            Ok((launch.source.clone(), Arc::new(pipeline)))
        };
        let (pipelines, memory): (Result<HashMap<String, Arc<Pipeline>>, Error>, _) = rayon::join(
            || distinct(flat()).into_par_iter().map(compile).collect(),
            || allocate(gpu, plans, &own, filled),
        );
        let (pipelines, memory) = (pipelines?, memory?);

        let mut descriptors = Descriptors::new(gpu, flat())?;
        let mut dispatch = |plan: &Plan, rows: usize, launch: &Launch| {
            if launch.grid.groups(rows).iter().any(|&groups| groups > MAX_WORKGROUPS) {
                return Err(too_large(&format!(
                    "a step of {rows} rows is more than the device can launch"
                )));
            }
            let buffer = |binding: &Binding| match binding {
                Binding::Buffer(id) => (&memory[&plan[*id].allocation()], launch.offsets.of(*id)),
                Binding::Workspace => (&memory[&WORKSPACE], 0),
                Binding::Counters => (&memory[&COUNTERS], 0),
                Binding::Codebook(codebook) => (&memory[&allocation_of(codebook)], 0),
            };
            let pipeline = pipelines[&launch.source].clone();
            let set = descriptors
                .bind(&pipeline, &launch.bindings.iter().map(buffer).collect::<Vec<_>>())?;
            Ok(Dispatch {
                pipeline,
                set,
                grid: launch.grid,
                work: Work::of(launch, target),
                uses_workspace: launch.workspace > 0,
            })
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
        Ok(Self {
            plans: plans.to_vec(),
            memory,
            dispatches,
            _descriptors: descriptors,
            gpu: gpu.clone(),
        })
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

    /// Records one run, as its submissions. With a clock, each step runs alone between two timestamps.
    pub fn record(
        &self,
        plan: usize,
        counts: Counts,
        clock: Option<&Clock>,
        ending: impl Fn(&mut Recorder),
    ) -> Result<Vec<Commands>, Error> {
        let calls = self.calls(plan, counts, clock);
        let work = |call: &Call| if let Call::Dispatch(.., piece) = call { piece.work } else { 0 };
        let parts = pace::submissions(&calls, work, self.gpu.budget);
        let part = |(index, calls): (usize, &&[Call])| {
            Commands::record(&self.gpu, |record| {
                for call in *calls {
                    match *call {
                        Call::Barrier => record.compute_barrier(),
                        Call::Dispatch(it, rows, piece) => {
                            record.dispatch(&it.pipeline, it.set, rows, piece)
                        }
                        Call::Timestamp(clock, index) => record.timestamp(clock, index),
                    }
                }
                if index + 1 == parts.len() {
                    ending(record);
                }
            })
        };
        parts.iter().enumerate().map(part).collect()
    }

    fn calls<'a>(&'a self, plan: usize, counts: Counts, clock: Option<&'a Clock>) -> Vec<Call<'a>> {
        let steps = self.plans[plan].steps.iter().zip(&self.dispatches[plan]);
        let mut calls = Vec::from_iter(clock.map(|clock| Call::Timestamp(clock, 0)));
        // Whether anything has been launched since the last barrier, and whether one is due.
        let (mut running, mut due) = (false, false);
        // Prefetches wait for the next step's last launch, or its own barriers would wait for them.
        let mut queue: Vec<(&Dispatch, usize)> = Vec::new();
        for (index, (step, dispatches)) in steps.enumerate() {
            due |= step.barrier || clock.is_some();
            let (rows, prefetches) = (step.rows.len(counts), queue.len());
            queue.extend(dispatches.iter().filter(|_| rows > 0).map(|dispatch| (dispatch, rows)));
            if step.is_prefetch() && clock.is_none() {
                continue;
            }
            let last = queue.len().saturating_sub(1).max(prefetches);
            let (prefetches, own) = queue.split_at(prefetches);
            let (early, last) = own.split_at(last - prefetches.len());
            for together in early.chunks(1).chain([&[prefetches, last].concat()[..]]) {
                // The planner knows nothing of the workspace.
                let uses_workspace = together.iter().any(|(dispatch, _)| dispatch.uses_workspace);
                if running && !together.is_empty() && (due || uses_workspace) {
                    calls.push(Call::Barrier);
                }
                for &(dispatch, rows) in together {
                    let (groups, work) = (dispatch.grid.groups(rows), dispatch.work.of_rows(rows));
                    let pieces = Piece { first: [0; 3], groups, work }.cut(self.gpu.budget);
                    calls.extend(pieces.into_iter().map(|it| Call::Dispatch(dispatch, rows, it)));
                    (running, due) = (true, false);
                }
            }
            queue.clear();
            calls.extend(clock.map(|clock| Call::Timestamp(clock, index + 1)));
        }
        calls
    }
}

fn allocation_of(codebook: &Codebook) -> Allocation {
    Allocation::Constant(format!("the codebook {codebook:?}"))
}

fn entries(codebook: &Codebook) -> (Allocation, usize, Home) {
    let words: &[f32] = bytemuck::cast_slice(codebook.entries);
    let tensor = Tensor::from_f32(codebook.name, &[words.len()], words);
    (allocation_of(codebook), size_of_val(words), Home::Constant(tensor))
}

/// The plans' memory, and the program's `own`, each with its size.
fn allocate(
    gpu: &Arc<Gpu>,
    plans: &[Arc<Plan>],
    own: &[(Allocation, usize, Home)],
    filled: &Filled,
) -> Result<BTreeMap<Allocation, Buffer>, Error> {
    let plan = Memory::of(plans);
    let (needed, mut pinned, Memory(mut wanted)) = (plan.pinned(), 0, plan);
    wanted.extend(own.iter().map(|(allocation, bytes, home)| (allocation.clone(), (*bytes, home))));
    // The largest go first, so that the smallest fill what each heap has left.
    let mut by_size = Vec::from_iter(&wanted);
    by_size.sort_by_key(|(_, (bytes, _))| Reverse(*bytes));
    let (mut memory, mut heaps) = (BTreeMap::new(), Heaps::of(&gpu.adapter.current_facts()?));
    for (allocation, &(bytes, home)) in by_size {
        let buffer = match home {
            Home::Pinned(..) => match Buffer::on_host(gpu, bytes) {
                Err(Error::OutOfMemory(_)) => Err(Error::CannotPin { needed, pinned }),
                buffer => buffer.inspect(|_| pinned += bytes),
            },
            _ => Buffer::on_device(gpu, bytes, &mut heaps),
        };
        memory.insert(allocation.clone(), buffer?);
    }
    let homes = wanted.values().map(|&(_, home)| home);
    transfer::initialize(gpu, &mut memory.values_mut().zip(homes).collect::<Vec<_>>(), filled)?;
    Ok(memory)
}
