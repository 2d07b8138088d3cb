//! Random weights and inputs.

use whipcrack_core::formats::Format;
use whipcrack_core::tensor::{Bytes, Tensor};

/// The most values that are encoded for one tensor.
const POOLED_VALUES: usize = 1 << 16;

/// Values of mean zero and deviation `scale`.
pub fn noise(rng: &mut fastrand::Rng, len: usize, scale: f32) -> Vec<f32> {
    (0..len).map(|_| (rng.f32() + rng.f32() + rng.f32() - 1.5) * 2.0 * scale).collect()
}

/// Noise of deviation `scale`. Encoding is slow, so large tensors draw their blocks from a pool.
pub fn random_tensor(
    name: &str,
    format: &'static Format,
    shape: &[usize],
    scale: f32,
    rng: &mut fastrand::Rng,
) -> Tensor {
    let (len, block) = (shape.iter().product::<usize>(), format.block);
    let pooled = len.min(POOLED_VALUES);
    let mut pool = vec![0; format.size_of(pooled)];
    if format.has_encoder() {
        format.encode(&noise(rng, pooled, scale), &mut pool);
    } else {
        rng.fill(&mut pool);
        format.scale_noise(&mut pool, scale);
    }
    let mut data = pool.clone();
    for _ in pooled / block..len / block {
        data.extend_from_slice(&pool[rng.usize(..pooled / block) * format.bytes..][..format.bytes]);
    }
    Tensor { name: name.into(), format, shape: shape.to_vec(), data: Bytes::new(data) }
}
