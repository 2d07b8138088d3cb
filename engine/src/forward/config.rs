//! The sizes and constants that a file states for its model.

use whipcrack_core::gguf::Gguf;

use crate::Error;

/// Far above any real model's, and low enough that products of two fit 64 bits.
const LARGEST_SIZE: usize = 1 << 24;

#[derive(Clone, Debug)]
pub(crate) struct Config {
    pub layers: usize,
    pub width: usize,
    pub ffn: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
    pub vocabulary: usize,
    pub trained_context: usize,
    pub epsilon: f32,
    pub rope_base: f32,
    /// Divides positions.
    pub rope_stretch: f32,
}

impl Config {
    pub fn read(gguf: &Gguf, architecture: &str) -> Result<Self, Error> {
        let (metadata, key) = (&gguf.metadata, |name: &str| format!("{architecture}.{name}"));
        let size = |name: &str, default: Option<usize>| {
            let size = match default {
                Some(default) => metadata.optional(&key(name))?.unwrap_or(default),
                None => metadata.get(&key(name))?,
            };
            let plausible = (1..=LARGEST_SIZE).contains(&size);
            plausible
                .then_some(size)
                .ok_or_else(|| Error::Malformed(format!("{} is {size}", key(name))))
        };
        let unsupported = |what: &str| {
            Err(Error::Unsupported(format!("{what} is not supported; use another model")))
        };

        let (width, heads) = (size("embedding_length", None)?, size("attention.head_count", None)?);
        let head_size = size("attention.key_length", Some(width / heads))?;
        if size("rope.dimension_count", Some(head_size))? != head_size {
            return unsupported("RoPE over part of a head");
        }
        if metadata.optional::<usize>(&key("expert_count"))?.is_some_and(|experts| experts > 0) {
            return unsupported("a mixture of experts");
        }
        let factor =
            metadata.optional::<f32>(&key("rope.scaling.factor"))?.filter(|&factor| factor != 0.0);
        let rope_stretch = match metadata.optional(&key("rope.scaling.type"))?.unwrap_or("linear") {
            "none" => 1.0,
            "linear" => factor.or(metadata.optional(&key("rope.scale_linear"))?).unwrap_or(1.0),
            other => return unsupported(&format!("RoPE scaling of type {other:?}")),
        };
        let embeddings = gguf.tensor("token_embd.weight").ok_or_else(|| {
            Error::Unsupported(
                "the file has no weights, only a vocabulary; pass a whole model".into(),
            )
        })?;
        Ok(Self {
            layers: size("block_count", None)?,
            width,
            ffn: size("feed_forward_length", None)?,
            heads,
            kv_heads: size("attention.head_count_kv", Some(heads))?,
            head_size,
            vocabulary: embeddings.rows(),
            trained_context: size("context_length", None)?,
            epsilon: metadata.get(&key("attention.layer_norm_rms_epsilon"))?,
            rope_base: metadata.optional(&key("rope.freq_base"))?.unwrap_or(10_000.0),
            rope_stretch,
        })
    }
}
