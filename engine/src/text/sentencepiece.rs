//! SentencePiece BPE: text starts as characters, and the pair that spells the best-scoring token
//! merges first. A character with no token falls back to its bytes.

use whipcrack_core::gguf::Metadata;

use super::{
    TextError,
    merge::{Merge, Merger, Symbol},
    vocabulary::{Vocabulary, per_token},
};

/// How a space is spelled.
const SPACE: &str = "\u{2581}";

pub struct SentencePiece {
    ranks: Vec<u32>,
    /// The token of each byte, or else the unknown token.
    bytes: [Option<u32>; 256],
    /// Whether text is given a leading space, so that its first word looks like any other.
    space_prefix: bool,
}

impl SentencePiece {
    pub fn new(
        metadata: &Metadata,
        vocabulary: &Vocabulary,
        unknown: Option<u32>,
    ) -> Result<Self, TextError> {
        let ranks = match metadata.optional::<&[f32]>("tokenizer.ggml.scores")? {
            Some(scores) => per_token(scores, vocabulary.len(), "scores")?.map(rank).collect(),
            None => vec![0; vocabulary.len()],
        };
        let byte_token = |byte| vocabulary.text_token(&format!("<0x{byte:02X}>")).or(unknown);
        let space_prefix = metadata.optional("tokenizer.ggml.add_space_prefix")?.unwrap_or(true);
        Ok(Self { ranks, bytes: std::array::from_fn(byte_token), space_prefix })
    }

    /// Appends the tokens of `text`, which opens the prompt or follows a marker.
    pub fn encode(&self, vocabulary: &Vocabulary, text: &str, tokens: &mut Vec<u32>) {
        let prefix = if self.space_prefix { SPACE } else { "" };
        let text = prefix.to_owned() + &text.replace(' ', SPACE);
        let symbols = text.char_indices().map(|(start, character)| {
            let end = start + character.len_utf8();
            Symbol { start, end, token: vocabulary.text_token(&text[start..end]) }
        });
        let rule = |left: Symbol, right: Symbol| {
            let token = vocabulary.text_token(&text[left.start..right.end])?;
            Some(Merge { rank: self.ranks[token as usize], token })
        };
        for Symbol { start, end, token } in Merger::default().run(symbols, rule) {
            let bytes = text[start..end].bytes();
            match token {
                Some(token) => tokens.push(token),
                None => tokens.extend(bytes.filter_map(|byte| self.bytes[usize::from(byte)])),
            }
        }
    }
}

/// An integer that falls as `score` rises.
fn rank(score: f32) -> u32 {
    let magnitude = score.abs().to_bits();
    if score > 0.0 { (1 << 31) - magnitude } else { (1 << 31) + magnitude }
}

/// Appends the bytes that `spelling` stands for.
pub fn unspell(spelling: &str, bytes: &mut Vec<u8>) {
    bytes.extend(spelling.replace(SPACE, " ").bytes());
}
