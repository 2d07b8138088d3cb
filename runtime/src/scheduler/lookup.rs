//! N-gram lookup: drafting that a text goes on as it did when it last ended the same way.

use hashbrown::HashMap;

/// The tokens that must match before a draft is made.
const NGRAM: usize = 3;
/// A longer match than this says no more.
const LONGEST_MATCH: usize = 64;

/// An index of a text that only ever grows.
#[derive(Default)]
pub(super) struct Lookup {
    /// Where each run of tokens last ended.
    ends: HashMap<[u32; NGRAM], usize>,
    /// How many tokens are indexed.
    len: usize,
    /// How many of the latest tokens repeat those that lie `distance` before them.
    matched: usize,
    distance: usize,
}

impl Lookup {
    /// How many tokens are worth drafting: a repetition tends to last as long again as it has.
    pub fn confidence(&mut self, tokens: &[u32]) -> usize {
        for end in self.len + 1..=tokens.len() {
            self.index(&tokens[..end]);
        }
        (self.matched + 1).saturating_sub(NGRAM)
    }

    /// The next `len` tokens, which are no more than its [confidence](Self::confidence).
    pub fn draft(&self, tokens: &[u32], len: usize) -> Vec<u32> {
        tokens[tokens.len() - self.distance..].iter().copied().cycle().take(len).collect()
    }

    /// Takes in a text's last token. A match that goes on is preferred to a later one.
    fn index(&mut self, tokens: &[u32]) {
        self.len = tokens.len();
        let Some(&key) = tokens.last_chunk() else { return };
        let earlier = self.ends.insert(key, self.len);
        if self.matched > 0 && key[NGRAM - 1] == tokens[self.len - 1 - self.distance] {
            self.matched += 1;
        } else {
            let end = earlier.unwrap_or(0);
            let pairs = tokens[..end].iter().rev().zip(tokens.iter().rev()).take(LONGEST_MATCH);
            self.matched = pairs.take_while(|(a, b)| a == b).count();
            self.distance = self.len - end;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn draft(text: &str) -> String {
        let (tokens, mut lookup) = (Vec::from_iter(text.chars().map(u32::from)), Lookup::default());
        let len = lookup.confidence(&tokens);
        lookup.draft(&tokens, len).into_iter().filter_map(char::from_u32).collect()
    }

    #[test]
    fn a_longer_match_earns_a_longer_draft() {
        let drafts = ["abcdefgh ab", "abcdefgh abc", "abcdefgh abcde", "aaaaaa"].map(draft);
        assert_eq!(drafts, ["", "d", "fgh", "aaa"]);
    }

    #[test]
    fn a_copy_is_followed_past_a_later_match() {
        assert_eq!(draft("xyzabc123 abc456 xyzabc"), "123 ");
    }
}
