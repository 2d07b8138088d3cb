//! Byte-level BPE: words start as bytes, and a ranked list says which pairs of tokens merge.

use whipcrack_core::gguf::Metadata;

use super::{
    TextError,
    merge::{Merger, Merges, Symbol},
    split::{Family, PreTokenizer},
    vocabulary::Vocabulary,
};

/// GPT-2's byte-to-character table: a byte maps to itself if it is printable in Latin-1, or else to
/// the next free code point from U+0100.
pub const ALPHABET: [char; 256] = {
    let (mut alphabet, mut byte, mut spare) = (['\0'; 256], 0, 0x100);
    while byte < 256 {
        let visible = matches!(byte, 0x21..=0x7E | 0xA1..=0xAC | 0xAE..=0xFF);
        alphabet[byte as usize] = char::from_u32(if visible { byte } else { spare }).unwrap();
        spare += !visible as u32;
        byte += 1;
    }
    alphabet
};

pub struct Bpe {
    pub family: &'static Family,
    pre_tokenizer: PreTokenizer,
    /// Some vocabularies lack the bytes that their training text lacked.
    bytes: [Option<u32>; 256],
    merges: Merges,
}

impl Bpe {
    pub fn new(metadata: &Metadata, vocabulary: &Vocabulary) -> Result<Self, TextError> {
        let name = metadata.optional::<&str>("tokenizer.ggml.pre")?.filter(|name| !name.is_empty());
        let family = Family::named(name.unwrap_or_else(|| {
            tracing::warn!("the model names no pre-tokenizer, which may worsen its answers");
            "default"
        }))?;

        let merges = Merges::from_metadata(metadata, vocabulary)?;
        let bytes = ALPHABET.map(|letter| vocabulary.text_token(letter.encode_utf8(&mut [0; 4])));
        Ok(Self { family, pre_tokenizer: family.pre_tokenizer(), bytes, merges })
    }

    /// Appends the tokens of `text`. A byte that has no token is left out.
    pub fn encode(&self, vocabulary: &Vocabulary, text: &str, tokens: &mut Vec<u32>) {
        let mut merger = Merger::default();
        let mut spelling = String::new();
        self.pre_tokenizer.split(text, |word| {
            if self.family.whole_words {
                spelling.clear();
                spelling.extend(word.bytes().map(|byte| ALPHABET[usize::from(byte)]));
                if let Some(token) = vocabulary.text_token(&spelling) {
                    return tokens.push(token);
                }
            }
            let symbols = word.bytes().enumerate().map(|(start, byte)| Symbol {
                start,
                end: start + 1,
                token: self.bytes[usize::from(byte)],
            });
            let rule = |left, right| self.merges.of(left, right);
            tokens.extend(merger.run(symbols, rule).filter_map(|symbol| symbol.token));
        });
    }
}

/// Appends the bytes that `spelling` stands for. A character outside the alphabet is itself.
pub fn decode_piece(spelling: &str, bytes: &mut Vec<u8>) {
    for character in spelling.chars() {
        match ALPHABET.iter().position(|&letter| letter == character) {
            Some(byte) => bytes.push(byte as u8),
            None => bytes.extend(character.encode_utf8(&mut [0; 4]).bytes()),
        }
    }
}
