//! The device's random numbers, which are the host's.

use whipcrack_core::expr::{Prim, Type};
use whipcrack_core::graph::{Dim, Operand, Value};

use crate::sampling::{BELOW_ONE, MIXING, STRIDES};

/// A number between zero and one for each token, given a column of seeds and one of positions.
pub(super) fn uniform<'g>(
    seeds: Value<'g>,
    positions: Value<'g>,
    tokens: impl Operand<'g>,
) -> Value<'g> {
    let key =
        seeds * STRIDES[0] + positions * STRIDES[1] + tokens.value(seeds.builder) * STRIDES[2];
    let bits = MIXING.into_iter().fold(key, |x, (shift, factor)| (x ^ (x >> shift)) * factor);
    ((bits.map(Prim::Cast(Type::F32)) + 0.5) * 0.5_f32.powi(32)).zip(Prim::Min, BELOW_ONE)
}

/// The Gumbel noise of the first `tokens` tokens: `-ln(-ln(1 - uniform))`.
pub(crate) fn noise<'g>(seeds: Value<'g>, positions: Value<'g>, tokens: usize) -> Value<'g> {
    let uniform = uniform(seeds, positions, seeds.builder.iota(Dim::Fixed(tokens)));
    // The smallest draws win, and a device's logarithm is too coarse for them.
    let series = (((uniform * 0.25 + 1.0 / 3.0) * uniform + 0.5) * uniform + 1.0) * uniform;
    let exponential = (uniform.map(Prim::Neg) + 1.0).map(Prim::Log).map(Prim::Neg);
    uniform.zip(Prim::Less, 1.0 / 32.0).select(series, exponential).map(Prim::Log).map(Prim::Neg)
}
