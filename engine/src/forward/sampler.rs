//! Picking tokens on the device.
//!
//! The largest of `logit + temperature * noise`, where the noise follows a Gumbel distribution, is a
//! draw from the softmax at that temperature. The noise is a hash of the seed, the position and the
//! token, so a draw needs no state and is the same on every path.

use whipcrack_core::expr::{Prim, Type};
use whipcrack_core::graph::{Builder, Op, Value};

/// Picks a token for each row of `logits`. The other arguments have one value a row.
pub(super) fn pick<'g>(
    g: &'g Builder,
    logits: Value<'g>,
    temperatures: Value<'g>,
    seeds: Value<'g>,
    positions: Value<'g>,
) -> Value<'g> {
    let key = (seeds * 0x9e37_79b1_u32 + positions * 0x85eb_ca77_u32).reshape_rows(&[1]);
    let bits = mix(key + g.push(Op::Iota(logits.width())) * 0xc2b2_ae3d_u32);
    let uniform = ((bits >> 9_u32).map(Prim::Cast(Type::F32)) + 0.5) * 0.5_f32.powi(23);
    // A device's logarithm may round to zero, or past it, just below one.
    let exponential = uniform.map(Prim::Log).map(Prim::Neg).zip(Prim::Max, 0.5_f32.powi(24));
    (logits - temperatures.reshape_rows(&[1]) * exponential.map(Prim::Log)).argmax()
}

/// Spreads every bit of the input over the high bits of the output.
fn mix(x: Value<'_>) -> Value<'_> {
    let x = (x ^ (x >> 16_u32)) * 0x7feb_352d_u32;
    (x ^ (x >> 15_u32)) * 0x846c_a68b_u32
}
