//! A checkpoint's `config.json`, and the hyperparameters that GGUF takes from it.

use std::f64::consts::TAU;
use std::num::NonZeroUsize;

use serde::Deserialize;
use serde_json::Value;
use whipcrack_core::gguf::Metadata;

use super::Error;

/// The fields of `config.json` that shape a model, under their names there.
#[derive(Deserialize)]
pub struct Config {
    pub num_hidden_layers: usize,
    #[serde(default)]
    pub tie_word_embeddings: bool,
    max_position_embeddings: usize,
    hidden_size: usize,
    intermediate_size: usize,
    num_attention_heads: NonZeroUsize,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    rms_norm_eps: f32,
    hidden_act: Option<String>,
    rope_theta: Option<f64>,
    /// RoPE's settings, where transformers 5 keeps them all.
    rope_parameters: Option<Value>,
    /// The same without the base, from earlier versions.
    rope_scaling: Option<Value>,
}

impl Config {
    /// The size of an attention head.
    pub fn head(&self) -> usize {
        self.head_dim.unwrap_or(self.hidden_size / self.num_attention_heads)
    }

    /// The length that a layer's module must have along its outputs, if it has heads.
    pub fn outputs(&self, module: &str) -> Option<usize> {
        match module {
            "attn_q" => Some(self.head().saturating_mul(self.num_attention_heads.get())),
            "attn_k" | "attn_v" => Some(self.head().saturating_mul(self.kv_heads())),
            _ => None,
        }
    }

    /// Adds the hyperparameters. Returns what each RoPE frequency is to be divided by, if the
    /// model's scaling is of the kind that GGUF stores as a tensor.
    pub fn describe(&self, family: &str, out: &mut Metadata) -> Result<Option<Vec<f32>>, Error> {
        if let Some(activation) = self.hidden_act.as_ref().filter(|&name| name != "silu") {
            return Err(Error::Unsupported(format!("the activation {activation:?}")));
        }
        let key = |name: &str| format!("{family}.{name}");
        out.insert(key("block_count"), self.num_hidden_layers);
        out.insert(key("context_length"), self.max_position_embeddings);
        out.insert(key("embedding_length"), self.hidden_size);
        out.insert(key("feed_forward_length"), self.intermediate_size);
        out.insert(key("attention.head_count"), self.num_attention_heads.get());
        out.insert(key("attention.head_count_kv"), self.kv_heads());
        out.insert(key("attention.key_length"), self.head());
        out.insert(key("attention.value_length"), self.head());
        out.insert(key("attention.layer_norm_rms_epsilon"), self.rms_norm_eps);

        let rope = self.rope_scaling.as_ref().or(self.rope_parameters.as_ref());
        let rope = rope.unwrap_or(&Value::Null);
        let number = |name: &str| {
            let missing = || Error::Inconsistent(format!("scales RoPE without a `{name}`"));
            rope[name].as_f64().filter(|&number| number > 0.0).ok_or_else(missing)
        };
        let base = rope["rope_theta"].as_f64().or(self.rope_theta).unwrap_or(10_000.0);
        out.insert(key("rope.dimension_count"), self.head());
        out.insert(key("rope.freq_base"), base as f32);
        let trained = number("original_max_position_embeddings");
        match rope["rope_type"].as_str().or(rope["type"].as_str()).unwrap_or("default") {
            "default" => Ok(None),
            kind @ ("linear" | "yarn") => {
                out.insert(key("rope.scaling.type"), kind);
                out.insert(key("rope.scaling.factor"), number("factor")? as f32);
                if let Ok(trained) = trained {
                    out.insert(key("rope.scaling.original_context_length"), trained as u32);
                }
                Ok(None)
            }
            // Pairs that turned often within the trained context keep their frequency, those that
            // hardly turned are slowed by the whole factor, and those between are blended.
            "llama3" => {
                let (trained, factor) = (trained?, number("factor")?);
                let (few, many) = (number("low_freq_factor")?, number("high_freq_factor")?);
                let divisor = |i: usize| {
                    let turns = trained * base.powf(-(i as f64) / self.head() as f64) / TAU;
                    let kept = ((turns - few) / (many - few)).clamp(0.0, 1.0);
                    (kept + (1.0 - kept) / factor).recip() as f32
                };
                Ok(Some((0..self.head()).step_by(2).map(divisor).collect()))
            }
            kind => Err(Error::Unsupported(format!("the RoPE scaling {kind:?}"))),
        }
    }

    fn kv_heads(&self) -> usize {
        self.num_key_value_heads.unwrap_or(self.num_attention_heads.get())
    }
}
