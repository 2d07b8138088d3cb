//! The gated delta rule, a row at a time. A task is one value head of one run of rows.
//!
//! The state is held transposed, with a line for each element of the key. `S k` and `S q` are then
//! sums of scaled lines, which need no reduction across lanes.

use std::slice;
use std::sync::Arc;

use bytemuck::{cast_slice, cast_slice_mut};
use whipcrack_core::expr::Expr;
use whipcrack_core::graph::{Counts, NO_SLOT, Recurrence, log_width};
use whipcrack_core::plan;

use super::rows::reduce;
use super::{Context, Kernel, Workspace, accumulators};
use crate::memory::{Region, Scratch};
use crate::pool::Pool;
use crate::program::{Inputs, Program, Run};
use crate::simd::math::exp;
use crate::simd::{Floats, LANES, Simd};

/// Vectors of a line whose sums stay in registers together. The smallest head has so many.
const STRIP: usize = 4;

const SLOT_IN_RANGE: &str = "the slot is in range";

pub struct DeltaRule<S> {
    simd: S,
    key_heads: usize,
    value_heads: usize,
    size: usize,
    epsilon: f32,
    /// The query, the key, the value, the decay and beta.
    inputs: [Program; 5],
    states: Arc<Region>,
    /// The log comes with the length of a ring.
    recurrence: Recurrence<Program, (Arc<Region>, usize)>,
    stores: Program,
}

/// The rows of one task.
#[derive(Clone, Copy)]
struct Task {
    counts: Counts,
    first: usize,
    rows: usize,
    head: usize,
}

impl<S: Simd> DeltaRule<S> {
    pub fn new(context: &Context<S>, rule: &plan::DeltaRule) -> Self {
        let views = &context.views;
        let hook = |expr: &Expr| Program::compile(views, Inputs::NONE, slice::from_ref(expr), &[]);
        let log = rule.recurrence.log().map(|log| {
            (views[log].region.clone(), rule.ring(&context.plan.buffers).expect("it has a log"))
        });
        let words = rule.recurrence.words();
        Self {
            simd: context.simd,
            key_heads: rule.key_heads,
            value_heads: rule.value_heads,
            size: rule.head_size,
            epsilon: rule.epsilon,
            inputs: [&rule.query, &rule.key, &rule.value, &rule.decay, &rule.beta].map(hook),
            states: views[&rule.states].region.clone(),
            recurrence: Recurrence::from_fn(log, |n| hook(words[n])),
            stores: Program::compile(views, Inputs::Varying(&accumulators(2)), &[], &rule.stores),
        }
    }

    fn word(&self, program: &Program, hooks: &mut Scratch, counts: Counts, row: usize) -> usize {
        let [word] = program.of_row(self.simd, hooks, counts, row);
        word
    }

    #[inline(always)]
    fn work(&self, Workspace { hooks, skeleton, .. }: &mut Workspace, task: Task) {
        let (size, Task { counts, first, rows, head }) = (self.size, task);
        let (state, update) =
            skeleton.take(size * size + log_width(size)).split_at_mut(size * size);
        let place = |slot: usize| (slot * self.value_heads + head) * size * size;
        let load = |slot: Option<usize>, state: &mut [f32]| match slot {
            Some(slot) => state
                .copy_from_slice(self.states.get(place(slot), size * size).expect(SLOT_IN_RANGE)),
            None => state.fill(0.0),
        };
        let store =
            |slot: usize, state: &[f32]| self.states.put(place(slot), state).expect(SLOT_IN_RANGE);
        match &self.recurrence {
            Recurrence::Scan { source, target, snapshot, snapshot_rows } => {
                let [source, target, snapshot, snapshot_rows] =
                    [source, target, snapshot, snapshot_rows]
                        .map(|word| self.word(word, hooks, counts, 0));
                load(Some(source).filter(|&slot| slot != NO_SLOT as usize), state);
                for row in 0..rows {
                    self.step(hooks, task, row, state, update);
                    if row + 1 == snapshot_rows {
                        store(snapshot, state);
                    }
                }
                store(target, state);
            }
            Recurrence::Steps { log: (log, ring), slot, position, applied, settled, .. } => {
                let [slot, position, applied, settled] = [slot, position, applied, settled]
                    .map(|word| self.word(word, hooks, counts, first));
                let entry = |position: usize| {
                    ((slot * ring + position % ring) * self.value_heads + head) * log_width(size)
                };
                load((applied > 0).then_some(slot), state);
                for earlier in applied..position {
                    update.copy_from_slice(
                        log.get(entry(earlier), log_width(size)).expect(SLOT_IN_RANGE),
                    );
                    self.apply(update, state);
                    if earlier + 1 == settled {
                        store(slot, state);
                    }
                }
                for n in 0..rows {
                    self.step(hooks, task, first + n, state, update);
                    log.put(entry(position + n), update).expect(SLOT_IN_RANGE);
                }
            }
        }
    }

    /// Takes a row into the state, runs its epilogue, and leaves its `delta`, `k` and `a`.
    #[inline(always)]
    fn step(
        &self,
        hooks: &mut Scratch,
        task: Task,
        row: usize,
        state: &mut [f32],
        update: &mut [f32],
    ) {
        let (size, Task { counts, head, .. }) = (self.size, task);
        let mut inputs = [[0.0; plan::DeltaRule::LARGEST_HEAD]; 5];
        let (key_head, scalar) = ((head % self.key_heads * size, size), (head, 1));
        let places = [key_head, key_head, (head * size, size), scalar, scalar];
        for ((program, (col, len)), input) in self.inputs.iter().zip(places).zip(&mut inputs) {
            let values = program.run(self.simd, hooks, Run { counts, row, col, len }, |_, _| ());
            input[..len].copy_from_slice(values.output(0));
        }
        let [query, key, value, decay, beta] = inputs.each_mut().map(|input| &mut input[..size]);
        for (vector, scale) in [(&mut *query, (size as f32).sqrt()), (&mut *key, 1.0)] {
            let factor = (scale * (squares(vector) + self.epsilon).sqrt()).recip();
            vector.iter_mut().for_each(|x| *x *= factor);
        }

        let (a, delta) = (exp(decay[0]), &mut update[..size]);
        self.multiply(state, key, delta);
        delta.iter_mut().zip(&*value).for_each(|(x, value)| *x = beta[0] * (value - a * *x));
        update[size..2 * size].copy_from_slice(key);
        update[2 * size] = a;
        self.apply(update, state);

        let result = value;
        self.multiply(state, query, result);
        let (run, squares) = (Run { counts, row, col: head * size, len: size }, squares(result));
        self.stores.run(self.simd, hooks, run, |n, out| match n {
            0 => out.as_flattened_mut().copy_from_slice(cast_slice(result)),
            _ => out.fill([squares.to_bits(); LANES]),
        });
    }

    /// `out = S x`.
    #[inline(always)]
    fn multiply(&self, state: &[f32], x: &[f32], out: &mut [f32]) {
        let strips: &[[Floats; STRIP]] = cast_slice(state);
        let out: &mut [[Floats; STRIP]] = cast_slice_mut(out);
        let per_line = x.len() / (STRIP * LANES);
        for (strip, out) in out.iter_mut().enumerate() {
            let mut sums = [[0.0; LANES]; STRIP];
            for (line, &x) in strips.chunks_exact(per_line).zip(x) {
                for (sum, &part) in sums.iter_mut().zip(&line[strip]) {
                    *sum = self.simd.mul_add(part, [x; LANES], *sum);
                }
            }
            *out = sums;
        }
    }

    /// `S = a S + delta kᵀ`.
    #[inline(always)]
    fn apply(&self, update: &[f32], state: &mut [f32]) {
        let (simd, size) = (self.simd, self.size);
        let (delta, a): (&[Floats], _) = (cast_slice(&update[..size]), [update[2 * size]; LANES]);
        for (line, &key) in state.chunks_exact_mut(size).zip(&update[size..]) {
            for (part, &delta) in cast_slice_mut::<f32, Floats>(line).iter_mut().zip(delta) {
                *part = simd.mul_add(delta, [key; LANES], simd.mul(*part, a));
            }
        }
    }
}

#[inline(always)]
fn squares(values: &[f32]) -> f32 {
    let mut squares = [0.0; plan::DeltaRule::LARGEST_HEAD];
    squares.iter_mut().zip(values).for_each(|(square, x)| *square = x * x);
    reduce(&squares, 0.0, |a, b| a + b)
}

impl<S: Simd> Kernel for DeltaRule<S> {
    fn run(&self, pool: &mut Pool<Workspace>, counts: Counts, rows: usize) {
        let runs: Vec<(usize, usize)> = match &self.recurrence {
            Recurrence::Scan { .. } => vec![(0, rows)],
            Recurrence::Steps { rows: len, .. } => (0..rows)
                .map(|row| (row, self.word(len, &mut pool.local.hooks, counts, row)))
                .filter(|&(_, len)| len > 0)
                .collect(),
        };
        pool.run(runs.len() * self.value_heads, |work, task| {
            let ((first, rows), head) = (runs[task / self.value_heads], task % self.value_heads);
            self.simd.enter(
                #[inline(always)]
                || self.work(work, Task { counts, first, rows, head }),
            );
        });
    }
}
