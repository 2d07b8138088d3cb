//! Cases that are small graphs, run once on the backend under test and once on the reference.

use std::cell::RefCell;

use half::f16;
use whipcrack_backend_cpu::Reference;
use whipcrack_core::backend::{Backend, Capabilities};
use whipcrack_core::expr::{Prim, Type};
use whipcrack_core::formats::Format;
use whipcrack_core::graph::{Builder, Counts, Dim, Element, Graph, Shape, Value};
use whipcrack_core::packing::UNIT;
use whipcrack_core::plan::Role;
use whipcrack_core::tensor::{Bytes, Tensor};
use whipcrack_planner::Planner;

use super::{Case, Deviation, Subject, noise, tiny};
use crate::Error;

/// For results that only the order of sums and a device's special functions can change.
pub(super) const EXACT: f64 = 1e-5;
/// For results that pass through halves.
pub(super) const HALVES: f64 = 2e-3;
/// For results that pass through 8-bit activations, each rounding of which costs about 0.005.
pub(super) const BYTES: f64 = 0.012;

/// What outputs hold before a run. The rows past the batch must still hold it afterwards.
const POISON: u32 = 0x7fc0_dead;

/// The batch that a graph runs on.
#[derive(Clone, Copy)]
pub(super) struct Batch {
    pub role: Role,
    pub rows: usize,
    /// Replaces the backend's limit for a buffer.
    pub buffer_bytes: Option<usize>,
}

impl Batch {
    pub fn prompt(rows: usize) -> Self {
        Self { role: Role::Prompt, rows, buffer_bytes: None }
    }

    pub fn decode(rows: usize) -> Self {
        Self { role: Role::Decode, ..Self::prompt(rows) }
    }

    /// A case whose worst output may be this far from the reference's, relative to its size.
    pub fn case(
        self,
        name: &str,
        limit: f64,
        build: impl Fn(&Bench) + Send + Sync + 'static,
    ) -> Case {
        let role = if self.role == Role::Prompt { "prompt" } else { "decode" };
        Case::new(format!("{name}, {role} of {}", self.rows), move |subject: &Subject| {
            let bench = Bench { g: Builder::default(), batch: self, parts: RefCell::default() };
            build(&bench);
            let (graph, backend) = (bench.g.finish(None)?, &*subject.backend);
            let mut capabilities = backend.capabilities().clone();
            capabilities.buffer_bytes = self.buffer_bytes.unwrap_or(capabilities.buffer_bytes);
            let actual = bench.run(backend, capabilities, &subject.disabled, &graph)?;
            let reference = Reference::new();
            let expected = bench.run(&reference, reference.capabilities().clone(), &[], &graph)?;
            let errors = expected
                .iter()
                .zip(&actual)
                .map(|(expected, actual)| relative_error(expected, actual));
            Ok(Deviation { measure: "relative error", value: errors.fold(0.0, f64::max), limit })
        })
    }
}

/// A graph under construction, with its inputs and outputs.
pub(super) struct Bench {
    pub g: Builder,
    pub batch: Batch,
    parts: RefCell<Parts>,
}

#[derive(Default)]
struct Parts {
    /// The contents of each state; the n-th is named n.
    states: Vec<Vec<u32>>,
    outputs: Vec<usize>,
    draws: u64,
}

impl Bench {
    /// A lone row has plans of its own. Larger batches get room to spare, to guard their outputs.
    fn capacity(&self) -> Counts {
        let rows = if self.batch.rows == 1 { 1 } else { self.batch.rows + 1 };
        Counts::all(rows)
    }

    pub fn rng(&self) -> fastrand::Rng {
        let mut parts = self.parts.borrow_mut();
        parts.draws += 1;
        fastrand::Rng::with_seed(parts.draws)
    }

    pub fn state(&self, element: Element, shape: Shape, words: Vec<u32>) -> Value<'_> {
        let states = &mut self.parts.borrow_mut().states;
        states.push(words);
        self.g.state((states.len() - 1).to_string(), element, shape)
    }

    /// Rows of this shape, with the values that `value` gives for each element in turn.
    pub fn filled(&self, inner: &[usize], value: impl FnMut(usize) -> f32) -> Value<'_> {
        let words =
            (0..self.batch.rows * inner.iter().product::<usize>()).map(value).map(f32::to_bits);
        self.state(Element::F32, Shape::new(Dim::Tokens, inner), words.collect())
    }

    /// Rows of noise.
    pub fn input(&self, inner: &[usize]) -> Value<'_> {
        let values = noise(&mut self.rng(), self.batch.rows * inner.iter().product::<usize>(), 1.0);
        self.filled(inner, |index| values[index])
    }

    /// An integer for each row.
    pub fn ids(&self, id: impl FnMut(usize) -> usize) -> Value<'_> {
        let words = (0..self.batch.rows).map(id).map(|id| id as u32);
        self.state(Element::U32, Shape::new(Dim::Tokens, &[]), words.collect())
    }

    /// A cache of `[cells, heads, size]`. For `Q8_0`, the values must be [`exact`] ones or NaN.
    pub fn cache(&self, element: Element, shape: [usize; 3], values: &[f32]) -> Value<'_> {
        let (mut bytes, width) = (Vec::new(), shape[1] * shape[2]);
        let half = |&x: &f32| f16::from_f32(x).to_le_bytes();
        for cell in values.chunks(width) {
            if element == Element::F16 {
                bytes.extend(cell.iter().flat_map(half));
                continue;
            }
            let scales = Vec::from_iter(cell.iter().step_by(UNIT).map(|x| x.abs() / 127.0));
            bytes.extend((0..width).map(|i| (cell[i] / scales[i / UNIT]) as i8 as u8));
            bytes.extend(scales.iter().flat_map(half));
            bytes.resize(bytes.len().next_multiple_of(16), 0xff);
        }
        self.state(element, Shape::fixed(&shape), bytemuck::pod_collect_to_vec(&bytes))
    }

    /// A constant of noise that keeps the size of what it multiplies.
    pub fn weights(&self, format: &'static Format, shape: &[usize]) -> Value<'_> {
        let mut rng = self.rng();
        let scale = if let [_, width] = shape { (*width as f32).powf(-0.5) } else { 1.0 };
        self.g.constant(&tiny::random_tensor(
            &format!("weights {}", rng.get_seed()),
            format,
            shape,
            scale,
            &mut rng,
        ))
    }

    /// A constant that is `value` throughout.
    pub fn uniform(&self, format: &'static Format, shape: &[usize], value: f32) -> Value<'_> {
        let values = vec![value; shape.iter().product()];
        let mut data = vec![0; format.size_of(values.len())];
        format.encode(&values, &mut data);
        let name = format!("uniform {}", self.rng().get_seed());
        self.g.constant(&Tensor { name, format, shape: shape.to_vec(), data: Bytes::new(data) })
    }

    /// Has a value compared, as floats.
    pub fn output(&self, value: Value<'_>) {
        let len = value.shape().lens(self.capacity()).into_iter().product();
        let state = self.state(Element::F32, value.shape(), vec![POISON; len]);
        state.assign(value.map(Prim::Cast(Type::F32)));
        let mut parts = self.parts.borrow_mut();
        let index = parts.states.len() - 1;
        parts.outputs.push(index);
    }

    fn run(
        &self,
        backend: &dyn Backend,
        capabilities: Capabilities,
        disabled: &[String],
        graph: &Graph,
    ) -> Result<Vec<Vec<u32>>, Error> {
        let plan = Planner::new(capabilities, disabled).plan(
            graph.clone(),
            self.batch.role,
            self.capacity(),
        )?;
        let (mut executor, parts) = (backend.load(&[plan])?, self.parts.borrow());
        for (index, words) in parts.states.iter().enumerate() {
            executor.write(&index.to_string(), 0, words)?;
        }
        executor.submit(0, Counts::all(self.batch.rows))?;
        executor.wait()?;
        let read = |&index: &usize| {
            let mut words = vec![0; parts.states[index].len()];
            executor.read(&index.to_string(), &mut words)?;
            Ok(words)
        };
        parts.outputs.iter().map(read).collect()
    }
}

/// Noise that every type of cache holds exactly: each unit is small integers times a power of two,
/// and starts with the largest.
pub(super) fn exact(rng: &mut fastrand::Rng, len: usize) -> Vec<f32> {
    let (codes, mut scale) = (noise(rng, len, 40.0), 0.0);
    let element = |(i, x): (usize, f32)| {
        if i % UNIT > 0 {
            return x.round() * scale;
        }
        scale = 0.5_f32.powi(rng.i32(5..8));
        127.0_f32.copysign(x) * scale
    };
    codes.into_iter().enumerate().map(element).collect()
}

/// The size of the difference over the size of the expected values. It is infinite if a guard was
/// overwritten, an output was not, or a value is NaN.
fn relative_error(expected: &[u32], actual: &[u32]) -> f64 {
    let (mut difference, mut size) = (0.0, f64::MIN_POSITIVE);
    for (&expected, &actual) in
        expected.iter().zip(actual).filter(|&words| words != (&POISON, &POISON))
    {
        let [expected, actual] = [expected, actual].map(|word| f64::from(f32::from_bits(word)));
        difference += (expected - actual).powi(2);
        size += expected.powi(2);
    }
    if difference.is_nan() { f64::INFINITY } else { (difference / size).sqrt() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn unwritten_outputs_and_overwritten_guards_fail() {
        let [one, two] = [1.0_f32, 2.0].map(f32::to_bits);
        assert_eq!(relative_error(&[two, POISON], &[one, POISON]), 0.5);
        assert_eq!(relative_error(&[one, POISON], &[POISON, POISON]), f64::INFINITY);
        assert_eq!(relative_error(&[one, POISON], &[one, one]), f64::INFINITY);
    }
}
