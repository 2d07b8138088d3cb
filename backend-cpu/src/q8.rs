//! Activations as int8.
//!
//! A buffer of activations is a series of *bands* of rows. A band holds the first unit of each of its
//! rows, then the second, and so on: the order in which a matmul reads them.

use std::ops::Range;

use bytemuck::{Pod, Zeroable, cast};
use whipcrack_core::graph::Counts;
use whipcrack_core::packing::UNIT;

use crate::memory::View;
use crate::simd::math::FLOAT_BIAS;
use crate::simd::{Floats, LANES, Simd, lanes};

/// Rows in a band, but for the last; and so the rows that share each decoding of the weights.
pub const BAND: usize = 32;

/// The code of the largest magnitude. No code is -128, which the dot products cannot negate.
const MAX_CODE: f32 = i8::MAX as f32;

/// A unit of activations.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Unit {
    /// Four to a word.
    pub codes: [u32; UNIT / 4],
    /// Not finite if any activation was not, so that no matmul hides it.
    pub scale: f32,
    /// Minus the sums of the quantized activations: of all of them, then of each sub-block.
    pub offsets: [f32; 3],
}

impl Unit {
    #[inline(always)]
    pub fn quantize(simd: impl Simd, values: &[Floats; UNIT / LANES]) -> Self {
        let magnitudes = values.as_flattened().iter().map(|x| x.abs().to_bits());
        let largest = f32::from_bits(magnitudes.fold(0, u32::max));
        let (scale, inverse) = (largest / MAX_CODE, (MAX_CODE / largest).min(f32::MAX));
        let round = |n: usize| simd.mul_add(values[n], [inverse; LANES], [FLOAT_BIAS; LANES]);
        let rounded = [round(0), round(1), round(2), round(3)];
        let whole = |n: usize| simd.add(rounded[n], [-FLOAT_BIAS; LANES]);
        let (low, high) = (simd.add(whole(0), whole(1)), simd.add(whole(2), whole(3)));
        let sums = simd.sum_each(lanes(|i| if i % 2 == 0 { low } else { high }));
        let offsets = [-scale * (sums[0] + sums[1]), -scale * sums[0], -scale * sums[1]];
        Self { codes: simd.low_bytes(cast(rounded)), scale, offsets }
    }

    /// From a GPU's unit, whose last three words are in an order of its own.
    pub fn from_gpu(words: &[u32; size_of::<Self>() / 4]) -> Self {
        let unit: Self = cast(*words);
        let sub_blocks: [[i8; UNIT / 2]; 2] = cast(unit.codes);
        let [low, high] = sub_blocks.map(|codes| codes.into_iter().map(i32::from).sum::<i32>());
        Self { offsets: [low + high, low, high].map(|sum| -unit.scale * sum as f32), ..unit }
    }
}

/// The rows of the band that holds `row`, and the index of the band's first unit.
#[inline(always)]
pub fn band(view: &View, counts: Counts, row: usize) -> (Range<usize>, usize) {
    let first = row / BAND * BAND;
    (first..view.rows.len(counts).min(first + BAND), first * (view.width / UNIT))
}
