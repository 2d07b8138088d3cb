//! AVX2, with fused multiply-add and f16 conversions.

use std::arch::asm;
use std::arch::x86_64::*;

use bytemuck::cast;

use super::{Floats, LANES, Simd, U16s, Words, avx512, dot_deinterleaved};

const CACHE_LINE: usize = 64;

/// Proof that the processor has AVX2, FMA and F16C.
#[derive(Clone, Copy)]
pub struct Avx2 {
    /// The dot products that it also has, if any. They give the same sums in fewer steps.
    vnni: Option<Vnni>,
}

/// The two encodings of one instruction. Zen 4 and Ice Lake have only the first, and Intel's Core
/// processors since Alder Lake only the second.
#[derive(Clone, Copy)]
enum Vnni {
    Avx512,
    Avx,
}

impl Avx2 {
    pub fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c");
        let evex = is_x86_feature_detected!("avx512vnni")
            && is_x86_feature_detected!("avx512vl")
            && is_x86_feature_detected!("avx512bw");
        let vex = is_x86_feature_detected!("avxvnni");
        let vnni = evex.then_some(Vnni::Avx512).or(vex.then_some(Vnni::Avx));
        present.then_some(Self { vnni })
    }
}

/// Defines methods of [`Avx2`] whose only unsafety is that they need its instructions.
macro_rules! methods {
    ($(fn $name:ident($($arg:ident: $ty:ty),*) $(-> $result:ty)? $body:block)*) => {$(
        #[inline(always)]
        fn $name(self, $($arg: $ty),*) $(-> $result)? {
            // SAFETY: `self` exists, so the instructions were detected.
            unsafe { $body }
        }
    )*};
}

impl Simd for Avx2 {
    const NAME: &str = "avx2";

    #[inline(always)]
    fn enter<R>(self, work: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx2,fma,f16c")]
        fn compiled<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        // SAFETY: `self` exists, so the instructions were detected.
        unsafe { compiled(work) }
    }

    methods! {
        fn prefetch(start: *const u8, bytes: usize) {
            for line in 0..bytes.div_ceil(CACHE_LINE) {
                _mm_prefetch::<_MM_HINT_T0>(start.wrapping_add(line * CACHE_LINE).cast());
            }
        }

        fn add(a: Floats, b: Floats) -> Floats {
            cast(_mm256_add_ps(cast(a), cast(b)))
        }

        fn mul(a: Floats, b: Floats) -> Floats {
            cast(_mm256_mul_ps(cast(a), cast(b)))
        }

        fn mul_add(a: Floats, b: Floats, c: Floats) -> Floats {
            cast(_mm256_fmadd_ps(cast(a), cast(b), cast(c)))
        }

        fn sum_each(vectors: [Floats; LANES]) -> Floats {
            let [a, b, c, d, e, f, g, h]: [__m256; LANES] = cast(vectors);
            let first = _mm256_hadd_ps(_mm256_hadd_ps(a, b), _mm256_hadd_ps(c, d));
            let last = _mm256_hadd_ps(_mm256_hadd_ps(e, f), _mm256_hadd_ps(g, h));
            let crossed = _mm256_permute2f128_ps::<0x21>(first, last);
            cast(_mm256_add_ps(_mm256_blend_ps::<0xf0>(first, last), crossed))
        }

        fn widen(bits: U16s) -> Floats {
            cast(_mm256_cvtph_ps(cast(bits)))
        }

        fn narrow(floats: Floats) -> U16s {
            cast(_mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(cast(floats)))
        }

        fn extend(bits: U16s) -> Words {
            cast(_mm256_cvtepu16_epi32(cast(bits)))
        }

        fn float(words: Words) -> Floats {
            cast(_mm256_cvtepi32_ps(cast(words)))
        }

        fn low_bytes(vectors: [Words; 4]) -> Words {
            let [a, b, c, d]: [__m256i; 4] = cast(vectors);
            let byte = _mm256_set1_epi32(0xff);
            let first = _mm256_packus_epi32(_mm256_and_si256(a, byte), _mm256_and_si256(b, byte));
            let last = _mm256_packus_epi32(_mm256_and_si256(c, byte), _mm256_and_si256(d, byte));
            // Packing works within each half of a vector, which leaves the two interleaved.
            let order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
            cast(_mm256_permutevar8x32_epi32(_mm256_packus_epi16(first, last), order))
        }

        fn deinterleave(records: [Words; 4]) -> [Words; 4] {
            // With records four apart in the halves of a vector, it is a 4 by 4 transpose in each.
            let [a, b, c, d, e, f, g, h]: [__m128i; LANES] = cast(records);
            let (a, b) = (_mm256_set_m128i(e, a), _mm256_set_m128i(f, b));
            let (c, d) = (_mm256_set_m128i(g, c), _mm256_set_m128i(h, d));
            let low = [_mm256_unpacklo_epi32(a, b), _mm256_unpacklo_epi32(c, d)];
            let high = [_mm256_unpackhi_epi32(a, b), _mm256_unpackhi_epi32(c, d)];
            cast([
                _mm256_unpacklo_epi64(low[0], low[1]),
                _mm256_unpackhi_epi64(low[0], low[1]),
                _mm256_unpacklo_epi64(high[0], high[1]),
                _mm256_unpackhi_epi64(high[0], high[1]),
            ])
        }

        fn insert(onto: Words, words: Words, from: usize, to: usize, mask: u32) -> Words {
            let distance = _mm256_set1_epi32(from.abs_diff(to) as i32);
            let moved = if from < to {
                _mm256_sllv_epi32(cast(words), distance)
            } else {
                _mm256_srlv_epi32(cast(words), distance)
            };
            let masked = _mm256_and_si256(moved, _mm256_set1_epi32(mask as i32));
            cast(_mm256_or_si256(cast(onto), masked))
        }

        fn look_up(table: &[i8; 16], indices: Words) -> Words {
            cast(_mm256_shuffle_epi8(cast([*table; 2]), cast(indices)))
        }
    }

    #[inline(always)]
    fn dot(self, codes: &[Words], x: &[u32], bits: usize) -> Floats {
        // SAFETY: `self` exists, so the instructions were detected, and it knows about VNNI.
        unsafe {
            // Narrower codes gain nothing from it, as their pairs seldom need widening.
            let sums = match self.vnni.filter(|_| bits == 8) {
                Some(Vnni::Avx512) => by_quads::<false>(codes, x, bits),
                Some(Vnni::Avx) => by_quads::<true>(codes, x, bits),
                None => by_pairs(codes, x, bits),
            };
            cast(_mm256_cvtepi32_ps(sums))
        }
    }

    #[inline(always)]
    fn dot_records(self, records: &[Words; 4], x: &[u32; LANES]) -> Floats {
        match self.vnni {
            // SAFETY: `self` exists, and knows about AVX-512.
            Some(Vnni::Avx512) => unsafe {
                cast(_mm256_cvtepi32_ps(avx512::dot_records(records, x)))
            },
            _ => dot_deinterleaved(self, records, x),
        }
    }
}

/// The instructions take one unsigned operand, so a code's sign moves over to `x`.
///
/// # Safety
/// The processor must have AVX2.
#[inline(always)]
unsafe fn operands(codes: Words, x: u32, bits: usize) -> (__m256i, __m256i) {
    // SAFETY: the caller vouches for the instructions.
    unsafe {
        let (codes, x) = (cast(codes), _mm256_set1_epi32(x as i32));
        if bits == 8 { (_mm256_abs_epi8(codes), _mm256_sign_epi8(x, codes)) } else { (codes, x) }
    }
}

/// Sums stay 16 bits wide for as many words as cannot overflow them.
///
/// # Safety
/// The processor must have AVX2.
#[inline(always)]
unsafe fn by_pairs(codes: &[Words], x: &[u32], bits: usize) -> __m256i {
    let depth = (128_usize >> bits).clamp(1, codes.len());
    // SAFETY: the caller vouches for the instructions.
    unsafe {
        let (mut narrow, mut wide) = (_mm256_setzero_si256(), _mm256_setzero_si256());
        for n in 0..codes.len() {
            let (unsigned, signed) = operands(codes[n], x[n], bits);
            narrow = _mm256_add_epi16(narrow, _mm256_maddubs_epi16(unsigned, signed));
            if (n + 1) & (depth - 1) == 0 {
                wide = _mm256_add_epi32(wide, _mm256_madd_epi16(narrow, _mm256_set1_epi16(1)));
                narrow = _mm256_setzero_si256();
            }
        }
        wide
    }
}

/// # Safety
/// The processor must have AVX-VNNI for `VEX`, and else AVX-512 VNNI and VL.
#[inline(always)]
unsafe fn by_quads<const VEX: bool>(codes: &[Words], x: &[u32], bits: usize) -> __m256i {
    // The intrinsic would not inline into kernels compiled for AVX2, and would need copies of them.
    #[inline]
    #[target_feature(enable = "avx2")]
    unsafe fn add<const VEX: bool>(
        mut sums: __m256i,
        (unsigned, signed): (__m256i, __m256i),
    ) -> __m256i {
        // SAFETY: the caller vouches for the instruction, which touches only these registers.
        unsafe {
            if VEX {
                asm!("{{vex}} vpdpbusd {}, {}, {}", inout(ymm_reg) sums, in(ymm_reg) unsigned,
                    in(ymm_reg) signed, options(nomem, nostack, preserves_flags));
            } else {
                asm!("vpdpbusd {}, {}, {}", inout(ymm_reg) sums, in(ymm_reg) unsigned,
                    in(ymm_reg) signed, options(nomem, nostack, preserves_flags));
            }
        }
        sums
    }
    // SAFETY: the caller vouches for the instructions.
    unsafe {
        let mut sums = [_mm256_setzero_si256(); 2];
        for n in 0..codes.len() {
            sums[n % 2] = add::<VEX>(sums[n % 2], operands(codes[n], x[n], bits));
        }
        _mm256_add_epi32(sums[0], sums[1])
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::simd::{Portable, lanes};

    #[test]
    fn dot_products_are_exact_with_and_without_vnni() {
        let Some(found) = Avx2::detect() else { return eprintln!("skipped: there is no AVX2") };
        let noise = |n: usize| (n as u32 + 1).wrapping_mul(0x9e37_79b9).rotate_left(n as u32);
        for (bits, seed) in (1..=8).flat_map(|bits| (0..50).map(move |seed| (bits, seed))) {
            let mask = 0x0101_0101 * ((1 << bits) - 1);
            let codes: [Words; 8] = lanes(|n| lanes(|i| noise(72 * seed + 8 * n + i) & mask));
            // Activations are never -128.
            let x: [u32; 8] = lanes(|n| noise(72 * seed + 64 + n) | 0x0101_0101);
            for simd in [found, Avx2 { vnni: None }] {
                assert_eq!(simd.dot(&codes, &x, bits), Portable.dot(&codes, &x, bits));
                let records = &codes.as_chunks().0[0];
                assert_eq!(simd.dot_records(records, &x), Portable.dot_records(records, &x));
            }
        }
    }
}
