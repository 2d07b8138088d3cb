//! The router's top-k. Its rows are short, so a task takes a whole one.

use std::slice;

use whipcrack_core::expr::{Expr, Var};
use whipcrack_core::graph::{Counts, MAX_SLOTS};
use whipcrack_core::plan;

use super::{Context, Kernel, Workspace};
use crate::pool::Pool;
use crate::program::{Inputs, Program, Run};
use crate::simd::Simd;
use crate::simd::math::exp;

pub struct TopK<S> {
    simd: S,
    width: usize,
    count: usize,
    value: Program,
    stores: Program,
}

impl<S: Simd> TopK<S> {
    pub fn new(context: &Context<S>, top: &plan::TopK) -> Self {
        let results: [Expr; 3] = [Var::Acc(0), Var::Acc(1), Var::Pick].map(Expr::from);
        Self {
            simd: context.simd,
            width: top.width,
            count: top.count,
            value: Program::compile(&context.views, Inputs::NONE, slice::from_ref(&top.value), &[]),
            stores: Program::compile(&context.views, Inputs::Varying(&results), &[], &top.stores),
        }
    }
}

impl<S: Simd> Kernel for TopK<S> {
    fn run(&self, pool: &mut Pool<Workspace>, counts: Counts, rows: usize) {
        pool.run(rows, |Workspace { hooks, .. }, row| {
            let mut best: Vec<(f32, u32)> = Vec::with_capacity(MAX_SLOTS + 1);
            for run in Run::over(counts, row, 0..self.width) {
                let values: &[f32] = self.value.run(self.simd, hooks, run, |_, _| {}).output(0);
                for (&value, col) in values.iter().zip(run.col as u32..) {
                    let rank = best.partition_point(|&(kept, _)| kept >= value || kept.is_nan());
                    best.insert(rank, (value, col));
                    best.truncate(self.count);
                }
            }
            let total: f32 = best.iter().map(|(value, _)| exp(value - best[0].0)).sum();
            let run = Run { counts, row, col: 0, len: self.count };
            self.stores.run(self.simd, hooks, run, |input, out| {
                for (out, &(_, pick)) in out.as_flattened_mut().iter_mut().zip(&best) {
                    *out = [best[0].0.to_bits(), total.to_bits(), pick][input];
                }
            });
        });
    }
}
