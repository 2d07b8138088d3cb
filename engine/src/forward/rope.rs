//! The rotations of every position, computed once on the host.
//!
//! Devices' sines lose their precision at the angles that long contexts reach, and differ from
//! each other. A table is exact, and costs a step one small lookup.

use rayon::prelude::*;
use whipcrack_core::tensor::Tensor;

use crate::{Error, Model};

/// The largest head that attention takes.
const LARGEST_HEAD: usize = 512;

pub(crate) struct RopeTable(Tensor);

impl RopeTable {
    pub fn new(model: &Model, positions: usize) -> Result<Self, Error> {
        let (config, size) = (&model.config, model.config.head_size);
        if size > LARGEST_HEAD || !size.is_multiple_of(2) {
            return Err(Error::Unsupported(format!(
                "heads of size {size} are not supported; use another model"
            )));
        }
        // Llama 3 slows its lowest frequencies by these divisors.
        let divisors = match model.gguf.tensor("rope_freqs.weight") {
            Some(tensor) if tensor.shape == [size / 2] => tensor.to_f32(),
            Some(tensor) => {
                return Err(Error::Malformed(format!("{tensor:?} should be [{}]", size / 2)));
            }
            None => vec![1.0; size / 2],
        };
        let frequency = |(pair, divisor): (usize, f32)| {
            f64::from(config.rope_base).powf(-2.0 * pair as f64 / size as f64)
                / f64::from(divisor * config.rope_stretch)
        };
        let frequencies: Vec<f64> = divisors.into_iter().enumerate().map(frequency).collect();
        let mut table = vec![0.0_f32; positions * size];
        table.par_chunks_mut(size).enumerate().for_each(|(position, row)| {
            for (turn, frequency) in row.chunks_mut(2).zip(&frequencies) {
                let (sin, cos) = (position as f64 * frequency).sin_cos();
                turn.copy_from_slice(&[cos as f32, sin as f32]);
            }
        });
        Ok(Self(Tensor::from_f32("rope turns", &[positions, size], &table)))
    }

    pub fn tensor(&self) -> &Tensor {
        &self.0
    }
}
