//! The float formats.

use super::{Coding, Format, field};
use crate::expr::Prim;

/// IEEE single precision.
pub static F32: Format = Format {
    name: "F32",
    id: 0,
    block: 1,
    bytes: 4,
    coding: Coding::Float(|| field(0).unary(Prim::FloatFromBits)),
};

/// IEEE half precision.
pub static F16: Format =
    Format { name: "F16", id: 1, block: 1, bytes: 2, coding: Coding::Float(|| field(0).half()) };

/// The upper half of a single-precision float.
pub static BF16: Format = Format {
    name: "BF16",
    id: 30,
    block: 1,
    bytes: 2,
    coding: Coding::Float(|| (field(0) << 16_u32).unary(Prim::FloatFromBits)),
};
