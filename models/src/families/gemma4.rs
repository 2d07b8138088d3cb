//! Gemma 4: Gemma 3's blocks, with wider heads in the global layers and a norm on the values too.
//! In E2B and E4B, each token also brings an input for every layer, and the last layers have no
//! keys or values of their own. In 26B-A4B, a mixture of experts runs beside the feed-forward network.

use std::f32::consts::FRAC_1_SQRT_2;

use whipcrack_core::graph::{Pairing, Value};

use super::{Family, gemma3, llama, qwen3};
use crate::forward::{Cache, Forward, Layer, Pattern, StateKind};
use whipcrack_core::Error;

pub(super) static GEMMA4: Family = Family {
    architecture: "gemma4",
    forward,
    pattern: Pattern::Windowed { global_every: 6, own_rope: true },
    mtp: None,
    classes: &[
        "Gemma4ForCausalLM",
        "Gemma4ForConditionalGeneration",
        "Gemma4UnifiedForConditionalGeneration",
    ],
    layer: &[llama::PROJECTIONS, gemma3::NORMS, qwen3::HEAD_NORMS, PER_LAYER],
    interleaved: &[],
};

const PER_LAYER: &[(&str, &str)] = &[
    ("per_layer_input_gate", "inp_gate"),
    ("per_layer_projection", "proj"),
    ("post_per_layer_input_norm", "post_norm"),
    ("layer_scalar", "layer_output_scale"),
];

fn forward<'g>(model: &Forward<'g>) -> Result<Value<'g>, Error> {
    let sharing_layers = model.keys.optional_size("attention.shared_kv_layers")?.unwrap_or(0);
    let mut x = gemma3::embeddings(model)?;
    let inputs = per_layer_inputs(model, x)?;
    // The latest caches of a global and of a sliding layer.
    let mut caches: [Option<Cache>; 2] = [None; 2];
    for layer in model.layers() {
        let latest = &mut caches[usize::from(layer.state == StateKind::Windowed)];
        let h = layer.norm("attn_norm", x)?;
        let q = layer.rope(layer.norm("attn_q_norm", layer.queries(h)?)?, Pairing::Neox);
        if layer.index + sharing_layers < model.config.layers.len() {
            *latest = Some(keys_and_values(&layer, h)?);
        }
        let orphan = || Error::Malformed(format!("layer {} has no cache to share", layer.index));
        let attended = layer.output(latest.ok_or_else(orphan)?.attend(q, 1.0))?;
        x = x + layer.norm("post_attention_norm", attended)?;
        x = x + layer.norm("post_ffw_norm", feed_forward(&layer, x)?)?;
        if let Some(inputs) = inputs {
            let size = inputs.width();
            let input = inputs.slice(1, layer.index..layer.index + 1).reshape_rows(&[size]);
            let gated = layer.linear("inp_gate", x, size)?.gelu() * input;
            x = x + layer.norm("post_norm", layer.linear("proj", gated, model.config.width)?)?;
        }
        if layer.has("layer_output_scale") {
            x = x * layer.gain("layer_output_scale", 1)?;
        }
    }
    gemma3::head(model, x)
}

fn feed_forward<'g>(layer: &Layer<'_, 'g>, x: Value<'g>) -> Result<Value<'g>, Error> {
    let dense = || layer.glu(layer.norm("ffn_norm", x)?, Value::gelu);
    if !layer.has("ffn_gate_inp") {
        return dense();
    }
    let width = x.width();
    let gain = layer.parameter("ffn_gate_inp.scale", &[width])?;
    let scores =
        layer.scores(x.rms_norm(layer.model.config.epsilon) * gain / (width as f32).sqrt())?;
    // Built here, the dense network's steps can run concurrently with the router's.
    let dense = dense()?;
    let route = layer.route(scores)?;
    let h = layer.norm("pre_ffw_norm_2", x)?;
    let routed = layer.mixture(h, route, |gate, up| gate.gelu() * up)?;
    Ok(layer.norm("post_ffw_norm_1", dense)? + layer.norm("post_ffw_norm_2", routed)?)
}

/// The global layers of the larger sizes make both from one projection.
fn keys_and_values<'g>(layer: &Layer<'_, 'g>, x: Value<'g>) -> Result<Cache<'g>, Error> {
    let k = layer.keys(x)?;
    let v = if layer.has("attn_v") || layer.has("attn_qkv") { layer.values(x)? } else { k };
    let k = layer.rope(layer.norm("attn_k_norm", k)?, Pairing::Neox);
    Ok(layer.cache(k, v.rms_norm(layer.model.config.epsilon)))
}

/// `[tokens, layers, size]`: a row of a table, mixed with a projection of the embedding.
fn per_layer_inputs<'g>(model: &Forward<'g>, x: Value<'g>) -> Result<Option<Value<'g>>, Error> {
    let Some(size) = model.keys.optional_size("embedding_length_per_layer_input")? else {
        return Ok(None);
    };
    let (layers, width) = (model.config.layers.len(), model.config.width);
    let own = model.lookup("per_layer_token_embd", layers * size)? * (size as f32).sqrt();
    let projected = model.linear("per_layer_model_proj", x, layers * size)? / (width as f32).sqrt();
    let [own, projected] = [own, projected].map(|x| x.reshape_rows(&[layers, size]));
    Ok(Some((own + model.norm("per_layer_proj_norm", projected)?) * FRAC_1_SQRT_2))
}
