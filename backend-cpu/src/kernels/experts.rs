//! Matmuls whose rows choose their weights.
//!
//! A task is a *strip* of one expert's columns and a band of the pairs that chose it, whose
//! inputs it first copies together. If a row's slots are summed, a task takes one row's pairs in turn.

use std::ops::Range;
use std::slice;
use std::sync::Arc;

use bytemuck::cast_slice;
use whipcrack_core::graph::{Counts, Element};
use whipcrack_core::packing::UNIT;
use whipcrack_core::plan::{self, Fan, Routing};

use super::matmul::strip_width;
use super::{Context, Kernel, Workspace, accumulators};
use crate::memory::{Scratch, View};
use crate::pool::Pool;
use crate::program::{Inputs, Program, Run};
use crate::q8::{self, BAND, Unit};
use crate::simd::{Floats, LANES, Simd};
use crate::weights::Weights;

pub struct Experts<S> {
    simd: S,
    threads: usize,
    input: View,
    routing: Routing,
    /// Gives a row's experts.
    choice: Program,
    /// The columns of one slot's result.
    columns: usize,
    operands: Vec<Stack>,
    stores: Program,
}

/// An operand's weights.
struct Stack {
    weights: Arc<Weights>,
    /// The row of the first expert's first column.
    first: usize,
}

/// A row and one of its slots, with the expert that it chose.
#[derive(Clone, Copy)]
struct Pair {
    row: usize,
    slot: usize,
    expert: usize,
}

impl<S: Simd> Experts<S> {
    pub fn new(context: &Context<S>, matmul: &plan::Matmul, routing: &Routing) -> Self {
        let (views, segment) = (&context.views, &matmul.segments[0]);
        let stack = |operand: &plan::Operand| Stack {
            weights: context.weights[&operand.weights].clone(),
            first: operand.row_at(0),
        };
        let results = accumulators(segment.operands.len());
        Self {
            simd: context.simd,
            threads: context.threads,
            input: views[&matmul.input].clone(),
            routing: routing.clone(),
            choice: Program::compile(views, Inputs::NONE, slice::from_ref(&routing.expert), &[]),
            columns: routing.columns(segment),
            operands: segment.operands.iter().map(stack).collect(),
            stores: Program::compile(views, Inputs::Varying(&results), &[], &segment.stores),
        }
    }

    /// The pairs whose experts this step has, in order.
    fn pairs(&self, scratch: &mut Scratch, counts: Counts, rows: usize) -> Vec<Pair> {
        let mut pairs = Vec::new();
        for row in 0..rows {
            let run = Run { counts, row, col: 0, len: self.routing.slots };
            let ids: &[u32] = self.choice.run(self.simd, scratch, run, |_, _| {}).output(0);
            let pair = |(slot, &id): (usize, &u32)| Pair { row, slot, expert: id as usize };
            pairs.extend(ids.iter().enumerate().map(pair));
        }
        pairs.retain(|pair| pair.expert < self.routing.experts);
        pairs
    }

    /// Copies the pairs' inputs together, as a band of units or as rows of floats.
    fn gather<'s>(&self, scratch: &'s mut Scratch, counts: Counts, pairs: &[Pair]) -> &'s [u32] {
        let (input, parts) = (&self.input, self.routing.inputs());
        let width = input.width / parts;
        if input.element != Element::Q8 {
            let rows: &mut [u32] = scratch.take(pairs.len() * width);
            for (pair, to) in pairs.iter().zip(rows.chunks_mut(width)) {
                let start = pair.row * input.width + pair.slot % parts * width;
                to.copy_from_slice(input.region.get(start, width).expect("it fits"));
            }
            return rows;
        }
        let units = width / UNIT;
        let band: &mut [Unit] = scratch.take(pairs.len() * units);
        for (n, pair) in pairs.iter().enumerate() {
            let (rows, first) = q8::band(input, counts, pair.row);
            let first = first + pair.slot % parts * units * rows.len() + pair.row - rows.start;
            for unit in 0..units {
                let found = input.region.get(first + unit * rows.len(), 1);
                band[unit * pairs.len() + n] = found.expect("it fits")[0];
            }
        }
        cast_slice(band)
    }

    /// Adds one expert's products to `sums`, which has a run of columns for each pair and operand.
    fn multiply(
        &self,
        hooks: &mut Scratch,
        gathered: &mut Scratch,
        counts: Counts,
        pairs: &[Pair],
        cols: &Range<usize>,
        sums: &mut [f32],
    ) {
        let x = self.gather(gathered, counts, pairs);
        let column: &mut [Floats] = &mut [[0.0; LANES]; BAND][..pairs.len()];
        for (operand, Stack { weights, first }) in self.operands.iter().enumerate() {
            let start = first + pairs[0].expert * self.routing.stride + cols.start;
            let end = start + cols.len();
            for tile in start / LANES..end.div_ceil(LANES) {
                match self.input.element {
                    Element::Q8 => weights.dot_codes(self.simd, hooks, tile, cast_slice(x), column),
                    _ => weights.dot_floats(self.simd, hooks, tile, cast_slice(x), column),
                }
                for (n, lanes) in column.iter().enumerate() {
                    let sums = &mut sums[(n * self.operands.len() + operand) * cols.len()..];
                    for row in start.max(tile * LANES)..end.min((tile + 1) * LANES) {
                        sums[row - start] += lanes[row % LANES];
                    }
                }
            }
        }
    }

    fn task(&self, work: &mut Workspace, counts: Counts, pairs: &[Pair], cols: Range<usize>) {
        let Workspace { hooks, skeleton, gathered } = work;
        let results = if self.routing.fan == Fan::In { &pairs[..1] } else { pairs };
        let sums: &mut [f32] = skeleton.take(results.len() * self.operands.len() * cols.len());
        sums.fill(0.0);
        for band in pairs.chunks(results.len()) {
            self.multiply(hooks, gathered, counts, band, &cols, sums);
        }
        for (pair, sums) in results.iter().zip(sums.chunks(self.operands.len() * cols.len())) {
            let col = pair.slot * self.columns + cols.start;
            let run = Run { counts, row: pair.row, col, len: cols.len() };
            self.stores.run(self.simd, hooks, run, |operand, out| {
                let sums = cast_slice(&sums[operand * run.len..][..run.len]);
                out.as_flattened_mut()[..run.len].copy_from_slice(sums);
            });
        }
    }
}

impl<S: Simd> Kernel for Experts<S> {
    fn run(&self, pool: &mut Pool<Workspace>, counts: Counts, rows: usize) {
        let mut pairs = self.pairs(&mut pool.local.hooks, counts, rows);
        let bands: Vec<&[Pair]> = if self.routing.fan == Fan::In {
            pairs.chunks(self.routing.slots).collect()
        } else {
            pairs.sort_by_key(|pair| pair.expert);
            pairs.chunk_by(|a, b| a.expert == b.expert).flat_map(|all| all.chunks(BAND)).collect()
        };
        if bands.is_empty() {
            return;
        }
        let width = strip_width(self.columns * bands.len(), self.threads);
        let strips = self.columns.div_ceil(width);
        pool.run(bands.len() * strips, |work, task| {
            let col = task % strips * width;
            self.task(work, counts, bands[task / strips], col..self.columns.min(col + width));
        });
    }
}
