//! The speed of memory, which bounds the speed of decoding.

use std::hint::black_box;
use std::time::Instant;

use bytemuck::cast_slice;

use crate::memory;
use crate::pool::{self, Pool};
use crate::simd::{Portable, Simd};

/// Far more than any cache holds.
const BYTES: usize = 1 << 30;
const TASK_BYTES: usize = 1 << 21;
const PASSES: usize = 5;

/// The bytes a second that the threads of [`Cpu::new`](crate::Cpu::new) reach when they only read:
/// the best of five vectorized passes over a gibibyte. Zero if there is no room for that.
pub fn read_bandwidth(threads: Option<usize>) -> f64 {
    #[cfg(target_arch = "x86_64")]
    if let Some(avx2) = crate::simd::Avx2::detect() {
        return measure(avx2, threads);
    }
    measure(Portable, threads)
}

fn measure(simd: impl Simd, threads: Option<usize>) -> f64 {
    let Ok(mut buffer) = memory::allocate(BYTES) else { return 0.0 };
    // Until they are written, all pages are the same one.
    buffer.fill(1);
    let mut pool = Pool::<()>::new(pool::thread_count(threads));
    let pass = |_| {
        let start = Instant::now();
        pool.run(BYTES / TASK_BYTES, |_, task| {
            let words: &[u64] = cast_slice(&buffer[task * TASK_BYTES..][..TASK_BYTES]);
            black_box(simd.enter(
                #[inline(always)]
                || words.iter().fold(0, |all, word| all ^ word),
            ));
        });
        BYTES as f64 / start.elapsed().as_secs_f64()
    };
    (0..PASSES).map(pass).fold(0.0, f64::max)
}
