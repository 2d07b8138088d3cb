//! The noise that an image starts from.

use std::f32::consts::TAU;

use rand_mt::Mt;

/// PyTorch's normal numbers on the CPU, so that a seed means what it does in ComfyUI: the Box-Muller
/// transform of a Mersenne Twister, with the two of a pair half a block apart. Only the seed's low 32
/// bits count.
pub(super) fn normal(seed: u64, len: usize) -> Vec<f32> {
    const HALF: usize = 8;
    let (mut source, mut values) =
        (Mt::new(seed as u32), vec![0.0; len.next_multiple_of(2 * HALF)]);
    for block in values.chunks_mut(2 * HALF) {
        block.fill_with(|| (source.next_u32() % (1 << 24)) as f32 / (1 << 24) as f32);
        for n in 0..HALF {
            let (radius, (sin, cos)) =
                ((-2.0 * (1.0 - block[n]).ln()).sqrt(), (TAU * block[HALF + n]).sin_cos());
            (block[n], block[HALF + n]) = (radius * cos, radius * sin);
        }
    }
    values.truncate(len);
    values
}

#[cfg(test)]
mod tests {
    /// By `torch.manual_seed(0)` and `torch.randn(16)`.
    #[test]
    fn a_seed_gives_pytorch_s_numbers() {
        let values = super::normal(0, 16);
        for (at, expected) in [(0, -1.1258), (1, -1.1524), (8, 0.3223), (15, -0.2473)] {
            assert!((values[at] - expected).abs() < 1e-4, "{values:?}");
        }
    }
}
