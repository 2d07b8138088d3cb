//! The sampler as a part of the graph.
//!
//! It runs for the rows of each [`Stage`], so a greedy batch skips it. Common filters find their
//! floor among a row's largest scores, which leaves three passes over the vocabulary: one to adjust
//! the logits, one to find those scores, and one to draw.

mod filters;
mod noise;
mod ratings;
mod settings;

use std::ops::RangeInclusive;

use whipcrack_core::expr::{Prim, Type};
use whipcrack_core::graph::{
    Builder, Dim, Element, MOST_LARGEST, Operand, Reduction, Shape, Value,
};

pub(crate) use self::noise::noise;
pub(crate) use self::ratings::ratings_width;
use self::settings::{Settings, Word};
pub use self::settings::{Stage, settings};
use super::RULED_OUT;

/// The state with each sequence's bias for every token.
pub(crate) const BIASES: &str = "biases";
/// The state that says how often each token is among a sequence's recent ones. It leaves out the
/// row's own token, which the host does not know yet when it is running ahead.
pub(crate) const TALLIES: &str = "tallies";
/// The state with DRY's penalty for each sequence and token.
pub(crate) const REPEATS: &str = "repeats";
/// The scores that one workgroup reduces.
const PART: RangeInclusive<usize> = 256..=2048;

/// Its methods take values with a row for each output, and give one for each sampled row.
pub struct Sampler<'g> {
    g: &'g Builder,
    settings: Settings<'g>,
    sequences: usize,
}

impl<'g> Sampler<'g> {
    /// For a session of so many sequences.
    pub fn new(g: &'g Builder, sequences: usize) -> Self {
        Self { g, settings: Settings::of(g, Stage::Draw), sequences }
    }

    /// Which of the outputs are sampled.
    pub(crate) fn rows(&self) -> Value<'g> {
        self.settings.ids(Word::Output)
    }

    /// The scores of the logits that follow some tokens.
    pub(crate) fn adjust(&self, logits: Value<'g>, tokens: Value<'g>) -> Value<'g> {
        let (settings, vocabulary) = (self.settings, logits.width());
        let table = |name: &str| {
            let shape = Shape::fixed(&[self.sequences, vocabulary]);
            self.g.state(name, Element::F32, shape).gather(settings.ids(Word::Sequence))
        };
        let own = settings
            .column(Word::Output, tokens)
            .zip(Prim::Equal, self.g.iota(Dim::Fixed(vocabulary)));
        let tally = table(TALLIES) + own.map(Prim::Cast(Type::F32));
        let (x, repetition) =
            (logits.gather(self.rows()) + table(BIASES), settings.float(Word::Repetition));
        let penalty = tally * settings.float(Word::Frequency) + settings.float(Word::Presence);
        let penalized = x.zip(Prim::Less, 0.0).select(x * repetition, x / repetition) - penalty;
        tally.zip(Prim::Equal, 0.0).select(x, penalized) - table(REPEATS)
    }

    /// Draws the tokens for some positions from scores that have their biases and penalties.
    pub fn draw(&self, scores: Value<'g>, positions: Value<'g>) -> Value<'g> {
        let (settings, sorted) = (self.settings, scores.largest(MOST_LARGEST.min(scores.width())));
        let near_floor = filters::near_floor(settings, sorted);
        filters::filter(scores, sorted, near_floor, positions);
        let bound = |n: usize, otherwise: Value<'g>| {
            settings
                .flag(Word::IsFiltered)
                .select(filters::bounds(self.g).slice(1, n..n + 1), otherwise)
        };
        let floor = bound(0, near_floor);
        let is_above = bound(1, f32::MAX.value(self.g)).zip(Prim::Less, scores);
        let mask = scores.zip(Prim::Less, floor).zip(Prim::Or, is_above).select(RULED_OUT, 0.0);
        let at = settings.column(Word::Output, positions);
        let noise = noise(settings.word(Word::Seed), at, scores.width());
        (scores + settings.float(Word::Temperature) * noise - mask).argmax()
    }

    /// The [ratings](ratings::rate) of some [picks](Self::draw).
    pub(crate) fn rate(&self, logits: Value<'g>, scores: Value<'g>, picks: Value<'g>) -> Value<'g> {
        ratings::rate(logits, scores, picks)
    }
}

/// Reduces rows as wide as a vocabulary, with several workgroups for each.
fn reduce_wide(x: Value<'_>, reduction: Reduction) -> Value<'_> {
    if x.width() <= *PART.end() {
        return x.reduce(reduction);
    }
    // Padding makes the loads slower, and most vocabularies need none.
    let part = PART.rev().find(|&part| x.width().is_multiple_of(part)).unwrap_or(*PART.end());
    let (parts, neutral) =
        (x.width().div_ceil(part), if reduction == Reduction::Max { f32::MIN } else { 0.0 });
    let whole = match parts * part - x.width() {
        0 => x,
        missing => x.concat(neutral.value(x.builder).expand(Shape::new(x.rows(), &[missing])), 1),
    };
    whole.reshape_rows(&[parts, part]).reduce(reduction).reshape_rows(&[parts]).reduce(reduction)
}
