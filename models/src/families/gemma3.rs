//! Gemma 3: a norm on either side of each block, Qwen3's attention, and a GeGLU feed-forward
//! network. Five layers in six see only a sliding window.

use whipcrack_core::expr::Prim;
use whipcrack_core::graph::Value;

use super::{Family, llama, qwen3};
use crate::forward::{Forward, Layer, Pattern};
use whipcrack_core::Error;

pub(super) static GEMMA3: Family = Family {
    architecture: "gemma3",
    forward,
    pattern: Pattern::Windowed { global_every: GLOBAL_EVERY, own_rope: true },
    mtp: None,
    classes: &["Gemma3ForCausalLM", "Gemma3ForConditionalGeneration"],
    layer: &[llama::PROJECTIONS, NORMS, qwen3::HEAD_NORMS],
    interleaved: &[],
};

pub(super) const NORMS: &[(&str, &str)] = &[
    ("input_layernorm", "attn_norm"),
    ("post_attention_layernorm", "post_attention_norm"),
    ("pre_feedforward_layernorm", "ffn_norm"),
    ("post_feedforward_layernorm", "post_ffw_norm"),
];

/// One layer in so many sees every position.
pub(crate) const GLOBAL_EVERY: usize = 6;

/// The 27B model alone scales its scores by the width per head. No key in its file says so.
pub(crate) const LAYERS_OF_27B: usize = 62;

fn forward<'g>(model: &Forward<'g>) -> Result<Value<'g>, Error> {
    let config = model.config;
    let size = (config.layers.len() == LAYERS_OF_27B).then_some(config.width / config.heads);
    let attention =
        |layer: &Layer<'_, 'g>, x| qwen3::attention(layer, x, size.unwrap_or(layer.head_size));
    head(model, layers(model, embeddings(model)?, attention, Value::gelu)?)
}

/// Layers with a norm on either side of each block.
pub(super) fn layers<'g>(
    model: &Forward<'g>,
    mut x: Value<'g>,
    attention: impl Fn(&Layer<'_, 'g>, Value<'g>) -> Result<Value<'g>, Error>,
    activation: fn(Value<'g>) -> Value<'g>,
) -> Result<Value<'g>, Error> {
    for layer in model.layers() {
        x = x + layer
            .norm("post_attention_norm", attention(&layer, layer.norm("attn_norm", x)?)?)?;
        x = x + layer.norm("post_ffw_norm", layer.glu(layer.norm("ffn_norm", x)?, activation)?)?;
    }
    Ok(x)
}

pub(super) fn embeddings<'g>(model: &Forward<'g>) -> Result<Value<'g>, Error> {
    model.embeddings_with(|rows| rows * (model.config.width as f32).sqrt())
}

/// The logits, under a soft cap if the file sets one.
pub(super) fn head<'g>(model: &Forward<'g>, x: Value<'g>) -> Result<Value<'g>, Error> {
    let (logits, cap) = (model.head(x)?, model.keys.optional_factor("final_logit_softcapping")?);
    Ok(cap.map_or(logits, |cap| (logits / cap).map(Prim::Tanh) * cap))
}
