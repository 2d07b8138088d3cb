//! Model families, one to a file. A family knows no backend and no weight format.

pub(crate) mod bert;
pub(crate) mod deepseek2;
pub(crate) mod gemma2;
pub(crate) mod gemma3;
mod gemma4;
mod glm4;
pub(crate) mod gpt_oss;
mod granite;
mod lfm2;
mod llama;
mod mistral3;
mod phi3;
mod qwen2;
mod qwen3;
mod qwen35;
mod qwen35moe;
mod qwen3moe;
mod qwen3vl;
pub(crate) mod smollm3;

use whipcrack_core::graph::Value;

use crate::forward::{Block, Forward, Pattern};
use whipcrack_core::Error;

/// Every family that generates text.
pub static DECODERS: &[&Family] = &[
    &llama::LLAMA,
    &qwen2::QWEN2,
    &qwen3::QWEN3,
    &qwen3moe::QWEN3MOE,
    &qwen3vl::QWEN3VL,
    &qwen35::QWEN35,
    &qwen35moe::QWEN35MOE,
    &gemma2::GEMMA2,
    &gemma3::GEMMA3,
    &gemma4::GEMMA4,
    &gpt_oss::GPT_OSS,
    &granite::GRANITE,
    &granite::GRANITEMOE,
    &mistral3::MISTRAL3,
    &phi3::PHI3,
    &smollm3::SMOLLM3,
    &glm4::GLM4,
    &lfm2::LFM2,
    &deepseek2::DEEPSEEK2,
];

/// Every supported family.
pub fn all() -> impl Iterator<Item = &'static Family> {
    DECODERS.iter().copied().chain([&bert::BERT])
}

/// A family's equations, and how its Hugging Face checkpoints correspond to its GGUF files.
pub struct Family {
    /// The value of `general.architecture`.
    pub architecture: &'static str,
    /// The logits of a batch's output rows, or an encoder's last layer.
    pub forward: for<'g> fn(&Forward<'g>) -> Result<Value<'g>, Error>,
    /// Which layers have which state.
    pub pattern: Pattern,
    /// The equations of its block for multi-token prediction, if its files can have one.
    pub mtp: Option<Block>,
    /// The names under `architectures` in `config.json`.
    pub classes: &'static [&'static str],
    /// The modules of a layer, in groups: each one's name in a checkpoint, and in GGUF.
    pub layer: &'static [&'static [(&'static str, &'static str)]],
    /// The modules whose outputs RoPE rotates in neighbouring pairs in GGUF. A checkpoint has
    /// NeoX RoPE instead, so these are interleaved.
    pub interleaved: &'static [&'static str],
}

/// The family that a value of `general.architecture` names.
pub fn find(architecture: &str) -> Result<&'static Family, Error> {
    all().find(|family| family.architecture == architecture).ok_or_else(|| {
        Error::Unsupported(match architecture {
            "clip" => {
                "this is a vision projector (mmproj); give it with --mmproj, beside its language model"
                    .into()
            }
            _ => {
                let known = Vec::from_iter(all().map(|family| family.architecture)).join(", ");
                format!("the model family {architecture:?} is not supported; use one of {known}")
            }
        })
    })
}
