//! Activations as signed bytes.
//!
//! A buffer of them is a series of *bands* of rows. A band holds the first unit of each of its
//! rows, then the second, and so on: the order in which a product reads them.

use std::ops::Range;

use bytemuck::{Pod, Zeroable, cast};
use whipcrack_core::graph::Counts;
use whipcrack_core::packing::UNIT;

use crate::memory::View;
use crate::simd::math::ROUNDER;

/// Rows in a band, but for the last; and so the rows that share each decoding of the weights.
pub const BAND: usize = 32;

/// A unit of activations.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Unit {
    /// Four to a word.
    pub codes: [u32; UNIT / 4],
    /// Not finite if any activation was not, so that no product hides it.
    pub scale: f32,
    /// Minus the sums of the rounded activations: of all of them, then of each half.
    pub offsets: [f32; 3],
}

impl Unit {
    #[inline(always)]
    pub fn quantize(values: &[f32; UNIT]) -> Self {
        let largest = f32::from_bits(values.iter().fold(0, |max, x| x.abs().to_bits().max(max)));
        let (scale, inverse) = (largest / 127.0, (127.0 / largest).min(f32::MAX));
        let mut codes = [0_i8; UNIT];
        for (code, x) in codes.iter_mut().zip(values) {
            *code = (x * inverse + ROUNDER).to_bits() as i8;
        }
        let sum = |codes: &[i8]| codes.iter().fold(0_i32, |sum, &x| sum.wrapping_add(x.into()));
        let (low, high) = (sum(&codes[..UNIT / 2]) as f32, sum(&codes[UNIT / 2..]) as f32);
        let offsets = [-scale * (low + high), -scale * low, -scale * high];
        Self { codes: cast(codes), scale, offsets }
    }
}

/// The rows of the band that holds `row`, and the index of the band's first unit.
#[inline(always)]
pub fn band(view: &View, counts: Counts, row: usize) -> (Range<usize>, usize) {
    let first = row / BAND * BAND;
    (first..view.rows.len(counts).min(first + BAND), first * (view.width / UNIT))
}
