//! A checkpoint's settings for RoPE, as GGUF has them: in keys, or in a divisor for each frequency.

use std::f64::consts::TAU;

use serde::Deserialize;
use serde_json::Value;

use super::{Error, Keys};

const DIVISORS: &str = "rope_freqs.weight";
/// A divisor so large that its pair does not rotate at any position.
const NO_ROTATION: f32 = 1e30;

/// The settings of one kind of layer.
pub struct Rope<'a> {
    /// An object with the type and its numbers, or null.
    pub settings: &'a Value,
    /// The base, if the settings have none.
    pub default_base: f64,
}

impl Rope<'_> {
    pub fn base(&self) -> f64 {
        self.settings["rope_theta"].as_f64().unwrap_or(self.default_base)
    }

    pub fn kind(&self) -> &str {
        self.settings["rope_type"].as_str().or(self.settings["type"].as_str()).unwrap_or("default")
    }

    /// Adds the keys for heads of `head` values, or for that many of a longer head if the family
    /// rotates only a part. Returns the tensors of divisors that the scaling needs.
    pub fn describe(
        &self,
        head: usize,
        is_part: bool,
        keys: &mut Keys,
    ) -> Result<Vec<(&'static str, Vec<f32>)>, Error> {
        keys.set("rope.dimension_count", head);
        keys.set("rope.freq_base", self.base() as f32);
        let trained = self.number("original_max_position_embeddings");
        let share = self.number("partial_rotary_factor").unwrap_or(1.0);
        let pairs = (0..head / 2).map(|pair| pair as f64 / (head / 2) as f64);
        match self.kind() {
            // Only the first pairs rotate.
            "proportional" => {
                let factor = self.number("factor").unwrap_or(1.0) as f32;
                let rotating = (share * (head / 2) as f64) as usize;
                Ok(vec![(
                    DIVISORS,
                    (0..head / 2)
                        .map(|pair| if pair < rotating { factor } else { NO_ROTATION })
                        .collect(),
                )])
            }
            _ if share != 1.0 && !is_part => {
                Err(Error::Unsupported("RoPE over part of a head".into()))
            }
            "default" => Ok(Vec::new()),
            kind @ ("linear" | "yarn") => {
                keys.set("rope.scaling.type", kind);
                keys.set("rope.scaling.factor", self.number("factor")? as f32);
                if let Ok(trained) = trained {
                    keys.set("rope.scaling.original_context_length", trained as u32);
                }
                self.describe_yarn(keys).map(|()| Vec::new())
            }
            // Pairs that rotate often within the trained context keep their frequency, those that
            // hardly rotate are slowed by the whole factor, and those between are blended.
            "llama3" => {
                let (trained, factor) = (trained?, self.number("factor")?);
                let (few, many) =
                    (self.number("low_freq_factor")?, self.number("high_freq_factor")?);
                let divisor = |place: f64| {
                    let rotations = trained * self.base().powf(-place) / TAU;
                    let kept = ((rotations - few) / (many - few)).clamp(0.0, 1.0);
                    (kept + (1.0 - kept) / factor).recip() as f32
                };
                Ok(vec![(DIVISORS, pairs.map(divisor).collect())])
            }
            "longrope" | "su" if keys.has("rope.scaling.original_context_length") => {
                let divisors = |name: &str| {
                    let listed = Vec::<f32>::deserialize(&self.settings[name]).ok();
                    let missing = || Error::Inconsistent(format!("lacks a `{name}` for each pair"));
                    listed.filter(|listed| listed.len() == head / 2).ok_or_else(missing)
                };
                Ok(vec![
                    ("rope_factors_long.weight", divisors("long_factor")?),
                    ("rope_factors_short.weight", divisors("short_factor")?),
                ])
            }
            kind => Err(Error::Unsupported(format!("the RoPE scaling {kind:?}"))),
        }
    }

    fn describe_yarn(&self, keys: &mut Keys) -> Result<(), Error> {
        // Only the families that record this variant can read it.
        if self.number("mscale_all_dim").is_ok() && !keys.has("rope.scaling.yarn_log_multiplier") {
            return Err(Error::Unsupported("this variant of YaRN".into()));
        }
        if self.settings["truncate"] == false {
            keys.set("rope.scaling.yarn_truncate", false);
        }
        for end in ["beta_fast", "beta_slow"] {
            if let Ok(rotations) = self.number(end) {
                keys.set(&format!("rope.scaling.yarn_{end}"), rotations as f32);
            }
        }
        // A checkpoint's factor replaces YaRN's own, but GGUF's multiplies it.
        if let Ok(wanted) = self.number("attention_factor") {
            let own = 1.0 + 0.1 * self.number("factor")?.ln();
            keys.set("rope.scaling.attn_factor", (wanted / own) as f32);
        }
        Ok(())
    }

    pub fn number(&self, name: &str) -> Result<f64, Error> {
        let missing = || Error::Inconsistent(format!("scales RoPE without a `{name}`"));
        self.settings[name].as_f64().filter(|&number| number > 0.0).ok_or_else(missing)
    }
}
