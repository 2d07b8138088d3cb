//! All that decides an image, beside the model.

use std::fmt;

use super::{Sampler, Schedule};
use crate::Error;

const MAX_STEPS: usize = 1000;

/// An image to be made. The defaults suit Z-Image-Turbo. Its `Display` is the form in which image
/// tools keep their settings in a PNG.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Recipe {
    /// What it shows.
    pub prompt: String,
    /// What guidance leads away from.
    pub negative_prompt: String,
    /// Its width and height, in multiples of eight.
    pub size: [usize; 2],
    /// Of the noise.
    pub seed: u64,
    /// From 1 to 1,000.
    pub steps: usize,
    /// The velocity is the negative prompt's, plus this many times the way to the prompt's. One is no
    /// guidance, and halves the work.
    pub guidance: f32,
    /// How steps are taken.
    pub sampler: Sampler,
    /// Where they lie.
    pub schedule: Schedule,
    /// Above one, more of them lie in the noise.
    pub shift: f32,
}

impl Recipe {
    /// For 1024 by 1024 pixels, in eight steps of Euler's without guidance.
    pub fn new(prompt: impl Into<String>) -> Self {
        Self {
            prompt: prompt.into(),
            negative_prompt: String::new(),
            size: [1024; 2],
            seed: 0,
            steps: 8,
            guidance: 1.0,
            sampler: Sampler::Euler,
            schedule: Schedule::Simple,
            shift: 3.0,
        }
    }

    /// The noise level before each step, and a zero.
    pub fn sigmas(&self) -> Result<Vec<f32>, Error> {
        let Self { steps, shift, guidance, .. } = *self;
        let fault = match () {
            () if !(1..=MAX_STEPS).contains(&steps) => {
                format!("the steps are from 1 to {MAX_STEPS}, not {steps}")
            }
            () if !(0.01..=100.0).contains(&shift) => {
                format!("the shift is from 0.01 to 100, not {shift}")
            }
            () if !(0.0..=100.0).contains(&guidance) => {
                format!("guidance is from 0 to 100, not {guidance}")
            }
            () => return Ok(self.schedule.sigmas(steps, shift)),
        };
        Err(Error::Invalid(fault))
    }
}

impl fmt::Display for Recipe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            prompt,
            negative_prompt,
            size: [width, height],
            seed,
            steps,
            guidance,
            sampler,
            schedule,
            shift,
        } = self;
        writeln!(f, "{prompt}\nNegative prompt: {negative_prompt}")?;
        write!(
            f,
            "Steps: {steps}, Sampler: {sampler}, Schedule type: {schedule}, Shift: {shift}, "
        )?;
        write!(f, "CFG scale: {guidance}, Seed: {seed}, Size: {width}x{height}")
    }
}
