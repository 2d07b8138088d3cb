//! The way from noise to an image: the noise levels, and the steps between them.
//!
//! At level σ, the latents are `(1 - σ) image + σ noise`. Their *velocity* is `noise - image`.

use std::fmt;
use std::str::FromStr;

use crate::Error;

/// The levels of ComfyUI's table, which its schedules draw on.
const LEVELS: f64 = 1000.0;
const KARRAS_RHO: f64 = 7.0;

/// How a step is taken. It parses from ComfyUI's names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Sampler {
    /// Along the velocity: `euler`.
    Euler,
    /// To second order, by the last two estimates of the image (arXiv:2308.02157): `res_multistep`.
    ResMultistep,
}

/// How the noise levels are spaced. It parses from ComfyUI's names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Schedule {
    /// Evenly before the shift, as in `diffusers`: `linear`.
    Linear,
    /// The same in whole thousandths: `simple`.
    Simple,
    /// Evenly down to the lowest level: `normal`.
    Normal,
    /// The same, stopping a step short: `sgm_uniform`.
    SgmUniform,
    /// Evenly in their seventh roots: `karras`.
    Karras,
    /// Evenly in their logarithms: `exponential`.
    Exponential,
}

macro_rules! names {
    ($kind:ident, $what:literal: $($variant:ident $name:literal),+) => {
        impl FromStr for $kind {
            type Err = Error;

            fn from_str(name: &str) -> Result<Self, Error> {
                match name {
                    $($name => Ok(Self::$variant),)+
                    _ => Err(Error::Invalid(format!("the {} are {}, and not {name:?}", $what, [$($name),+].join(", ")))),
                }
            }
        }

        impl fmt::Display for $kind {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(match self { $(Self::$variant => $name),+ })
            }
        }
    };
}

names!(Sampler, "samplers": Euler "euler", ResMultistep "res_multistep");
names!(Schedule, "schedules": Linear "linear", Simple "simple", Normal "normal", SgmUniform "sgm_uniform", Karras "karras", Exponential "exponential");

impl Schedule {
    /// The level before each step, and a zero. A shift above one spends more steps in the noise.
    pub(super) fn sigmas(self, steps: usize, shift: f32) -> Vec<f32> {
        let shifted = |t: f64| f64::from(shift) * t / (1.0 + (f64::from(shift) - 1.0) * t);
        let lowest = shifted(1.0 / LEVELS);
        let level = |step: usize| {
            let (before, through) =
                (step as f64 / steps as f64, step as f64 / (steps.max(2) - 1) as f64);
            let down_to = |end: f64, share: f64| 1.0 + (end - 1.0) * share;
            match self {
                Self::Linear => shifted(1.0 - before),
                Self::Simple => {
                    shifted(1.0 - (step as f64 * (LEVELS / steps as f64)).floor() / LEVELS)
                }
                Self::Normal => shifted(down_to(lowest, through)),
                Self::SgmUniform => shifted(down_to(lowest, before)),
                Self::Karras => down_to(lowest.powf(KARRAS_RHO.recip()), through).powf(KARRAS_RHO),
                Self::Exponential => lowest.powf(through),
            }
        };
        (0..steps).map(|step| level(step) as f32).chain([0.0]).collect()
    }
}

impl Sampler {
    /// Takes `x` through the levels. `velocity` is told the step's number and its level.
    pub(super) fn run(
        self,
        x: &mut [f32],
        sigmas: &[f32],
        mut velocity: impl FnMut(usize, &[f32], f32) -> Result<Vec<f32>, Error>,
    ) -> Result<(), Error> {
        let mut earlier: Option<(f32, Vec<f32>)> = None;
        for (step, &[sigma, next]) in sigmas.array_windows().enumerate() {
            let velocity = velocity(step, x, sigma)?;
            let image = Vec::from_iter(x.iter().zip(&velocity).map(|(x, v)| x - sigma * v));
            x.iter_mut().zip(&velocity).for_each(|(x, v)| *x += (next - sigma) * v);
            // Euler's step holds the estimate fixed. This adds its slope over the log of the level.
            if let Some((last_sigma, last_image)) =
                earlier.filter(|(last, _)| next > 0.0 && *last > sigma)
            {
                let [ahead, back] =
                    [sigma / next, last_sigma / sigma].map(|ratio| f64::from(ratio).ln());
                let weight = ((ahead + (-ahead).exp_m1()) / back) as f32;
                for (x, (now, last)) in x.iter_mut().zip(image.iter().zip(last_image)) {
                    *x += weight * (now - last);
                }
            }
            earlier = (self == Self::ResMultistep).then_some((sigma, image));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_schedule_falls_from_one_to_zero() {
        for name in ["linear", "simple", "normal", "sgm_uniform", "karras", "exponential"] {
            for steps in [1, 7, 1000] {
                let sigmas = name.parse::<Schedule>().unwrap().sigmas(steps, 3.0);
                assert_eq!((sigmas.len(), sigmas[0], sigmas[steps]), (steps + 1, 1.0, 0.0));
                assert!(sigmas.is_sorted_by(|a, b| a >= b), "{name}");
            }
        }
        assert_eq!(Schedule::Simple.sigmas(3, 1.0), [1.0, 0.667, 0.334, 0.0]);
        assert_eq!(Schedule::Linear.sigmas(2, 3.0), [1.0, 0.75, 0.0]);
    }

    /// If images are normal numbers too, a latent keeps its share of the deviation at each level.
    #[test]
    fn halving_the_steps_shows_each_sampler_s_order() {
        let variance = |sigma: f32| sigma.powi(2) + (1.0 - sigma).powi(2);
        let error = |sampler: Sampler, steps: usize| {
            let sigmas = Vec::from_iter((0..=steps).map(|n| 1.0 - 0.6 * n as f32 / steps as f32));
            let velocity =
                |_, x: &[f32], sigma: f32| Ok(vec![x[0] * (2.0 * sigma - 1.0) / variance(sigma)]);
            let mut x = [1.0];
            sampler.run(&mut x, &sigmas, velocity).unwrap();
            (x[0] - variance(0.4).sqrt()).abs()
        };
        let gain = |sampler: Sampler| (error(sampler, 20) / error(sampler, 40)).round();
        assert_eq!([Sampler::Euler, Sampler::ResMultistep].map(gain), [2.0, 4.0]);
    }
}
