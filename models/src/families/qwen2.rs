//! Qwen2 and Qwen2.5: Llama's equations, with NeoX RoPE. The biases of its query, key and value
//! projections apply because the file has them.

use whipcrack_core::graph::Pairing;

use super::{Family, llama};
use crate::forward::Pattern;

pub(super) static QWEN2: Family = Family {
    architecture: "qwen2",
    forward: |model| {
        llama::forward(model, |layer, x| llama::attention(layer, x, Some(Pairing::Neox), None))
    },
    pattern: Pattern::Paged,
    mtp: None,
    classes: &["Qwen2ForCausalLM"],
    layer: &[llama::PROJECTIONS, llama::NORMS],
    interleaved: &[],
};
