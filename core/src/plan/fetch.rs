//! The steps that bring weights from host memory to the device.

use std::ops::Range;

use super::{Buffer, Kernel, Step};
use crate::expr::{BufferId, Expr};
use crate::graph::Counts;

/// The state in which [fetches](Fetch) keep three counts, of 64 bits each: the blocks that rows
/// chose, those of them that crossed the bus, and all [vectors](Fetch::VECTOR_BYTES) that did.
pub const TRAFFIC: &str = "bus traffic";

/// The experts that a step's rows chose.
#[derive(Clone, Debug, PartialEq)]
pub struct Choice {
    /// The expert of slot `Col` of `Row`.
    pub expert: Expr,
    /// The slots of a row.
    pub slots: usize,
}

/// Copies blocks of [pinned](super::Home::Pinned) weights: experts, or one that is the whole matrix.
#[derive(Clone, Debug, PartialEq)]
pub struct Fetch {
    /// The weights in host memory.
    pub source: BufferId,
    /// How many blocks of equal size they are.
    pub blocks: usize,
    /// The vectors of each block that are copied.
    pub part: Range<usize>,
    /// If present, only these blocks are.
    pub choice: Option<Choice>,
    /// Device memory that holds some blocks already, which spares them the bus, and which of its
    /// blocks is block `Col`. A number past its end means none.
    pub cache: Option<(BufferId, Expr)>,
    /// Where they go.
    pub target: BufferId,
    /// The target's block for block `Col`. One whose place is [`Self::blocks`] or more is skipped.
    pub place: Expr,
    /// See [`TRAFFIC`]. It is added to atomically.
    pub traffic: BufferId,
    /// Whether it is meant to run for as long as the next step does, beside it.
    pub is_prefetch: bool,
}

impl Fetch {
    /// What a thread copies at a time. A tile of weights is a multiple of it.
    pub const VECTOR_BYTES: usize = 16;
    /// The vectors in a GPU's cache line. A block is divided only at multiples of it.
    pub const LINE_VECTORS: usize = 128 / Self::VECTOR_BYTES;

    /// The vectors in a block.
    pub fn block_vectors(&self, buffers: &[Buffer]) -> usize {
        buffers[self.source.0].bytes(Counts::all(0)) / self.blocks / Self::VECTOR_BYTES
    }
}

/// Makes room in a cache of experts for those that the rows chose, which must not outnumber its slots.
///
/// Every expert has a *place*, and is cached if that is one of the slots. A chosen expert that is not
/// trades places with one of the cached experts that have the lowest scores and were not chosen. A
/// score counts an expert's uses, and loses 1/32 in every step. On real routing, that hits up to five
/// points more often than evicting the least recently used.
#[derive(Clone, Debug, PartialEq)]
pub struct Admit {
    /// The experts that are to be cached after it.
    pub choice: Choice,
    /// How many of `Col` misses are admitted after all, those with the highest scores first.
    pub admitted: Expr,
    /// The experts that the cache holds.
    pub slots: usize,
    /// A column for each expert, and the rows below. Zeros mean that the first experts are cached.
    pub table: BufferId,
}

impl Admit {
    /// The table's row of each expert's place minus its own number, wrapping round.
    pub const OFFSETS: usize = 0;
    /// The row that says whether it has just got a slot, which is still to be filled.
    pub const MISSES: usize = 1;
    /// The row of its score.
    pub const SCORES: usize = 2;
    /// The number of rows in the table.
    pub const ROWS: usize = 3;
}

impl Step {
    /// See [`Fetch::is_prefetch`].
    pub fn is_prefetch(&self) -> bool {
        matches!(self.kernel, Kernel::Fetch(Fetch { is_prefetch: true, .. }))
    }
}
