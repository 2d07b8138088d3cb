//! The contract between the engine and whatever runs its plans.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use crate::graph::{Counts, Element};
use crate::plan::{Allocation, Home, Plan, Role, Step, SumOrder};
use crate::transfer::Span;

/// Runs that may be submitted and not yet waited for.
pub const IN_FLIGHT: usize = 2;

/// The switch for recording a decode step once and replaying it, which every GPU backend knows.
pub const REPLAY: &str = "replay";

/// A device, opened. It declares what it can do, and the planner decides what it will.
pub trait Backend: Send + Sync {
    /// What it is, for people.
    fn device(&self) -> &Device;

    /// What it can do, for the planner.
    fn capabilities(&self) -> &Capabilities;

    /// The bytes that [`Backend::load`] would take from [`Device::memory`].
    fn footprint(&self, plans: &[Arc<Plan>]) -> usize {
        crate::plan::Memory::of(plans).on_device()
    }

    /// Whether it has memory of its own, and can read weights that are [pinned](Home::Pinned) in the
    /// host's.
    fn can_pin(&self) -> bool {
        false
    }

    /// Where the plans go within it, in a few lines for people, if it is more than one device.
    fn placement(&self, _plans: &[Arc<Plan>]) -> Vec<String> {
        Vec::new()
    }

    /// The order of the sums of a step that is a matvec, if it states one.
    fn matvec_order(&self, _plan: &Plan, _step: &Step) -> Option<SumOrder> {
        None
    }

    /// The bytes of the device's memory that are taken now, if the driver can tell.
    fn memory_in_use(&self) -> Option<usize> {
        None
    }

    /// The text of each of the plan's kernels, if the backend compiles them through `language`.
    fn emit(&self, _plan: &Plan, _language: &str) -> Option<Result<Vec<String>, Error>> {
        None
    }

    /// Takes all the memory that the plans will ever need, uploads their constants and compiles
    /// their steps. The plans share state and constants by name. `filled` is told of the
    /// allocations as they get their contents.
    fn load(&self, plans: &[Arc<Plan>], filled: &Filled) -> Result<Box<dyn Executor>, Error>;
}

/// Follows a load, from any thread.
pub type Filled<'a> = dyn Fn(&Home) + Sync + 'a;

/// Loaded plans and their state. Calls take effect in the order they are made.
pub trait Executor: Send {
    /// Overwrites state from word `offset` on. A word is one element, or a pair of f16.
    /// State that no plan uses is ignored.
    fn write(&mut self, state: &str, offset: usize, words: &[u32]) -> Result<(), Error>;

    /// Reads state from word `offset` on, once all runs so far have finished.
    fn read(&mut self, state: &str, offset: usize, words: &mut [u32]) -> Result<(), Error>;

    /// The same as a [write](Self::write) of each span, none of which may overlap, at the speed of
    /// the bus. Some plan must use each state.
    fn write_all(&mut self, spans: Vec<Span<&[u32]>>) -> Result<(), Error> {
        spans.into_iter().try_for_each(|it| self.write(it.state, it.offset, it.words))
    }

    /// The same for [reads](Self::read).
    fn read_all(&mut self, spans: Vec<Span<&mut [u32]>>) -> Result<(), Error> {
        spans.into_iter().try_for_each(|it| self.read(it.state, it.offset, it.words))
    }

    /// The contents of [pinned](Home::Pinned) weights.
    fn pinned(&self, _weights: &Allocation) -> Option<&[u8]> {
        None
    }

    /// Starts a run of the n-th plan. At most [`IN_FLIGHT`] may be waiting for [`Executor::wait`].
    fn submit(&mut self, plan: usize, counts: Counts) -> Result<(), Error>;

    /// Waits for the oldest such run, and returns the rows of each of its [results](Plan::results).
    fn wait(&mut self) -> Result<Vec<u32>, Error>;

    /// Runs the n-th plan while nothing is in flight and returns the time that each step took, or
    /// nothing if the backend has no steps to time.
    fn profile(&mut self, plan: usize, counts: Counts) -> Result<Vec<Duration>, Error>;
}

/// A description of a device.
#[derive(Clone, Debug)]
pub struct Device {
    /// The backend, as `--backend` spells it.
    pub backend: &'static str,
    /// Its number among that backend's devices.
    pub index: usize,
    /// The product name.
    pub name: String,
    /// What tells a GPU from others, the same through every backend.
    pub uuid: Option<[u8; 16]>,
    /// The driver and its version; empty if there is none.
    pub driver: String,
    /// What sort of hardware it is.
    pub kind: Kind,
    /// The bytes that it can hold, if it has a limit of its own.
    pub memory: Option<usize>,
    /// The kernel paths in use.
    pub path: String,
}

/// Sorts of hardware, from the least to the most wanted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    /// A GPU that the processor imitates.
    Software,
    /// The processor.
    Processor,
    /// A GPU that shares the processor's memory.
    Integrated,
    /// A graphics card.
    Discrete,
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}: {} ({})", self.backend, self.index, self.name, self.path)
    }
}

/// All that the planner knows of a backend.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Capabilities {
    /// The size of the largest buffer.
    pub buffer_bytes: usize,
    /// How many buffers one step can use.
    pub step_buffers: usize,
    /// How many rows of weights its matmuls like to find interleaved. One must work too.
    pub tile_rows: usize,
    /// The widest input that a matmul can compute in a prologue; zero if none.
    pub prologue_width: usize,
    /// How many ways it has to run a step. All give the same bits, so a tuner may pick any; the
    /// first is its default. For some steps several are the same.
    pub schedules: usize,
    /// Its kernels for [`Role::Prompt`].
    pub prompt: Arithmetic,
    /// Its kernels for [`Role::Decode`].
    pub decode: Arithmetic,
}

/// What a backend's kernels for one role take and give.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Arithmetic {
    /// The activations that it multiplies quantized weights by.
    pub for_quantized: Element,
    /// The activations that it multiplies float weights by.
    pub for_floats: Element,
    /// Whether matmuls and attention can store [`Element::Q8`]. Row loops always can.
    pub quantizing_epilogues: bool,
}

impl Capabilities {
    /// Its kernels for a role.
    pub fn arithmetic(&self, role: Role) -> Arithmetic {
        match role {
            Role::Prompt => self.prompt,
            Role::Decode => self.decode,
        }
    }
}

/// Why a backend could not do as asked.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// There is no such device, or it lacks something essential.
    #[error("{0}")]
    Unavailable(String),
    /// An allocation failed.
    #[error("the device has no room for {0} more bytes; use a smaller context (-c) or model")]
    OutOfMemory(usize),
    /// The driver gave the device access to too little host memory.
    #[error(
        "{} MiB of weights must stay in host memory, but the driver could pin only {} MiB; \
         use a smaller model or --backend cpu",
        needed >> 20, pinned >> 20
    )]
    CannotPin {
        /// In bytes.
        needed: usize,
        /// The bytes that it had pinned when it refused.
        pinned: usize,
    },
    /// The device stopped working.
    #[error("the device was lost; restart the program, or try --backend cpu")]
    Lost,
    /// Weights that are read from the model's file as they are needed are no longer there.
    #[error("the model's file was changed while it was in use; load it again")]
    FileChanged,
    /// [`Executor::read`] was given a name that is not among the plans'.
    #[error("no plan uses the state {0}")]
    UnknownState(String),
    /// A step could not be compiled.
    #[error("cannot compile a kernel: {0}")]
    Compile(String),
    /// Anything else that the driver refused.
    #[error("the driver failed: {0}")]
    Driver(String),
}
