//! The VAE's decoder on a device.

use std::sync::Arc;

use bytemuck::{cast_slice, cast_slice_mut};
use rayon::prelude::*;
use whipcrack_core::backend::{Executor, IN_FLIGHT};
use whipcrack_core::gguf::Gguf;
use whipcrack_core::graph::Counts;
use whipcrack_core::plan::{MAX_WORKGROUPS, Plan};
use whipcrack_models::diffusion::autoencoder::{self, FEATURES, FIRST, Pass};
use whipcrack_planner::Planner;

use crate::{Error, Role};

/// A band's largest temporary takes at most so much memory, and it has no more pixels than any GPU launches.
const BAND_BYTES: usize = 256 << 20;
const BAND_PIXELS: usize = MAX_WORKGROUPS / 256 * 256;

/// The plans for latents of one size.
pub(super) struct Decoder {
    pub size: [usize; 2],
    pub plans: Vec<Arc<Plan>>,
    /// For each plan, the pixels of all its runs.
    pixels: Vec<usize>,
    output: &'static str,
}

impl Decoder {
    pub fn new(
        file: &Gguf,
        size: [usize; 2],
        planner: &Planner,
        buffer_bytes: usize,
    ) -> Result<Self, Error> {
        let (passes, output) = autoencoder::decoder(file, size)?;
        let pixels = passes.iter().map(|pass| pass.pixels).collect();
        let plan = |Pass { graph, pixels }| {
            let plan = |band: usize| planner.plan(graph.clone(), Role::Prompt, Counts::all(band));
            let of_one = plan(1)?;
            if pixels == 1 {
                return Ok(of_one);
            }
            let temporaries = of_one.buffers.iter().filter(|it| it.home.is_temporary());
            let largest = temporaries.map(|it| it.bytes(of_one.capacity)).max().unwrap_or(1);
            plan((BAND_BYTES.min(buffer_bytes / 2) / largest).clamp(1, BAND_PIXELS).min(pixels))
        };
        Ok(Self {
            size,
            plans: passes.into_par_iter().map(plan).collect::<Result<_, _>>()?,
            pixels,
            output,
        })
    }

    /// From `[channels, height, width]` to three colours from zero to one for each pixel.
    pub fn run(&self, executor: &mut dyn Executor, latents: &[f32]) -> Result<Vec<f32>, Error> {
        let plane = self.size[0] * self.size[1];
        let by_pixel =
            Vec::from_iter((0..plane).flat_map(|n| latents[n..].iter().step_by(plane).copied()));
        executor.write(FEATURES[0], 0, cast_slice(&by_pixel))?;
        let mut in_flight = 0;
        for (index, (plan, &pixels)) in self.plans.iter().zip(&self.pixels).enumerate() {
            let band = plan.capacity.tokens;
            for first in (0..pixels).step_by(band) {
                if in_flight == IN_FLIGHT {
                    executor.wait()?;
                }
                executor.write(FIRST, 0, &[first as u32])?;
                executor.submit(index, Counts::all(band.min(pixels - first)))?;
                in_flight = IN_FLIGHT.min(in_flight + 1);
            }
        }
        (0..in_flight).try_for_each(|_| executor.wait().map(drop))?;
        let mut colours = vec![0.0_f32; 3 * self.pixels.last().expect("a decoder has passes")];
        executor.read(self.output, 0, cast_slice_mut(&mut colours))?;
        Ok(colours.into_iter().map(|value| (0.5 * value + 0.5).clamp(0.0, 1.0)).collect())
    }
}
