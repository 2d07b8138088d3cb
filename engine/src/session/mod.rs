//! A model loaded on a device, and the sequences that it is working on.

mod blueprint;
mod generation;
mod pages;
mod profile;

pub use blueprint::{Blueprint, Footprint};
pub use generation::Generation;
pub use pages::Sequence;
pub use profile::StepTime;
use whipcrack_core::backend::Executor;
use whipcrack_core::graph::{Counts, NO_PICK};
use whipcrack_core::plan::Role;

use crate::forward::state;
use crate::{Error, Model, Options, Sampling};
use pages::Pages;

/// A loaded model with its KV cache.
///
/// A sequence's logits depend on its tokens, and on which of them were prefilled and which
/// decoded. They do not depend on the chunk size or on other sequences, down to the last bit.
pub struct Session {
    blueprint: Blueprint,
    executor: Box<dyn Executor>,
    pages: Pages,
    /// The rows of logits that the last run left.
    logit_rows: usize,
}

impl Session {
    /// Plans, compiles and uploads. All the memory that the session will use is taken here.
    pub fn new(model: &Model, options: &Options) -> Result<Self, Error> {
        Self::load(Blueprint::new(model, options)?)
    }

    /// Compiles and uploads what is planned.
    pub fn load(blueprint: Blueprint) -> Result<Self, Error> {
        let executor = blueprint.backend.load(&blueprint.plans)?;
        let pages = Pages::new(blueprint.pages(), blueprint.sequences);
        Ok(Self { blueprint, executor, pages, logit_rows: 0 })
    }

    /// The device, the context and the plans.
    pub fn blueprint(&self) -> &Blueprint {
        &self.blueprint
    }

    /// Starts a sequence, and reserves the cache for `limit` of its tokens.
    pub fn admit(&mut self, limit: usize, sampling: Sampling) -> Result<Sequence, Error> {
        if !(0.0..=1e6).contains(&sampling.temperature) {
            return Err(Error::Invalid(format!(
                "the temperature must be zero or more, not {}",
                sampling.temperature
            )));
        }
        if limit > self.blueprint.context {
            return Err(Error::ContextFull { needed: limit, available: self.blueprint.context });
        }
        let sequence = self.pages.admit(limit)?;
        let pages = &self.pages.claim(&sequence)?.pages;
        self.executor.write(state::PAGES, sequence.0 * self.blueprint.pages(), pages)?;
        self.executor.write(state::TEMPERATURES, sequence.0, &[sampling.temperature.to_bits()])?;
        self.executor.write(state::SEEDS, sequence.0, &[sampling.seed])?;
        Ok(sequence)
    }

    /// Ends a sequence and frees its part of the cache.
    pub fn release(&mut self, sequence: Sequence) {
        self.pages.release(sequence);
    }

    /// Forgets all of a sequence but its first `len` tokens.
    pub fn truncate(&mut self, sequence: &Sequence, len: usize) -> Result<(), Error> {
        let claim = self.pages.claim(sequence)?;
        claim.len = claim.len.min(len);
        Ok(())
    }

    /// Appends prompt tokens, and picks the token to follow them.
    pub fn prefill(&mut self, sequence: &Sequence, tokens: &[u32]) -> Result<u32, Error> {
        self.run_prompt(sequence, tokens, tokens.len().saturating_sub(1), None)
    }

    /// Appends prompt tokens, and shows `each` the logits that follow each one from index `from` on.
    pub fn prefill_logits(
        &mut self,
        sequence: &Sequence,
        tokens: &[u32],
        from: usize,
        mut each: impl FnMut(&[f32]),
    ) -> Result<(), Error> {
        self.run_prompt(sequence, tokens, from, Some(&mut each)).map(drop)
    }

    /// Appends one generated token to each of some sequences, and picks the next for each.
    pub fn decode(&mut self, batch: &[(&Sequence, u32)]) -> Result<Vec<u32>, Error> {
        let plan = self.start_decoding(batch)?;
        self.submit(plan, Counts { tokens: batch.len(), outputs: batch.len(), sampled: 0 })?;
        let picks = self.wait()?;
        for (sequence, _) in batch {
            self.pages.claim(sequence)?.len += 1;
        }
        Ok(picks)
    }

    /// Appends a prompt, and generates from there until the sequence's limit. The last token that
    /// the iterator gave is not yet part of the sequence.
    pub fn generate<'s>(
        &'s mut self,
        sequence: &'s Sequence,
        prompt: &[u32],
    ) -> Result<Generation<'s>, Error> {
        let first = self.prefill(sequence, prompt)?;
        Ok(Generation::new(self, sequence, first))
    }

    /// The logits behind the picks of the last [`Session::prefill`] or [`Session::decode`], row
    /// after row.
    pub fn logits(&mut self) -> Result<Vec<f32>, Error> {
        let mut logits = vec![0.0_f32; self.logit_rows * self.blueprint.vocabulary];
        self.executor.read(state::LOGITS, bytemuck::cast_slice_mut(&mut logits))?;
        Ok(logits)
    }

    fn run_prompt(
        &mut self,
        sequence: &Sequence,
        tokens: &[u32],
        from: usize,
        mut each: Option<&mut LogitsSink>,
    ) -> Result<u32, Error> {
        self.check(tokens.iter().copied())?;
        let start = self.pages.claim(sequence)?.next(tokens.len())?;
        let capacity = self.blueprint.plans[0].capacity;
        let (mut done, mut pick) = (0, NO_PICK);
        while done < tokens.len() {
            let first_output = from.max(done);
            let end = tokens
                .len()
                .min(done + capacity.tokens)
                .min(first_output.saturating_add(capacity.outputs));
            let outputs: Vec<u32> = (first_output..end).map(|row| (row - done) as u32).collect();
            self.write_prompt(sequence, start + done, &tokens[done..end], &outputs)?;
            self.submit(0, Counts { tokens: end - done, outputs: outputs.len(), sampled: 0 })?;
            pick = self.wait()?.pop().unwrap_or(pick);
            self.pages.claim(sequence)?.len = start + end;
            if let Some(each) = &mut each {
                self.logits()?.chunks(self.blueprint.vocabulary).for_each(each);
            }
            done = end;
        }
        Ok(pick)
    }

    fn write_prompt(
        &mut self,
        sequence: &Sequence,
        start: usize,
        tokens: &[u32],
        outputs: &[u32],
    ) -> Result<(), Error> {
        let positions: Vec<u32> = (start as u32..).take(tokens.len()).collect();
        self.write_rows(tokens, &positions, &vec![sequence.0 as u32; tokens.len()])?;
        Ok(self.executor.write(state::OUTPUTS, 0, outputs)?)
    }

    /// Writes the inputs of a decode step, and returns its plan.
    fn start_decoding(&mut self, batch: &[(&Sequence, u32)]) -> Result<usize, Error> {
        self.check(batch.iter().map(|&(_, token)| token))?;
        let (mut tokens, mut positions, mut sequences) = (Vec::new(), Vec::new(), Vec::new());
        for &(sequence, token) in batch {
            if sequences.contains(&(sequence.0 as u32)) {
                return Err(Error::Invalid("a sequence can be in a batch only once".into()));
            }
            positions.push(self.pages.claim(sequence)?.next(1)? as u32);
            sequences.push(sequence.0 as u32);
            tokens.push(token);
        }
        self.write_rows(&tokens, &positions, &sequences)?;
        Ok(self.blueprint.plan_for(Role::Decode, batch.len()))
    }

    fn write_rows(
        &mut self,
        tokens: &[u32],
        positions: &[u32],
        sequences: &[u32],
    ) -> Result<(), Error> {
        let rows =
            [(state::TOKENS, tokens), (state::POSITIONS, positions), (state::SEQUENCES, sequences)];
        Ok(rows.into_iter().try_for_each(|(name, words)| self.executor.write(name, 0, words))?)
    }

    fn check(&self, mut tokens: impl ExactSizeIterator<Item = u32>) -> Result<(), Error> {
        let vocabulary = self.blueprint.vocabulary;
        if tokens.len() == 0 {
            return Err(Error::Invalid("there are no tokens to run; give a prompt".into()));
        }
        match tokens.find(|&token| token as usize >= vocabulary) {
            Some(token) => {
                Err(Error::Invalid(format!("token {token} is not among this model's {vocabulary}")))
            }
            None => Ok(()),
        }
    }

    fn submit(&mut self, plan: usize, counts: Counts) -> Result<(), Error> {
        self.logit_rows = counts.outputs;
        Ok(self.executor.submit(plan, counts)?)
    }

    fn wait(&mut self) -> Result<Vec<u32>, Error> {
        let picks = self.executor.wait()?;
        if picks.contains(&NO_PICK) { Err(Error::NotFinite) } else { Ok(picks) }
    }
}

type LogitsSink<'a> = dyn FnMut(&[f32]) + 'a;
