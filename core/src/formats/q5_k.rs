//! 256 five-bit codes, scaled as in Q4_K.

use super::{Bits, Coding, Format, Levels, Quantized, field};

/// Q5_K, at 5.5 bits a weight.
pub static Q5_K: Format = Format {
    name: "Q5_K",
    id: 13,
    block: 256,
    bytes: 176,
    coding: Coding::Quantized(Quantized {
        planes: &[
            Bits { width: 4, at: |i| (48 + i / 64 * 32 + i % 32, i / 32 % 2 * 4) },
            Bits { width: 1, at: |i| (16 + i % 32, i / 32) },
        ],
        fields: super::q4_k::FIELDS,
        levels: Levels::Even { zero: 0 },
        scale: || field(0).half() * field(2).float(),
        min: Some(|| field(1).half() * field(3).float()),
    }),
    fit: super::Q4_K.fit,
};
