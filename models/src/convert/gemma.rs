//! The checkpoints of Gemma 2, 3 and 4.

use serde_json::{Value, json};

use super::config::Config;
use super::dialect::{Dialect, PLAIN};
use super::experts::{Layout, Mixture, Shape};
use super::rope::Rope;
use super::{Error, Keys, Weight};
use crate::families::{gemma2, gemma3};

pub static GEMMA2: Dialect = Dialect {
    defaults: || {
        let mut defaults = gemma_defaults(json!({
            "sliding_window": 4096, "sliding_window_pattern": 2, "query_pre_attn_scalar": 256,
        }));
        defaults["rope_theta"] = json!(1e4);
        defaults
    },
    finish: |config, weights, keys| {
        if let Some(cap) = config.others["attn_logit_softcapping"].as_f64() {
            keys.set("attn_logit_softcapping", cap as f32);
        }
        gemma2_or_3(config, weights, keys, ASSUMED_OF_GEMMA2)
    },
    ..GEMMA3
};

pub static GEMMA3: Dialect = Dialect {
    defaults: || gemma_defaults(json!({"sliding_window": 4096, "query_pre_attn_scalar": 256})),
    activation: "gelu_pytorch_tanh",
    finish: |config, weights, keys| gemma2_or_3(config, weights, keys, ASSUMED_OF_GEMMA3),
    ..PLAIN
};

pub static GEMMA4: Dialect = Dialect {
    defaults: || {
        let rope = json!({"rope_type": "proportional", "partial_rotary_factor": 0.25});
        gemma_defaults(json!({
            "sliding_window": 512, "rope_parameters": {"full_attention": rope},
            "enable_moe_block": false,
        }))
    },
    activation: "gelu_pytorch_tanh",
    extras: &[
        ("embed_tokens_per_layer", "per_layer_token_embd"),
        ("per_layer_model_projection", "per_layer_model_proj"),
        ("per_layer_projection_norm", "per_layer_proj_norm"),
    ],
    optional: &[
        "attn_k",
        "attn_k_norm",
        "attn_v",
        "inp_gate",
        "proj",
        "post_norm",
        "layer_output_scale",
    ],
    mixture: Some(&Mixture {
        router: &["router.proj"],
        routed: &[Layout::Fused(["experts.gate_up_proj", "experts.down_proj"])],
        shared: None,
        parameters: &[
            ("router.scale", "ffn_gate_inp.scale", OF_WIDTH),
            ("router.per_expert_scale", "ffn_down_exps.scale", |experts| vec![experts.count]),
            ("pre_feedforward_layernorm_2", "pre_ffw_norm_2.weight", OF_WIDTH),
            ("post_feedforward_layernorm_1", "post_ffw_norm_1.weight", OF_WIDTH),
            ("post_feedforward_layernorm_2", "post_ffw_norm_2.weight", OF_WIDTH),
        ],
        is_beside_dense: true,
    }),
    finish: gemma4,
    ..PLAIN
};

const OF_WIDTH: Shape = |experts| vec![experts.width];

fn gemma_defaults(mut own: Value) -> Value {
    own["num_attention_heads"] = json!(8);
    own["num_key_value_heads"] = json!(4);
    own["head_dim"] = json!(256);
    own["max_position_embeddings"] = json!(131_072);
    own["rms_norm_eps"] = json!(1e-6);
    own["rope_theta"] = json!(1e6);
    own["tie_word_embeddings"] = json!(true);
    own
}

/// Adds the keys that all generations have, and returns whether each layer slides.
fn gemma(config: &Config, keys: &mut Keys) -> Result<Vec<bool>, Error> {
    let others = &config.others;
    let default_base = others["rope_local_base_freq"].as_f64().unwrap_or(10_000.0);
    let local = Rope { settings: &config.rope_parameters["sliding_attention"], default_base };
    let bidirectional = &others["use_bidirectional_attention"];
    if local.kind() != "default"
        || others["attn_logit_softcapping"].is_number() && !keys.has("attn_logit_softcapping")
        || bidirectional == true
        || bidirectional == "all"
    {
        return Err(Error::Unsupported("this variant of Gemma's attention".into()));
    }
    if keys.family != "gemma2" {
        keys.set("rope.freq_base_swa", local.base() as f32);
    }
    keys.set("attention.sliding_window", config.sliding_window.unwrap_or(0));
    if let Some(cap) = others["final_logit_softcapping"].as_f64() {
        keys.set("final_logit_softcapping", cap as f32);
    }
    let period = others["sliding_window_pattern"].as_u64().unwrap_or(6) as usize;
    let slides = |layer: usize| match others["layer_types"][layer].as_str() {
        Some(kind) => kind == "sliding_attention",
        None => !(layer + 1).is_multiple_of(period),
    };
    Ok((0..config.num_hidden_layers).map(slides).collect())
}

/// A file of Gemma 2 or 3 records neither its pattern of layers nor the scale of its scores.
struct Assumed {
    global_every: usize,
    /// Its scores are scaled by the width per head, and the others' by the size of a head.
    layers_of_27b: usize,
}

const ASSUMED_OF_GEMMA2: Assumed =
    Assumed { global_every: gemma2::GLOBAL_EVERY, layers_of_27b: gemma2::LAYERS_OF_27B };
const ASSUMED_OF_GEMMA3: Assumed =
    Assumed { global_every: gemma3::GLOBAL_EVERY, layers_of_27b: gemma3::LAYERS_OF_27B };

/// Refuses a checkpoint that differs from what readers assume. Adds one to the norms' weights, as a
/// checkpoint's norms multiply by `1 + weight`.
fn gemma2_or_3(
    config: &Config,
    weights: &mut [Weight],
    keys: &mut Keys,
    Assumed { global_every, layers_of_27b }: Assumed,
) -> Result<usize, Error> {
    let slides = gemma(config, keys)?;
    if !slides.contains(&true) {
        keys.set("attention.sliding_window", 0_u32);
    } else if (1..).zip(slides).any(|(layer, slides)| slides != (layer % global_every != 0)) {
        return Err(Error::Unsupported(format!(
            "a Gemma whose global layers are not one in every {global_every}"
        )));
    }
    let assumed = match config.num_hidden_layers == layers_of_27b {
        true => config.hidden_size / config.num_attention_heads,
        false => config.head_size(),
    };
    let stated = &config.others["query_pre_attn_scalar"];
    if stated.as_f64() != Some(assumed as f64) {
        return Err(Error::Unsupported(format!("a query_pre_attn_scalar of {stated}")));
    }
    for weight in weights.iter_mut().filter(|weight| weight.name.contains("norm.")) {
        weight.map(|gain| gain + 1.0);
    }
    Ok(config.head_size())
}

/// Versions of transformers state the sizes of unlike layers in different ways, so those are read
/// from the tensors.
fn gemma4(config: &Config, weights: &mut [Weight], keys: &mut Keys) -> Result<usize, Error> {
    let slides = gemma(config, keys)?;
    let outputs = |name: String| {
        let weight = weights.iter().find(|weight| weight.name == name);
        let size = weight.and_then(|weight| weight.shape.first().copied());
        size.ok_or_else(|| Error::Inconsistent(format!("lacks what GGUF calls {name}")))
    };
    let global = slides.iter().position(|slides| !slides).unwrap_or(0);
    let head = outputs(format!("blk.{global}.attn_q_norm.weight"))?;
    let global_kv_heads = outputs(format!("blk.{global}.attn_k.weight"))? / head;
    let kv_heads =
        slides.iter().map(|&slides| if slides { config.kv_heads() } else { global_kv_heads });
    let widths = (0..slides.len()).map(|layer| outputs(format!("blk.{layer}.ffn_up.weight")));
    let shared = config.others["num_kv_shared_layers"].as_u64().unwrap_or(0) as usize;

    keys.set_each("attention.head_count_kv", &Vec::from_iter(kv_heads));
    keys.set_each("feed_forward_length", &widths.collect::<Result<Vec<_>, _>>()?);
    for name in ["attention.key_length", "attention.value_length", "rope.dimension_count"] {
        keys.set(name, head);
        keys.set(&format!("{name}_swa"), config.head_size());
    }
    keys.set("attention.sliding_window_pattern", slides);
    keys.set("attention.shared_kv_layers", shared);
    let per_layer = outputs("per_layer_proj_norm.weight".into()).unwrap_or(0);
    keys.set("embedding_length_per_layer_input", per_layer);
    Ok(head)
}
