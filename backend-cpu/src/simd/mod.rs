//! Vectors of eight lanes, and the instruction sets that work on them.
//!
//! Kernels are written once, generic over [`Simd`]. The trait holds only what the compiler cannot
//! be trusted to find by itself; the rest is plain loops over lanes, which it vectorizes.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
pub mod math;

use bytemuck::cast;
use half::f16;

#[cfg(target_arch = "x86_64")]
pub use avx2::Avx2;

/// Elements in a vector.
pub const LANES: usize = 8;

/// A vector of integers, or of the bits of any type.
pub type Words = [u32; LANES];
/// A vector of floats.
pub type Floats = [f32; LANES];
/// A vector of 16-bit words, such as the bits of f16.
pub type U16s = [u16; LANES];

/// The vector whose lanes `lane` gives. Being no loop, it is unrolled at any optimization level.
#[inline(always)]
pub fn lanes<T>(lane: impl Fn(usize) -> T) -> [T; LANES] {
    [lane(0), lane(1), lane(2), lane(3), lane(4), lane(5), lane(6), lane(7)]
}

/// Combines a vector's lanes in a fixed tree.
#[inline(always)]
pub fn fold(x: Floats, join: impl Fn(f32, f32) -> f32) -> f32 {
    let [a, b, c, d] = [join(x[0], x[4]), join(x[1], x[5]), join(x[2], x[6]), join(x[3], x[7])];
    join(join(a, c), join(b, d))
}

/// An instruction set; holding one proves that the processor has it. The provided methods are
/// the portable ones, and say what each operation means.
pub trait Simd: Copy + Send + Sync + 'static {
    /// The name of the kernel path.
    const NAME: &str;

    /// Calls `work`, compiled for this instruction set. That reaches as far as inlining does, so
    /// `work` and what it calls in its loops are `#[inline(always)]`.
    #[inline(never)]
    fn enter<R>(self, work: impl FnOnce() -> R) -> R {
        work()
    }

    /// Hints that memory will soon be read. Any address will do.
    #[inline(always)]
    fn prefetch(self, _start: *const u8, _bytes: usize) {}

    #[inline(always)]
    fn add(self, a: Floats, b: Floats) -> Floats {
        lanes(|i| a[i] + b[i])
    }

    #[inline(always)]
    fn mul(self, a: Floats, b: Floats) -> Floats {
        lanes(|i| a[i] * b[i])
    }

    /// `a * b + c`, rounded once or twice.
    #[inline(always)]
    fn mul_add(self, a: Floats, b: Floats, c: Floats) -> Floats {
        lanes(|i| a[i] * b[i] + c[i])
    }

    /// The sum of each vector's lanes.
    #[inline(always)]
    fn sum_each(self, vectors: [Floats; LANES]) -> Floats {
        lanes(|i| fold(vectors[i], |a, b| a + b))
    }

    #[inline(always)]
    fn widen(self, bits: U16s) -> Floats {
        lanes(|i| f16::from_bits(bits[i]).to_f32_const())
    }

    #[inline(always)]
    fn narrow(self, floats: Floats) -> U16s {
        lanes(|i| f16::from_f32_const(floats[i]).to_bits())
    }

    #[inline(always)]
    fn extend(self, bits: U16s) -> Words {
        lanes(|i| bits[i].into())
    }

    /// Converts integers that are below `2^31`.
    #[inline(always)]
    fn float(self, words: Words) -> Floats {
        lanes(|i| words[i] as i32 as f32)
    }

    /// The lowest byte of each lane, in order.
    #[inline(always)]
    fn low_bytes(self, vectors: [Words; 4]) -> Words {
        let words: [[u32; 4]; LANES] = cast(vectors);
        lanes(|i| u32::from_le_bytes(words[i].map(|word| word as u8)))
    }

    /// The first word of each of eight records of four, then the second, and so on.
    #[inline(always)]
    fn deinterleave(self, records: [Words; 4]) -> [Words; 4] {
        let records: [[u32; 4]; LANES] = cast(records);
        [0, 1, 2, 3].map(|word| lanes(|i| records[i][word]))
    }

    /// `onto`, with the bits of `words` moved from bit `from` to bit `to` and masked.
    #[inline(always)]
    fn insert(self, onto: Words, words: Words, from: usize, to: usize, mask: u32) -> Words {
        lanes(|i| onto[i] | words[i] >> from.saturating_sub(to) << to.saturating_sub(from) & mask)
    }

    /// Each byte of `indices`, which is below 16, replaced by that entry of `table`.
    #[inline(always)]
    fn look_up(self, table: &[i8; 16], indices: Words) -> Words {
        cast(cast::<Words, [u8; 32]>(indices).map(|index| table[usize::from(index & 15)]))
    }

    /// For each lane, the exact dot product of its bytes in `codes` with the bytes of `x`, which
    /// are signed and above -128. Codes are `bits` wide, and signed only if that is eight.
    #[inline(always)]
    fn dot(self, codes: &[Words], x: &[u32], _bits: usize) -> Floats {
        let mut sums = [0_i32; LANES];
        for (&codes, &x) in codes.iter().zip(x) {
            let (mut pairs, x): ([i16; 16], [i16; 16]) = (cast(codes), cast([x; LANES]));
            for (pair, x) in pairs.iter_mut().zip(x) {
                let low = (*pair << 8 >> 8).wrapping_mul(x << 8 >> 8);
                *pair = low.wrapping_add((*pair >> 8).wrapping_mul(x >> 8));
            }
            let pairs: [i32; LANES] = cast(pairs);
            sums = lanes(|i| sums[i].wrapping_add((pairs[i] << 16 >> 16) + (pairs[i] >> 16)));
        }
        lanes(|i| sums[i] as f32)
    }

    /// The same for a unit of four-bit codes as a GPU keeps them: a record of four words for each lane.
    #[inline(always)]
    fn dot_records(self, records: &[Words; 4], x: &[u32; LANES]) -> Floats {
        dot_deinterleaved(self, records, x)
    }
}

#[inline(always)]
fn dot_deinterleaved(simd: impl Simd, records: &[Words; 4], x: &[u32; LANES]) -> Floats {
    let words = simd.deinterleave(*records);
    let codes: [Words; LANES] = lanes(
        #[inline(always)]
        |j| simd.insert([0; LANES], words[j % 4], j / 4 * 4, 0, 0x0f0f_0f0f),
    );
    simd.dot(&codes, x, 4)
}

/// Whatever the compiler's target guarantees.
#[derive(Clone, Copy)]
pub struct Portable;

impl Simd for Portable {
    const NAME: &str = "portable";
}
