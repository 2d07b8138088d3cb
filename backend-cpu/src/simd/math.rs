//! Functions of one float without branches or calls, so that loops over them vectorize.

use std::f32::consts::{FRAC_1_SQRT_2, LN_2, LOG2_E};

use half::f16;

/// Adding this rounds a small float to an integer, and leaves that integer in the low bits.
pub const FLOAT_BIAS: f32 = (3 << 22) as f32;

/// The larger of the two, or `a` if either is NaN.
#[inline(always)]
pub fn larger(a: f32, b: f32) -> f32 {
    if b > a { b } else { a }
}

/// Saturates a finite value to the range of f16. Infinities and NaN pass through.
#[inline(always)]
pub fn clamp_to_f16(x: f32) -> f32 {
    const MAX: f32 = f16::MAX.to_f32_const();
    if x.is_finite() { x.clamp(-MAX, MAX) } else { x }
}

/// `e^x`, as a power of two times a short Taylor series. Results below `e^-87` are zero.
#[inline(always)]
pub fn exp(x: f32) -> f32 {
    // The logarithm of two in parts, the first so short that its multiples are exact.
    const HIGH: f32 = (LN_2 * 4096.0) as u32 as f32 / 4096.0;
    const LOW: f32 = (std::f64::consts::LN_2 - HIGH as f64) as f32;
    let clamped = x.clamp(-87.0, 89.0);
    let rounded = clamped * LOG2_E + FLOAT_BIAS;
    let n = rounded - FLOAT_BIAS;
    let r = clamped - n * HIGH - n * LOW;
    let tail = 1.0 / 24.0 + r * (1.0 / 120.0 + r * (1.0 / 720.0 + r * (1.0 / 5040.0)));
    let series = 1.0 + r * (1.0 + r * (0.5 + r * (1.0 / 6.0 + r * tail)));
    let scaled = f32::from_bits(series.to_bits().wrapping_add(rounded.to_bits() << 23));
    // Past the largest finite result, the product gives infinity and keeps a NaN.
    let bounded = if x <= 88.722_83 { scaled } else { x * f32::INFINITY };
    if x < -87.0 { 0.0 } else { bounded }
}

/// The natural logarithm, as a count of twos plus the series of `2 atanh((m - 1) / (m + 1))` for
/// what is left, `m`, which lies within a factor of the root of two from one.
#[inline(always)]
pub fn ln(x: f32) -> f32 {
    let (normal, shift) = if x < f32::MIN_POSITIVE { (x * (1 << 24) as f32, 24) } else { (x, 0) };
    let twos = normal.to_bits().wrapping_sub(FRAC_1_SQRT_2.to_bits()) as i32 >> 23;
    let m = f32::from_bits(normal.to_bits().wrapping_sub((twos << 23) as u32));
    let r = (m - 1.0) / (m + 1.0);
    let s = r * r;
    let series = 2.0 + s * (2.0 / 3.0 + s * (2.0 / 5.0 + s * (2.0 / 7.0 + s * (2.0 / 9.0))));
    let unusual = if x == 0.0 { f32::NEG_INFINITY } else { x.sqrt() };
    if x > 0.0 && x < f32::INFINITY { (twos - shift) as f32 * LN_2 + r * series } else { unusual }
}

/// The hyperbolic tangent; by its series near zero, where the closed form cancels.
#[inline(always)]
pub fn tanh(x: f32) -> f32 {
    let s = x * x;
    let series =
        1.0 + s * (-1.0 / 3.0 + s * (2.0 / 15.0 + s * (-17.0 / 315.0 + s * (62.0 / 2835.0))));
    if x.abs() < 0.25 { x * series } else { (1.0 - 2.0 / (exp(2.0 * x.abs()) + 1.0)).copysign(x) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn they_follow_the_standard_library() {
        for x in (-86_999..88_722).map(|n| n as f32 / 1000.0) {
            assert!((exp(x) - x.exp()).abs() <= 3e-7 * x.exp(), "exp({x})");
            assert!((tanh(x) - x.tanh()).abs() <= 1e-6 * x.tanh().abs(), "tanh({x})");
        }
        for x in (1..f32::MAX.to_bits()).step_by(9973).map(f32::from_bits) {
            assert!((ln(x) - x.ln()).abs() <= 4e-7 * x.ln().abs(), "ln({x})");
        }
        assert_eq!([0.0, 1.0, f32::INFINITY].map(ln), [f32::NEG_INFINITY, 0.0, f32::INFINITY]);
        assert!(ln(-1.0).is_nan() && ln(f32::NAN).is_nan());
        assert_eq!([f32::NEG_INFINITY, 0.0, 88.73].map(exp), [0.0, 1.0, f32::INFINITY]);
        assert_eq!([f32::NEG_INFINITY, f32::MAX].map(tanh), [-1.0, 1.0]);
        assert!(exp(f32::NAN).is_nan() && tanh(f32::NAN).is_nan());
    }
}
