//! The checkpoints of Granite: dense, or with experts and perhaps a shared one.

use super::config::Config;
use super::dialect::{Dialect, PLAIN};
use super::experts::{Layout, Mixture};
use super::{Error, Keys, Weight};

pub static GRANITE: Dialect = Dialect { finish, ..PLAIN };

pub static GRANITEMOE: Dialect = Dialect {
    mixture: Some(&Mixture {
        router: &["block_sparse_moe.router.layer", "block_sparse_moe.router"],
        routed: &[
            Layout::Stacked(["block_sparse_moe.input_linear", "block_sparse_moe.output_linear"]),
            Layout::Stacked([
                "block_sparse_moe.experts.gate_up_proj",
                "block_sparse_moe.experts.down_proj",
            ]),
        ],
        shared: Some(Layout::Stacked(["shared_mlp.input_linear", "shared_mlp.output_linear"])),
        parameters: &[],
        is_beside_dense: false,
    }),
    finish,
    ..PLAIN
};

/// The constant factors, which are 1 unless stated: each one's name in `config.json`, and in GGUF.
const FACTORS: [(&str, &str); 4] = [
    ("embedding_multiplier", "embedding_scale"),
    ("attention_multiplier", "attention.scale"),
    ("residual_multiplier", "residual_scale"),
    ("logits_scaling", "logit_scale"),
];

fn finish(config: &Config, _: &mut [Weight], keys: &mut Keys) -> Result<usize, Error> {
    for (name, key) in FACTORS {
        let stated = &config.others[name];
        let factor = if stated.is_null() { Some(1.0) } else { stated.as_f64().map(|x| x as f32) };
        // In GGUF, zero stands for no factor.
        let factor = factor.filter(|&factor| factor > 0.0 && factor.is_finite());
        keys.set(key, factor.ok_or_else(|| Error::Unsupported(format!("{stated} as {name}")))?);
    }
    Ok(config.head_size())
}
