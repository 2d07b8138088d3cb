//! What a model's layers remember of each sequence: who holds which part of the device's memory.
//!
//! A layer's state is paged, windowed or recurrent. Each kind implements [`LayerState`], and a
//! [`SequenceState`] has one for every kind that the model's layers declare. Sessions know no more.

mod checkpoints;
mod host_cache;
mod paged;
mod pool;
mod prefix_cache;
mod recurrent;
mod sequence;
mod sequences;
mod windowed;

use std::ops::Range;

pub(crate) use host_cache::{Block, HostCache, Outline, Saved};
pub(crate) use recurrent::{MOST_LAG, ring_for};
pub(crate) use sequence::SequenceState;
pub use sequences::Sequence;
pub(crate) use sequences::Sequences;
use whipcrack_models::forward::RecurrentLayout;
pub(crate) use windowed::Budget;

use crate::Role;

/// How many tokens two texts share at their start.
pub(crate) fn common_prefix(a: &[u32], b: &[u32]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}

/// The sizes of a session's state.
#[derive(Clone)]
pub(crate) struct Capacity {
    pub sequences: usize,
    /// Pages in the cache of a layer that sees every position, and entries in a page table.
    pub pages: usize,
    pub window: Option<Budget>,
    pub recurrent: Option<RecurrentLayout>,
}

impl Capacity {
    /// Pages in the cache of a windowed layer.
    pub fn windowed_pages(&self) -> usize {
        self.window.map_or(0, |budget| self.pages.min(self.sequences * budget.pages()))
    }
}

/// One sequence's state in all the layers of one kind.
trait LayerState: Send {
    /// The longest prefix, up to `len`, from which prefill can go on.
    fn reach(&self, len: usize) -> usize {
        len
    }

    /// Whether decoding can go on from the first `len` tokens.
    fn can_decode(&self, len: usize) -> bool {
        self.reach(len) == len
    }

    /// Where a prefill run that could take these positions should end.
    fn cut(&self, _prompt: &Prompt, positions: Range<usize>) -> usize {
        positions.end
    }

    /// Makes room for a run that is about to start, and says what the device must be told. While a
    /// pool is empty it calls `evict`, which shrinks the prefix cache.
    fn extend(&mut self, run: &Run, writes: &mut Writes, evict: &mut dyn FnMut());

    /// Keeps what it takes to come back to the end of a prompt that has just been prefilled.
    fn checkpoint(&mut self, _len: usize) {}

    /// Forgets all but the first `len` tokens, from which it can go on.
    fn rewind(&mut self, len: usize);

    /// The state of another sequence that shares the first `len` tokens, which it can reach.
    fn fork(&self, len: usize) -> Box<dyn LayerState>;

    /// Where a state lies that was forked at `len`.
    fn extent(&self, len: usize) -> Extent;

    /// Makes an empty state one of `len` tokens, as `saved` was, and returns the blocks to fill.
    fn restore(&mut self, saved: &Extent, len: usize, evict: &mut dyn FnMut()) -> Vec<u32>;
}

/// The kinds of state.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Kind {
    Paged,
    Windowed,
    Recurrent,
}

/// The pages, or the checkpoint, that hold a prompt's state in the layers of one kind.
pub(crate) struct Extent {
    pub kind: Kind,
    /// Their numbers on the device.
    pub blocks: Vec<u32>,
    /// The index of the first among all of the sequence's pages.
    first: usize,
    /// The shortest beginning of the prompt that can go on from them.
    shortest: usize,
}

/// A whole prompt, as far as state is concerned.
#[derive(Default)]
pub(crate) struct Prompt {
    pub len: usize,
    /// Where later prompts are likely to depart from it, in order. The last is near its end.
    pub branches: Vec<usize>,
}

/// Consecutive rows of one sequence, in one run of a plan.
pub(crate) struct Run<'a> {
    pub slot: usize,
    pub role: Role,
    pub positions: Range<usize>,
    /// The place of its first row in the batch.
    pub row: usize,
    /// What it is a part of. A run that only times the kernels has an empty one.
    pub prompt: &'a Prompt,
    /// How many of the tokens before it may yet be rejected.
    pub lag: usize,
}

/// What the device must be told before a run: the name of a state, an offset, and words.
#[derive(Default)]
pub(crate) struct Writes(pub Vec<(&'static str, usize, Vec<u32>)>);

impl Writes {
    /// Neighbouring words travel together.
    fn push(&mut self, state: &'static str, offset: usize, words: Vec<u32>) {
        let before = |(name, start, known): &&mut (&str, usize, Vec<u32>)| {
            *name == state && start + known.len() == offset
        };
        match self.0.iter_mut().find(before) {
            _ if words.is_empty() => {}
            Some((.., known)) => known.extend(words),
            None => self.0.push((state, offset, words)),
        }
    }
}
