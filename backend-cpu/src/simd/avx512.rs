//! The one kernel that gains from 512 bits. Its intrinsics would not inline into code for AVX2, so it
//! is assembly, on registers that such code lacks.

use std::arch::asm;
use std::arch::x86_64::__m256i;

use super::{LANES, Words};

/// A mask of low nibbles, two ones of 16 bits, and the places of eight rows' sums.
static CONSTANTS: [u32; 18] =
    [0x0f0f_0f0f, 0x0001_0001, 0, 4, 8, 12, 2, 6, 10, 14, 0, 0, 0, 0, 0, 0, 0, 0];

/// [`Simd::dot_records`](super::Simd::dot_records) as integers. A vector holds four records as they
/// lie, and each one's four sums are added at the end.
///
/// # Safety
/// The processor must have AVX-512 with VNNI, BW and VL.
#[inline]
#[target_feature(enable = "avx2")]
pub(super) unsafe fn dot_records(records: &[Words; 4], x: &[u32; LANES]) -> __m256i {
    let sums;
    // SAFETY: the caller vouches for the instructions, which read only these three arrays.
    unsafe {
        asm!(
            "vpbroadcastd zmm16, [{constants}]",
            "vbroadcasti32x4 zmm17, [{x}]",
            "vbroadcasti32x4 zmm18, [{x} + 16]",
            "vpxord zmm19, zmm19, zmm19",
            "vpandd zmm21, zmm16, [{records}]",
            "vpdpbusd zmm19, zmm21, zmm17",
            "vpsrld zmm21, [{records}], 4",
            "vpandd zmm21, zmm16, zmm21",
            "vpdpbusd zmm19, zmm21, zmm18",
            "vpxord zmm20, zmm20, zmm20",
            "vpandd zmm21, zmm16, [{records} + 64]",
            "vpdpbusd zmm20, zmm21, zmm17",
            "vpsrld zmm21, [{records} + 64], 4",
            "vpandd zmm21, zmm16, zmm21",
            "vpdpbusd zmm20, zmm21, zmm18",
            // A sum of eight products fits 16 bits.
            "vpackssdw zmm19, zmm19, zmm20",
            "vpbroadcastd zmm16, [{constants} + 4]",
            "vpmaddwd zmm19, zmm19, zmm16",
            "vpsrlq zmm20, zmm19, 32",
            "vpaddd zmm19, zmm19, zmm20",
            "vmovdqu32 zmm16, [{constants} + 8]",
            "vpermd zmm19, zmm16, zmm19",
            "vmovdqa32 {sums}, ymm19",
            constants = in(reg) &CONSTANTS,
            records = in(reg) records,
            x = in(reg) x,
            sums = out(ymm_reg) sums,
            out("zmm16") _, out("zmm17") _, out("zmm18") _,
            out("zmm19") _, out("zmm20") _, out("zmm21") _,
            options(readonly, nostack, preserves_flags),
        );
    }
    sums
}
