//! Llama, and the many models that share its layout: pre-norm layers of grouped-query attention
//! and a SwiGLU feed-forward network.

use whipcrack_core::graph::{Pairing, Value};

use super::Family;
use crate::Error;
use crate::forward::{Forward, Layer};

pub(super) static LLAMA: Family = Family {
    architecture: "llama",
    forward: |model| forward(model, Pairing::Adjacent),
    class: "LlamaForCausalLM",
    layer: LAYER,
    interleaved: &["attn_q", "attn_k"],
};

pub(super) const LAYER: &[(&str, &str)] = &[
    ("input_layernorm", "attn_norm"),
    ("self_attn.q_proj", "attn_q"),
    ("self_attn.k_proj", "attn_k"),
    ("self_attn.v_proj", "attn_v"),
    ("self_attn.o_proj", "attn_output"),
    ("post_attention_layernorm", "ffn_norm"),
    ("mlp.gate_proj", "ffn_gate"),
    ("mlp.up_proj", "ffn_up"),
    ("mlp.down_proj", "ffn_down"),
];

pub(super) fn forward<'g>(model: &Forward<'g>, pairing: Pairing) -> Result<Value<'g>, Error> {
    let turns = model.rope_turns();
    let mut x = model.embeddings()?;
    for layer in model.layers() {
        x = x + attention(&layer, layer.norm("attn_norm", x)?, turns, pairing)?;
        x = x + swiglu(&layer, layer.norm("ffn_norm", x)?)?;
    }
    model.head(model.norm("output_norm", model.output_rows(x))?)
}

fn attention<'g>(
    layer: &Layer<'_, 'g>,
    x: Value<'g>,
    turns: Value<'g>,
    pairing: Pairing,
) -> Result<Value<'g>, Error> {
    let config = layer.config();
    let (heads, kv_heads, size) = (config.heads, config.kv_heads, config.head_size);
    let q = layer.linear("attn_q", x, heads * size)?.reshape_rows(&[heads, size]);
    let k = layer.linear("attn_k", x, kv_heads * size)?.reshape_rows(&[kv_heads, size]);
    let v = layer.linear("attn_v", x, kv_heads * size)?.reshape_rows(&[kv_heads, size]);
    let q = q.rope(turns, pairing);
    let cache = layer.cache(k.rope(turns, pairing), v);
    let mixed = layer.attend(q, cache, (size as f32).sqrt().recip());
    layer.linear("attn_output", mixed.reshape_rows(&[heads * size]), config.width)
}

fn swiglu<'g>(layer: &Layer<'_, 'g>, x: Value<'g>) -> Result<Value<'g>, Error> {
    let config = layer.config();
    let gate = layer.linear("ffn_gate", x, config.ffn)?;
    let up = layer.linear("ffn_up", x, config.ffn)?;
    layer.linear("ffn_down", gate.silu() * up, config.width)
}
