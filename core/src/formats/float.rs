//! The float formats.

use half::{bf16, f16};

use super::{Coding, Format, field};
use crate::expr::Prim;

/// IEEE single precision.
pub static F32: Format = Format {
    name: "F32",
    id: 0,
    block: 1,
    bytes: 4,
    coding: Coding::Float(|| field(0).unary(Prim::FloatFromBits)),
    fit: Some(|block| block.bytes.copy_from_slice(&block.values[0].to_le_bytes())),
};

/// IEEE half precision.
pub static F16: Format = Format {
    name: "F16",
    id: 1,
    block: 1,
    bytes: 2,
    coding: Coding::Float(|| field(0).half()),
    fit: Some(|block| block.bytes.copy_from_slice(&f16::from_f32(block.values[0]).to_le_bytes())),
};

/// The upper half of a single-precision float.
pub static BF16: Format = Format {
    name: "BF16",
    id: 30,
    block: 1,
    bytes: 2,
    coding: Coding::Float(|| (field(0) << 16_u32).unary(Prim::FloatFromBits)),
    fit: Some(|block| block.bytes.copy_from_slice(&bf16::from_f32(block.values[0]).to_le_bytes())),
};

/// The eight-bit floats of FP8 checkpoints. In the place of an f16's bits, one is 256 times too small.
pub static F8_E4M3: Format = Format {
    name: "F8_E4M3",
    id: u32::MAX - 1,
    block: 1,
    bytes: 1,
    coding: Coding::Float(|| {
        let value = (((field(0) & 0x80_u32) + field(0)) << 7_u32).half() * 256.0;
        (field(0) & 0x7f_u32).binary(Prim::Equal, 0x7f_u32).select(f32::NAN, value)
    }),
    fit: None,
};

/// Plain bytes, in which checkpoints keep the codes of quantized weights. GGUF has no such type.
pub static U8: Format = Format {
    name: "U8",
    id: u32::MAX,
    block: 1,
    bytes: 1,
    coding: Coding::Float(|| field(0).float()),
    fit: Some(|block| block.bytes[0] = block.values[0] as u8),
};
