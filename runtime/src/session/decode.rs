//! Running decode steps, and taking the picks of any run.

use whipcrack_core::graph::{Counts, NO_PICK};
use whipcrack_models::forward::state;

use super::Session;
use crate::sampling::device::Stage;
use crate::state::{Prompt, Run, Writes};
use crate::{Error, Role, Sequence};

/// A row whose token is to be picked: its sequence, and its position.
pub(crate) type Place<'a> = (&'a Sequence, usize);

impl Session {
    /// Writes the inputs of a decode step. The steps after it need none while the batch stays.
    pub(crate) fn start_decoding(&mut self, places: &[Place], tokens: &[u32]) -> Result<(), Error> {
        self.write_rows(places, tokens)?;
        self.write_sampling(places)
    }

    /// Starts a decode step. The host must know the tokens before each row's own.
    pub(crate) fn submit_decode(&mut self, places: &[Place]) -> Result<(), Error> {
        self.extend(places, self.lag)?;
        self.submit(Role::Decode, Counts::all(places.len()), places)
    }

    /// Appends generated tokens in one step, with the bits that decoding them one by one gives.
    pub(crate) fn replay(&mut self, sequence: &Sequence, tokens: &[u32]) -> Result<(), Error> {
        let start = self.sequences.get(sequence)?.next(tokens.len())?;
        let places: Vec<Place> = (start..start + tokens.len()).map(|at| (sequence, at)).collect();
        self.write_rows(&places, tokens)?;
        self.extend(&places, self.lag)?;
        self.submit(Role::Decode, Counts::all(tokens.len()), &[])?;
        self.sequences.get(sequence)?.tokens.extend(tokens);
        self.result().map(drop)
    }

    /// Waits for the oldest run, and returns its drafts or its picks, [`NO_PICK`] included.
    pub(crate) fn result(&mut self) -> Result<Vec<u32>, Error> {
        let mut result = self.executor.wait()?;
        self.ratings.take(&mut result);
        Ok(result)
    }

    /// Waits for the oldest run, and returns its picks.
    pub(super) fn wait(&mut self) -> Result<Vec<u32>, Error> {
        Some(self.result()?).filter(|picks| !picks.contains(&NO_PICK)).ok_or(Error::NotFinite)
    }

    /// One output row's logits in the latest run.
    pub(crate) fn logits_of(&mut self, row: usize) -> Result<&[f32], Error> {
        if self.fetched.is_empty() {
            self.fetched = self.logits()?;
        }
        Ok(&self.fetched[row * self.blueprint.vocabulary..][..self.blueprint.vocabulary])
    }

    pub(super) fn write_rows(&mut self, places: &[Place], tokens: &[u32]) -> Result<(), Error> {
        let (sequences, positions): (Vec<u32>, Vec<u32>) =
            places.iter().map(|&(sequence, at)| (sequence.slot as u32, at as u32)).unzip();
        self.executor.write(state::TOKENS, 0, tokens)?;
        self.executor.write(state::POSITIONS, 0, &positions)?;
        self.executor.write(state::SEQUENCES, 0, &sequences)?;
        self.blueprint.write_lookups(&mut *self.executor, tokens)
    }

    /// Readies the state of each sequence for its rows, which follow each other.
    pub(super) fn extend(&mut self, places: &[Place], lag: usize) -> Result<(), Error> {
        let (mut writes, mut row, prompt) = (Writes::default(), 0, &Prompt::default());
        for own in places.chunk_by(|a, b| a.0.slot == b.0.slot) {
            let (sequence, start) = own[0];
            let (slot, positions) = (sequence.slot, start..start + own.len());
            self.sequences.extend(
                &Run { slot, role: Role::Decode, positions, row, prompt, lag },
                &mut writes,
            );
            row += own.len();
        }
        self.write(writes)
    }

    pub(super) fn submit(
        &mut self,
        role: Role,
        counts: Counts,
        places: &[Place],
    ) -> Result<(), Error> {
        self.write_history(places)?;
        self.logit_rows = counts.outputs;
        self.fetched.clear();
        let plan = self.blueprint.plan_for(role, counts.tokens);
        self.executor.submit(plan, self.with_sampled(counts, places))?;
        self.ratings.expect(self.rows_of(Stage::Rate, places));
        Ok(())
    }
}
