//! The flags that say how tokens are picked.

use std::hash::{BuildHasher, RandomState};

use whipcrack_engine::Sampling;

#[derive(clap::Args)]
#[command(next_help_heading = "Sampling")]
pub struct SamplingFlags {
    /// The temperature; 0 always picks the likeliest token [default: 0 for run, 0.8 for chat]
    #[arg(long, value_name = "T")]
    temp: Option<f32>,
    /// The seed [default: a new one, which is printed]
    #[arg(short, long)]
    seed: Option<u32>,
    /// Keep the K likeliest tokens; 0 for all
    #[arg(long, value_name = "K", default_value_t = 40)]
    top_k: usize,
    /// Keep the likeliest tokens that add up to this probability; 1 for all
    #[arg(long, value_name = "P", default_value_t = 0.95)]
    top_p: f32,
    /// Keep the tokens that are at least P times as likely as the likeliest; 0 for all
    #[arg(long, value_name = "P", default_value_t = 0.05)]
    min_p: f32,
    /// How many recent tokens the penalties look at; -1 for all
    #[arg(long, value_name = "N", default_value_t = 64, allow_negative_numbers = true)]
    repeat_last_n: i64,
    /// Scale down the logits of recent tokens by this factor
    #[arg(long, value_name = "X", default_value_t = 1.0)]
    repeat_penalty: f32,
    /// Subtract this from the logits of recent tokens
    #[arg(long, value_name = "X", default_value_t = 0.0, allow_negative_numbers = true)]
    presence_penalty: f32,
    /// Subtract this for each time that a token was recently used
    #[arg(long, value_name = "X", default_value_t = 0.0, allow_negative_numbers = true)]
    frequency_penalty: f32,
    /// Change a token's logit, as in 15043+1 or 15043-inf; may be repeated
    #[arg(short, long, value_name = "ID(+|-)BIAS", value_parser = bias)]
    logit_bias: Vec<(u32, f32)>,
    /// Print a line of JSON for each token, with its log-probability and those of the N likeliest
    #[arg(long, visible_alias = "logprobs", value_name = "N")]
    n_probs: Option<usize>,
}

impl SamplingFlags {
    pub fn sampling(&self, default_temperature: f32) -> Sampling {
        let mut sampling = Sampling::GREEDY;
        sampling.temperature = self.temp.unwrap_or(default_temperature);
        sampling.seed = self.seed.unwrap_or_else(|| RandomState::new().hash_one(()) as u32);
        (sampling.top_k, sampling.top_p, sampling.min_p) = (self.top_k, self.top_p, self.min_p);
        sampling.penalty_window = usize::try_from(self.repeat_last_n).unwrap_or(usize::MAX);
        sampling.repetition_penalty = self.repeat_penalty;
        sampling.presence_penalty = self.presence_penalty;
        sampling.frequency_penalty = self.frequency_penalty;
        sampling.logit_bias = self.logit_bias.clone();
        sampling.log_probabilities = self.n_probs;
        if self.seed.is_none() && sampling.temperature > 0.0 {
            eprintln!("seed {}", sampling.seed);
        }
        sampling
    }
}

fn bias(text: &str) -> Result<(u32, f32), &'static str> {
    let parts = text.find(['+', '-']).map(|sign| text.split_at(sign));
    let parsed = parts.and_then(|(id, bias)| id.parse().ok().zip(bias.parse().ok()));
    parsed.ok_or("write a token's id, a sign and a number, as in 15043+1 or 15043-inf")
}
