//! What the host tells the sampler of each row.

use whipcrack_core::expr::Prim;
use whipcrack_core::graph::{Builder, Dim, Element, MOST_LARGEST, Shape, Value};

use super::ratings::MOST_RATED;
use crate::Sampling;
use crate::sampling::RULED_OUT;

/// The parts of the sampler. Each has rows of its own, and is skipped if it has none.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// Adjusts the logits and draws. All rows but greedy ones take it.
    Draw,
    /// Applies the filters that must look through all of a row's scores.
    Filter,
    /// Finds log-probabilities.
    Rate,
}

impl Stage {
    /// In the order of their counts.
    pub const ALL: [Self; 3] = [Self::Draw, Self::Filter, Self::Rate];

    /// The state with its rows' [`settings`].
    pub fn state(self) -> &'static str {
        ["sampling", "filtering", "rating"][self as usize]
    }

    /// Whether a row with these settings takes it.
    pub(crate) fn serves(self, sampling: &Sampling) -> bool {
        let Sampling { temperature, log_probabilities, .. } = *sampling;
        match self {
            Self::Draw => {
                temperature > 0.0
                    || sampling.reads_tokens()
                    || !sampling.logit_bias.is_empty()
                    || Self::Filter.serves(sampling)
                    || Self::Rate.serves(sampling)
            }
            Self::Filter => {
                reaches_far(sampling)
                    || sampling.uses_xtc()
                    || (sampling.post_sampling && Self::Rate.serves(sampling))
            }
            Self::Rate => log_probabilities.is_some_and(|count| count <= MOST_RATED),
        }
    }
}

/// Whether top-k or top-p may keep more than a row's largest scores.
fn reaches_far(&Sampling { top_k, top_p, .. }: &Sampling) -> bool {
    top_k > MOST_LARGEST || (top_k == 0 && top_p < 1.0)
}

/// The words of a row's settings, in order.
#[derive(Clone, Copy)]
pub(super) enum Word {
    Output,
    Sampled,
    Sequence,
    Seed,
    TopK,
    IsFiltered,
    ReachesFar,
    PostSampling,
    TopP,
    MinPGap,
    Temperature,
    InverseTemperature,
    Repetition,
    Presence,
    Frequency,
    XtcProbability,
    XtcThreshold,
}

const WORDS: usize = Word::XtcThreshold as usize + 1;

/// What has the device sample a row, given its places among a batch's outputs and its sampled rows.
pub fn settings(
    [output, sampled]: [usize; 2],
    sequence: usize,
    sampling: &Sampling,
) -> [u32; WORDS] {
    [
        output as u32,
        sampled as u32,
        sequence as u32,
        sampling.seed,
        sampling.top_k as u32,
        Stage::Filter.serves(sampling).into(),
        reaches_far(sampling).into(),
        sampling.post_sampling.into(),
        sampling.top_p.to_bits(),
        sampling.min_p_gap().to_bits(),
        sampling.temperature.to_bits(),
        sampling.temperature.recip().min(RULED_OUT).to_bits(),
        sampling.repetition_penalty.to_bits(),
        sampling.presence_penalty.to_bits(),
        sampling.frequency_penalty.to_bits(),
        if sampling.uses_xtc() { sampling.xtc_probability.to_bits() } else { 0 },
        sampling.xtc_threshold.to_bits(),
    ]
}

/// The settings of a stage's rows. Each use reads them anew, which makes it a load in its user and
/// not a step.
#[derive(Clone, Copy)]
pub(super) struct Settings<'g>(Value<'g>);

impl<'g> Settings<'g> {
    pub fn of(g: &'g Builder, stage: Stage) -> Self {
        let rows = [Dim::SAMPLED, Dim::FILTERED, Dim::RATED][stage as usize];
        Self(g.state(stage.state(), Element::U32, Shape::new(rows, &[WORDS])))
    }

    /// A column.
    pub fn word(self, word: Word) -> Value<'g> {
        self.0.slice(1, word as usize..word as usize + 1)
    }

    pub fn float(self, word: Word) -> Value<'g> {
        self.word(word).map(Prim::FloatFromBits)
    }

    pub fn flag(self, word: Word) -> Value<'g> {
        self.word(word).zip(Prim::Equal, 1_u32)
    }

    /// A word as ids.
    pub fn ids(self, word: Word) -> Value<'g> {
        self.word(word).reshape_rows(&[])
    }

    /// The elements of a vector that a word names, as a column.
    pub fn column(self, word: Word, vector: Value<'g>) -> Value<'g> {
        vector.gather(self.ids(word)).reshape_rows(&[1])
    }
}
