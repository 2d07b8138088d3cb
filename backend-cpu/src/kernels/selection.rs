//! Selection among a row's values. Threads each search a part of the row, and the calling thread
//! chooses among what they found, in the order of the parts.

use std::slice;
use std::sync::OnceLock;

use bytemuck::cast_slice_mut;
use whipcrack_core::expr::{Expr, Var};
use whipcrack_core::graph::{Counts, NO_PICK};
use whipcrack_core::plan;

use super::rows::reduce;
use super::{Context, Kernel, Workspace, accumulators};
use crate::pool::Pool;
use crate::program::{Inputs, Program, RUN, Run};
use crate::simd::math::larger;
use crate::simd::{LANES, Simd};

/// Columns in a part.
const PART: usize = 32 * RUN;

/// The values to select from.
struct Candidates<S> {
    simd: S,
    width: usize,
    value: Program,
}

impl<S: Simd> Candidates<S> {
    fn new(context: &Context<S>, width: usize, value: &Expr) -> Self {
        let value = Program::compile(&context.views, Inputs::NONE, slice::from_ref(value), &[]);
        Self { simd: context.simd, width, value }
    }

    /// What `visit` makes of each part of a row, when shown its runs with their first columns.
    fn search<T: Default + Send + Sync>(
        &self,
        pool: &mut Pool<Workspace>,
        counts: Counts,
        row: usize,
        visit: impl Fn(&mut T, usize, &[f32]) + Sync,
    ) -> Vec<T> {
        let parts: Vec<OnceLock<T>> =
            (0..self.width.div_ceil(PART)).map(|_| OnceLock::new()).collect();
        pool.run(parts.len(), |work, part| {
            let (mut found, cols) = (T::default(), part * PART..self.width.min((part + 1) * PART));
            for run in Run::over(counts, row, cols) {
                visit(
                    &mut found,
                    run.col,
                    self.value.run(self.simd, &mut work.hooks, run, |_, _| {}).output(0),
                );
            }
            parts[part].get_or_init(|| found);
        });
        parts.into_iter().filter_map(OnceLock::into_inner).collect()
    }
}

pub struct ArgMax<S> {
    candidates: Candidates<S>,
    stores: Program,
}

/// The first of the largest values so far. One that is not finite beats all others.
#[derive(Clone, Copy)]
struct Best {
    value: f32,
    pick: u32,
}

impl Default for Best {
    fn default() -> Self {
        Self { value: f32::NEG_INFINITY, pick: 0 }
    }
}

impl Best {
    fn consider(&mut self, first: usize, values: &[f32]) {
        if !values.iter().fold(true, |all, x| all & x.is_finite()) {
            *self = Self { value: f32::INFINITY, pick: NO_PICK };
        }
        let value = reduce(values, self.value, larger);
        if value > self.value {
            let pick = first + values.iter().take_while(|&&x| x < value).count();
            *self = Self { value, pick: pick as u32 };
        }
    }
}

impl<S: Simd> ArgMax<S> {
    pub fn new(context: &Context<S>, argmax: &plan::ArgMax) -> Self {
        let pick = [Var::Pick.into()];
        Self {
            candidates: Candidates::new(context, argmax.width, &argmax.value),
            stores: Program::compile(&context.views, Inputs::Uniform(&pick), &[], &argmax.stores),
        }
    }
}

impl<S: Simd> Kernel for ArgMax<S> {
    fn run(&self, pool: &mut Pool<Workspace>, counts: Counts, rows: usize) {
        for row in 0..rows {
            let parts = self.candidates.search(pool, counts, row, Best::consider);
            let best = parts
                .into_iter()
                .fold(Best::default(), |a, b| if b.value > a.value { b } else { a });
            let run = Run { counts, row, col: 0, len: 1 };
            self.stores.run(self.candidates.simd, &mut pool.local.hooks, run, |_, out| {
                out[0] = [best.pick; LANES];
            });
        }
    }
}

pub struct Largest<S> {
    candidates: Candidates<S>,
    count: usize,
    stores: Program,
}

impl<S: Simd> Largest<S> {
    pub fn new(context: &Context<S>, largest: &plan::Largest) -> Self {
        let value = accumulators(1);
        Self {
            candidates: Candidates::new(context, largest.width, &largest.value),
            count: largest.count,
            stores: Program::compile(&context.views, Inputs::Varying(&value), &[], &largest.stores),
        }
    }

    /// Adds values to a sorted list of the largest so far.
    fn consider(&self, best: &mut Vec<f32>, values: &[f32]) {
        for value in values {
            if best.get(self.count - 1).is_none_or(|least| value.total_cmp(least).is_gt()) {
                best.truncate(self.count - 1);
                best.insert(best.partition_point(|kept| kept.total_cmp(value).is_ge()), *value);
            }
        }
    }
}

impl<S: Simd> Kernel for Largest<S> {
    fn run(&self, pool: &mut Pool<Workspace>, counts: Counts, rows: usize) {
        for row in 0..rows {
            let parts =
                self.candidates.search(pool, counts, row, |best, _, x| self.consider(best, x));
            let mut best = Vec::new();
            parts.iter().for_each(|part| self.consider(&mut best, part));
            let run = Run { counts, row, col: 0, len: self.count };
            self.stores.run(self.candidates.simd, &mut pool.local.hooks, run, |_, out| {
                cast_slice_mut(out)[..self.count].copy_from_slice(&best);
            });
        }
    }
}

pub struct Cutoff<S> {
    simd: S,
    width: usize,
    /// Gives the values and their weights.
    candidates: Program,
    goal: Program,
    stores: Program,
}

impl<S: Simd> Cutoff<S> {
    pub fn new(context: &Context<S>, cutoff: &plan::Cutoff) -> Self {
        let of = |outputs: &[Expr]| Program::compile(&context.views, Inputs::NONE, outputs, &[]);
        let result = accumulators(1);
        Self {
            simd: context.simd,
            width: cutoff.width,
            candidates: of(&[cutoff.value.clone(), cutoff.weight.clone()]),
            goal: of(slice::from_ref(&cutoff.goal)),
            stores: Program::compile(&context.views, Inputs::Uniform(&result), &[], &cutoff.stores),
        }
    }
}

impl<S: Simd> Kernel for Cutoff<S> {
    fn run(&self, pool: &mut Pool<Workspace>, counts: Counts, rows: usize) {
        let scratch = &mut pool.local.hooks;
        for row in 0..rows {
            let [goal] = self.goal.of_row(self.simd, scratch, counts, row);
            let mut candidates = Vec::new();
            for run in Run::over(counts, row, 0..if goal > 0 { self.width } else { 0 }) {
                let values = self.candidates.run(self.simd, scratch, run, |_, _| {});
                let weights = values.output::<u32>(1).iter().copied();
                candidates.extend(values.output::<f32>(0).iter().copied().zip(weights));
            }
            let result = weighted_select(&mut candidates, goal as u32).unwrap_or(f32::MIN);
            let run = Run { counts, row, col: 0, len: 1 };
            self.stores.run(self.simd, scratch, run, |_, out| out[0] = [result.to_bits(); LANES]);
        }
    }
}

/// Quickselect, with weights in place of counts.
fn weighted_select(candidates: &mut [(f32, u32)], goal: u32) -> Option<f32> {
    let middle = candidates.len().checked_sub(1)? / 2;
    let (higher, &mut (value, weight), lower) =
        candidates.select_nth_unstable_by(middle, |a, b| b.0.total_cmp(&a.0));
    match goal.saturating_sub(higher.iter().map(|&(_, weight)| weight).sum()) {
        0 => weighted_select(higher, goal),
        missing if missing <= weight => Some(value),
        missing => weighted_select(lower, missing - weight),
    }
}
