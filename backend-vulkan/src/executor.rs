//! Running a loaded program: recordings, the runs in flight, and the host's reads and writes.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use whipcrack_core::backend::{Error, Executor, IN_FLIGHT};
use whipcrack_core::graph::Counts;
use whipcrack_core::plan::Allocation;
use whipcrack_core::transfer::{self, Bus, Region, Span};

use crate::buffer::Buffer;
use crate::commands::{Clock, Commands, Fence};
use crate::gpu::Gpu;
use crate::program::Program;
use crate::transfer::{Part, Staging};

/// Prompts come in every length, so a slot starts afresh once it has this many recordings beyond a
/// few for each plan.
const MAX_RECORDINGS: usize = 64;
const RECORDINGS_PER_PLAN: usize = 2;
/// A write travels in the next submission's commands, unless it is longer or there are more than this.
const MAX_INLINE_WORDS: usize = 1 << 18;
const MAX_PENDING_WRITES: usize = 1024;

pub(crate) struct Runner {
    /// The next run takes the first slot, which then goes to the back.
    slots: VecDeque<Slot>,
    stagings: [Staging; 2],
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
    recordings: HashMap<(usize, Counts), Vec<Commands>>,
    /// A word that the run sets at its end, and then its results.
    result: Buffer,
}

impl Runner {
    pub fn new(gpu: &Arc<Gpu>, program: Program, replays: bool) -> Result<Self, Error> {
        let results = program.plans.iter().map(|plan| plan.returned_bytes(plan.capacity));
        let result_bytes = results.max().unwrap_or(0);
        let slot = |_| {
            let result = Buffer::on_host(gpu, 4 + result_bytes)?;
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
        let staged_bytes: usize = states.map(|(_, buffer)| buffer.bytes).sum();
        Ok(Self {
            slots: (0..IN_FLIGHT).map(slot).collect::<Result<_, Error>>()?,
            stagings: [Staging::new(gpu, staged_bytes)?, Staging::new(gpu, staged_bytes)?],
            program,
            replays,
            in_flight: VecDeque::new(),
            writes: Vec::new(),
            gpu: gpu.clone(),
        })
    }

    fn flush(&mut self) -> Result<(), Error> {
        if self.writes.is_empty() { Ok(()) } else { self.run_now(Vec::new()) }
    }

    /// Runs the pending writes and then some commands of its own, and waits for them.
    fn run_now(&mut self, mut parts: Vec<Commands>) -> Result<(), Error> {
        let writes = std::mem::take(&mut self.writes);
        parts.insert(0, Commands::record(&self.gpu, |record| self.program.update(record, writes))?);
        let mut fence = Fence::new(&self.gpu)?;
        fence.submit_parts(None, &parts)?;
        fence.wait()
    }
}

fn parts<'a>(program: &'a Program, regions: &[Region]) -> Result<Vec<Part<'a>>, Error> {
    let part = |&Region { state, offset, staged_at, bytes }: &Region| {
        let buffer = program.memory.get(&Allocation::State(state.into()));
        Ok((
            staged_at..staged_at + bytes,
            (buffer.ok_or(Error::UnknownState(state.into()))?, offset),
        ))
    };
    regions.iter().map(part).collect()
}

impl Bus for Runner {
    fn staged(&mut self, half: usize) -> Result<&mut [u8], Error> {
        self.stagings[half].wait()
    }

    fn upload(&mut self, half: usize, regions: &[Region]) -> Result<(), Error> {
        self.stagings[half].upload(&parts(&self.program, regions)?)
    }

    fn download(&mut self, half: usize, regions: &[Region]) -> Result<(), Error> {
        self.stagings[half].download(&parts(&self.program, regions)?)
    }
}

impl Executor for Runner {
    fn write(&mut self, state: &str, offset: usize, words: &[u32]) -> Result<(), Error> {
        let allocation = Allocation::State(state.into());
        if !self.program.memory.contains_key(&allocation) {
            return Ok(());
        }
        if words.len() > MAX_INLINE_WORDS {
            return self.write_all(vec![Span { state, offset, words }]);
        }
        if self.writes.len() == MAX_PENDING_WRITES {
            self.flush()?;
        }
        self.writes.push((allocation, offset, words.to_vec()));
        Ok(())
    }

    fn read(&mut self, state: &str, offset: usize, words: &mut [u32]) -> Result<(), Error> {
        self.read_all(vec![Span { state, offset, words }])
    }

    fn write_all(&mut self, spans: Vec<Span<&[u32]>>) -> Result<(), Error> {
        self.flush().and_then(|()| transfer::write(self, spans))
    }

    fn read_all(&mut self, spans: Vec<Span<&mut [u32]>>) -> Result<(), Error> {
        self.flush().and_then(|()| transfer::read(self, spans))
    }

    fn pinned(&self, weights: &Allocation) -> Option<&[u8]> {
        self.program.memory.get(weights)?.contents()
    }

    fn submit(&mut self, index: usize, counts: Counts) -> Result<(), Error> {
        let (program, plan, slot) = (&self.program, &self.program.plans[index], &mut self.slots[0]);
        assert!(self.in_flight.len() < IN_FLIGHT, "too many runs are in flight");
        assert!(counts.fits(plan.capacity), "{counts:?} exceed the plan's {:?}", plan.capacity);
        if !self.replays || !slot.recordings.contains_key(&(index, counts)) {
            if slot.recordings.len() == MAX_RECORDINGS + RECORDINGS_PER_PLAN * program.plans.len() {
                slot.recordings.clear();
            }
            let recording = program.record(index, counts, None, |record| {
                record.full_barrier();
                for (result, bytes) in plan.returned(counts) {
                    let from = (&program.memory[&result.allocation()], 0);
                    record.copy(from, (&slot.result, 4 + bytes.start), bytes.len());
                }
                record.update(&slot.result, 0, &[u32::MAX]);
            })?;
            slot.recordings.insert((index, counts), recording);
        }
        let writes = std::mem::take(&mut self.writes);
        let has_writes = !writes.is_empty();
        if has_writes {
            slot.writes.record_again(|record| program.update(record, writes))?;
        }
        slot.result.mapped()[..4].fill(0);
        slot.fence
            .submit_parts(has_writes.then_some(&slot.writes), &slot.recordings[&(index, counts)])?;
        self.in_flight.push_back(plan.returned_bytes(counts));
        self.slots.rotate_left(1);
        Ok(())
    }

    fn wait(&mut self) -> Result<Vec<u32>, Error> {
        let slot = &mut self.slots[IN_FLIGHT - self.in_flight.len()];
        let bytes = self.in_flight.pop_front().expect("a run is in flight");
        slot.fence.wait()?;
        // A lost device may signal a fence without having done the work.
        match bytemuck::cast_slice(&slot.result.mapped()[..4 + bytes]) {
            [u32::MAX, result @ ..] => Ok(result.to_vec()),
            _ => Err(self.gpu.lose()),
        }
    }

    fn profile(&mut self, plan: usize, counts: Counts) -> Result<Vec<Duration>, Error> {
        if self.gpu.adapter.timestamps.0 == 0 {
            return Ok(Vec::new());
        }
        let clock = Clock::new(&self.gpu, self.program.plans[plan].steps.len() + 1)?;
        self.run_now(self.program.record(plan, counts, Some(&clock), |_| ())?)?;
        clock.intervals()
    }
}
