//! Sequences that begin in the pages of others, and take more only as they grow.

use super::Session;
use crate::{Error, Sampling, Sequence};

impl Session {
    /// Like [`Session::admit`], but the sequence holds the longest beginning of `prefix` that is in
    /// a cache already, the device's or the host's.
    pub(crate) fn admit_with(
        &mut self,
        prefix: &[u32],
        limit: usize,
        sampling: Sampling,
    ) -> Result<Sequence, Error> {
        let sampling = sampling.checked(self.blueprint.vocabulary)?;
        if limit > self.blueprint.context {
            return Err(Error::ContextFull { needed: limit, available: self.blueprint.context });
        }
        let saved = self.swap.cache.find(prefix, self.sequences.cached(prefix));
        let sequence = self.sequences.admit(if saved.is_some() { &[] } else { prefix }, limit)?;
        match saved {
            Some((saved, len)) => self.swap_in(&sequence, &saved, len)?,
            None => self.swap_out()?,
        }
        self.samplers[sequence.slot].tally = None;
        self.set_images(&sequence, Vec::new())?;
        self.set_sampling(&sequence, sampling)?;
        Ok(sequence)
    }

    /// Raises a sequence's limit, and returns whether the cache had the room.
    pub(crate) fn reserve(&mut self, sequence: &Sequence, limit: usize) -> Result<bool, Error> {
        let has_room =
            limit <= self.blueprint.context && self.sequences.reserve(sequence, limit)?;
        self.swap_out().map(|()| has_room)
    }

    /// Ends a sequence, and keeps its prompt for later ones until the pages are needed.
    pub(crate) fn retire(&mut self, sequence: Sequence) {
        self.sequences.retire(sequence);
    }

    /// The tokens that a sequence holds.
    pub(crate) fn tokens(&mut self, sequence: &Sequence) -> Result<&[u32], Error> {
        Ok(&self.sequences.get(sequence)?.tokens)
    }

    /// Appends a token that a decode step has computed, or is about to.
    pub(crate) fn push(&mut self, sequence: &Sequence, token: u32) -> Result<(), Error> {
        self.sequences.get(sequence)?.tokens.push(token);
        Ok(())
    }

    /// A sequence's limit, and how its tokens are picked.
    pub(crate) fn settings(&mut self, sequence: &Sequence) -> Result<(usize, Sampling), Error> {
        Ok((self.sequences.get(sequence)?.limit, self.samplers[sequence.slot].sampling.clone()))
    }
}
