//! Gemma 2: Gemma 3's blocks, with a soft cap on the scores in place of the heads' norms. Every other
//! layer sees only a sliding window.

use whipcrack_core::Error;
use whipcrack_core::graph::{Pairing, Value};

use super::{Family, gemma3, llama};
use crate::forward::{Cache, Forward, Layer, Pattern};

pub(super) static GEMMA2: Family = Family {
    architecture: "gemma2",
    forward,
    pattern: Pattern::Windowed { global_every: GLOBAL_EVERY, own_rope: false },
    mtp: None,
    classes: &["Gemma2ForCausalLM"],
    layer: &[llama::PROJECTIONS, gemma3::NORMS],
    interleaved: &[],
};

/// One layer in so many sees every position.
pub(crate) const GLOBAL_EVERY: usize = 2;

/// The 27B model alone scales its scores by the width per head. No key in its file says so.
pub(crate) const LAYERS_OF_27B: usize = 46;

fn forward<'g>(model: &Forward<'g>) -> Result<Value<'g>, Error> {
    gemma3::head(model, gemma3::layers(model, gemma3::embeddings(model)?, attention, Value::gelu)?)
}

fn attention<'g>(layer: &Layer<'_, 'g>, x: Value<'g>) -> Result<Value<'g>, Error> {
    let (config, keys) = (layer.model.config, layer.model.keys);
    let is_27b = config.layers.len() == LAYERS_OF_27B;
    let size = if is_27b { config.width / config.heads } else { layer.head_size };
    let q = layer.rope(layer.queries(x)?, Pairing::Neox);
    let cache = layer.cache(layer.rope(layer.keys(x)?, Pairing::Neox), layer.values(x)?);
    let cap = keys.optional_factor("attn_logit_softcapping")?;
    layer.output(Cache { cap, ..cache }.attend(q, (size as f32).sqrt().recip()))
}
