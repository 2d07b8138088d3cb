//! The speed of a matvec and of a matmul on random weights, whose results are checked first.

use std::sync::Arc;

use bytemuck::{cast_slice, cast_slice_mut};
use whipcrack_core::backend::{Backend, Device};
use whipcrack_core::formats::Format;
use whipcrack_core::graph::{Builder, Counts, Dim, Element, Shape};
use whipcrack_core::tensor::Tensor;
use whipcrack_models::random::{noise, random_tensor};
use whipcrack_planner::Planner;

use super::timing::runs_per_second;
use crate::probes::{INT8_ERROR, relative_error};
use crate::tensor::encoders;
use crate::{Error, Options, Role, devices};

/// As many as a large vocabulary has.
const MOST_ROWS: usize = 1 << 17;
/// The outputs of a run's first and last rows that the host computes too.
const CHECKED: usize = 256;

/// A device whose matmuls are to be timed.
pub struct Matrices {
    backend: Arc<dyn Backend>,
    planner: Planner,
    /// The rows of a matmul's input.
    tokens: usize,
}

/// What one format reaches at one width.
pub struct Rates {
    /// The rows of each matrix.
    pub rows: usize,
    /// The weights that a matvec reads in a second, as their bytes in a file.
    pub bytes: f64,
    /// A matmul's floating-point operations in a second.
    pub operations: f64,
}

impl Matrices {
    /// Opens the device. A matmul takes a chunk of rows.
    pub fn new(options: &Options) -> Result<Self, Error> {
        let backend = devices::open_trusted(options)?;
        // The inputs are within the range of f16, as those of most of a model's matmuls are known to be.
        let disabled = [&options.disabled[..], &["scale-rows".into()]].concat();
        let planner = Planner::new(backend.capabilities().clone(), &disabled);
        Ok(Self { backend, planner, tokens: options.chunk })
    }

    /// The device.
    pub fn device(&self) -> &Device {
        self.backend.device()
    }

    /// Times about so many bytes of weights: one matrix, or several if it would be too tall.
    pub fn measure(
        &self,
        format: &'static Format,
        width: usize,
        bytes: usize,
    ) -> Result<Rates, Error> {
        let row_bytes = format.size_of(width);
        let fitting = self.backend.capabilities().buffer_bytes / (4 * self.tokens);
        let count = (bytes / row_bytes).div_ceil(MOST_ROWS.min(fitting).max(1)).max(1);
        let rows = (bytes / row_bytes / count).max(1).next_multiple_of(CHECKED);
        let (rng, scale) = (&mut fastrand::Rng::with_seed(0), (width as f32).powf(-0.5));
        let weights = random_tensor("", format, &[rows, width], scale, rng);
        let matvecs = self.rate(&weights, count, Role::Decode, 1)?;
        let matmuls = self.rate(&weights, 1, Role::Prompt, self.tokens)?;
        let operations = matmuls * (2 * self.tokens * rows * width) as f64;
        Ok(Rates { rows, bytes: matvecs * (count * weights.data.len()) as f64, operations })
    }

    /// The floating-point operations in a second of `matmul_f16`, on two square tensors that are on
    /// the device as f32. Narrowing them, and laying the second out in tiles, is part of its time.
    pub fn tensors(&self, side: usize) -> Result<f64, Error> {
        let (g, counts) = (Builder::default(), Counts::all(1));
        let [a, b, y] =
            ["a", "b", "y"].map(|it| g.state(it, Element::F32, Shape::fixed(&[side; 2])));
        y.assign(encoders::matmul_f16(a, b).map_err(|rule| Error::Invalid(rule.into()))?);
        let plans = [self.planner.plan(g.finish(None)?, Role::Prompt, counts)?];
        let mut executor = self.backend.load(&plans, &|_| ())?;
        let [a, b] =
            [1, 2].map(|seed| noise(&mut fastrand::Rng::with_seed(seed), side * side, 1.0));
        executor.write("a", 0, cast_slice(&a))?;
        executor.write("b", 0, cast_slice(&b))?;
        executor.submit(0, counts)?;
        executor.wait()?;
        for row in [0, side - 1] {
            let mut y = vec![0.0_f32; side];
            executor.read("y", row * side, cast_slice_mut(&mut y))?;
            let dot = |n: usize| (0..side).map(|k| a[row * side + k] * b[k * side + n]).sum();
            check("the matmul", &Vec::from_iter((0..side).map(dot)), &y)?;
        }
        Ok(runs_per_second(&mut *executor, counts)? * 2.0 * (side as f64).powi(3))
    }

    /// The runs per second of a plan that multiplies by each of so many copies of the weights.
    fn rate(
        &self,
        weights: &Tensor,
        copies: usize,
        role: Role,
        tokens: usize,
    ) -> Result<f64, Error> {
        let (g, width, rows) = (Builder::default(), weights.width(), weights.rows());
        let x = g.state("x", Element::F32, Shape::new(Dim::TOKENS, &[width]));
        for copy in 0..copies {
            let y = x.linear(g.constant(&Tensor { name: format!("w{copy}"), ..weights.clone() }));
            g.state(format!("y{copy}"), Element::F32, y.shape()).assign(y);
        }
        let counts = Counts::all(tokens);
        let plans = [self.planner.plan(g.finish(None)?, role, counts)?];
        let mut executor = self.backend.load(&plans, &|_| ())?;
        let x = noise(&mut fastrand::Rng::with_seed(1), tokens * width, 1.0);
        executor.write("x", 0, cast_slice(&x))?;
        executor.submit(0, counts)?;
        executor.wait()?;

        let columns = Vec::from_iter((1..=CHECKED).map(|n| n * (rows / CHECKED) - 1));
        for (copy, token) in (0..copies).flat_map(|copy| [(copy, 0), (copy, tokens - 1)]) {
            let mut y = vec![0.0_f32; rows];
            executor.read(&format!("y{copy}"), token * rows, cast_slice_mut(&mut y))?;
            let dot = |&column: &usize| -> f32 {
                let row = weights.shard(column..column + 1).to_f32();
                row.iter().zip(&x[token * width..]).map(|(w, x)| w * x).sum()
            };
            let actual = Vec::from_iter(columns.iter().map(|&column| y[column]));
            let what = format!("{} at width {width}", weights.format.name);
            check(&what, &Vec::from_iter(columns.iter().map(dot)), &actual)?;
        }
        runs_per_second(&mut *executor, counts)
    }
}

fn check(what: &str, expected: &[f32], actual: &[f32]) -> Result<(), Error> {
    match relative_error(expected, actual) {
        error if error > INT8_ERROR => Err(Error::Invalid(format!(
            "{what} is wrong by {error:.3}; run `whip conform`, and report it"
        ))),
        _ => Ok(()),
    }
}
