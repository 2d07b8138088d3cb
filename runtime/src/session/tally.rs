//! The counts of a sequence's recent tokens, which the device's penalties read.

use std::ops::Range;

/// The host's copy of one sequence's counts. An image's tokens have none.
pub(super) struct Tally {
    counts: Vec<f32>,
    /// The positions that are counted.
    positions: Range<usize>,
}

impl Tally {
    pub fn new(vocabulary: usize, tokens: &[u32], positions: Range<usize>) -> Self {
        let mut counts = vec![0.0; vocabulary];
        let text = tokens[positions.clone()].iter().filter(|&&token| (token as usize) < vocabulary);
        text.for_each(|&token| counts[token as usize] += 1.0);
        Self { counts, positions }
    }

    /// Every token's count.
    pub fn counts(&self) -> &[f32] {
        &self.counts
    }

    /// Moves on to positions that lie a step further, and returns the tokens whose counts may have
    /// changed. It declines any other move.
    pub fn advance(&mut self, tokens: &[u32], positions: Range<usize>) -> Option<Vec<usize>> {
        let (left, entered) =
            (self.positions.start..positions.start, self.positions.end..positions.end);
        if [&left, &entered].iter().any(|moved| moved.end.wrapping_sub(moved.start) > 1) {
            return None;
        }
        self.positions = positions;
        let changes = left.map(|at| (at, -1.0)).chain(entered.map(|at| (at, 1.0)));
        let apply = |(position, change): (usize, f32)| {
            *self.counts.get_mut(tokens[position] as usize)? += change;
            Some(tokens[position] as usize)
        };
        Some(changes.filter_map(apply).collect())
    }
}
