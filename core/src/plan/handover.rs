//! Matvecs of which the host can compute a share, where it reads its own memory faster than the bus
//! carries it.
//!
//! The device's kernel stays what it was. Its fetches skip the host's share of the weights, and its
//! epilogue takes the host's raw sums in place of those that it computed from the stale memory there.
//! While [`Handover::SHARE`] is zero, the plan runs whole, like any other.

use super::{Plan, Step};
use crate::expr::BufferId;

/// Where a run is cut, so that the host works while the bus does.
#[derive(Clone, Debug)]
pub struct Handover {
    /// The index of the first step that fetches the matvec's weights.
    pub fetches: usize,
    /// The index of the matvec, which follows the last of them.
    pub matvec: usize,
    /// The steps that write the message, which only a run that is cut needs.
    pub export: Vec<Step>,
    /// For each row: the words of its [activations](crate::graph::Element::Q8), and then for each of
    /// its slots the expert that is left to the host, or [`Self::NO_EXPERT`].
    pub message: BufferId,
    /// The slots of a row; zero if the matvec is not routed.
    pub slots: usize,
    /// The weights that the host has a share of.
    pub parts: Vec<HostPart>,
    /// The width of [`Self::SUMS`].
    pub sums: usize,
}

/// Some rows of pinned weights: of one matrix, or of each expert. They are whole tiles.
#[derive(Clone, Debug)]
pub struct HostPart {
    /// The weights.
    pub source: BufferId,
    /// The rows.
    pub rows: std::ops::Range<usize>,
    /// The equal blocks that the weights are: the experts, or the pieces in which a matrix is shared.
    pub blocks: usize,
    /// The column of [`Handover::SUMS`] for the first row. Each further slot's follow the last row's.
    pub first_sum: usize,
}

impl Handover {
    /// The state with the host's share, of [`Self::WHOLE`], and a word of dither. Of a matrix the host
    /// takes the last `blocks * share / WHOLE` blocks. Of the experts that miss their cache it takes
    /// that share, rounded by the dither, and those stay uncached.
    pub const SHARE: &str = "host's share";
    /// The share that leaves the bus nothing.
    pub const WHOLE: usize = 256;
    /// The state with the host's sums, a row for each of the matvec's.
    pub const SUMS: &str = "host's sums";
    /// Stands for an expert that the device has.
    pub const NO_EXPERT: u32 = u32::MAX;
}

impl Plan {
    /// The plans that a run is cut into: for each handover one that ends in its message and one that
    /// fetches, and then the rest.
    pub fn stages(&self) -> Vec<Plan> {
        let stage = |steps: Vec<Step>, results: Vec<BufferId>| Plan {
            graph: self.graph.clone(),
            buffers: self.buffers.clone(),
            handovers: Vec::new(),
            steps,
            results,
            ..*self
        };
        let (mut stages, mut start) = (Vec::new(), 0);
        for Handover { fetches, matvec, export, message, .. } in &self.handovers {
            stages.push(stage([&self.steps[start..*fetches], export].concat(), vec![*message]));
            stages.push(stage(self.steps[*fetches..*matvec].to_vec(), Vec::new()));
            start = *matvec;
        }
        stages.push(stage(self.steps[start..].to_vec(), self.results.clone()));
        stages
    }
}
