//! A model loaded on a device, and the sequences that it is working on.

mod cached;
mod decode;
mod drafts;
mod images;
mod prefill;
mod profile;
mod progress;
mod routes;
mod sampler;
mod sharing;
mod swap;
mod tally;
#[cfg(test)]
mod tests;
mod traffic;

pub use profile::StepTime;
pub use routes::Routes;
pub use traffic::Traffic;
use whipcrack_core::backend::Executor;
use whipcrack_models::forward::state;

pub(crate) use self::decode::Place;
use self::images::Images;
pub(crate) use self::prefill::Wanted;
use self::sampler::{Ratings, Sampler};
use self::swap::Swap;
use crate::sampling::device::BIASES;
use crate::state::{Sequences, Writes};
use crate::{Blueprint, Error, Model, Options, Sampling, Sequence};

/// A loaded model with its KV cache.
///
/// A sequence's logits depend on its tokens, and on which of them were prefilled and which
/// decoded. They do not depend on the chunk size or on other sequences, down to the last bit.
/// A recurrent model prefills from its last checkpoint, so prefill after decoding computes the
/// decoded tokens again.
pub struct Session {
    blueprint: Blueprint,
    executor: Box<dyn Executor>,
    sequences: Sequences,
    swap: Swap,
    images: Option<Images>,
    /// For each sequence's slot.
    samplers: Vec<Sampler>,
    /// How many of the tokens before a decode step may yet be rejected.
    pub(crate) lag: usize,
    /// The rows of logits that the last run left.
    logit_rows: usize,
    /// Those logits, once the host has needed them.
    fetched: Vec<f32>,
    ratings: Ratings,
}

impl Session {
    /// Plans, compiles and uploads. All the device memory that the session will use is taken here.
    pub fn new(model: &Model, options: &Options) -> Result<Self, Error> {
        Self::load(Blueprint::new(model, options)?)
    }

    /// Compiles and uploads what is planned.
    pub fn load(blueprint: Blueprint) -> Result<Self, Error> {
        let executor = blueprint.load(&|_| ())?;
        Self::loaded(blueprint, executor)
    }

    fn loaded(blueprint: Blueprint, executor: Box<dyn Executor>) -> Result<Self, Error> {
        let encoder = blueprint.encoder.as_ref().map(|plan| plan.load()).transpose()?;
        Ok(Self {
            images: encoder.map(|encoder| Images::new(encoder, blueprint.sequences)),
            sequences: Sequences::new(&blueprint.capacity()),
            swap: Swap::new(&blueprint),
            samplers: (0..blueprint.sequences).map(|_| Sampler::GREEDY).collect(),
            // A step that runs ahead of a grammar's check may have to be run again.
            lag: 1,
            logit_rows: 0,
            fetched: Vec::new(),
            ratings: Ratings::new(blueprint.vocabulary),
            blueprint,
            executor,
        })
    }

    /// The device, the context and the plans.
    pub fn blueprint(&self) -> &Blueprint {
        &self.blueprint
    }

    /// Starts a sequence, and reserves the cache for `limit` of its tokens.
    pub fn admit(&mut self, limit: usize, sampling: Sampling) -> Result<Sequence, Error> {
        self.admit_with(&[], limit, sampling)
    }

    /// Changes how a sequence's tokens are picked from now on.
    pub fn set_sampling(&mut self, sequence: &Sequence, sampling: Sampling) -> Result<(), Error> {
        self.sequences.get(sequence)?;
        let (own, vocabulary) =
            (&mut self.samplers[sequence.slot].sampling, self.blueprint.vocabulary);
        let old = std::mem::replace(own, sampling.checked(vocabulary)?);
        if !(old.logit_bias.is_empty() && own.logit_bias.is_empty()) {
            let biases = own.biases(vocabulary);
            self.executor.write(
                BIASES,
                sequence.slot * vocabulary,
                bytemuck::cast_slice(&biases),
            )?;
        }
        Ok(())
    }

    /// Ends a sequence and frees its part of the cache.
    pub fn release(&mut self, sequence: Sequence) {
        self.sequences.release(sequence);
    }

    /// Readies a sequence for a whole new prompt: keeps what it can of the prompt's beginning,
    /// forgets all else, and returns how many tokens it kept. The caller appends the rest, which
    /// is never empty, and gets the very logits that a fresh sequence would give.
    ///
    /// Only tokens that prefill wrote are kept. Sliding-window layers can go on from their latest
    /// positions and from near the last few prompt ends, and recurrent ones from a checkpoint; an
    /// earlier change goes back to one of those.
    pub fn reuse(&mut self, sequence: &Sequence, prompt: &[u32]) -> Result<usize, Error> {
        self.check(prompt)?;
        let state = self.sequences.get(sequence)?;
        if prompt.len() > state.limit {
            return Err(Error::ContextFull { needed: prompt.len(), available: state.limit });
        }
        self.samplers[sequence.slot].tally = None;
        Ok(state.reuse(&prompt[..prompt.len() - 1]))
    }

    /// Forgets all of a sequence but its first `len` tokens. Those that sliding-window or recurrent
    /// layers need and no longer hold are prefilled again.
    pub fn truncate(&mut self, sequence: &Sequence, len: usize) -> Result<(), Error> {
        let state = self.sequences.get(sequence)?;
        let len = len.min(state.tokens.len());
        let kept = if state.can_decode(len) { len } else { state.reach(len.saturating_sub(1)) };
        let lost = state.tokens[kept..len].to_vec();
        self.rewind(sequence, kept)?;
        if lost.is_empty() { Ok(()) } else { self.append(sequence, &lost, Wanted::State).map(drop) }
    }

    /// Appends prompt tokens, and picks the token to follow them.
    pub fn prefill(&mut self, sequence: &Sequence, tokens: &[u32]) -> Result<u32, Error> {
        Ok(self.append(sequence, tokens, Wanted::Pick)?.expect("the last chunk has a pick"))
    }

    /// Appends prompt tokens, and shows `each` the logits that follow each one from index `from` on.
    pub fn prefill_logits(
        &mut self,
        sequence: &Sequence,
        tokens: &[u32],
        from: usize,
        mut each: impl FnMut(&[f32]),
    ) -> Result<(), Error> {
        let from = self.tokens(sequence)?.len().saturating_add(from);
        self.append(sequence, tokens, Wanted::Logits(from, &mut each)).map(drop)
    }

    /// Appends one generated token to each of some sequences, and picks the next for each.
    pub fn decode(&mut self, batch: &[(&Sequence, u32)]) -> Result<Vec<u32>, Error> {
        let tokens: Vec<u32> = batch.iter().map(|&(_, token)| token).collect();
        self.check(&tokens)?;
        let mut places: Vec<Place> = Vec::new();
        for &(sequence, _) in batch {
            if places.iter().any(|(earlier, _)| earlier.slot == sequence.slot) {
                return Err(Error::Invalid("a sequence can be in a batch only once".into()));
            }
            places.push((sequence, self.sequences.get(sequence)?.next(1)?));
        }
        for &(sequence, token) in batch {
            self.ready_to_decode(sequence)?;
            self.push(sequence, token)?;
        }
        self.start_decoding(&places, &tokens)?;
        self.submit_decode(&places)?;
        self.wait()
    }

    /// The logits behind the picks of the last [`Session::prefill`] or [`Session::decode`], row
    /// after row.
    pub fn logits(&mut self) -> Result<Vec<f32>, Error> {
        let mut logits = vec![0.0_f32; self.logit_rows * self.blueprint.vocabulary];
        self.executor.read(state::LOGITS, 0, bytemuck::cast_slice_mut(&mut logits))?;
        Ok(logits)
    }

    /// Leaves nothing for [`Session::logits`] to return.
    pub(crate) fn forget_logits(&mut self) {
        self.logit_rows = 0;
    }

    /// Keeps a sequence's first `len` tokens, from which its layers must be able to go on.
    fn rewind(&mut self, sequence: &Sequence, len: usize) -> Result<(), Error> {
        self.sequences.get(sequence)?.rewind(len);
        self.samplers[sequence.slot].tally = None;
        Ok(())
    }

    /// A sequence that was just reused may have only a checkpoint, which decoding cannot start from.
    fn ready_to_decode(&mut self, sequence: &Sequence) -> Result<(), Error> {
        let state = self.sequences.get(sequence)?;
        let len = state.tokens.len();
        if state.can_decode(len) { Ok(()) } else { self.truncate(sequence, len) }
    }

    /// Readies the device for a run whose state has been extended.
    fn write(&mut self, Writes(writes): Writes) -> Result<(), Error> {
        self.swap_out()?;
        let write =
            |(state, offset, words): (_, _, Vec<u32>)| self.executor.write(state, offset, &words);
        Ok(writes.into_iter().try_for_each(write)?)
    }

    fn check(&self, tokens: &[u32]) -> Result<(), Error> {
        check_tokens(tokens, self.blueprint.vocabulary)
    }
}

/// Refuses what a model with such a vocabulary cannot run.
pub(crate) fn check_tokens(tokens: &[u32], vocabulary: usize) -> Result<(), Error> {
    if tokens.is_empty() {
        return Err(Error::Invalid("there are no tokens to run; give a prompt".into()));
    }
    match tokens.iter().find(|&&token| token as usize >= vocabulary) {
        Some(token) => {
            Err(Error::Invalid(format!("token {token} is not among this model's {vocabulary}")))
        }
        None => Ok(()),
    }
}
