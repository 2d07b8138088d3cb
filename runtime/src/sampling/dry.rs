//! DRY ("don't repeat yourself"): a penalty on the tokens that would lengthen a repetition.
//!
//! Wherever the text's last `n` tokens have stood before, the token that followed them then loses
//! `multiplier * base ^ (n - allowed length)`. A repetition never reaches back over a *breaker*,
//! such as a line end, so that the fixed parts of a chat or a list can recur.

use std::sync::Arc;

use hashbrown::{HashMap, HashSet};

use super::Sampling;
use crate::{Error, Tokenizer};

const MOST_BREAKERS: usize = 1024;
/// A longer breaker is cut to this many bytes, as in llama.cpp.
const BREAKER_BYTES: usize = 40;
/// The largest penalty: finite, and small enough that a banned token stays below a penalized one.
const MOST_PENALTY: f32 = 1e20;

/// The strings that end a repetition for [DRY](Sampling::dry_multiplier), as one vocabulary spells
/// them. It is cheap to clone.
#[derive(Clone, Debug, PartialEq)]
pub struct DryBreakers(Option<Arc<Spellings>>);

#[derive(Debug, Default, PartialEq)]
struct Spellings {
    /// The tokens that hold a whole breaker.
    whole: HashSet<u32>,
    /// The tokens that end with the start of a breaker, each with places in `rests`.
    heads: HashMap<u32, Vec<usize>>,
    /// For each such start, the runs of tokens that complete it.
    rests: Vec<Vec<Vec<u32>>>,
}

impl DryBreakers {
    /// No breakers.
    pub const NONE: Self = Self(None);
    /// llama.cpp's default strings.
    pub const DEFAULT_STRINGS: [&str; 4] = ["\n", ":", "\"", "*"];

    /// Finds the tokens that spell up to 1,024 strings, of which the first 40 bytes count. This
    /// reads the whole vocabulary, so keep the result.
    pub fn new(tokenizer: &Tokenizer, strings: &[impl AsRef<str>]) -> Result<Self, Error> {
        if strings.len() > MOST_BREAKERS {
            return Err(Error::Invalid(format!(
                "DRY takes at most {MOST_BREAKERS} sequence breakers, not {}",
                strings.len()
            )));
        }
        let cut = strings.iter().map(AsRef::as_ref).filter(|text| !text.is_empty());
        let cut = Vec::from_iter(cut.map(|text| &text[..text.floor_char_boundary(BREAKER_BYTES)]));
        if cut.is_empty() {
            return Ok(Self::NONE);
        }
        let pieces = (0..tokenizer.len() as u32).map(|token| tokenizer.piece(token));
        let spellings = Spellings::new(&cut, pieces, |rest| tokenizer.encode_bare(rest, false));
        Ok(Self(Some(Arc::new(spellings))))
    }

    fn is_whole(&self, token: u32) -> bool {
        self.0.as_ref().is_some_and(|spellings| spellings.whole.contains(&token))
    }

    /// How many tokens follow the breaker that starts last; without one, all of them.
    fn unbroken(&self, tokens: &[u32]) -> usize {
        let after = |start: usize| {
            let len = self.0.as_ref()?.breaker_at(&tokens[start..])?;
            Some(tokens.len() - start - len)
        };
        (0..tokens.len()).rev().find_map(after).unwrap_or(tokens.len())
    }
}

impl Spellings {
    fn new(
        breakers: &[&str],
        pieces: impl Iterator<Item = Vec<u8>>,
        encode: impl Fn(&str) -> Vec<u32>,
    ) -> Self {
        let mut found = Self::default();
        // A trie of the breakers: each start of one, with its place in `rests`.
        let mut starts: HashMap<&[u8], usize> = HashMap::new();
        for breaker in breakers {
            for len in 1..=breaker.len() {
                let place = *starts.entry(&breaker.as_bytes()[..len]).or_insert(found.rests.len());
                found.rests.resize(starts.len(), Vec::new());
                found.rests[place].extend(breaker.get(len..).map(&encode));
            }
        }
        let breakers: HashSet<&[u8]> = breakers.iter().map(|text| text.as_bytes()).collect();
        for (token, piece) in (0..).zip(pieces) {
            for from in 0..piece.len() {
                for to in from + 1..=piece.len() {
                    let Some(&place) = starts.get(&piece[from..to]) else { break };
                    if breakers.contains(&piece[from..to]) {
                        found.whole.insert(token);
                    }
                    if to == piece.len() {
                        found.heads.entry(token).or_default().push(place);
                    }
                }
            }
        }
        found
    }

    /// The length of the longest breaker that starts in the first of some tokens.
    fn breaker_at(&self, tokens: &[u32]) -> Option<usize> {
        let (head, tail) = tokens.split_first()?;
        let rests = self.heads.get(head).into_iter().flatten().flat_map(|&at| &self.rests[at]);
        let lengths = rests.filter(|rest| tail.starts_with(rest)).map(|rest| 1 + rest.len());
        lengths.chain(self.whole.contains(head).then_some(1)).max()
    }
}

impl Sampling {
    pub(crate) fn uses_dry(&self) -> bool {
        self.dry_multiplier > 0.0 && self.dry_base >= 1.0 && self.dry_window > 0
    }

    /// The tokens of a vocabulary that would lengthen a repetition in `tokens`, with their penalties.
    pub(crate) fn dry_penalties(&self, tokens: &[u32], vocabulary: usize) -> Vec<(usize, f32)> {
        let window = if self.uses_dry() { self.dry_window } else { 0 };
        let recent = &tokens[tokens.len().saturating_sub(window)..];
        let unbroken = self.dry_breakers.unbroken(recent);
        if unbroken < self.dry_allowed_length {
            return Vec::new();
        }
        let mut longest: HashMap<u32, usize> = HashMap::new();
        if self.dry_allowed_length == 0 {
            // Every token has followed a repetition of length zero.
            longest.extend(recent.iter().skip(1).map(|&token| (token, 0)));
        }
        for (end, len) in suffix_matches(recent).into_iter().skip(1) {
            if let Some(excess) = len.min(unbroken).checked_sub(self.dry_allowed_length) {
                let most = longest.entry(recent[end]).or_default();
                *most = excess.max(*most);
            }
        }
        longest.retain(|&token, _| {
            (token as usize) < vocabulary && !self.dry_breakers.is_whole(token)
        });
        let penalty = |excess: usize| self.dry_multiplier * self.dry_base.powf(excess as f32);
        longest
            .into_iter()
            .map(|(token, n)| (token as usize, penalty(n).min(MOST_PENALTY)))
            .collect()
    }
}

/// The end and the length of each match of a suffix of `tokens`, from the whole of them backwards.
/// This is the Z-function of the reversed tokens, at only the places where it is not zero.
fn suffix_matches(tokens: &[u32]) -> Vec<(usize, usize)> {
    let Some(&last) = tokens.last() else { return Vec::new() };
    let before = |end: usize| tokens[..end].iter().rev();
    let mut matches = vec![(tokens.len(), tokens.len())];
    // The match that reaches furthest back. One inside it agrees as far as its twin in the suffix.
    let (mut furthest, mut start) = (0, tokens.len());
    for end in (1..tokens.len()).rev().filter(|end| tokens[end - 1] == last) {
        let known = match end > start {
            true => matches[matches.len() - furthest].1.min(end - start),
            false => 0,
        };
        let pairs = before(tokens.len() - known).zip(before(end - known));
        let len = known + pairs.take_while(|(a, b)| a == b).count();
        if end - len < start {
            (furthest, start) = (matches.len(), end - len);
        }
        matches.push((end, len));
    }
    matches
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each letter is a token, as is each of `LONGER` after them.
    const LETTERS: &str = "abcdxy:";
    const LONGER: [&str; 2] = [" :-", "-x"];

    fn tokens(text: &str) -> Vec<u32> {
        text.chars().map(|letter| LETTERS.find(letter).unwrap() as u32).collect()
    }

    fn penalties(text: &[u32], breakers: &[&str], change: impl Fn(&mut Sampling)) -> [f32; 9] {
        let pieces = LETTERS.bytes().map(|letter| vec![letter]).chain(LONGER.map(Vec::from));
        let mut sampling = Sampling { dry_multiplier: 1.0, dry_base: 2.0, ..Sampling::GREEDY };
        sampling.dry_breakers = DryBreakers(Some(Spellings::new(breakers, pieces, tokens).into()));
        change(&mut sampling);
        let mut scores = [0.0; 9];
        sampling.dry_penalties(text, 9).into_iter().for_each(|(token, it)| scores[token] = it);
        scores
    }

    #[test]
    fn a_token_pays_for_the_longest_repetition_that_it_would_lengthen() {
        let text = tokens("dabcxbcycadabc");
        assert_eq!(penalties(&text, &[], |_| ())[..6], [0.0, 0.0, 0.0, 0.0, 4.0, 1.0]);
        let strict = penalties(&text, &[], |it| it.dry_allowed_length = 1);
        assert_eq!(strict[..6], [1.0, 0.0, 0.0, 0.0, 8.0, 2.0]);
        let all = penalties(&tokens("dabcb"), &[], |it| it.dry_allowed_length = 0);
        assert_eq!(all[..4], [1.0, 1.0, 2.0, 0.0]);
        assert_eq!(penalties(&text, &[], |it| it.dry_window = 12)[4..6], [1.0, 1.0]);
        assert_eq!(penalties(&[0; 500], &[], |_| ())[0], MOST_PENALTY);
    }

    #[test]
    fn a_repetition_starts_after_the_last_breaker_and_a_breaker_goes_free() {
        let of_d = |start: &[u32], breakers: &[&str]| {
            let text = [start, &tokens("abcd"), start, &tokens("abc")].concat();
            penalties(&text, breakers, |_| ())[3]
        };
        assert_eq!([of_d(&tokens("y:"), &[]), of_d(&tokens("y:"), &[":"])], [8.0, 2.0]);
        // Within a token; over two, from within the first; and only begun.
        assert_eq!([of_d(&[7], &[":"]), of_d(&[8, 5], &["xy"])], [2.0, 2.0]);
        assert_eq!([of_d(&[8], &["xab"]), of_d(&[8], &["xy"])], [0.0, 4.0]);
        let colon = |breakers: &[&str]| penalties(&tokens("abc:abc"), breakers, |_| ())[6];
        assert_eq!([colon(&[":"]), colon(&[":y"])], [0.0, 2.0]);
    }

    #[test]
    fn the_linear_search_agrees_with_the_plain_one() {
        let mut random = fastrand::Rng::with_seed(1);
        for len in 0..200 {
            let text = Vec::from_iter((0..len).map(|_| u32::from(random.u8(..5) == 0)));
            let before = |end: usize| text[..end].iter().rev();
            let plain = |end| before(len).zip(before(end)).take_while(|(a, b)| a == b).count();
            let all = (1..=len).rev().map(|end| (end, plain(end)));
            assert_eq!(suffix_matches(&text), Vec::from_iter(all.filter(|&(_, len)| len > 0)));
        }
    }
}
