//! The flags that say how tokens are sampled.

use std::hash::{BuildHasher, RandomState};

use anyhow::Result;
use whipcrack_core::gguf::Metadata;
use whipcrack_engine::{DryBreakers, Model, Request, Sampling, Tokenizer};

use crate::llama_cpp::unescaped;

/// How a command picks tokens without `--temp`.
#[derive(Clone, Copy, PartialEq)]
pub enum Usually {
    Greedy,
    Sampled,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Sampling")]
pub struct SamplingFlags {
    /// The temperature; 0 always picks the likeliest token [default: 0 for run; else the model's, or 0.8]
    #[arg(long, value_name = "T")]
    temp: Option<f32>,
    /// The seed [default, or with -1: a new one]
    #[arg(short, long, value_parser = clap::value_parser!(i64).range(-1..=u32::MAX.into()))]
    seed: Option<i64>,
    /// Keep the K likeliest tokens; 0 for all [default: the model's, or 40]
    #[arg(long, value_name = "K")]
    top_k: Option<i64>,
    /// Keep the likeliest tokens that add up to this probability; 1 for all [default: the model's, or 0.95]
    #[arg(long, value_name = "P")]
    top_p: Option<f32>,
    /// Keep the tokens that are at least P times as likely as the likeliest; 0 for all [default: the model's, or 0.05]
    #[arg(long, value_name = "P")]
    min_p: Option<f32>,
    /// How many recent tokens the penalties look at; -1 for all [default: the model's, or 64]
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    repeat_last_n: Option<i64>,
    /// Scale down the logits of recent tokens by this factor [default: the model's, or 1]
    #[arg(long, value_name = "X")]
    repeat_penalty: Option<f32>,
    /// Subtract this from the logits of recent tokens
    #[arg(long, value_name = "X", default_value_t = 0.0, allow_negative_numbers = true)]
    presence_penalty: f32,
    /// Subtract this for each time that a token was recently used
    #[arg(long, value_name = "X", default_value_t = 0.0, allow_negative_numbers = true)]
    frequency_penalty: f32,
    /// DRY's penalty for a token that would lengthen a repetition; 0 for none
    #[arg(long, value_name = "X", default_value_t = 0.0)]
    dry_multiplier: f32,
    /// Multiplies that penalty for each token past the allowed length
    #[arg(long, value_name = "X", default_value_t = 1.75)]
    dry_base: f32,
    /// How many tokens may repeat with no penalty
    #[arg(long, value_name = "N", default_value_t = 2)]
    dry_allowed_length: usize,
    /// How many recent tokens DRY searches; -1 for all
    #[arg(long, value_name = "N", default_value_t = -1)]
    dry_penalty_last_n: i64,
    /// Text that ends a repetition, or none; may be repeated [default: \n : " *]
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    dry_sequence_breaker: Vec<String>,
    /// How often XTC drops the likeliest tokens; 0 for never [default: the model's, or 0]
    #[arg(long, value_name = "P")]
    xtc_probability: Option<f32>,
    /// Of the tokens that are at least this likely, XTC keeps only the last [default: the model's, or 0.1]
    #[arg(long, value_name = "P")]
    xtc_threshold: Option<f32>,
    /// Change a token's logit, as in 15043+1 or 15043-inf; may be repeated
    #[arg(short, long, value_name = "ID(+|-)BIAS", value_parser = bias)]
    logit_bias: Vec<(u32, f32)>,
}

impl SamplingFlags {
    /// Refuses settings that the model cannot take, before it is loaded.
    pub fn check(&self, model: &Model) -> Result<()> {
        let mut request = Request::new(vec![0]);
        request.sampling = self.unseeded(model.metadata(), Usually::Sampled);
        Ok(request.check(model.vocabulary(), 1)?)
    }

    /// Prints the seed if it is a new one, and matters.
    pub fn sampling(&self, metadata: &Metadata, usually: Usually) -> Sampling {
        let mut sampling = self.unseeded(metadata, usually);
        sampling.seed = self.seed().unwrap_or_else(|| RandomState::new().hash_one(()) as u32);
        if self.seed().is_none() && sampling.temperature > 0.0 {
            eprintln!("seed {}", sampling.seed);
        }
        sampling
    }

    pub fn seed(&self) -> Option<u32> {
        self.seed?.try_into().ok()
    }

    /// DRY's breakers, which the other methods leave out as they need a tokenizer.
    pub fn breakers(&self, tokenizer: &Tokenizer) -> Result<DryBreakers> {
        let given = &self.dry_sequence_breaker;
        if given.is_empty() && self.dry_multiplier > 0.0 {
            return Ok(DryBreakers::new(tokenizer, &DryBreakers::DEFAULT_STRINGS)?);
        }
        let kept = given.rsplit(|text| text == "none").next().unwrap_or_default();
        Ok(DryBreakers::new(tokenizer, &Vec::from_iter(kept.iter().map(|text| unescaped(text))))?)
    }

    /// All the settings but the seed: those of the flags, else the model's, else the usual ones.
    pub fn unseeded(&self, metadata: &Metadata, usually: Usually) -> Sampling {
        let key = |name: &str| format!("general.sampling.{name}");
        let number = |flag: Option<f32>, name: &str, usual: f32| {
            flag.or_else(|| metadata.get(&key(name)).ok()).unwrap_or(usual)
        };
        let count = |flag: Option<i64>, name: &str, usual: i64| {
            usize::try_from(flag.or_else(|| metadata.get(&key(name)).ok()).unwrap_or(usual))
        };
        let mut sampling = Sampling::GREEDY;
        let greedy = (usually == Usually::Greedy).then_some(0.0);
        sampling.temperature = number(self.temp.or(greedy), "temp", 0.8);
        sampling.top_k = count(self.top_k, "top_k", 40).unwrap_or(0);
        sampling.top_p = number(self.top_p, "top_p", 0.95);
        sampling.min_p = number(self.min_p, "min_p", 0.05);
        sampling.penalty_window =
            count(self.repeat_last_n, "penalty_last_n", 64).unwrap_or(usize::MAX);
        sampling.repetition_penalty = number(self.repeat_penalty, "penalty_repeat", 1.0);
        sampling.presence_penalty = self.presence_penalty;
        sampling.frequency_penalty = self.frequency_penalty;
        (sampling.dry_multiplier, sampling.dry_base) = (self.dry_multiplier, self.dry_base);
        sampling.dry_allowed_length = self.dry_allowed_length;
        sampling.dry_window = usize::try_from(self.dry_penalty_last_n).unwrap_or(usize::MAX);
        sampling.xtc_probability = number(self.xtc_probability, "xtc_probability", 0.0);
        sampling.xtc_threshold = number(self.xtc_threshold, "xtc_threshold", 0.1);
        sampling.logit_bias = self.logit_bias.clone();
        sampling
    }
}

fn bias(text: &str) -> Result<(u32, f32), &'static str> {
    let parts = text.find(['+', '-']).map(|sign| text.split_at(sign));
    let parsed = parts.and_then(|(id, bias)| id.parse().ok().zip(bias.parse().ok()));
    parsed.ok_or("write a token's id, a sign and a number, as in 15043+1 or 15043-inf")
}
