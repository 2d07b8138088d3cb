//! What differs between model families when their checkpoints are converted.

/// How a family's Hugging Face checkpoints correspond to its GGUF files.
pub struct Family {
    /// The name under `architectures` in `config.json`.
    pub class: &'static str,
    /// The value of `general.architecture`.
    pub architecture: &'static str,
    /// The modules of a layer: each one's name in a checkpoint, and in GGUF.
    pub layer: &'static [(&'static str, &'static str)],
    /// The modules whose outputs RoPE rotates in neighbouring pairs in GGUF. A checkpoint pairs
    /// the two halves of each head instead, so these are interleaved.
    pub interleaved: &'static [&'static str],
}

/// Every family that can be converted.
pub const ALL: &[Family] = &[LLAMA, QWEN2];

const LLAMA: Family = Family {
    class: "LlamaForCausalLM",
    architecture: "llama",
    layer: &[
        ("input_layernorm", "attn_norm"),
        ("self_attn.q_proj", "attn_q"),
        ("self_attn.k_proj", "attn_k"),
        ("self_attn.v_proj", "attn_v"),
        ("self_attn.o_proj", "attn_output"),
        ("post_attention_layernorm", "ffn_norm"),
        ("mlp.gate_proj", "ffn_gate"),
        ("mlp.up_proj", "ffn_up"),
        ("mlp.down_proj", "ffn_down"),
    ],
    interleaved: &["attn_q", "attn_k"],
};

const QWEN2: Family =
    Family { class: "Qwen2ForCausalLM", architecture: "qwen2", interleaved: &[], ..LLAMA };
