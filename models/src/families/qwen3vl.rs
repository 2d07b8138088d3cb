//! The language model of Qwen3-VL: Qwen3's equations. Its multi-section RoPE (M-RoPE) gives pairs
//! to time, height and width, which in text are all the position.

use super::{Family, qwen3};

pub(super) static QWEN3VL: Family = Family {
    architecture: "qwen3vl",
    classes: &["Qwen3VLForConditionalGeneration"],
    ..qwen3::QWEN3
};
