//! 32 four-bit codes, a scale and the lowest weight.

use super::{Bits, Coding, Field, Format, Levels, Quantized, field};
use crate::expr::Prim;

/// Q4_1, at 5 bits a weight.
pub static Q4_1: Format = Format {
    name: "Q4_1",
    id: 3,
    block: 32,
    bytes: 20,
    coding: Coding::Quantized(Quantized {
        planes: &[Bits { width: 4, at: |i| (4 + i % 16, i / 16 * 4) }],
        fields: &[
            Field { span: 32, pieces: &Bits::half::<0>() },
            Field { span: 32, pieces: &Bits::half::<2>() },
        ],
        levels: Levels::Even { zero: 0 },
        scale: || field(0).half(),
        min: Some(|| field(1).half().unary(Prim::Neg)),
    }),
    fit: super::Q5_1.fit,
};
