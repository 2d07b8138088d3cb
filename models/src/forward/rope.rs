//! The rotations of every position, computed once on the host.
//!
//! Devices' sines lose their precision at the angles that long contexts reach, and differ from
//! each other. A table is exact, and costs a step one small lookup. Every way of stretching a
//! context is a change to the table, so no kernel knows of any.

use std::f64::consts::TAU;

use rayon::prelude::*;
use whipcrack_core::gguf::Gguf;
use whipcrack_core::graph::MAX_HEAD;
use whipcrack_core::tensor::Tensor;

use super::keys::{Keys, unsupported};
use whipcrack_core::Error;

const LONG_FACTORS: &str = "rope_factors_long.weight";
const DEFAULT_BASE: f32 = 10_000.0;
/// YaRN's `mscale` is one plus this times the logarithm of the scaling factor.
const YARN_MSCALE_RATE: f64 = 0.1;

/// How the pairs of a head rotate.
#[derive(Clone, Debug, PartialEq)]
pub struct Rope {
    /// Radians from one position to the next, for each pair.
    frequencies: Vec<f64>,
    /// Multiplies every cosine and sine.
    gain: f64,
    /// LongRoPE's other frequencies, which a context of more than so many positions takes throughout.
    long: Option<(usize, Vec<f64>)>,
}

/// One pair of frequency zero, for a model that rotates nothing.
impl Default for Rope {
    fn default() -> Self {
        Self { frequencies: vec![0.0], gain: 1.0, long: None }
    }
}

impl Rope {
    /// For layers that see every position, with the scaling that the file asks for.
    pub(super) fn global(gguf: &Gguf, keys: Keys, size: usize) -> Result<Self, Error> {
        let number = |name: &str| keys.optional_factor(name).map(|found| found.map(f64::from));
        let base = number("rope.freq_base")?.unwrap_or(DEFAULT_BASE.into());
        let factor = number("rope.scaling.factor")?.or(number("rope.scale_linear")?).unwrap_or(1.0);
        let mut rope = Self::plain(base, size)?;
        match keys.optional("rope.scaling.type")?.unwrap_or("linear") {
            "longrope" if gguf.tensor(LONG_FACTORS).is_none() => {
                return Err(Error::Malformed(format!("LongRoPE needs {LONG_FACTORS}")));
            }
            "none" | "longrope" => {}
            "linear" => rope.slow(|_| factor),
            "yarn" => {
                let trained = keys.size("context_length", None)?;
                let context = keys.optional_size("rope.scaling.original_context_length")?;
                let rotations = [
                    number("rope.scaling.yarn_beta_fast")?.unwrap_or(32.0),
                    number("rope.scaling.yarn_beta_slow")?.unwrap_or(1.0),
                ];
                let truncate = keys.optional("rope.scaling.yarn_truncate")?.unwrap_or(true);
                rope.yarn(base, factor, context.unwrap_or(trained), rotations, truncate);
                if let Some(share) = number("rope.scaling.yarn_log_multiplier")? {
                    // Latent attention rotates a part of each head, and applies `mscale` to the scores.
                    let is_latent = keys.optional_size("attention.kv_lora_rank")?.is_some();
                    let kept = 1.0 + YARN_MSCALE_RATE * share * factor.max(1.0).ln();
                    rope.gain = if is_latent { 1.0 } else { rope.gain / kept };
                }
            }
            other => return Err(unsupported(&format!("RoPE scaling of type {other:?}"))),
        }
        rope.gain *= number("rope.scaling.attn_factor")?.unwrap_or(1.0);
        let slowed = |name: &str| {
            let Some(divisors) = gguf.tensor(name) else { return Ok(None) };
            let (shape, pairs) = (&divisors.shape, size / 2);
            if *shape != [pairs] {
                return Err(Error::Malformed(format!(
                    "{name} is {shape:?}, and should be [{pairs}]"
                )));
            }
            let divisors = divisors.to_f32();
            if divisors.iter().any(|&divisor| divisor == 0.0 || divisor.is_nan()) {
                return Err(Error::Malformed(format!("{name} holds a zero or a NaN")));
            }
            let pairs = rope.frequencies.iter().zip(divisors);
            Ok(Some(Vec::from_iter(
                pairs.map(|(frequency, divisor)| frequency / f64::from(divisor)),
            )))
        };
        let long = slowed(LONG_FACTORS)?;
        // Llama 3 slows its lowest frequencies by these divisors, and Gemma 4 stops them.
        if let Some(own) = slowed("rope_freqs.weight")?.or(slowed("rope_factors_short.weight")?) {
            rope.frequencies = own;
        }
        if let Some(long) = long {
            rope.long = Some((keys.size("rope.scaling.original_context_length", None)?, long));
        }
        Ok(rope)
    }

    /// For windowed layers, whose distances no longer context stretches.
    pub(super) fn sliding(keys: Keys, size: usize) -> Result<Self, Error> {
        Self::plain(
            keys.optional_factor("rope.freq_base_swa")?.unwrap_or(DEFAULT_BASE).into(),
            size,
        )
    }

    /// With no scaling, for the first `size` elements of a head.
    pub fn plain(base: f64, size: usize) -> Result<Self, Error> {
        if size == 0 || size > MAX_HEAD || !size.is_multiple_of(2) {
            return Err(unsupported(&format!("a head of size {size}")));
        }
        let frequency = |pair: usize| base.powf(-2.0 * pair as f64 / size as f64);
        Ok(Self { frequencies: (0..size / 2).map(frequency).collect(), ..Self::default() })
    }

    fn slow(&mut self, divisor: impl Fn(usize) -> f64) {
        self.frequencies
            .iter_mut()
            .enumerate()
            .for_each(|(pair, frequency)| *frequency /= divisor(pair));
    }

    /// YaRN leaves alone the pairs that rotate more than `rotations[0]` times in the original context,
    /// slows those that rotate fewer than `rotations[1]` times by the whole factor, and blends the two
    /// in between. `truncate` widens that range to whole pairs. The gain becomes `mscale`.
    fn yarn(
        &mut self,
        base: f64,
        factor: f64,
        context: usize,
        rotations: [f64; 2],
        truncate: bool,
    ) {
        let size = self.size() as f64;
        let [fast, slow] = rotations.map(|n| size / 2.0 * (context as f64 / (n * TAU)).log(base));
        let (fast, slow) = if truncate { (fast.floor(), slow.ceil()) } else { (fast, slow) };
        let (first, last) = (fast.max(0.0), slow.min(size - 1.0));
        self.slow(|pair| {
            let slowed = ((pair as f64 - first) / (last - first).max(1e-3)).clamp(0.0, 1.0);
            (1.0 - slowed + slowed / factor).recip()
        });
        self.gain = 1.0 + YARN_MSCALE_RATE * factor.max(1.0).ln();
    }

    /// The elements of a head that rotate.
    pub fn size(&self) -> usize {
        2 * self.frequencies.len()
    }

    /// For each position, each pair's cosine and sine.
    pub fn table(&self, name: &str, positions: usize) -> Tensor {
        let long = self.long.as_ref().filter(|(original, _)| positions > *original);
        let frequencies = long.map_or(&self.frequencies, |(_, frequencies)| frequencies);
        let mut table = vec![0.0_f32; positions * self.size()];
        table.par_chunks_mut(self.size()).enumerate().for_each(|(position, row)| {
            for (entry, frequency) in row.chunks_mut(2).zip(frequencies) {
                let (sin, cos) = (position as f64 * frequency).sin_cos();
                entry.copy_from_slice(&[cos, sin].map(|x| (x * self.gain) as f32));
            }
        });
        Tensor::from_f32(name, &[positions, self.size()], &table)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Qwen2.5's settings for four times its context, in which pairs 23 to 40 are blended.
    #[test]
    fn yarn_keeps_fast_pairs_and_slows_slow_ones() {
        let plain = Rope::plain(1e6, 128).unwrap();
        let mut yarn = plain.clone();
        yarn.yarn(1e6, 4.0, 32768, [32.0, 1.0], true);
        let ratio = |pair: usize| yarn.frequencies[pair] / plain.frequencies[pair];
        assert_eq!([0, 23, 40, 63].map(ratio), [1.0, 1.0, 0.25, 0.25]);
        assert!((ratio(24) - (1.0 - 0.75 / 17.0)).abs() < 1e-12);
        assert!((yarn.table("rope", 1).to_f32()[0] - 1.138_629).abs() < 1e-6);
    }
}
