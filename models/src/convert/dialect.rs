//! What a family's checkpoints need beyond the renaming of their layers' tensors.

use serde_json::{Value, json};

use super::config::Config;
use super::experts::{Layout, Mixture};
use super::{Error, Keys, Weight, deepseek, gemma, gpt_oss, granite, lfm2, qwen35, variants};
use crate::families::Family;

pub struct Dialect {
    /// The fields that a `config.json` may leave out, where transformers has defaults for them.
    pub defaults: fn() -> Value,
    pub activation: &'static str,
    /// The `quant_method` of checkpoints that convert although they are quantized.
    pub quantization: Option<&'static str>,
    /// Modules outside the layers that a checkpoint may have: each one's name there, and in GGUF.
    pub extras: &'static [(&'static str, &'static str)],
    /// Likewise, the norm before the head.
    pub last_norm: (&'static str, &'static str),
    /// Likewise, the modules around the layer of a block for multi-token prediction.
    pub mtp: &'static [(&'static str, &'static str)],
    /// The modules that a layer may lack. The shapes of layers as uneven as that are left to `finish`.
    pub optional: &'static [&'static str],
    /// Where the layers keep their experts.
    pub mixture: Option<&'static Mixture>,
    /// Whether some layers may have none.
    pub has_dense_layers: bool,
    /// Makes of a weight the several that GGUF has in its place, or else keeps it.
    pub split: fn(&Config, Weight) -> Result<Vec<Weight>, Error>,
    /// Refuses the variants that GGUF cannot describe, before their tensors are looked for.
    pub check: fn(&Config) -> Result<(), Error>,
    /// Adds the family's own keys and adapts the weights. Returns how many values of a global head
    /// RoPE rotates.
    pub finish: fn(&Config, &mut [Weight], &mut Keys) -> Result<usize, Error>,
}

impl Dialect {
    /// That of one of a family's classes.
    pub fn of(family: &Family, class: &str) -> &'static Self {
        match family.architecture {
            "llama" if class.starts_with("Mixtral") => &MIXTRAL,
            "qwen3moe" => &QWEN3MOE,
            "qwen35" => &qwen35::QWEN35,
            "qwen35moe" => &qwen35::QWEN35MOE,
            "gemma3" => &gemma::GEMMA3,
            "gemma4" => &gemma::GEMMA4,
            "gpt-oss" => &gpt_oss::GPT_OSS,
            "granitemoe" => &granite::GRANITEMOE,
            "granite" => &granite::GRANITE,
            "gemma2" => &gemma::GEMMA2,
            "mistral3" => &variants::MISTRAL3,
            "phi3" => &variants::PHI3,
            "smollm3" => &variants::SMOLLM3,
            "glm4" => &variants::GLM4,
            "qwen3vl" => &variants::QWEN3VL,
            "lfm2" => &lfm2::LFM2,
            "deepseek2" if class.starts_with("DeepseekV2") => &deepseek::V2,
            "deepseek2" => &deepseek::V3,
            _ => &PLAIN,
        }
    }
}

/// GGUF gives these families no window, so that of an early Mistral ends its context.
pub static PLAIN: Dialect = Dialect {
    defaults: || json!({}),
    activation: "silu",
    quantization: None,
    extras: &[],
    last_norm: ("model.norm", "output_norm"),
    mtp: &[],
    optional: &[],
    mixture: None,
    has_dense_layers: false,
    split: |_, weight| Ok(vec![weight]),
    check: |_| Ok(()),
    finish: |config, _, keys| {
        keys.set("context_length", config.unwindowed_context());
        Ok(config.head_size())
    },
};

/// How transformers 5 holds most families' experts.
const STACKED: Layout = Layout::Stacked(["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]);

static MIXTRAL: Dialect = Dialect {
    defaults: || json!({"rope_theta": 1e6}),
    mixture: Some(&Mixture {
        router: &["block_sparse_moe.gate", "mlp.gate"],
        routed: &[
            Layout::Apart([
                "block_sparse_moe.experts.*.w1",
                "block_sparse_moe.experts.*.w3",
                "block_sparse_moe.experts.*.w2",
            ]),
            STACKED,
        ],
        ..QWEN_MIXTURE
    }),
    ..PLAIN
};

pub const QWEN_MIXTURE: Mixture = Mixture {
    router: &["mlp.gate"],
    routed: &[
        Layout::Apart([
            "mlp.experts.*.gate_proj",
            "mlp.experts.*.up_proj",
            "mlp.experts.*.down_proj",
        ]),
        STACKED,
    ],
    shared: None,
    parameters: &[],
    is_beside_dense: false,
};

static QWEN3MOE: Dialect = Dialect {
    defaults: || json!({"use_sliding_window": false, "decoder_sparse_step": 1}),
    mixture: Some(&QWEN_MIXTURE),
    check: |Config { others, .. }| {
        let lists_dense = others["mlp_only_layers"].as_array().is_some_and(|list| !list.is_empty());
        if lists_dense || others["decoder_sparse_step"] != 1 {
            return Err(Error::Unsupported("a Qwen3 with experts in only some layers".into()));
        }
        if others["norm_topk_prob"] != true {
            return Err(Error::Unsupported("a Qwen3 with experts but no norm_topk_prob".into()));
        }
        Ok(())
    },
    ..PLAIN
};
