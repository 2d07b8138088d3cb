//! The gated delta rule: linear attention whose memory is one matrix for each head.

use super::NodeId;

/// Rows in a chunk of a [scan](Recurrence::Scan).
pub const CHUNK: usize = 64;

/// As a scan's `source`, the state before any token: all zeros.
pub const NO_SLOT: u32 = u32::MAX;

/// For each value head, with a `size` by `size` matrix `S` and row after row:
///
/// ```text
/// q = query / sqrt(|query|² + epsilon) / sqrt(size)      k = key / sqrt(|key|² + epsilon)
/// a = exp(decay)      delta = beta (value - a S k)       S = a S + delta kᵀ      result = S q
/// ```
///
/// Value head `n` uses the query and key of head `n % key_heads`. The operation is an effect, as it
/// changes `states` and the log. A backend lays out a slot, and an entry of the log, as it likes.
#[derive(Clone, Debug)]
pub struct DeltaRule {
    /// `[rows, key_heads, size]`, where the size is 32, 64 or 128.
    pub queries: NodeId,
    /// `[rows, key_heads, size]`.
    pub keys: NodeId,
    /// `[rows, value_heads, size]`.
    pub values: NodeId,
    /// `[rows, value_heads]`: logarithms, none above zero.
    pub decays: NodeId,
    /// `[rows, value_heads]`, from zero to one.
    pub betas: NodeId,
    /// Keeps the norms away from zero.
    pub epsilon: f32,
    /// Float state of `[slots, value_heads, size * size]`.
    pub states: NodeId,
    /// Where each row's `S` comes from, and where it goes.
    pub recurrence: Recurrence<NodeId, NodeId>,
}

/// How rows meet the slots of a recurrent state. A `Word` stands for an integer.
#[derive(Clone, Debug, PartialEq)]
pub enum Recurrence<Word, Log> {
    /// All rows are one sequence's, in order, and the words are `[1]`.
    ///
    /// A backend may take a [`CHUNK`] of rows at a time, counted from the first. No result depends
    /// on later rows, and a scan from a snapshot gives the bits of the scan that took it.
    Scan {
        /// The slot to start from, or [`NO_SLOT`]. The scan writes to other slots only.
        source: Word,
        /// The slot that gets the state after the last row.
        target: Word,
        /// The slot that gets the state after `snapshot_rows`.
        snapshot: Word,
        /// A multiple of [`CHUNK`], up to the number of rows; zero for no snapshot.
        snapshot_rows: Word,
    },
    /// The rows are *runs*, each of consecutive positions of another sequence. The words are
    /// `[rows]`, and those of a run's first row speak for it.
    ///
    /// A row may yet be rejected, so its update `(a, delta, k)` goes to a ring, at its position
    /// modulo the ring's length, and not to the slot. A run first applies the logged updates from
    /// `applied` to its own position, and stores the state as it passes `settled`. The bits depend
    /// neither on how the rows are cut into runs nor on when they were settled.
    Steps {
        /// Float state of `[sequences, ring, value_heads, log_width(size)]`. The ring holds every
        /// position from `applied` to the run's end.
        log: Log,
        /// The sequence's slot, and its ring.
        slot: Word,
        /// The position of the run's first row.
        position: Word,
        /// The tokens that the slot's state has seen. With none, the slot is not read.
        applied: Word,
        /// The tokens that it has seen afterwards: from `applied` up to `position`.
        settled: Word,
        /// The rows of the run in its first row, and zero in the others.
        rows: Word,
    },
}

/// The floats that one head logs for one position: `delta`, `k`, and `a` padded to 16 bytes.
pub const fn log_width(size: usize) -> usize {
    2 * size + 4
}

impl<Word, Log> Recurrence<Word, Log> {
    /// Its words in the order they are declared, and its log if it has one.
    pub(crate) fn parts_mut(&mut self) -> (Vec<&mut Word>, Option<&mut Log>) {
        match self {
            Self::Scan { source, target, snapshot, snapshot_rows } => {
                (vec![source, target, snapshot, snapshot_rows], None)
            }
            Self::Steps { log, slot, position, applied, settled, rows } => {
                (vec![slot, position, applied, settled, rows], Some(log))
            }
        }
    }

    /// Its words, in the order they are declared.
    pub fn words(&self) -> Vec<&Word> {
        match self {
            Self::Scan { source, target, snapshot, snapshot_rows } => {
                vec![source, target, snapshot, snapshot_rows]
            }
            Self::Steps { slot, position, applied, settled, rows, .. } => {
                vec![slot, position, applied, settled, rows]
            }
        }
    }

    /// Its log, if it has one.
    pub fn log(&self) -> Option<&Log> {
        if let Self::Steps { log, .. } = self { Some(log) } else { None }
    }

    /// A scan whose n-th word is `word(n)`, or with a log, steps.
    pub fn from_fn(log: Option<Log>, word: impl FnMut(usize) -> Word) -> Self {
        match log {
            None => {
                let [source, target, snapshot, snapshot_rows] = std::array::from_fn(word);
                Self::Scan { source, target, snapshot, snapshot_rows }
            }
            Some(log) => {
                let [slot, position, applied, settled, rows] = std::array::from_fn(word);
                Self::Steps { log, slot, position, applied, settled, rows }
            }
        }
    }
}
