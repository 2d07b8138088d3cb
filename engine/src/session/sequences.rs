//! The sequences of a session: their tokens, and their part of the KV cache.

use whipcrack_core::graph::PAGE;

use super::Blueprint;
use super::pages::{Budget, Page, Pool, Window};
use super::tally::Tally;
use crate::{Error, Sampling};

/// A claim on a part of one session's KV cache, until it is [released](crate::Session::release).
#[derive(Debug)]
pub struct Sequence(pub(super) usize);

pub(super) struct Sequences {
    slots: Vec<Option<Claim>>,
    global: Pool,
    /// Large enough for whatever the sequences that [`Self::global`] has room for can hold.
    sliding: Pool,
    budget: Option<Budget>,
}

pub(super) struct Claim {
    /// The tokens whose keys and values are in the cache.
    pub tokens: Vec<u32>,
    /// How many of the first were written by prefill alone, and so are as a cold one leaves them.
    prefilled: usize,
    /// The positions that were reserved.
    pub limit: usize,
    pub pages: Vec<Page>,
    window: Option<Window>,
    pub sampling: Sampling,
    /// What the device holds for the penalties, if that is known.
    pub tally: Option<Tally>,
}

impl Sequences {
    pub fn new(blueprint: &Blueprint) -> Self {
        Self {
            slots: (0..blueprint.sequences).map(|_| None).collect(),
            global: Pool::new(blueprint.pages()),
            sliding: Pool::new(blueprint.sliding_pages()),
            budget: blueprint.budget(),
        }
    }

    /// Takes every page that a sequence can come to need, so that it never fails halfway.
    pub fn admit(&mut self, limit: usize) -> Result<Sequence, Error> {
        let slot = self.slots.iter().position(Option::is_none).ok_or_else(|| {
            Error::Invalid(format!(
                "all {} sequences are in use; release one first",
                self.slots.len()
            ))
        })?;
        let available = self.global.free() * PAGE;
        if limit > available {
            return Err(Error::ContextFull { needed: limit, available });
        }
        self.slots[slot] = Some(Claim {
            tokens: Vec::new(),
            prefilled: 0,
            limit,
            pages: (0..limit.div_ceil(PAGE)).map(|_| self.global.take()).collect(),
            window: self.budget.map(Window::new),
            sampling: Sampling::GREEDY,
            tally: None,
        });
        Ok(Sequence(slot))
    }

    pub fn release(&mut self, sequence: Sequence) {
        self.slots.get_mut(sequence.0).and_then(Option::take);
    }

    pub fn claim(&mut self, sequence: &Sequence) -> Result<&mut Claim, Error> {
        let claim = self.slots.get_mut(sequence.0).and_then(Option::as_mut);
        claim.ok_or_else(|| Error::Invalid("the sequence belongs to another session".into()))
    }

    /// See [`Window::extend`]. A model without sliding layers gets no new pages.
    pub fn slide(&mut self, sequence: &Sequence, end: usize) -> (usize, Vec<u32>) {
        let window = self.slots[sequence.0].as_mut().and_then(|claim| claim.window.as_mut());
        window.map(|window| window.extend(end, &mut self.sliding)).unwrap_or_default()
    }
}

impl Claim {
    /// The position of the first of `more` tokens, if there is room for all.
    pub fn next(&self, more: usize) -> Result<usize, Error> {
        let (needed, available) = (self.tokens.len() + more, self.limit);
        if needed > available {
            Err(Error::ContextFull { needed, available })
        } else {
            Ok(self.tokens.len())
        }
    }

    /// Notes tokens that prefill has written, which may end a prompt.
    pub fn add_prefilled(&mut self, tokens: &[u32], ends_prompt: bool) {
        let exact = self.prefilled == self.tokens.len();
        self.tokens.extend(tokens);
        if exact {
            self.prefilled = self.tokens.len();
            if let Some(window) = self.window.as_mut().filter(|_| ends_prompt) {
                window.checkpoint(self.prefilled);
            }
        }
    }

    /// How many of a prompt's first tokens prefill has written already.
    pub fn shared_prefix(&self, prompt: &[u32]) -> usize {
        self.tokens[..self.prefilled].iter().zip(prompt).take_while(|(a, b)| a == b).count()
    }

    /// Keeps `len` tokens, or fewer if the sliding layers cannot go on from there. Returns how many.
    pub fn rewind(&mut self, len: usize) -> usize {
        let len = len.min(self.tokens.len());
        let len = self.window.as_mut().map_or(len, |window| window.rewind(len));
        self.tokens.truncate(len);
        (self.prefilled, self.tally) = (self.prefilled.min(len), None);
        len
    }
}
