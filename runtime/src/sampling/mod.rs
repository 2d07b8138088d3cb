//! From logits to a token.
//!
//! A row's *scores* are its logits after the bias and the penalties. Top-k, top-p and min-p each
//! set a floor under them, and XTC a ceiling over them. Among those between, the largest of
//! `score + temperature * noise`, where the noise follows a Gumbel distribution, is a draw from
//! their softmax at that temperature. The noise is a hash of the seed, the position and the token,
//! so a draw needs no state and is the same on every path.

pub mod device;
mod dry;
mod host;
mod log_probabilities;

pub use dry::DryBreakers;
pub use log_probabilities::LogProbabilities;

use crate::Error;

/// The largest size of a temperature, a penalty or a bias that bans nothing.
const LARGEST: f32 = 1e6;
/// What a score loses when its token is ruled out. Infinity would stand for a broken model.
pub(crate) const RULED_OUT: f32 = 1e30;

/// How a sequence's tokens are picked. Start from [`Sampling::GREEDY`] and change fields.
///
/// The bias, the penalties and DRY apply first, then top-k, top-p, min-p and XTC, and the
/// temperature last.
/// Tokens that tie with the last one that a filter keeps are kept too. A pick depends on the
/// logits, the tokens so far and these settings, and on nothing else.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Sampling {
    /// Divides the logits before the softmax; zero picks the likeliest token.
    pub temperature: f32,
    /// Chooses among the possible draws.
    pub seed: u32,
    /// Keeps this many of the likeliest tokens; zero keeps all.
    pub top_k: usize,
    /// Keeps the fewest of those whose probabilities add up to this share; one keeps all.
    pub top_p: f32,
    /// Keeps the tokens that are at least this share as likely as the likeliest.
    pub min_p: f32,
    /// Divides a recent token's logit if that is positive, and multiplies it otherwise.
    pub repetition_penalty: f32,
    /// Is taken from a recent token's logit.
    pub presence_penalty: f32,
    /// Is taken from a token's logit for each recent occurrence.
    pub frequency_penalty: f32,
    /// How many tokens are recent, those of the prompt included.
    pub penalty_window: usize,
    /// DRY's penalty for a token that would lengthen a repetition of the allowed length.
    pub dry_multiplier: f32,
    /// Multiplies that penalty for each further token of the repetition. Below one, DRY is off.
    pub dry_base: f32,
    /// How many tokens may repeat with no penalty.
    pub dry_allowed_length: usize,
    /// How many of the last tokens DRY searches, those of the prompt included.
    pub dry_window: usize,
    /// What ends a repetition.
    pub dry_breakers: DryBreakers,
    /// How often XTC ("exclude top choices") drops all but the least likely of the tokens that
    /// reach its threshold.
    pub xtc_probability: f32,
    /// That threshold, as a probability among the tokens that the other filters keep. Above one
    /// half, XTC is off.
    pub xtc_threshold: f32,
    /// Tokens, and what to add to their logits. Negative infinity bans one.
    pub logit_bias: Vec<(u32, f32)>,
    /// If present, each generated token comes with its log-probability and those of this many of
    /// the likeliest. Beyond 20, the host must read all the logits.
    pub log_probabilities: Option<usize>,
    /// Whether a generated token's are those of its draw, after all these settings but before any
    /// grammar. Only tokens that could have been drawn are then listed.
    pub post_sampling: bool,
}

impl Sampling {
    /// Always the likeliest token.
    pub const GREEDY: Self = Self {
        temperature: 0.0,
        seed: 0,
        top_k: 0,
        top_p: 1.0,
        min_p: 0.0,
        repetition_penalty: 1.0,
        presence_penalty: 0.0,
        frequency_penalty: 0.0,
        penalty_window: 64,
        dry_multiplier: 0.0,
        dry_base: 1.75,
        dry_allowed_length: 2,
        dry_window: usize::MAX,
        dry_breakers: DryBreakers::NONE,
        xtc_probability: 0.0,
        xtc_threshold: 0.1,
        logit_bias: Vec::new(),
        log_probabilities: None,
        post_sampling: false,
    };

    /// The same settings, if they are in range, with those that can change nothing switched off.
    pub(crate) fn checked(mut self, vocabulary: usize) -> Result<Self, Error> {
        let biases = self.logit_bias.iter().filter(|(_, bias)| *bias != f32::NEG_INFINITY);
        let settings = [
            ("the temperature", self.temperature, 0.0, LARGEST),
            ("top-p", self.top_p, 0.0, 1.0),
            ("min-p", self.min_p, 0.0, 1.0),
            ("the repetition penalty", self.repetition_penalty, 1e-3, 1e3),
            ("the presence penalty", self.presence_penalty, -LARGEST, LARGEST),
            ("the frequency penalty", self.frequency_penalty, -LARGEST, LARGEST),
            ("DRY's multiplier", self.dry_multiplier, 0.0, LARGEST),
            ("DRY's base", self.dry_base, 0.0, LARGEST),
            ("XTC's probability", self.xtc_probability, 0.0, 1.0),
            ("XTC's threshold", self.xtc_threshold, 0.0, 1.0),
        ];
        let biases = biases.map(|&(_, bias)| ("a logit bias", bias, -LARGEST, LARGEST));
        for (name, value, least, most) in settings.into_iter().chain(biases) {
            if !(least..=most).contains(&value) {
                return Err(Error::Invalid(format!(
                    "{name} must be from {least} to {most}, not {value}"
                )));
            }
        }
        if let Some((token, _)) = self.logit_bias.iter().find(|bias| bias.0 as usize >= vocabulary)
        {
            return Err(Error::Invalid(format!(
                "token {token} has a logit bias, but is not among this model's {vocabulary}"
            )));
        }
        if self.takes_the_best() {
            (self.top_k, self.top_p, self.min_p) = (0, 1.0, 0.0);
        }
        if self.top_k >= vocabulary {
            self.top_k = 0;
        }
        if self.penalty_window == 0 {
            (self.repetition_penalty, self.presence_penalty, self.frequency_penalty) =
                (1.0, 0.0, 0.0);
        }
        Ok(self)
    }

    /// Whether the host prepares something from a sequence's tokens, for one row of it in a step.
    pub(crate) fn reads_tokens(&self) -> bool {
        self.penalizes() || self.uses_dry()
    }

    fn uses_xtc(&self) -> bool {
        self.xtc_probability > 0.0 && self.xtc_threshold <= 0.5
    }

    /// Whether the highest score wins, whatever the filters keep.
    fn takes_the_best(&self) -> bool {
        self.temperature == 0.0 && !self.uses_xtc()
    }

    pub(crate) fn penalizes(&self) -> bool {
        (self.repetition_penalty, self.presence_penalty, self.frequency_penalty) != (1.0, 0.0, 0.0)
    }

    /// Every token's bias.
    pub(crate) fn biases(&self, vocabulary: usize) -> Vec<f32> {
        let mut biases = vec![0.0; vocabulary];
        for &(token, bias) in &self.logit_bias {
            biases[token as usize] = (biases[token as usize] + bias).max(-RULED_OUT);
        }
        biases
    }

    /// How far below the highest score min-p sets its floor.
    fn min_p_gap(&self) -> f32 {
        -self.min_p.ln().max(-RULED_OUT)
    }
}

/// Stands for a token in the key of the draw that decides whether XTC applies.
const XTC_TOKEN: u32 = u32::MAX;
/// Odd constants that spread the seed, the position and the token over a key.
const STRIDES: [u32; 3] = [0x9e37_79b1, 0x85eb_ca77, 0xc2b2_ae3d];
/// Rounds of a shift and a multiplication, which spread every bit of a key over the high ones.
const MIXING: [(u32, u32); 2] = [(16, 0x7feb_352d), (15, 0x846c_a68b)];
/// The largest uniform draw. Rounding would make some one, whose noise is infinite.
const BELOW_ONE: f32 = 1.0_f32.next_down();
