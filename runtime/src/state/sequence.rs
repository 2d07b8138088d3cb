//! One sequence's tokens, and its state in every kind of layer.

use std::ops::Range;

use whipcrack_core::graph::{CHUNK, PAGE};

use super::paged::Paged;
use super::pool::{Page, holders};
use super::recurrent::Recurrent;
use super::windowed::Windowed;
use super::{Capacity, LayerState, Outline, Prompt, Run, Writes, common_prefix};
use crate::Error;

/// How many of a conversation's last turns are places to branch at. Three reach back to the start
/// of the answer before the last, from which a template strips the thinking.
const LAST_TURNS: usize = 3;

pub(crate) struct SequenceState {
    /// The tokens that the layers have seen, or will have after the next decode step.
    pub tokens: Vec<u32>,
    /// The positions that are reserved.
    pub limit: usize,
    /// How many of the first tokens were written by prefill alone, and so are as a cold one leaves
    /// them.
    prefilled: usize,
    /// Where its prompt departs from the one that it was reused from.
    departure: usize,
    paged: Paged,
    others: Vec<Box<dyn LayerState>>,
}

impl SequenceState {
    /// A state with no tokens, and with new pools, which its forks share.
    pub(super) fn root(capacity: &Capacity) -> Self {
        let mut others: Vec<Box<dyn LayerState>> = Vec::new();
        if let Some(budget) = capacity.window {
            others.push(Box::new(Windowed::new(budget, capacity.windowed_pages(), capacity.pages)));
        }
        if let Some(layout) = capacity.recurrent {
            others.push(Box::new(Recurrent::new(layout)));
        }
        let paged = Paged::new(capacity.pages);
        Self { tokens: Vec::new(), limit: 0, prefilled: 0, departure: 0, paged, others }
    }

    fn layers(&self) -> impl Iterator<Item = &dyn LayerState> {
        [&self.paged as &dyn LayerState].into_iter().chain(self.others.iter().map(|it| &**it))
    }

    fn layers_mut(&mut self) -> impl Iterator<Item = &mut (dyn LayerState + 'static)> {
        let paged: &mut (dyn LayerState + 'static) = &mut self.paged;
        [paged].into_iter().chain(self.others.iter_mut().map(|it| &mut **it))
    }

    pub(super) fn pages(&self) -> &[Page] {
        &self.paged.pages
    }

    pub(super) fn add_pages(&mut self, pages: impl Iterator<Item = Page>) {
        self.paged.pages.extend(pages);
    }

    /// Tells the device of pages that were reserved for rows which pass through no other layer.
    pub fn write_pages(&mut self, slot: usize, writes: &mut Writes) {
        self.paged.write_table(slot, writes);
    }

    /// The position of the first of `more` tokens, if there is room for all.
    pub fn next(&self, more: usize) -> Result<usize, Error> {
        let (needed, available) = (self.tokens.len() + more, self.limit);
        if needed > available {
            Err(Error::ContextFull { needed, available })
        } else {
            Ok(self.tokens.len())
        }
    }

    /// The longest prefix, up to `len`, from which all layers can go on with prefill.
    pub fn reach(&self, len: usize) -> usize {
        let reached = self.layers().fold(len, |len, layer| layer.reach(len));
        if reached == len { len } else { self.reach(reached) }
    }

    /// Whether all layers can go on with decoding from the first `len` tokens.
    pub fn can_decode(&self, len: usize) -> bool {
        self.layers().all(|layer| layer.can_decode(len))
    }

    /// A prompt for this sequence, whose turns end in one of some tokens. Conversations branch
    /// after the system prompt, at their last few turns, and wherever one has before.
    pub fn prompt(&self, tokens: &[u32], turn_ends: &[u32]) -> Prompt {
        // A prompt's last token is always run, for its logits.
        let last = tokens.len() - 1;
        let turns = (1..=last).filter(|&start| turn_ends.contains(&tokens[start - 1]));
        let mut branches = Vec::from_iter(turns.clone().rev().take(LAST_TURNS));
        // What follows the last turn is mostly the opening of an answer, which templates rewrite.
        let end = branches.first().copied().filter(|start| last - start < CHUNK).unwrap_or(last);
        branches.extend(turns.take(1).chain([self.departure.min(end), end]));
        branches.sort_unstable();
        branches.dedup();
        Prompt { len: tokens.len(), branches }
    }

    /// See [`LayerState::cut`].
    pub fn cut(&self, prompt: &Prompt, Range { start, end }: Range<usize>) -> usize {
        self.layers().fold(end, |end, layer| layer.cut(prompt, start..end))
    }

    /// See [`LayerState::extend`].
    pub(super) fn extend(&mut self, run: &Run, writes: &mut Writes, evict: &mut dyn FnMut()) {
        self.layers_mut().for_each(|layer| layer.extend(run, writes, evict));
    }

    /// Notes tokens that prefill has written, which may end a prompt.
    pub fn add_prefilled(&mut self, tokens: &[u32], ends_prompt: bool) {
        let is_exact = self.prefilled == self.tokens.len();
        self.tokens.extend(tokens);
        if is_exact {
            let len = self.tokens.len();
            self.prefilled = len;
            self.layers_mut().filter(|_| ends_prompt).for_each(|layer| layer.checkpoint(len));
        }
    }

    /// Keeps the first `len` tokens, from which it must be able to go on.
    pub fn rewind(&mut self, len: usize) {
        self.layers_mut().for_each(|layer| layer.rewind(len));
        self.tokens.truncate(len);
        self.prefilled = self.prefilled.min(len);
    }

    /// Keeps as much as it can of a prompt's beginning, and returns how many tokens that is.
    pub fn reuse(&mut self, prompt: &[u32]) -> usize {
        self.departure = self.shared_prefix(prompt);
        self.rewind(self.reach(self.departure));
        self.tokens.len()
    }

    /// How many of a prompt's first tokens prefill has written already.
    pub(super) fn shared_prefix(&self, prompt: &[u32]) -> usize {
        common_prefix(&self.tokens[..self.prefilled], prompt)
    }

    /// The longest prefix, up to `len`, that a fork can start with if it is to write to no page of
    /// this one's. A sequence that is written to no more can `give_up` its last page.
    pub(super) fn shareable(&self, len: usize, give_up: bool) -> usize {
        let len = self.reach(len);
        let is_own = |page: &Page| give_up && holders(page) == 1;
        let is_writable =
            len / PAGE + 1 == self.pages().len() && self.pages().last().is_some_and(is_own);
        match len % PAGE {
            0 => len,
            _ if is_writable => len,
            within => self.shareable(len - within, give_up),
        }
    }

    /// Where the state of a fork lies.
    pub(super) fn outline(&self) -> Outline {
        let extents = self.layers().map(|layer| layer.extent(self.tokens.len())).collect();
        Outline { tokens: self.tokens.clone(), extents }
    }

    /// See [`LayerState::restore`].
    pub(super) fn restore(
        &mut self,
        saved: &Outline,
        len: usize,
        evict: &mut dyn FnMut(),
    ) -> Vec<Vec<u32>> {
        (self.tokens, self.prefilled, self.departure) = (saved.tokens[..len].into(), len, len);
        let layers = self.layers_mut().zip(&saved.extents);
        layers.map(|(layer, extent)| layer.restore(extent, len, evict)).collect()
    }

    /// A sequence with as much as can be had of the first `len` tokens, in the same memory. Its
    /// prompt leaves the known ones at `departure`.
    pub(super) fn fork(&self, len: usize, departure: usize) -> Self {
        let len = self.reach(len.min(self.prefilled));
        Self {
            tokens: self.tokens[..len].into(),
            limit: len,
            prefilled: len,
            departure,
            paged: self.paged.prefix(len),
            others: self.others.iter().map(|layer| layer.fork(len)).collect(),
        }
    }
}
