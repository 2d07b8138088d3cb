//! BERT's tokenizer: text is normalized and cut into words, and each word into its longest pieces.

use regex_automata::meta::Regex;
use unicode_normalization::UnicodeNormalization;
use whipcrack_core::gguf::Metadata;

use super::TextError;
use super::vocabulary::Vocabulary;

/// A word of more characters is unknown.
const MAX_WORD_CHARS: usize = 100;
/// How a piece is marked that starts a word.
const START: char = '▁';
/// The characters that are words by themselves: punctuation, and CJK ideographs.
const SINGLES: &str = concat!(
    r"[:punct:]\p{P}\x{3400}-\x{4DBF}\x{4E00}-\x{9FFF}\x{F900}-\x{FAFF}",
    r"\x{20000}-\x{2A6DF}\x{2A700}-\x{2CEAF}\x{2F800}-\x{2FA1F}"
);
/// The characters that are dropped.
const INVISIBLE: &str = r"[\p{Cc}\p{Cf}\p{Co}\x{FFFD}--[\t\n\r]]";

pub struct WordPiece {
    lowercase: bool,
    strips_accents: bool,
    /// Matches the runs of characters that normalization keeps.
    kept: Regex,
    words: Regex,
    unknown: u32,
}

impl WordPiece {
    pub fn new(metadata: &Metadata, unknown: Option<u32>) -> Result<Self, TextError> {
        let flag = |name: &str| metadata.optional(&format!("tokenizer.ggml.normalizer.{name}"));
        let lowercase = flag("lowercase")?.unwrap_or(true);
        let strips_accents = flag("strip_accents")?.unwrap_or(lowercase);
        let accents = if strips_accents { r"\p{Mn}" } else { "" };
        let regex = |pattern: String| Regex::new(&pattern).expect("the pattern is valid");
        Ok(Self {
            lowercase,
            strips_accents,
            kept: regex(format!("[^{INVISIBLE}{accents}]+")),
            words: regex(format!(r"[{SINGLES}]|[^{SINGLES}\s]+")),
            unknown: unknown.ok_or_else(|| TextError::Vocabulary("it has no [UNK]".into()))?,
        })
    }

    pub fn encode(&self, vocabulary: &Vocabulary, text: &str, tokens: &mut Vec<u32>) {
        let text = self.normalize(text);
        for word in self.words.find_iter(&text) {
            match pieces(vocabulary, &text[word.range()]) {
                Some(pieces) => tokens.extend(pieces),
                None => tokens.push(self.unknown),
            }
        }
    }

    fn normalize(&self, text: &str) -> String {
        let text: String = if self.strips_accents { text.nfd().collect() } else { text.into() };
        let kept = self.kept.find_iter(&text).flat_map(|run| text[run.range()].chars());
        if self.lowercase { kept.flat_map(char::to_lowercase).collect() } else { kept.collect() }
    }
}

/// A word's pieces, if they cover it.
fn pieces(vocabulary: &Vocabulary, word: &str) -> Option<Vec<u32>> {
    if word.chars().nth(MAX_WORD_CHARS).is_some() {
        return None;
    }
    let (marked, mut pieces) = (format!("{START}{word}"), Vec::new());
    let (mut rest, mut mark) = (marked.as_str(), START.len_utf8());
    while !rest.is_empty() {
        let mut ends = (mark + 1..=rest.len()).rev().filter(|&end| rest.is_char_boundary(end));
        let (end, piece) =
            ends.find_map(|end| Some((end, vocabulary.text_token(&rest[..end])?)))?;
        pieces.push(piece);
        (rest, mark) = (&rest[end..], 0);
    }
    Some(pieces)
}

#[cfg(test)]
mod tests {
    use crate::Tokenizer;

    use super::*;

    const PIECES: &str = "[UNK] [CLS] [SEP] ▁un ▁una aff able ▁cafe ▁Café ▁, ▁中 ▁文 ▁a a";

    fn tokenizer(lowercase: bool) -> Tokenizer {
        let pieces = Vec::from_iter(PIECES.split(' ').map(String::from));
        let kinds = pieces.iter().map(|piece| if piece.starts_with('[') { 3 } else { 1 });
        let mut metadata = Metadata::default();
        metadata.insert("tokenizer.ggml.model", "bert");
        metadata.insert("tokenizer.ggml.token_type", Vec::<i32>::from_iter(kinds));
        metadata.insert("tokenizer.ggml.tokens", pieces);
        metadata.insert("tokenizer.ggml.normalizer.lowercase", lowercase);
        for (id, role) in (0_u32..).zip(["unknown", "cls", "seperator"]) {
            metadata.insert(format!("tokenizer.ggml.{role}_token_id"), id);
        }
        Tokenizer::from_metadata(&metadata).unwrap()
    }

    #[test]
    fn words_are_cut_into_their_longest_pieces_or_else_unknown() {
        let uncased = tokenizer(true);
        assert_eq!(uncased.encode_input("Unable unaaff"), [1, 0, 4, 5, 2]);
        assert_eq!(uncased.encode_input("CAF\u{200B}É,中文a\u{A0}a"), [1, 7, 9, 10, 11, 12, 12, 2]);
        assert_eq!(uncased.encode_input(&"a".repeat(100)).len(), 102);
        assert_eq!(uncased.encode_input(&"a".repeat(101)), [1, 0, 2]);
        assert_eq!(tokenizer(false).encode_input("Café cafe café"), [1, 8, 7, 0, 2]);
    }

    #[test]
    fn a_separator_in_a_pair_stays_text() {
        let pairs = Vec::from_iter(tokenizer(true).encode_pairs("a [SEP]", ["un", ""]));
        assert_eq!(pairs, [&[1, 12, 0, 0, 0, 2, 3, 2][..], &[1, 12, 0, 0, 0, 2, 2]]);
    }
}
