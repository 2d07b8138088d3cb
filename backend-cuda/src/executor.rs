//! Running a loaded program: graphs, the runs in flight, and the host's reads and writes.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use whipcrack_core::backend::{Error, Executor, IN_FLIGHT};
use whipcrack_core::graph::Counts;
use whipcrack_core::plan::{Allocation, Role};
use whipcrack_core::transfer::{self, Bus, Region, STAGING_BYTES, Span};

use crate::driver::{Address, Context, Graph, Memory, Staging, Stream};
use crate::program::Program;

/// A server's batches have many mixes of sampling settings, so all graphs are dropped at this many.
const MAX_GRAPHS: usize = 512;

pub(crate) struct Runner {
    /// It waits for its work when it is dropped, which must be before the rest.
    stream: Stream,
    /// A decode step is captured on its first run. Prompts come in every length, and have steps
    /// long enough to hide their launches.
    graphs: HashMap<(usize, Counts), Graph>,
    replays: bool,
    /// The next run's result goes to the first of these, which then goes to the back.
    results: VecDeque<Staging>,
    /// The bytes of results that each run not yet waited for will bring, oldest first.
    in_flight: VecDeque<usize>,
    /// For bulk copies. Each is allocated at its first use.
    stagings: Vec<Staging>,
    program: Program,
    context: Arc<Context>,
}

impl Runner {
    pub fn new(context: &Arc<Context>, program: Program, replays: bool) -> Result<Self, Error> {
        let results = program.plans.iter().map(|plan| plan.returned_bytes(plan.capacity));
        let bytes = results.max().unwrap_or(0);
        Ok(Self {
            stream: Stream::new(context)?,
            graphs: HashMap::new(),
            replays,
            results: (0..IN_FLIGHT)
                .map(|_| Staging::new(context, bytes))
                .collect::<Result<_, _>>()?,
            in_flight: VecDeque::new(),
            stagings: Vec::new(),
            program,
            context: context.clone(),
        })
    }

    /// The address of some words of a state, if a plan uses it.
    fn state(&self, name: &str, offset: usize, words: usize) -> Option<Address> {
        let &(address, bytes) = self.program.memory.places.get(&Allocation::State(name.into()))?;
        assert!(offset + words <= bytes.div_ceil(4), "{name} is not that long");
        Some(address + 4 * offset as Address)
    }

    fn parts(&self, regions: &[Region]) -> Result<Vec<(Range<usize>, Address)>, Error> {
        let part = |&Region { state, offset, staged_at, bytes }: &Region| {
            let address = self.state(state, offset / 4, bytes / 4);
            Ok((staged_at..staged_at + bytes, address.ok_or(Error::UnknownState(state.into()))?))
        };
        regions.iter().map(part).collect()
    }
}

impl Bus for Runner {
    fn staged(&mut self, half: usize) -> Result<&mut [u8], Error> {
        while self.stagings.len() <= half {
            self.stagings.push(Staging::new(&self.context, STAGING_BYTES)?);
        }
        self.stagings[half].wait()
    }

    fn upload(&mut self, half: usize, regions: &[Region]) -> Result<(), Error> {
        let parts = self.parts(regions)?;
        self.stream.upload(&mut self.stagings[half], parts)
    }

    fn download(&mut self, half: usize, regions: &[Region]) -> Result<(), Error> {
        let parts = self.parts(regions)?;
        self.staged(half)?;
        self.stream.download(&mut self.stagings[half], parts)
    }
}

impl Executor for Runner {
    fn write(&mut self, state: &str, offset: usize, words: &[u32]) -> Result<(), Error> {
        let place = self.state(state, offset, words.len()).filter(|_| !words.is_empty());
        place.map_or(Ok(()), |to| self.stream.write(to, bytemuck::cast_slice(words)))
    }

    fn read(&mut self, state: &str, offset: usize, words: &mut [u32]) -> Result<(), Error> {
        let missing = || Error::UnknownState(state.into());
        let from = self.state(state, offset, words.len()).ok_or_else(missing)?;
        if words.is_empty() {
            return Ok(());
        }
        self.stream.read(from, bytemuck::cast_slice_mut(words))
    }

    fn write_all(&mut self, spans: Vec<Span<&[u32]>>) -> Result<(), Error> {
        transfer::write(self, spans)
    }

    fn read_all(&mut self, spans: Vec<Span<&mut [u32]>>) -> Result<(), Error> {
        transfer::read(self, spans)
    }

    fn pinned(&self, weights: &Allocation) -> Option<&[u8]> {
        // SAFETY: no step writes pinned weights.
        self.program.memory.on_host.get(weights).map(|memory| unsafe { memory.bytes() })
    }

    fn submit(&mut self, index: usize, counts: Counts) -> Result<(), Error> {
        let (program, plan, stream) = (&self.program, &self.program.plans[index], &self.stream);
        assert!(self.in_flight.len() < IN_FLIGHT, "too many runs are in flight");
        assert!(counts.fits(plan.capacity), "{counts:?} exceed the plan's {:?}", plan.capacity);
        let launches = || program.launch(stream, index, counts, None);
        if self.graphs.len() == MAX_GRAPHS {
            stream.finish()?;
            self.graphs.clear();
        }
        match self.graphs.entry((index, counts)) {
            _ if plan.role == Role::Prompt || !self.replays => launches()?,
            Entry::Occupied(graph) => stream.replay(graph.get())?,
            Entry::Vacant(place) => match stream.capture(launches)? {
                Some(graph) => stream.replay(place.insert(graph))?,
                None => launches()?,
            },
        }
        let results = plan.returned(counts);
        let parts = results.map(|(it, bytes)| (bytes, program.memory.places[&it.allocation()].0));
        stream.download(&mut self.results[0], parts)?;
        self.in_flight.push_back(plan.returned_bytes(counts));
        self.results.rotate_left(1);
        Ok(())
    }

    fn wait(&mut self) -> Result<Vec<u32>, Error> {
        let result = &mut self.results[IN_FLIGHT - self.in_flight.len()];
        let bytes = self.in_flight.pop_front().expect("a run is in flight");
        Ok(bytemuck::pod_collect_to_vec(&result.wait()?[..bytes]))
    }

    /// A step's time is from the end of the step before it to its own, in an ordinary replay. The
    /// first has nothing to count from.
    fn profile(&mut self, plan: usize, counts: Counts) -> Result<Vec<Duration>, Error> {
        let (stream, mut ends) = (&self.stream, vec![0_u64; self.program.plans[plan].steps.len()]);
        let clock = Memory::new(&self.context, 8 * ends.len())?;
        stream.fill(clock.address(), 8 * ends.len(), 0)?;
        let launches = || self.program.launch(stream, plan, counts, Some(clock.address()));
        let graph = stream.capture(launches)?;
        graph.as_ref().map_or_else(launches, |graph| stream.replay(graph))?;
        stream.read(clock.address(), bytemuck::cast_slice_mut(&mut ends))?;
        let mut latest = ends.iter().copied().find(|&end| end > 0).unwrap_or(0);
        let time = |&end: &u64| {
            let start = std::mem::replace(&mut latest, end);
            latest = latest.max(start);
            Duration::from_nanos(latest - start)
        };
        Ok(ends.iter().map(time).collect())
    }
}
