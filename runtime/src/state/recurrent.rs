//! The state of recurrent layers, which cannot be cut back as a KV cache can.
//!
//! Prefill always starts from a checkpoint, and checkpoints lie on the edges of the scan's chunks.
//! So every token meets the same arithmetic however its prompt was cut or reused, at the price of
//! running up to a chunk of tokens again. Decoding goes on in the sequence's own slot, which trails
//! the latest tokens by a few: those are in a ring, from which they can be dropped.

use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use whipcrack_core::graph::CHUNK;
use whipcrack_models::forward::{RecurrentLayout, state};

use super::checkpoints::{Checkpoint, Checkpoints};
use super::{Extent, Kind, LayerState, Prompt, Run, Writes};
use crate::Role;

/// The largest [`Run::lag`].
pub(crate) const MOST_LAG: usize = 8;
/// A checkpoint at a branch takes a run of its own, so it must save at least this many tokens.
const SHORTEST_SAVING: usize = 2 * CHUNK;

/// The ring for runs of so many decode rows: the lag, the run before, and the run itself.
pub(crate) fn ring_for(longest_run: usize) -> usize {
    MOST_LAG + 2 * longest_run
}

#[derive(Clone)]
pub(super) struct Recurrent {
    layout: RecurrentLayout,
    pool: Arc<Mutex<Checkpoints>>,
    /// In order of position. Some may have been evicted.
    checkpoints: Vec<Arc<Checkpoint>>,
    /// The sequence's slot has seen the tokens before this range, and its ring has those within.
    logged: Range<usize>,
}

impl Recurrent {
    /// An empty state. Its forks share its checkpoints.
    pub fn new(layout: RecurrentLayout) -> Self {
        let pool = Arc::new(Mutex::new(Checkpoints::new(layout.checkpoints)));
        Self { layout, pool, checkpoints: Vec::new(), logged: 0..0 }
    }

    fn pool(&self) -> MutexGuard<'_, Checkpoints> {
        self.pool.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn valid(&self) -> impl DoubleEndedIterator<Item = &Checkpoint> {
        self.checkpoints.iter().map(|checkpoint| &**checkpoint).filter(|it| it.is_valid())
    }

    /// The chunk edges after `start` at which a prompt is worth a checkpoint.
    fn wanted(&self, prompt: &Prompt, start: usize) -> Vec<usize> {
        let pool = self.pool();
        let mut previous = self.valid().rfind(|it| pool.is_branch(it)).map_or(0, |it| it.position);
        let mut wanted = Vec::new();
        for (n, edge) in prompt.branches.iter().map(|&branch| edge_before(branch)).enumerate() {
            // The last is a snapshot within the prompt's last run, and costs next to nothing.
            let least = if n + 1 == prompt.branches.len() { 1 } else { SHORTEST_SAVING };
            if edge > start && edge >= previous + least {
                wanted.push(edge);
                previous = edge;
            }
        }
        wanted
    }

    fn scan(&mut self, Run { slot, positions, prompt, .. }: &Run) -> Vec<u32> {
        self.checkpoints.retain(|checkpoint| checkpoint.is_valid());
        let mut wanted = self.wanted(prompt, positions.start);
        wanted.retain(|&edge| edge <= positions.end);
        let edge = match positions.end < prompt.len {
            true => Some(edge_before(positions.end)).filter(|&edge| edge > positions.start),
            false => wanted.last().copied(),
        };
        let (source, mut pool) = (self.valid().next_back(), self.pool());
        // The first is the system prompt's, which other conversations will want too.
        self.valid().next().into_iter().chain(source).for_each(|it| pool.touch(it));
        let snapshot = edge.map(|edge| pool.take(source, edge, wanted.contains(&edge)));
        let places =
            (source.map(|it| it.index), snapshot.as_ref().map(|it| (it.index, it.position)));
        drop(pool);
        self.checkpoints.extend(snapshot);
        self.logged = positions.end..positions.end;
        self.layout.scan(*slot, positions.clone(), places.0, places.1)
    }

    fn steps(&mut self, Run { slot, positions, lag, .. }: &Run) -> Vec<u32> {
        let applied = self.logged.start;
        assert!(self.can_decode(positions.start) && positions.end - applied <= self.layout.ring);
        let settled = applied.max(positions.start.saturating_sub(*lag));
        self.logged = settled..positions.end;
        self.layout.steps(*slot, positions.clone(), applied, settled)
    }
}

fn edge_before(position: usize) -> usize {
    position - position % CHUNK
}

impl LayerState for Recurrent {
    fn reach(&self, len: usize) -> usize {
        self.valid().map(|checkpoint| checkpoint.position).rfind(|&at| at <= len).unwrap_or(0)
    }

    fn can_decode(&self, len: usize) -> bool {
        (self.logged.start..=self.logged.end).contains(&len)
    }

    /// A run takes one snapshot, and the next run starts there. Only a prompt's last run can go on
    /// past it.
    fn cut(&self, prompt: &Prompt, positions: Range<usize>) -> usize {
        match self.wanted(prompt, positions.start)[..] {
            [_] if positions.end == prompt.len => positions.end,
            [first, ..] => first.min(positions.end),
            [] => positions.end,
        }
    }

    fn extend(&mut self, run: &Run, writes: &mut Writes, _: &mut dyn FnMut()) {
        match run.role {
            Role::Prompt => writes.push(state::SCAN, 0, self.scan(run)),
            Role::Decode => {
                writes.push(state::STEPS, run.row * RecurrentLayout::ROW_WORDS, self.steps(run));
            }
        }
    }

    fn rewind(&mut self, len: usize) {
        self.checkpoints.retain(|checkpoint| checkpoint.position <= len);
        self.logged = if self.can_decode(len) { self.logged.start..len } else { 0..0 };
    }

    fn fork(&self, len: usize) -> Box<dyn LayerState> {
        let mut fork = Self { logged: 0..0, ..self.clone() };
        fork.rewind(len);
        fork.valid().next_back().inspect(|last| self.pool().promote(last));
        Box::new(fork)
    }

    /// The checkpoint may have just been evicted.
    fn extent(&self, len: usize) -> Extent {
        let last = self.checkpoints.iter().rfind(|checkpoint| checkpoint.position == len);
        let blocks = Vec::from_iter(last.map(|checkpoint| checkpoint.index as u32));
        Extent { kind: Kind::Recurrent, blocks, first: 0, shortest: len }
    }

    fn restore(&mut self, _: &Extent, len: usize, _: &mut dyn FnMut()) -> Vec<u32> {
        let checkpoint = self.pool().take(None, len, true);
        self.checkpoints.push(checkpoint);
        self.extent(len).blocks
    }
}
