//! A checkpoint's `config.json`, and the hyperparameters that GGUF takes from it.

use std::num::NonZeroUsize;

use serde::Deserialize;
use serde_json::Value;
use whipcrack_core::gguf::{self, Metadata};

use super::Error;
use super::experts::Experts;
use super::rope::Rope;

/// The fields of `config.json` that shape a model, under their names there.
#[derive(Deserialize)]
pub struct Config {
    pub num_hidden_layers: usize,
    #[serde(default)]
    pub tie_word_embeddings: bool,
    pub max_position_embeddings: usize,
    pub hidden_size: usize,
    /// Absent if every feed-forward network is an expert.
    pub intermediate_size: Option<usize>,
    pub num_attention_heads: NonZeroUsize,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    #[serde(alias = "norm_eps")]
    rms_norm_eps: f32,
    hidden_act: Option<String>,
    hidden_activation: Option<String>,
    pub sliding_window: Option<usize>,
    use_sliding_window: Option<bool>,
    rope_theta: Option<f64>,
    /// RoPE's settings, where transformers 5 keeps them all: perhaps some for each kind of layer.
    #[serde(default)]
    pub rope_parameters: Value,
    /// The same without the base, from earlier versions.
    rope_scaling: Option<Value>,
    /// The fields that only some families have.
    #[serde(flatten)]
    pub others: Value,
}

/// The metadata of a family, whose keys all start with its name.
pub struct Keys<'a> {
    pub family: &'a str,
    pub metadata: &'a mut Metadata,
}

impl Keys<'_> {
    pub fn set(&mut self, name: &str, value: impl Into<gguf::Value>) {
        self.metadata.insert(format!("{}.{name}", self.family), value);
    }

    pub fn has(&self, name: &str) -> bool {
        self.metadata.iter().any(|(key, _)| key == format!("{}.{name}", self.family))
    }

    /// Sets a size for each layer, or just one if they are all alike.
    pub fn set_each(&mut self, name: &str, sizes: &[usize]) {
        match sizes {
            [first, rest @ ..] if rest.iter().all(|size| size == first) => self.set(name, *first),
            _ => self.set(name, Vec::from_iter(sizes.iter().map(|&size| size as i32))),
        }
    }
}

impl Config {
    /// The size of an attention head.
    pub fn head_size(&self) -> usize {
        self.head_dim.unwrap_or(self.hidden_size / self.num_attention_heads)
    }

    /// The values of a head that RoPE rotates, in a family that may rotate a part.
    pub fn rotated(&self) -> usize {
        let stated = [self.rope().settings, &self.others].map(|it| &it["partial_rotary_factor"]);
        let share = stated.into_iter().find_map(Value::as_f64).unwrap_or(1.0);
        (share.min(1.0) * self.head_size() as f64) as usize
    }

    /// A field that only some families have.
    pub fn size(&self, name: &str) -> Result<usize, Error> {
        let size = self.others[name].as_u64().filter(|&size| size <= u32::MAX.into());
        let missing = || Error::Inconsistent(format!("has no {name} in its config.json"));
        Ok(size.ok_or_else(missing)? as usize)
    }

    /// The length that a layer's module must have along its outputs, if it has heads.
    pub fn outputs(&self, module: &str) -> Option<usize> {
        match module {
            "attn_q" => Some(self.head_size().saturating_mul(self.num_attention_heads.get())),
            "attn_k" | "attn_v" => Some(self.head_size().saturating_mul(self.kv_heads())),
            "attn_sinks" => Some(self.num_attention_heads.get()),
            _ => None,
        }
    }

    /// RoPE's settings for the layers that see the whole context.
    pub fn rope(&self) -> Rope<'_> {
        let own = self.rope_parameters.get("full_attention").unwrap_or(&self.rope_parameters);
        let default_base = own["rope_theta"].as_f64().or(self.rope_theta).unwrap_or(10_000.0);
        Rope { settings: self.rope_scaling.as_ref().unwrap_or(own), default_base }
    }

    /// Adds the hyperparameters that every family has, if the model uses its family's `activation`.
    pub fn describe(
        &self,
        activation: &str,
        experts: Option<&Experts>,
        keys: &mut Keys,
    ) -> Result<(), Error> {
        let stated = self.hidden_activation.as_ref().or(self.hidden_act.as_ref());
        if let Some(stated) = stated.filter(|&name| name != activation) {
            return Err(Error::Unsupported(format!("the activation {stated:?}")));
        }
        let missing = || Error::Inconsistent("has no intermediate_size in its config.json".into());
        let ffn =
            self.intermediate_size.or(experts.map(|experts| experts.ffn)).ok_or_else(missing)?;
        keys.set("block_count", self.num_hidden_layers);
        keys.set("context_length", self.max_position_embeddings);
        keys.set("embedding_length", self.hidden_size);
        keys.set("feed_forward_length", ffn);
        keys.set("attention.head_count", self.num_attention_heads.get());
        keys.set("attention.head_count_kv", self.kv_heads());
        keys.set("attention.key_length", self.head_size());
        keys.set("attention.value_length", self.head_size());
        keys.set("attention.layer_norm_rms_epsilon", self.rms_norm_eps);
        if let Some(experts) = experts {
            experts.describe(keys);
        }
        Ok(())
    }

    /// The longest context in which no window hides anything.
    pub fn unwindowed_context(&self) -> usize {
        let window = self.sliding_window.filter(|_| self.use_sliding_window != Some(false));
        window.unwrap_or(usize::MAX).min(self.max_position_embeddings)
    }

    pub fn kv_heads(&self) -> usize {
        self.num_key_value_heads.unwrap_or(self.num_attention_heads.get())
    }
}
