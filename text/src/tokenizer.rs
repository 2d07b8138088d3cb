//! From text to token ids, as a GGUF file's `tokenizer.ggml.*` keys describe it.

use std::{fmt, ops::Range, sync::OnceLock};

use aho_corasick::{AhoCorasick, AhoCorasickKind, Input, MatchKind};
use llguidance::ParserFactory;
use whipcrack_core::gguf::Metadata;

use super::{
    Decoder, TextError,
    bpe::{self, Bpe},
    infill,
    sentencepiece::{self, SentencePiece},
    thinking::is_markup,
    vocabulary::{Kind, Vocabulary},
    wordpiece::WordPiece,
};

/// The limit on all special tokens' text together. The Aho-Corasick automaton takes tens of bytes
/// for each byte of it.
const MAX_MARKER_BYTES: usize = 1 << 20;

enum Model {
    Bpe(Box<Bpe>),
    SentencePiece(Box<SentencePiece>),
    WordPiece(Box<WordPiece>),
}

/// A model's vocabulary and the rules that tokenize text with it. The ids are llama.cpp's.
pub struct Tokenizer {
    pub(super) vocabulary: Vocabulary,
    model: Model,
    /// Finds the spellings of control and user-defined tokens; pattern `i` is `markers[i]`.
    finder: AhoCorasick,
    markers: Vec<u32>,
    bos: Option<u32>,
    pub(super) eos: Option<u32>,
    adds_bos: bool,
    adds_eos: bool,
    /// Whether most special tokens take the whitespace after them, as Phi-3's do.
    strips_after_markers: bool,
    ends: Vec<u32>,
    pub(super) infill: infill::Markers,
    /// The grammar compiler. It is slow to build, so it is built for the first grammar.
    pub(super) grammars: OnceLock<Result<ParserFactory, String>>,
}

impl Tokenizer {
    /// Reads the tokenizer of a model, or of a file that holds only a vocabulary.
    pub fn from_metadata(metadata: &Metadata) -> Result<Self, TextError> {
        let name: &str = metadata.get("tokenizer.ggml.model")?;
        let vocabulary = Vocabulary::from_metadata(metadata)?;
        // Converters write an id beyond the vocabulary, such as `u32::MAX`, for "none".
        let special = |role: &str, default: Option<u32>| -> Result<_, TextError> {
            let id = metadata.optional::<u32>(&format!("tokenizer.ggml.{role}_token_id"))?;
            Ok([id, default].into_iter().flatten().find(|&id| (id as usize) < vocabulary.len()))
        };

        let (model, adds_bos, bos, eos) = match name {
            "gpt2" => {
                let bpe = Bpe::new(metadata, &vocabulary)?;
                let adds_bos = bpe.family.adds_bos;
                (Model::Bpe(bpe.into()), adds_bos, None, None)
            }
            "llama" => {
                let model =
                    SentencePiece::scored(metadata, &vocabulary, special("unknown", Some(0))?)?;
                (Model::SentencePiece(model.into()), true, Some(1), Some(2))
            }
            "gemma4" => {
                let model = SentencePiece::listed(metadata, &vocabulary)?;
                (Model::SentencePiece(model.into()), true, None, None)
            }
            // Files may leave out the ids that the first BERT has.
            "bert" => {
                let model = WordPiece::new(metadata, special("unknown", Some(100))?)?;
                let (cls, sep) = (special("cls", Some(101))?, special("seperator", Some(102))?);
                (Model::WordPiece(model.into()), true, cls, sep)
            }
            _ => {
                let supported =
                    "gpt2 (byte-level BPE), llama (SentencePiece), gemma4, bert (WordPiece)".into();
                let name = name.into();
                return Err(TextError::Unsupported { what: "tokenizer", name, supported });
            }
        };
        let (bos, eos) = (special("bos", bos)?, special("eos", eos)?);
        // Some Gemma 4 files wrongly say that they need no BOS.
        let stated = metadata
            .optional("tokenizer.ggml.add_bos_token")?
            .filter(|_| !["gemma4", "bert"].contains(&name));
        let adds_bos = stated.unwrap_or(adds_bos);
        let adds_eos =
            name == "bert" || metadata.optional("tokenizer.ggml.add_eos_token")? == Some(true);
        if adds_bos && bos.is_none() {
            return Err(TextError::Vocabulary("it asks for a BOS token and has none".into()));
        }
        let declared_ends = [eos, special("eot", None)?, special("eom", None)?];
        let declared_ends = declared_ends.iter().filter(|&&end| end != vocabulary.message_end());
        let infill = infill::Markers::find(metadata, &vocabulary);
        let ends = declared_ends
            .flatten()
            .chain(vocabulary.ends())
            .copied()
            .chain(infill.ends())
            .collect();
        // No key says so. llama.cpp goes by the name too.
        let model_name = metadata.get::<&str>("general.name").unwrap_or_default().to_lowercase();
        let strips_after_markers = ["phi-3", "phi3"].iter().any(|it| model_name.contains(it));

        let markers: Vec<u32> = vocabulary.markers().collect();
        let spelled: usize = markers.iter().map(|&token| vocabulary.spelling(token).len()).sum();
        if spelled > MAX_MARKER_BYTES {
            return Err(TextError::Vocabulary(format!(
                "its control tokens take {spelled} bytes, and the limit is {MAX_MARKER_BYTES}"
            )));
        }
        let finder = AhoCorasick::builder()
            .match_kind(MatchKind::LeftmostLongest)
            .kind(Some(AhoCorasickKind::ContiguousNFA))
            .build(markers.iter().map(|&token| vocabulary.spelling(token)))
            .map_err(|_| TextError::Vocabulary("its control tokens are too long".into()))?;
        let grammars = OnceLock::new();
        Ok(Self {
            infill,
            vocabulary,
            model,
            finder,
            markers,
            bos,
            eos,
            adds_bos,
            adds_eos,
            strips_after_markers,
            ends,
            grammars,
        })
    }

    /// The ids of `text`, in which control tokens are parsed. BOS comes first if the vocabulary
    /// asks for it, and only once if the text starts with it. EOS comes last if it asks for both.
    pub fn encode(&self, text: &str) -> Vec<u32> {
        self.with_special(self.tokens(text, |_| true))
    }

    /// Like [`encode`](Self::encode), but control tokens are not parsed, and stay plain text.
    pub fn encode_plain(&self, text: &str) -> Vec<u32> {
        self.with_special(self.tokens(text, |_| false))
    }

    /// Like [`encode`](Self::encode), but adds no BOS or EOS. Control tokens are parsed only with
    /// `controls`.
    pub fn encode_bare(&self, text: &str, controls: bool) -> Vec<u32> {
        self.tokens(text, |_| controls)
    }

    /// The ids of a text that is to be embedded. Unlike [`encode`](Self::encode), it adds an EOS that
    /// the vocabulary asks for even with no BOS.
    pub fn encode_input(&self, text: &str) -> Vec<u32> {
        let mut tokens = self.encode(text);
        tokens.extend(self.eos.filter(|_| self.adds_eos && !self.adds_bos));
        tokens
    }

    /// The ids that a reranker scores, for a query with each document. Control tokens are not parsed.
    pub fn encode_pairs(
        &self,
        query: &str,
        documents: impl IntoIterator<Item: AsRef<str>>,
    ) -> impl Iterator<Item = Vec<u32>> {
        let query = self.encode_plain(query);
        documents.into_iter().map(move |document| {
            [&query, &self.encode_bare(document.as_ref(), false), self.eos.as_slice()].concat()
        })
    }

    /// The bytes that a token stands for in a prompt: what it prints, or else its spelling.
    pub fn piece(&self, token: u32) -> Vec<u8> {
        match self.vocabulary.kind(token) {
            Kind::Control => self.vocabulary.spelling(token).into(),
            _ => self.bytes(token),
        }
    }

    /// Detokenizes some ids, control tokens included.
    pub fn decode(&self, tokens: &[u32]) -> String {
        String::from_utf8_lossy(&Vec::from_iter(tokens.iter().flat_map(|&token| self.piece(token))))
            .into()
    }

    /// The text of which these are the [bare](Self::encode_bare) ids. Unlike [`decode`](Self::decode),
    /// it leaves out the space that SentencePiece puts before each stretch of ordinary text.
    pub fn restore(&self, tokens: &[u32]) -> String {
        let probe = self.decode(&self.encode_bare("a", false));
        let space = probe.strip_suffix('a').unwrap_or_default();
        let restore = |run: &[u32]| {
            let text = self.decode(run);
            text.strip_prefix(space).filter(|_| !self.is_marker(run[0])).unwrap_or(&text).to_owned()
        };
        tokens.chunk_by(|&a, &b| self.is_marker(a) == self.is_marker(b)).map(restore).collect()
    }

    /// Appends `text` as if it had been tokenized with what is before it. Alone, it could gain a space.
    pub(super) fn append(&self, tokens: &mut Vec<u32>, text: &str, controls: bool) {
        let start = tokens.iter().rposition(|&token| self.is_marker(token)).map_or(0, |at| at + 1);
        let before = self.restore(&tokens.split_off(start));
        tokens.extend(self.tokens(&[&before, text].concat(), |at| controls && at >= before.len()));
    }

    fn is_marker(&self, token: u32) -> bool {
        matches!(self.vocabulary.kind(token), Kind::Control | Kind::UserDefined)
    }

    /// Whether both give the same ids to the same text tokens, so that one model can draft for the
    /// other.
    pub fn agrees_with(&self, other: &Self) -> bool {
        let [ours, theirs] = [&self.vocabulary, &other.vocabulary];
        let mut text = (0..self.len() as u32).filter(|&token| ours.kind(token) == Kind::Normal);
        text.all(|token| {
            (token as usize) < theirs.len() && theirs.spelling(token) == ours.spelling(token)
        })
    }

    /// A decoder for one stream of tokens.
    pub fn decoder(&self) -> Decoder<'_> {
        Decoder::new(self)
    }

    /// The number of tokens, which is never zero.
    #[expect(clippy::len_without_is_empty)]
    pub fn len(&self) -> usize {
        self.vocabulary.len()
    }

    /// The token that begins a sequence, if the vocabulary has one.
    pub fn bos(&self) -> Option<u32> {
        self.bos
    }

    /// The token that ends a sequence, if the vocabulary has one. In BERT's it is `[SEP]`.
    pub fn eos(&self) -> Option<u32> {
        self.eos
    }

    /// Whether encoded text starts with [`bos`](Self::bos).
    pub fn adds_bos(&self) -> bool {
        self.adds_bos
    }

    /// Whether `token` ends the model's turn or the document.
    pub fn ends_generation(&self, token: u32) -> bool {
        self.ends.contains(&token)
    }

    /// All the end-of-generation tokens.
    pub fn ends(&self) -> &[u32] {
        &self.ends
    }

    fn with_special(&self, mut tokens: Vec<u32>) -> Vec<u32> {
        if self.adds_bos {
            let missing = self.bos.filter(|bos| tokens.first() != Some(bos));
            tokens.splice(..0, missing);
            tokens.extend(self.eos.filter(|_| self.adds_eos));
        }
        tokens
    }

    /// The ids of `text` alone. A control token counts only at the offsets that `trusted` accepts.
    pub(super) fn tokens(&self, text: &str, trusted: impl Fn(usize) -> bool) -> Vec<u32> {
        let mut tokens = Vec::new();
        let mut done = 0;
        for (span, marker) in self.find_markers(text, trusted) {
            self.merge(&text[done.min(span.start)..span.start], &mut tokens);
            tokens.push(marker);
            done = span.end;
            if self.strips_after_markers
                && !["<unk>", "<s>", "<|endoftext|>"].contains(&&text[span])
            {
                done = text.len() - text[done..].trim_ascii_start().len();
            }
        }
        self.merge(&text[done..], &mut tokens);
        tokens
    }

    /// The offsets at which `text` spells a control token, of those that `trusted` accepts.
    pub(super) fn find_controls(
        &self,
        text: &str,
        trusted: impl Fn(usize) -> bool,
    ) -> impl Iterator<Item = usize> {
        self.find_markers(text, trusted)
            .filter(|&(_, marker)| self.vocabulary.kind(marker) == Kind::Control)
            .map(|(span, _)| span.start)
    }

    /// The first character of each control token.
    pub(super) fn control_openers(&self) -> impl Iterator<Item = char> {
        self.markers
            .iter()
            .filter(|&&marker| self.vocabulary.kind(marker) == Kind::Control)
            .filter_map(|&marker| self.vocabulary.spelling(marker).chars().next())
    }

    fn find_markers(
        &self,
        text: &str,
        trusted: impl Fn(usize) -> bool,
    ) -> impl Iterator<Item = (Range<usize>, u32)> {
        let mut from = 0;
        std::iter::from_fn(move || {
            loop {
                let found = self.finder.find(Input::new(text).range(from..))?;
                let marker = self.markers[found.pattern()];
                if self.vocabulary.kind(marker) != Kind::Control || trusted(found.start()) {
                    from = found.end();
                    return Some((found.range(), marker));
                }
                from = found.start() + 1;
            }
        })
    }

    fn merge(&self, text: &str, tokens: &mut Vec<u32>) {
        match &self.model {
            _ if text.is_empty() => {}
            Model::Bpe(model) => model.encode(&self.vocabulary, text, tokens),
            Model::SentencePiece(model) => model.encode(&self.vocabulary, text, tokens),
            Model::WordPiece(model) => model.encode(&self.vocabulary, text, tokens),
        }
    }

    /// What [`Self::print`] appends.
    pub(super) fn bytes(&self, token: u32) -> Vec<u8> {
        let mut bytes = Vec::new();
        self.print(token, &mut bytes);
        bytes
    }

    /// Appends the bytes that `token` prints, which may be part of a character.
    pub(super) fn print(&self, token: u32, bytes: &mut Vec<u8>) {
        let spelling = || self.vocabulary.spelling(token);
        match (self.vocabulary.kind(token), &self.model) {
            (Kind::Unused, _) => {}
            (Kind::Control, _) if self.ends_generation(token) || !is_markup(spelling()) => {}
            (Kind::Control | Kind::UserDefined, _) => bytes.extend(spelling().bytes()),
            (Kind::Byte, _) => {
                bytes.extend(spelling().get(3..5).and_then(|hex| u8::from_str_radix(hex, 16).ok()));
            }
            (Kind::Normal, Model::Bpe(_)) => bpe::decode_piece(spelling(), bytes),
            (Kind::Normal, Model::SentencePiece(_) | Model::WordPiece(_)) => {
                sentencepiece::decode_piece(spelling(), bytes)
            }
        }
    }
}

impl fmt::Debug for Tokenizer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tokenizer").field("len", &self.len()).finish_non_exhaustive()
    }
}
