//! Plans: what a backend runs.
//!
//! A plan is a list of [steps](Step) over two-dimensional [buffers](Buffer). Every decision that
//! does not depend on a device's instruction set has been made: what is fused, how weights are
//! laid out, which buffers share memory and where steps must wait for each other.

mod access;
mod display;
mod error;
mod fetch;
mod handover;
mod memory;
mod order;
mod routing;
mod step;
mod verify;

use std::ops::{Index, Range};
use std::sync::Arc;

pub use error::Error;
pub use fetch::{Admit, Choice, Fetch, TRAFFIC};
pub use handover::{Handover, HostPart};
pub use memory::{Allocation, Buffer, Home, Memory};
pub use order::{Fold, Grouping, SumOrder};
pub use routing::{Fan, Routing, TopK};
pub use step::{
    ArgMax, Attention, Cutoff, DeltaRule, Gather, Kernel, Largest, Matmul, Operand, RowLoop,
    Segment, Step, Store,
};
pub use verify::Invalid;

use crate::expr::BufferId;
use crate::graph::{Counts, Graph};

/// The workgroups along an axis that every GPU can launch.
pub const MAX_WORKGROUPS: usize = 65535;

/// What a batch's rows are. The role, and never the size of the batch, picks the arithmetic.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Role {
    /// Tokens of one sequence's prompt, in order: matmuls and flash attention.
    Prompt,
    /// Generated tokens of any sequences: matvecs and split attention.
    Decode,
}

/// A graph, scheduled for one kind of backend.
#[derive(Clone, Debug)]
pub struct Plan {
    /// The graph as the model wrote it: what the plan means, and what the reference runs.
    pub graph: Arc<Graph>,
    /// What the batch's tokens are. Each [step](Step::role) states what its own rows are.
    pub role: Role,
    /// The largest batch that the plan can run.
    pub capacity: Counts,
    /// The buffers, indexed by [`BufferId`].
    pub buffers: Vec<Buffer>,
    /// The steps, in order.
    pub steps: Vec<Step>,
    /// The states whose rows [`Executor::wait`](crate::backend::Executor::wait) returns.
    pub results: Vec<BufferId>,
    /// Its matvecs of which the host can compute a share, in order.
    pub handovers: Vec<Handover>,
}

impl Plan {
    /// The results that have rows in a run, each with its bytes among those that the host gets.
    pub fn returned(&self, counts: Counts) -> impl Iterator<Item = (&Buffer, Range<usize>)> {
        let placed = self.results.iter().scan(0, move |end, &id| {
            let start = std::mem::replace(end, *end + self[id].bytes(counts));
            Some((&self[id], start..*end))
        });
        placed.filter(|(_, bytes)| !bytes.is_empty())
    }

    /// All the bytes that the host gets from a run.
    pub fn returned_bytes(&self, counts: Counts) -> usize {
        self.results.iter().map(|&id| self[id].bytes(counts)).sum()
    }
}

impl Index<BufferId> for Plan {
    type Output = Buffer;

    fn index(&self, id: BufferId) -> &Buffer {
        &self.buffers[id.0]
    }
}
