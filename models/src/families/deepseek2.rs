//! DeepSeek-V2 and its successors, such as GLM-4.7-Flash: multi-head latent attention, and after a few
//! dense layers a mixture with shared experts.

use whipcrack_core::Error;
use whipcrack_core::graph::{Pairing, Reduction, Shape, Value};

use super::{Family, llama};
use crate::forward::{Forward, Keys, Layer, Route, unsupported};

pub(super) static DEEPSEEK2: Family = Family {
    architecture: "deepseek2",
    forward,
    classes: &["DeepseekV2ForCausalLM", "DeepseekV3ForCausalLM", "Glm4MoeLiteForCausalLM"],
    layer: &[LATENT, llama::PROJECTIONS.split_at(3).1, llama::NORMS],
    interleaved: &[],
    ..llama::LLAMA
};

const LATENT: &[(&str, &str)] = &[
    ("self_attn.q_proj", "attn_q"),
    ("self_attn.q_a_proj", "attn_q_a"),
    ("self_attn.q_a_layernorm", "attn_q_a_norm"),
    ("self_attn.q_b_proj", "attn_q_b"),
    ("self_attn.kv_a_proj_with_mqa", "attn_kv_a_mqa"),
    ("self_attn.kv_a_layernorm", "attn_kv_a_norm"),
    ("self_attn.kv_b_proj", "attn_kv_b"),
];

/// The values of `expert_gating_func`.
pub(crate) const SOFTMAX: usize = 1;
pub(crate) const SIGMOID: usize = 2;
/// The first files of GLM-4.7-Flash lack that key, and are known by their vocabulary.
const VOCABULARY_OF_GLM: usize = 154_880;

fn forward<'g>(model: &Forward<'g>) -> Result<Value<'g>, Error> {
    let dense = model.keys.optional_size("leading_dense_block_count")?.unwrap_or(0);
    let mut x = model.embeddings()?;
    for layer in model.layers() {
        x = x + attention(&layer, layer.norm("attn_norm", x)?)?;
        let h = layer.norm("ffn_norm", x)?;
        x = x + if layer.index < dense { layer.glu(h, Value::silu)? } else { mixture(&layer, h)? };
    }
    model.head(x)
}

/// A token's keys and values are projections of one latent vector, beside a rotated key that all heads
/// share. The cache holds just those two, and the projections apply to the queries and the results.
fn attention<'g>(layer: &Layer<'_, 'g>, x: Value<'g>) -> Result<Value<'g>, Error> {
    let (keys, heads) = (layer.model.keys, layer.model.config.heads);
    let (rank, rotated) =
        (keys.size("attention.kv_lora_rank", None)?, layer.model.config.rope.size());
    let size = |name: &str| match keys.optional_size(&format!("{name}_mla"))? {
        Some(size) => Ok(size),
        None => keys.size(name, None),
    };
    let (key_size, value_size) = (size("attention.key_length")?, size("attention.value_length")?);
    let (plain, scale) =
        (key_size.saturating_sub(rotated), yarn_mscale_squared(keys)? / (key_size as f32).sqrt());
    let rope = |x: Value<'g>, at| layer.rope(x.slice(2, at..at + rotated), Pairing::Adjacent);

    let q = match keys.optional_size("attention.q_lora_rank")? {
        Some(rank) => {
            let latent = layer.norm("attn_q_a_norm", layer.linear("attn_q_a", x, rank)?)?;
            layer.linear("attn_q_b", latent, heads * key_size)?
        }
        None => layer.linear("attn_q", x, heads * key_size)?,
    };
    let q = q.reshape_rows(&[heads, key_size]);
    let kv = layer.linear("attn_kv_a_mqa", x, rank + rotated)?.reshape_rows(&[1, rank + rotated]);
    let (latent, k) = (layer.norm("attn_kv_a_norm", kv.slice(2, 0..rank))?, rope(kv, rank));
    let (q_plain, q_rotated) = (q.slice(2, 0..plain), rope(q, plain));
    if layer.has("attn_k_b") {
        let q = layer.by_head("attn_k_b", q_plain, rank)?.concat(q_rotated, 2);
        let mixed = layer.latent_cache(latent.concat(k, 2)).attend(q, scale).slice(2, 0..rank);
        return layer.output(layer.by_head("attn_v_b", mixed, value_size)?);
    }
    // Older files have both projections in one matrix, so the cache holds every head. Values are
    // padded to the size of a key.
    let both =
        layer.linear("attn_kv_b", latent.reshape_rows(&[rank]), heads * (plain + value_size))?;
    let both = both.reshape_rows(&[heads, plain + value_size]);
    let k = both.slice(2, 0..plain).concat(k.expand(Shape::new(x.rows(), &[heads, rotated])), 2);
    let padding = key_size.saturating_sub(value_size);
    let v = both.slice(2, plain.saturating_sub(padding)..plain + value_size);
    let mixed = layer.cache(k, v).attend(q_plain.concat(q_rotated, 2), scale);
    layer.output(mixed.slice(2, padding..key_size))
}

/// What YaRN multiplies the scores by.
fn yarn_mscale_squared(keys: Keys) -> Result<f32, Error> {
    let stretch = keys.optional_factor("rope.scaling.factor")?.unwrap_or(1.0).max(1.0);
    let rate = keys.optional_factor("rope.scaling.yarn_log_multiplier")?.unwrap_or(0.0);
    Ok((1.0 + rate * stretch.ln()).powi(2))
}

/// A bias helps to choose the experts, and has no part in their weights.
fn mixture<'g>(layer: &Layer<'_, 'g>, x: Value<'g>) -> Result<Value<'g>, Error> {
    let (keys, scores) = (layer.model.keys, layer.scores(x)?);
    if keys.optional_size("expert_group_used_count")? < keys.optional_size("expert_group_count")? {
        return Err(unsupported("a router that first chooses among groups of experts"));
    }
    let usual = if layer.model.config.vocabulary == VOCABULARY_OF_GLM { SIGMOID } else { SOFTMAX };
    let gates = match keys.optional_size("expert_gating_func")?.unwrap_or(usual) {
        SOFTMAX => scores.softmax(),
        SIGMOID => scores.sigmoid(),
        other => return Err(keys.malformed("expert_gating_func", other)),
    };
    let bias = layer.optional("exp_probs_b.bias", &[scores.width()])?;
    let ids = layer.pick(bias.map_or(gates, |bias| gates + bias))?;
    let mut weights = gates.take_along(ids);
    if keys.optional("expert_weights_norm")?.unwrap_or(false) {
        weights = weights / (weights.reduce(Reduction::Sum) + f32::MIN_POSITIVE);
    }
    let weights = weights * keys.optional_factor("expert_weights_scale")?.unwrap_or(1.0);
    let shared = layer.shared_expert(x)?;
    let routed = layer.mixture(x, Route { ids, weights }, |gate, up| gate.silu() * up)?;
    Ok(shared.map_or(routed, |shared| routed + shared))
}
