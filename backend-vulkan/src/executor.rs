//! Running a loaded program: recordings, the runs in flight, and the host's reads and writes.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use whipcrack_core::backend::{Error, Executor, IN_FLIGHT};
use whipcrack_core::graph::Counts;
use whipcrack_core::plan::Allocation;

use crate::buffer::{Buffer, MemoryLocation};
use crate::commands::{Clock, Commands, Fence};
use crate::gpu::Gpu;
use crate::program::Program;
use crate::transfer::Staging;

/// Prompts come in every length, so a slot that has this many recordings starts afresh.
const MOST_RECORDINGS: usize = 64;

pub(crate) struct Runner {
    /// The next run takes the first slot, which then goes to the back.
    slots: VecDeque<Slot>,
    staging: Staging,
    program: Program,
    replays: bool,
    /// The bytes of results that each run not yet waited for will bring, oldest first.
    in_flight: VecDeque<usize>,
    /// Writes that go with the next submission: where, from which word, and what.
    writes: Vec<(Allocation, usize, Vec<u32>)>,
    gpu: Arc<Gpu>,
}

/// What one run in flight has to itself.
struct Slot {
    fence: Fence,
    writes: Commands,
    recordings: HashMap<(usize, Counts), Commands>,
    result: Buffer,
}

impl Runner {
    pub fn new(gpu: &Arc<Gpu>, program: Program, replays: bool) -> Result<Self, Error> {
        let plans = &program.plans;
        let results = plans.iter().filter_map(|plan| Some(plan[plan.result?].bytes(plan.capacity)));
        let result_bytes = results.max().unwrap_or(0);
        let slot = |_| {
            let result = Buffer::new(gpu, result_bytes, MemoryLocation::GpuToCpu)?;
            Ok(Slot {
                fence: Fence::new(gpu)?,
                writes: Commands::record(gpu, |_| ())?,
                recordings: HashMap::new(),
                result,
            })
        };
        let states = program
            .memory
            .iter()
            .filter(|(allocation, _)| matches!(allocation, Allocation::State(_)));
        Ok(Self {
            slots: (0..IN_FLIGHT).map(slot).collect::<Result<_, Error>>()?,
            staging: Staging::new(gpu, states.map(|(_, buffer)| buffer.bytes).max().unwrap_or(0))?,
            program,
            replays,
            in_flight: VecDeque::new(),
            writes: Vec::new(),
            gpu: gpu.clone(),
        })
    }

    /// Runs the pending writes and then some commands of its own, and waits for them.
    fn run_now(&mut self, commands: Option<&Commands>) -> Result<(), Error> {
        let writes = std::mem::take(&mut self.writes);
        let writes = Commands::record(&self.gpu, |record| self.program.update(record, writes))?;
        let mut fence = Fence::new(&self.gpu)?;
        fence.submit(&[&writes].into_iter().chain(commands).collect::<Vec<_>>())?;
        fence.wait()
    }
}

impl Executor for Runner {
    fn write(&mut self, state: &str, offset: usize, words: &[u32]) -> Result<(), Error> {
        let allocation = Allocation::State(state.into());
        if self.program.memory.contains_key(&allocation) {
            self.writes.push((allocation, offset, words.to_vec()));
        }
        Ok(())
    }

    fn read(&mut self, state: &str, words: &mut [u32]) -> Result<(), Error> {
        if !self.writes.is_empty() {
            self.run_now(None)?;
        }
        let buffer = &self.program.memory[&Allocation::State(state.into())];
        self.staging.download(buffer, bytemuck::cast_slice_mut(words))
    }

    fn submit(&mut self, index: usize, counts: Counts) -> Result<(), Error> {
        let (program, plan, slot) = (&self.program, &self.program.plans[index], &mut self.slots[0]);
        assert!(self.in_flight.len() < IN_FLIGHT, "too many runs are in flight");
        assert!(counts.tokens <= plan.capacity.tokens && counts.outputs <= plan.capacity.outputs);
        let result = plan.result.map(|id| &plan[id]).filter(|result| result.bytes(counts) > 0);
        if !self.replays || !slot.recordings.contains_key(&(index, counts)) {
            if slot.recordings.len() == MOST_RECORDINGS {
                slot.recordings.clear();
            }
            let recording = Commands::record(&self.gpu, |record| {
                program.record(record, index, counts, None);
                if let Some(result) = result {
                    record.full_barrier();
                    record.copy(
                        (&program.memory[&result.allocation()], 0),
                        (&slot.result, 0),
                        result.bytes(counts),
                    );
                }
            })?;
            slot.recordings.insert((index, counts), recording);
        }
        let run = &slot.recordings[&(index, counts)];
        if self.writes.is_empty() {
            slot.fence.submit(&[run])?;
        } else {
            slot.writes
                .record_again(|record| program.update(record, std::mem::take(&mut self.writes)))?;
            slot.fence.submit(&[&slot.writes, run])?;
        }
        self.in_flight.push_back(result.map_or(0, |result| result.bytes(counts)));
        self.slots.rotate_left(1);
        Ok(())
    }

    fn wait(&mut self) -> Result<Vec<u32>, Error> {
        let slot = &mut self.slots[IN_FLIGHT - self.in_flight.len()];
        let bytes = self.in_flight.pop_front().expect("a run is in flight");
        slot.fence.wait()?;
        Ok(bytemuck::cast_slice(&slot.result.mapped()[..bytes]).to_vec())
    }

    fn profile(&mut self, plan: usize, counts: Counts) -> Result<Vec<Duration>, Error> {
        let Some(tick) = self.gpu.adapter.tick else { return Ok(Vec::new()) };
        let clock = Clock::new(&self.gpu, self.program.plans[plan].steps.len() + 1)?;
        let run = Commands::record(&self.gpu, |record| {
            self.program.record(record, plan, counts, Some(&clock))
        })?;
        self.run_now(Some(&run))?;
        clock.intervals(tick)
    }
}
