//! A small graph under construction, and its run with poisoned outputs and guard words.

use std::cell::RefCell;
use std::sync::Arc;

use half::f16;
use whipcrack_core::backend::Backend;
use whipcrack_core::expr::{Prim, Type};
use whipcrack_core::formats::{Format, PlanarRow};
use whipcrack_core::graph::{Builder, Counts, Dim, Element, Shape, Value};
use whipcrack_core::packing::UNIT;
use whipcrack_core::plan::{Buffer, Home, Plan, Role};
use whipcrack_core::tensor::{Bytes, Tensor};
use whipcrack_models::random::{noise, random_tensor};
use whipcrack_planner::{ExpertCache, Placement, Planner};

use crate::Error;

/// What a run gave, in parts that are measured one by one.
pub type Outputs = Vec<Vec<f32>>;

/// What outputs hold before a run: a NaN. What lies past the batch must still hold it afterwards.
const POISON: u32 = 0x7fc0_dead;
/// The words after each output's buffer.
const GUARD: usize = 1024;

/// The batch that a graph runs on.
#[derive(Clone, Copy)]
pub struct Batch {
    /// What the rows are.
    pub role: Role,
    /// How many there are.
    pub rows: usize,
    /// Replaces the backend's limit for a buffer.
    pub buffer_bytes: Option<usize>,
}

impl Batch {
    /// Rows of a prompt.
    pub fn prompt(rows: usize) -> Self {
        Self { role: Role::Prompt, rows, buffer_bytes: None }
    }

    /// Rows of generated tokens.
    pub fn decode(rows: usize) -> Self {
        Self { role: Role::Decode, ..Self::prompt(rows) }
    }
}

/// A graph under construction, with its inputs and outputs.
pub struct Harness {
    /// The graph.
    pub g: Builder,
    /// What it runs on.
    pub batch: Batch,
    parts: RefCell<Parts>,
}

#[derive(Default)]
struct Parts {
    /// The contents of each state; the n-th is named n.
    states: Vec<Vec<u32>>,
    /// The states that are compared, each with the words that the batch fills.
    outputs: Vec<(usize, usize)>,
    draws: u64,
    /// With weights in host memory, the experts that the device caches.
    cached_experts: Option<usize>,
}

impl Harness {
    pub(super) fn new(batch: Batch) -> Self {
        Self { g: Builder::default(), batch, parts: RefCell::default() }
    }

    /// A lone row has plans of its own. Larger batches get room to spare, which must stay unused.
    fn capacity(&self) -> Counts {
        let rows = if self.batch.rows == 1 { 1 } else { self.batch.rows + 1 };
        Counts::all(rows)
    }

    /// A generator with the next seed.
    pub fn rng(&self) -> fastrand::Rng {
        let mut parts = self.parts.borrow_mut();
        parts.draws += 1;
        fastrand::Rng::with_seed(parts.draws)
    }

    /// State with these contents.
    pub fn state(&self, element: Element, shape: Shape, words: Vec<u32>) -> Value<'_> {
        let states = &mut self.parts.borrow_mut().states;
        states.push(words);
        self.g.state((states.len() - 1).to_string(), element, shape)
    }

    /// Rows of this shape, with the values that `value` gives for each element in turn.
    pub fn filled(&self, inner: &[usize], value: impl FnMut(usize) -> f32) -> Value<'_> {
        let words =
            (0..self.batch.rows * inner.iter().product::<usize>()).map(value).map(f32::to_bits);
        self.state(Element::F32, Shape::new(Dim::TOKENS, inner), words.collect())
    }

    /// Rows of noise.
    pub fn input(&self, inner: &[usize]) -> Value<'_> {
        self.noise(Shape::new(Dim::TOKENS, inner))
    }

    /// Noise of any shape.
    pub fn noise(&self, shape: Shape) -> Value<'_> {
        let len = shape.lens(Counts::all(self.batch.rows)).into_iter().product();
        let words = noise(&mut self.rng(), len, 1.0).into_iter().map(f32::to_bits);
        self.state(Element::F32, shape, words.collect())
    }

    /// An integer for each row.
    pub fn ids(&self, id: impl FnMut(usize) -> usize) -> Value<'_> {
        let words = (0..self.batch.rows).map(id).map(|id| id as u32);
        self.state(Element::U32, Shape::new(Dim::TOKENS, &[]), words.collect())
    }

    /// A cache of `[cells, heads, size]`. A quantized cell that holds a NaN is NaN throughout.
    pub fn cache(&self, element: Element, shape: [usize; 3], values: &[f32]) -> Value<'_> {
        let len = shape[1] * shape[2];
        let encode = |cell: &[f32]| match element {
            Element::Blocks(_) if cell.iter().any(|x| x.is_nan()) => {
                vec![0xff; element.size_of(len)]
            }
            Element::Blocks(format) => {
                let mut blocks = vec![0; format.size_of(len)];
                format.encode(cell, &mut blocks);
                PlanarRow { format, len }.arrange(&blocks)
            }
            _ => cell.iter().flat_map(|&x| f16::from_f32(x).to_le_bytes()).collect(),
        };
        let bytes = Vec::from_iter(values.chunks(len).flat_map(encode));
        self.state(element, Shape::fixed(&shape), bytemuck::pod_collect_to_vec(&bytes))
    }

    /// A constant of noise that keeps the size of what it multiplies.
    pub fn weights(&self, format: &'static Format, shape: &[usize]) -> Value<'_> {
        let mut rng = self.rng();
        let scale = if let [.., _, width] = shape { (*width as f32).powf(-0.5) } else { 1.0 };
        self.g.constant(&random_tensor(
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
        let len = |counts: Counts| -> usize { value.shape().lens(counts).into_iter().product() };
        let state = self.state(Element::F32, value.shape(), vec![POISON; len(self.capacity())]);
        state.assign(value.map(Prim::Cast(Type::F32)));
        let mut parts = self.parts.borrow_mut();
        let index = parts.states.len() - 1;
        parts.outputs.push((index, len(Counts::all(self.batch.rows))));
    }

    /// Keeps the matrices in host memory, if the backend can read them there. The stacks among them
    /// must be one router's, and the device gets a cache for so many of its experts.
    pub fn offload(&self, cached_experts: usize) {
        self.parts.borrow_mut().cached_experts = Some(cached_experts);
    }

    pub(super) fn plan(
        &self,
        backend: &dyn Backend,
        disabled: &[String],
    ) -> Result<Arc<Plan>, Error> {
        let mut capabilities = backend.capabilities().clone();
        capabilities.buffer_bytes = self.batch.buffer_bytes.unwrap_or(capabilities.buffer_bytes);
        let planner = Planner::new(capabilities, disabled);
        let plan = planner.plan(self.g.finish(None)?, self.batch.role, self.capacity())?;
        let Some(slots) = self.parts.borrow().cached_experts.filter(|_| backend.can_pin()) else {
            return Ok(plan);
        };
        let weights = plan.buffers.iter().filter_map(|buffer| Some(buffer.home.packed()?.0));
        let name = |tensor: &Tensor| tensor.name.clone();
        let stacks = weights.clone().filter(|it| it.shape.len() == 3).map(name).collect();
        let (pinned, caches) = (weights.map(name).collect(), vec![ExpertCache { stacks, slots }]);
        Ok(Placement { pinned, caches, ..Placement::default() }.apply(&plan)?)
    }

    pub(super) fn run(&self, backend: &dyn Backend, disabled: &[String]) -> Result<Outputs, Error> {
        let (mut plan, mut parts) = (self.plan(backend, disabled)?, self.parts.take());
        // A state is as long as its longest buffer, so one that no step uses makes room for the
        // guard, and changes no kernel. The reference has no buffers, and checks its own bounds.
        for &(index, _) in parts.outputs.iter().filter(|_| backend.device().backend != "reference")
        {
            parts.states[index].extend([POISON; GUARD]);
            let (width, home) = (parts.states[index].len(), Home::State(index.to_string()));
            let guarded = Buffer { rows: Dim::Fixed(1), width, element: Element::F32, home };
            Arc::make_mut(&mut plan).buffers.push(guarded);
        }

        let mut executor = backend.load(&[plan], &|_| ())?;
        for (index, words) in parts.states.iter().enumerate() {
            executor.write(&index.to_string(), 0, words)?;
        }
        executor.submit(0, Counts::all(self.batch.rows))?;
        executor.wait()?;
        let read = |&(index, len): &(usize, usize)| {
            let mut words = vec![0; parts.states[index].len()];
            executor.read(&index.to_string(), 0, &mut words)?;
            unguarded(&words, len)
        };
        parts.outputs.iter().map(read).collect()
    }
}

/// The first `len` words as floats, if none after them has changed.
fn unguarded(words: &[u32], len: usize) -> Result<Vec<f32>, Error> {
    match words[len..].iter().position(|&word| word != POISON) {
        Some(past) => Err(Error::Invalid(format!(
            "word {} of an output of {len} was overwritten",
            len + past
        ))),
        None => Ok(bytemuck::pod_collect_to_vec(&words[..len])),
    }
}

/// Noise that a type of cache holds exactly: each unit is small integers times a power of two, and
/// starts with the largest.
pub(super) fn exact(rng: &mut fastrand::Rng, cache: Element, len: usize) -> Vec<f32> {
    let (codes, mut scale) = (noise(rng, len, 40.0), 0.0);
    let (step, largest) = if cache.bits() == 4 { (16.0, 128.0_f32) } else { (1.0, 127.0) };
    let element = |(i, x): (usize, f32)| {
        if i % UNIT > 0 {
            return (x / step).round() * step * scale;
        }
        scale = 0.5_f32.powi(rng.i32(5..8));
        largest.copysign(x) * scale
    };
    codes.into_iter().enumerate().map(element).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::probes::relative_error;

    #[test]
    fn unwritten_outputs_and_overwritten_guards_fail() {
        let one = 1.0_f32.to_bits();
        let error = |words: [u32; 3]| unguarded(&words, 1).map(|x| relative_error(&[2.0], &x)).ok();
        assert_eq!(error([one, POISON, POISON]), Some(0.5));
        assert_eq!(error([POISON; 3]), Some(f64::INFINITY));
        assert_eq!(error([one, POISON, one]), None);
    }
}
