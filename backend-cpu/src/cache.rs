//! Keys and values as q8_0 or q4_0, in a [`PlanarRow`](whipcrack_core::formats::PlanarRow).

use half::f16;
use whipcrack_core::packing::UNIT;

use crate::memory::View;
use crate::q8::Unit;
use crate::simd::math::clamp_to_f16;
use crate::simd::{Floats, LANES, Simd, lanes};

/// A peak that is smaller counts as zero, since its reciprocal could overflow.
const MIN_PEAK: f32 = 1e-30;

/// Quantizes whole units of one row, from its element `start` on.
#[inline(always)]
pub fn store(simd: impl Simd, view: &View, start: usize, values: &[Floats]) {
    let (row, bits) = (start / view.width * view.element.size_of(view.width), view.element.bits());
    for (n, values) in (start % view.width / UNIT..).zip(values.as_chunks().0) {
        let at = (row + n * UNIT * bits / 8) / 4;
        let scale = if bits == 8 {
            let Unit { codes, scale, .. } = Unit::quantize(simd, values);
            view.region.put(at, &codes);
            clamp_to_f16(scale)
        } else {
            let (codes, peak) = nibbles(values);
            view.region.put(at, &codes);
            clamp_to_f16(peak) / -8.0
        };
        view.region.put((row + view.width * bits / 8) / 2 + n, &[f16::from_f32(scale)]);
    }
}

/// A unit's four-bit codes, and its value of the largest magnitude, which takes the level -8.
#[inline(always)]
fn nibbles(values: &[Floats; UNIT / LANES]) -> ([u32; UNIT / LANES], f32) {
    // With their signs last, floats order by magnitude, and a NaN wins and spoils the scale.
    let keys = values.as_flattened().iter().map(|x| x.to_bits().rotate_left(1));
    let peak = f32::from_bits(keys.fold(0, u32::max).rotate_right(1));
    let factor = if peak.abs() > MIN_PEAK { -8.0 / peak } else { 0.0 };
    let word = |eight: Floats| {
        let code = |i: usize| ((eight[i] * factor + 8.5) as u32).min(15) << shift_of(i);
        lanes(code).into_iter().sum()
    };
    (values.map(word), peak)
}

/// Where a word has the i-th of its eight codes.
#[inline(always)]
fn shift_of(i: usize) -> usize {
    i % 4 * 8 + i / 4 * 4
}

/// Decodes some of a row, unless the row lies outside the cache.
#[inline(always)]
pub fn decode(
    simd: impl Simd,
    view: &View,
    row: usize,
    col: usize,
    out: &mut [Floats],
) -> Option<()> {
    let (row, bits) = (row * view.element.size_of(view.width), view.element.bits());
    let scales: &[u16] = view.region.get((row + view.width * bits / 8) / 2, view.width / UNIT)?;
    if bits == 8 {
        let codes: &[[i8; LANES]] = view.region.get((row + col) / LANES, out.len())?;
        for (out, codes) in out.iter_mut().zip(codes) {
            *out = lanes(|i| f32::from(codes[i]));
        }
    } else {
        let words: &[u32] = view.region.get((row + col / 2) / 4, out.len())?;
        for (out, word) in out.iter_mut().zip(words) {
            *out = simd.add(simd.float(lanes(|i| word >> shift_of(i) & 15)), [-8.0; LANES]);
        }
    }
    for (n, out) in out.iter_mut().enumerate() {
        *out = simd.mul(*out, simd.widen([scales[(col + n * LANES) / UNIT]; LANES]));
    }
    Some(())
}
