//! gpt-oss: attention with sinks, in a short window in every other layer, and a mixture of experts
//! with a clamped SwiGLU. Every projection has a bias.

use whipcrack_core::Error;
use whipcrack_core::expr::Prim;
use whipcrack_core::graph::{Pairing, Value};

use super::{Family, llama, qwen35};
use crate::forward::{Cache, Forward, Layer, Pattern};

pub(super) static GPT_OSS: Family = Family {
    architecture: "gpt-oss",
    forward,
    pattern: Pattern::Windowed { global_every: 2, own_rope: false },
    mtp: None,
    classes: &["GptOssForCausalLM"],
    layer: &[llama::PROJECTIONS, qwen35::NORMS, &[("self_attn.sinks", "attn_sinks")]],
    interleaved: &[],
};

/// The constants of the experts' activation, which no key records.
pub(crate) const SWIGLU_LIMIT: f32 = 7.0;
pub(crate) const SWIGLU_ALPHA: f32 = 1.702;

fn forward<'g>(model: &Forward<'g>) -> Result<Value<'g>, Error> {
    let mut x = model.embeddings()?;
    for layer in model.layers() {
        x = x + attention(&layer, layer.norm("attn_norm", x)?)?;
        let h = layer.norm("post_attention_norm", x)?;
        x = x + layer.mixture(h, layer.route(layer.scores(h)?)?, clamped_swiglu)?;
    }
    model.head(x)
}

fn attention<'g>(layer: &Layer<'_, 'g>, x: Value<'g>) -> Result<Value<'g>, Error> {
    let q = layer.rope(layer.queries(x)?, Pairing::Neox);
    let cache = layer.cache(layer.rope(layer.keys(x)?, Pairing::Neox), layer.values(x)?);
    let sinks = Some(layer.gain("attn_sinks", layer.model.config.heads)?);
    layer.output(Cache { sinks, ..cache }.attend(q, (layer.head_size as f32).sqrt().recip()))
}

fn clamped_swiglu<'g>(gate: Value<'g>, up: Value<'g>) -> Value<'g> {
    let (gate, up) = (
        gate.zip(Prim::Min, SWIGLU_LIMIT),
        up.zip(Prim::Min, SWIGLU_LIMIT).zip(Prim::Max, -SWIGLU_LIMIT),
    );
    gate * (gate * SWIGLU_ALPHA).sigmoid() * (up + 1.0)
}
