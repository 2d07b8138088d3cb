//! Separating a model's thinking from its answer, a character at a time.

use std::mem;

use super::scanner::Scanner;
use super::tools::format::{self, FORMATS};
use super::{Piece, Tokenizer};

/// What opens and closes thinking.
pub(super) type Markers = [&'static str; 2];

pub(super) const THINK: Markers = ["<think>", "</think>"];
/// Gemma may think again after it has begun to answer, and may open a call without closing.
pub(super) const GEMMA: Markers = ["<|channel>thought", "<channel|>"];
/// The markers with which any reply may begin.
pub(super) const TAGS: [Markers; 3] = [THINK, ["[THINK]", "[/THINK]"], GEMMA];
pub(super) const GEMMA_CALL: &str = format::GEMMA.openers[0];

/// A reply in Harmony is a series of messages. Each has a header that names its channel, and the
/// prompt ends with the start of the first.
pub(super) mod harmony {
    pub const THINKING: super::Markers = ["<|channel|>analysis<|message|>", END];
    pub const START: &str = "<|start|>";
    pub const ROLE: &str = "<|start|>assistant";
    pub const FINAL: &str = "<|channel|>final<|message|>";
    pub const BODY: &str = "<|message|>";
    pub const END: &str = "<|end|>";
}

/// Enough of a prompt's end to hold any marker, even at a token for each byte.
const TAIL_TOKENS: usize = 32;

/// Whether a control token is part of what delimits thinking or a call, and so must print.
pub(super) fn is_markup(spelling: &str) -> bool {
    let thinking = TAGS.as_flattened().iter().chain(&harmony::THINKING).copied();
    let calls = FORMATS.into_iter().flat_map(|format| format.spellings());
    thinking.chain(calls).any(|markup| markup.contains(spelling))
}

/// The end of a prompt, with its control tokens.
pub(super) fn tail(prompt: &[u32], tokenizer: &Tokenizer) -> String {
    tokenizer.decode(&prompt[prompt.len().saturating_sub(TAIL_TOKENS)..])
}

/// Routes a reply to its thinking and its answer. Calls stay in the answer, as they were written.
#[derive(Clone, Debug)]
pub(super) struct Splitter {
    stage: Stage,
    /// Whether whitespace is being skipped, as it is after a marker.
    trims: bool,
    has_answered: bool,
    pub markers: Markers,
    /// Whether markers within the answer are text, as in JSON or in a call of another family's format.
    pub is_answer_verbatim: bool,
}

#[derive(Clone, Debug)]
enum Stage {
    /// All the text so far, while it is a prefix of an opening marker.
    Opening(String),
    /// A header in Harmony, so far.
    Header(String),
    Thinking(Scanner),
    /// An answer that markers can interrupt.
    Answering(Scanner),
    /// The rest is all answer.
    Verbatim,
}

impl Splitter {
    /// Takes everything for the answer.
    pub fn raw() -> Self {
        Self {
            stage: Stage::Verbatim,
            trims: false,
            has_answered: false,
            markers: THINK,
            is_answer_verbatim: false,
        }
    }

    /// For the reply to a chat template's prompt, which may have opened a thought.
    pub fn after(prompt: &[u32], tokenizer: &Tokenizer) -> Self {
        let mut splitter = Self::after_text(&tail(prompt, tokenizer));
        let is_gemma = tokenizer.vocabulary.find(GEMMA[1]).is_some();
        if matches!(splitter.stage, Stage::Opening(_)) && is_gemma {
            splitter.markers = GEMMA;
        }
        splitter
    }

    pub fn after_text(prompt: &str) -> Self {
        let mut splitter = Self { stage: Stage::Opening(String::new()), ..Self::raw() };
        if prompt.ends_with(harmony::ROLE) {
            splitter.markers = harmony::THINKING;
            splitter.stage = Stage::Header(harmony::ROLE.into());
        } else if let Some(open) = TAGS.into_iter().find(|it| prompt.trim_end().ends_with(it[0])) {
            splitter.markers = open;
            splitter.think();
        }
        splitter
    }

    /// What would close the thinking, while it is open.
    pub fn closer(&self) -> Option<&'static str> {
        matches!(self.stage, Stage::Thinking(_)).then_some(self.markers[1])
    }

    /// Appends a character to the thinking or to the answer.
    pub fn route(&mut self, c: char, piece: &mut Piece) {
        self.trims &= c.is_whitespace();
        match &mut self.stage {
            _ if self.trims => {}
            Stage::Verbatim => piece.answer.push(c),
            Stage::Thinking(markers) => {
                if markers.push(c, &mut piece.thought) {
                    let marker = markers.found().unwrap_or_default().to_owned();
                    self.trims = !self.has_answered;
                    self.pass(&marker, piece);
                }
            }
            Stage::Answering(markers) => {
                let len = piece.answer.len();
                let is_marker = markers.push(c, &mut piece.answer);
                self.has_answered |= piece.answer.len() > len;
                if is_marker {
                    let marker = markers.found().unwrap_or_default().to_owned();
                    self.pass(&marker, piece);
                }
            }
            Stage::Opening(held) => {
                held.push(c);
                let start = held.trim_start();
                match TAGS.into_iter().find(|[opener, _]| opener.starts_with(start)) {
                    Some(markers) if markers[0] == start => {
                        self.markers = markers;
                        self.think();
                    }
                    Some(_) => {}
                    None => {
                        let text = mem::take(held);
                        self.answer();
                        text.chars().for_each(|c| self.route(c, piece));
                    }
                }
            }
            Stage::Header(held) => {
                held.push(c);
                let fields = held.strip_prefix(harmony::ROLE).unwrap_or(held);
                let may_be = |field: &&str| fields.starts_with(field) || field.starts_with(fields);
                if held.ends_with(harmony::BODY) {
                    let header = mem::take(held);
                    self.enter_message(&header, piece);
                } else if !["<|", " to="].iter().any(may_be) {
                    // The model has left the header out.
                    piece.answer += fields;
                    self.answer();
                }
            }
        }
    }

    /// Ends the reply, and appends what was held back.
    pub fn finish(&mut self, piece: &mut Piece) {
        match mem::replace(&mut self.stage, Stage::Verbatim) {
            Stage::Thinking(markers) => piece.thought += &markers.held,
            Stage::Opening(held) | Stage::Answering(Scanner { held, .. })
                if !held.starts_with("<|channel>") =>
            {
                piece.answer += &held;
            }
            _ => {}
        }
    }

    /// Appends what was held back, and takes it for the start of the answer.
    pub fn settle(&mut self, piece: &mut Piece) {
        self.finish(piece);
        self.has_answered = true;
        self.answer();
    }

    /// Moves on from a marker that ended some thinking or some of the answer.
    fn pass(&mut self, marker: &str, piece: &mut Piece) {
        match marker {
            harmony::END => (self.stage, self.trims) = (Stage::Header(String::new()), true),
            harmony::START => self.stage = Stage::Header(marker.into()),
            GEMMA_CALL => self.enter_call(marker, piece),
            _ if marker == GEMMA[0] => self.think(),
            _ => self.answer(),
        }
    }

    fn enter_message(&mut self, header: &str, piece: &mut Piece) {
        self.trims = false;
        if header.contains(" to=functions.") {
            self.enter_call(header, piece);
        } else if header.contains("<|channel|>analysis") {
            self.think();
        } else {
            self.answer();
        }
    }

    /// A marker within a call's arguments is text.
    fn enter_call(&mut self, opening: &str, piece: &mut Piece) {
        piece.answer += opening;
        (self.stage, self.trims) = (Stage::Verbatim, false);
    }

    fn think(&mut self) {
        let call = if self.markers == GEMMA { GEMMA_CALL } else { "" };
        (self.stage, self.trims) = (Stage::Thinking(Scanner::new(&[self.markers[1], call])), true);
    }

    fn answer(&mut self) {
        let scan = |markers: &[&str]| Stage::Answering(Scanner::new(markers));
        self.stage = match self.markers {
            _ if self.is_answer_verbatim => Stage::Verbatim,
            GEMMA => scan(&[GEMMA[0], GEMMA[1], "<|channel><channel|>", GEMMA_CALL]),
            harmony::THINKING => scan(&[harmony::END, harmony::START]),
            _ => Stage::Verbatim,
        };
    }
}
