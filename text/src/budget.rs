//! A limit on the tokens of a turn's thinking.

use llguidance::toktrie::TokTrie;

use super::Piece;
use super::thinking::Splitter;

/// Follows a reply, and forces the closing marker once its thinking has used up the budget.
#[derive(Clone)]
pub(super) struct Budget {
    left: usize,
    splitter: Splitter,
    /// The tokens that must come next, last first.
    forced: Vec<u32>,
}

impl Budget {
    /// Allows `tokens` of thinking, from the state that `splitter` is in.
    pub fn new(tokens: usize, splitter: Splitter, trie: &TokTrie) -> Self {
        let mut budget = Self { left: tokens, splitter, forced: Vec::new() };
        budget.close_if_spent(trie);
        budget
    }

    /// Moves past a token of the reply.
    pub fn spend(&mut self, token: u32, trie: &TokTrie) {
        if self.splitter.closer().is_some() {
            self.left = self.left.saturating_sub(1);
        }
        let text = String::from_utf8_lossy(trie.token(token));
        text.chars().for_each(|c| self.splitter.route(c, &mut Piece::default()));
        self.forced.pop();
        // The marker must not cut a character that spans several tokens.
        if !text.ends_with(char::REPLACEMENT_CHARACTER) {
            self.close_if_spent(trie);
        }
    }

    /// The only token that may come next, while the closing marker is being forced.
    pub fn forced(&self) -> Option<u32> {
        self.forced.last().copied()
    }

    fn close_if_spent(&mut self, trie: &TokTrie) {
        let is_due = self.left == 0 && self.forced.is_empty();
        if let Some(closer) = self.splitter.closer().filter(|_| is_due) {
            self.forced = trie.greedy_tokenize(closer.as_bytes()).into_iter().rev().collect();
        }
    }
}
