//! Running the model's own block for multi-token prediction.

use whipcrack_core::graph::Counts;

use super::Session;
use crate::blueprint::mtp::{self, Verified};
use crate::state::Writes;
use crate::{Error, Sequence};

impl Session {
    /// Starts drafting from the latest decode step, which may still be running. The device finds how
    /// many of each sequence's rows that step accepted, and drafts from the last of them. The run's
    /// result is the drafts, sequence by sequence; they also stay there for [`mtp::drafted`] tokens.
    pub(crate) fn submit_drafts(&mut self, runs: &[(&Sequence, Verified)]) -> Result<(), Error> {
        let (mut words, mut writes) = (Vec::new(), Writes::default());
        for &(sequence, verified) in runs {
            self.sequences.get(sequence)?.write_pages(sequence.slot, &mut writes);
            words.extend(verified.words(sequence.slot, &self.samplers[sequence.slot].sampling));
        }
        self.write(writes)?;
        self.executor.write(mtp::REQUESTS, 0, &words)?;
        let plan = self.blueprint.draft_plan_for(runs.len());
        self.executor.submit(plan, Counts::all(runs.len()))?;
        self.ratings.expect(Vec::new());
        Ok(())
    }

    /// The logits behind each of the tokens that the block drafts after a sequence's row in the
    /// latest [`Session::decode`], which was the batch's first.
    #[doc(hidden)]
    pub fn draft_logits(&mut self, sequence: &Sequence) -> Result<Vec<Vec<f32>>, Error> {
        let position = self.sequences.get(sequence)?.next(self.blueprint.mtp)? - 1;
        self.submit_drafts(&[(sequence, Verified { row: 0, position, drafted: 0 })])?;
        self.result()?;
        let read = |n: usize| {
            let mut logits = vec![0.0; self.blueprint.draft_vocabulary];
            self.executor.read(&mtp::logits_name(n), 0, bytemuck::cast_slice_mut(&mut logits))?;
            Ok(logits)
        };
        (0..self.blueprint.mtp).map(read).collect()
    }
}
