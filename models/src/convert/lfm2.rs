//! The checkpoints of LFM2.

use serde_json::json;

use super::config::Config;
use super::dialect::{Dialect, PLAIN};
use super::{Error, Keys, Weight};

pub static LFM2: Dialect = Dialect {
    defaults: || json!({"rope_theta": 1e6, "tie_word_embeddings": true, "intermediate_size": 0}),
    last_norm: ("model.embedding_norm", "token_embd_norm"),
    optional: &[
        "attn_q",
        "attn_k",
        "attn_v",
        "attn_output",
        "attn_q_norm",
        "attn_k_norm",
        "shortconv.in_proj",
        "shortconv.conv",
        "shortconv.out_proj",
    ],
    check: |config| match config.others["conv_bias"] == true {
        true => Err(Error::Unsupported("an LFM2 whose convolutions have a bias".into())),
        false => Ok(()),
    },
    finish,
    ..PLAIN
};

/// The kinds of the layers, and the width of their feed-forward networks, follow from `config.json` by
/// rules that have changed, so they are read from the tensors.
fn finish(config: &Config, weights: &mut [Weight], keys: &mut Keys) -> Result<usize, Error> {
    let find = |name: String| weights.iter().find(|weight| weight.name == name);
    let kv_heads =
        |n: usize| find(format!("blk.{n}.attn_k.weight")).map_or(0, |_| config.kv_heads() as i32);
    keys.set(
        "attention.head_count_kv",
        Vec::from_iter((0..config.num_hidden_layers).map(kv_heads)),
    );
    keys.set("feed_forward_length", find("blk.0.ffn_up.weight".into()).map_or(0, Weight::rows));
    keys.set("shortconv.l_cache", config.size("conv_L_cache")?);
    for taps in weights.iter_mut().filter(|weight| weight.name.ends_with("shortconv.conv.weight")) {
        taps.shape = vec![taps.rows(), taps.width()];
        taps.map(|weight| weight);
    }
    Ok(config.head_size())
}
