//! Attention over a paged cache, with an online softmax.
//!
//! A task takes one KV head, and widens its keys and values once, a block of positions at a time,
//! for all the queries that share them: those of a few prompt rows, or those of one generated row,
//! whose positions are then split over several tasks. A second pass joins each row's splits and
//! runs the epilogue. Blocks lie on absolute positions, and a row's splits depend only on
//! its own position.

use std::ops::Range;
use std::sync::Arc;

use bytemuck::cast_slice;
use whipcrack_core::graph::{Counts, Element, PAGE};
use whipcrack_core::plan::{self, Plan, Role};

use super::{Context, Kernel, Workspace, accumulators};
use crate::cache;
use crate::memory::{Region, Scratch, View};
use crate::pool::Pool;
use crate::program::{Inputs, Program, Run};
use crate::simd::math::{exp, larger, tanh};
use crate::simd::{Floats, LANES, Simd, U16s, fold, lanes};

/// Positions that are widened together. It divides a page.
const BLOCK: usize = 32;

/// The fewest positions in a split.
const MIN_SPLIT: usize = 2 * PAGE;

/// The rows in a task, and the most splits of a row.
fn task_shape(role: Role) -> (usize, usize) {
    match role {
        Role::Prompt => (8, 1),
        Role::Decode => (1, 8),
    }
}

/// The vectors of a *partial*, one query's state in one split: the weighted sum of the values, the
/// sums of the weights, and in every lane the largest score, which the weights are relative to.
fn partial_len(head_size: usize) -> usize {
    head_size / LANES + 2
}

/// The memory that a plan's attention steps need between their two passes.
pub fn partial_bytes(plan: &Plan) -> usize {
    let vectors = |step: &plan::Step| {
        let plan::Kernel::Attention(attention) = &step.kernel else { return 0 };
        let heads = plan[attention.queries].width / attention.head_size;
        step.rows.len(plan.capacity)
            * heads
            * task_shape(step.role).1
            * partial_len(attention.head_size)
    };
    plan.steps.iter().map(vectors).max().unwrap_or(0) * size_of::<Floats>()
}

pub struct Attention<S> {
    simd: S,
    queries: View,
    keys: View,
    values: View,
    pages: View,
    partials: Arc<Region>,
    /// Gives a row's sequence, position and start.
    place: Program,
    /// Gives a head's sink.
    sink: Option<Program>,
    stores: Program,
    heads: usize,
    kv_heads: usize,
    /// Vectors in a head.
    size: usize,
    scale: f32,
    cap: Option<f32>,
    window: usize,
    task_rows: usize,
    splits: usize,
}

#[derive(Clone, Copy)]
struct Row {
    index: usize,
    sequence: usize,
    /// The positions that it sees.
    start: usize,
    end: usize,
    /// The positions in each of its splits, the first of which starts with the block of `start`.
    per_split: usize,
}

impl Row {
    fn splits(&self) -> usize {
        (self.end - self.start / BLOCK * BLOCK).div_ceil(self.per_split)
    }

    /// The positions that it sees in a split.
    fn split(&self, n: usize) -> Range<usize> {
        let first = self.start / BLOCK * BLOCK + n * self.per_split;
        self.start.max(first)..self.end.min(first + self.per_split)
    }
}

impl<S: Simd> Attention<S> {
    pub fn new(context: &Context<S>, a: &plan::Attention, role: Role) -> Self {
        let (views, output) = (&context.views, accumulators(1));
        let [queries, keys, values, pages] =
            [a.queries, a.keys, a.values, a.pages].map(|id| views[&id].clone());
        let (task_rows, splits) = task_shape(role);
        Self {
            simd: context.simd,
            partials: context.partials.clone(),
            place: Program::compile(
                views,
                Inputs::NONE,
                &[a.sequence.clone(), a.position.clone(), a.start.clone().unwrap_or(0_u32.into())],
                &[],
            ),
            sink: a.sink.clone().map(|sink| Program::compile(views, Inputs::NONE, &[sink], &[])),
            stores: Program::compile(views, Inputs::Varying(&output), &[], &a.stores),
            heads: queries.width / a.head_size,
            kv_heads: keys.width / a.head_size,
            size: a.head_size / LANES,
            scale: a.scale,
            cap: a.cap,
            window: a.window.unwrap_or(usize::MAX),
            queries,
            keys,
            values,
            pages,
            task_rows,
            splits,
        }
    }

    fn row(&self, scratch: &mut Scratch, counts: Counts, index: usize) -> Row {
        let [sequence, position, start] = self.place.of_row(self.simd, scratch, counts, index);
        let end = position.min(self.pages.width * PAGE - 1) + 1;
        let start = start.clamp(end.saturating_sub(self.window), end - 1);
        let covered = end - start / BLOCK * BLOCK;
        let per_split = covered.div_ceil(self.splits).next_multiple_of(BLOCK).max(MIN_SPLIT);
        Row { index, sequence, start, end, per_split }
    }

    /// Where a partial lies, in vectors.
    fn partial_at(&self, row: &Row, head: usize, split: usize) -> usize {
        ((row.index * self.heads + head) * self.splits + split) * partial_len(self.size * LANES)
    }

    /// Writes the partials of some rows of one sequence, for one KV head's queries and one split.
    #[inline(always)]
    fn attend(&self, scratch: &mut Scratch, rows: &[Row], kv_head: usize, split: usize) {
        let (size, group, len) =
            (self.size, self.heads / self.kv_heads, partial_len(self.size * LANES));
        let (blocks, partials) = scratch
            .take(2 * BLOCK * size + rows.len() * group * len)
            .split_at_mut(2 * BLOCK * size);
        let (keys, values) = blocks.split_at_mut(BLOCK * size);
        let queries =
            || rows.iter().flat_map(|row| (0..group).map(move |n| (row, kv_head * group + n)));
        partials.fill([0.0; LANES]);
        partials.chunks_mut(len).for_each(|partial| partial[len - 1] = [f32::MIN; LANES]);

        let seen = || rows.iter().map(|row| row.split(split));
        let all = seen().map(|seen| seen.start).fold(usize::MAX, usize::min)
            ..seen().map(|seen| seen.end).fold(0, usize::max);
        for first in (all.start / BLOCK * BLOCK..all.end).step_by(BLOCK) {
            let in_block = |seen: Range<usize>| {
                seen.start.saturating_sub(first)..seen.end.saturating_sub(first).min(BLOCK)
            };
            let page =
                self.pages.region.get::<u32>(rows[0].sequence * self.pages.width + first / PAGE, 1);
            let cell = page.map_or(0, |page| page[0] as usize) * PAGE + first % PAGE;
            let Range { start, end } = in_block(all.clone());
            self.widen(&self.keys, cell + start..cell + end, kv_head, &mut keys[start * size..]);
            self.widen(
                &self.values,
                cell + start..cell + end,
                kv_head,
                &mut values[start * size..],
            );
            for ((row, head), partial) in queries().zip(partials.chunks_mut(len)) {
                let seen = in_block(row.split(split));
                if !seen.is_empty() {
                    let query =
                        self.queries.region.get((row.index * self.heads + head) * size, size);
                    self.absorb(query.expect("it fits"), keys, values, seen, partial);
                }
            }
        }
        for ((row, head), partial) in queries().zip(partials.chunks(len)) {
            self.partials.put(self.partial_at(row, head, split), partial);
        }
    }

    /// Converts one head of some cells. Cells that a wrong page table names read as zeros.
    #[inline(always)]
    fn widen(&self, cache: &View, cells: Range<usize>, kv_head: usize, out: &mut [Floats]) {
        for (cell, out) in cells.zip(out.chunks_mut(self.size)) {
            let found = match cache.element {
                Element::Blocks(_) => {
                    cache::decode(self.simd, cache, cell, kv_head * self.size * LANES, out)
                }
                _ => self.widen_f16(cache, (cell * self.kv_heads + kv_head) * self.size, out),
            };
            if found.is_none() {
                out.fill([0.0; LANES]);
            }
        }
    }

    #[inline(always)]
    fn widen_f16(&self, cache: &View, at: usize, out: &mut [Floats]) -> Option<()> {
        let bits: &[U16s] = cache.region.get(at, self.size)?;
        // The next block usually lies right after this one.
        let next = bits.as_ptr().wrapping_add(BLOCK * self.kv_heads * self.size);
        self.simd.prefetch(next.cast(), size_of_val(bits));
        for (out, &bits) in out.iter_mut().zip(bits) {
            *out = self.simd.widen(bits);
        }
        Some(())
    }

    /// Adds some positions of a block to a query's partial. The rest of the block may hold
    /// anything: their scores are replaced, and their values never read.
    #[inline(always)]
    fn absorb(
        &self,
        query: &[Floats],
        keys: &[Floats],
        values: &[Floats],
        seen: Range<usize>,
        partial: &mut [Floats],
    ) {
        let (simd, size) = (self.simd, query.len());
        let [sums @ .., total, peak] = partial else {
            unreachable!("a partial ends with its total and its peak")
        };
        let mut weights = [[0.0; LANES]; BLOCK / LANES];
        let weights = &mut weights[..seen.end.div_ceil(LANES)];
        for (n, scores) in weights.iter_mut().enumerate() {
            let keys: [&[Floats]; LANES] = lanes(|i| &keys[(n * LANES + i) * size..][..size]);
            let mut dots = [[0.0; LANES]; LANES];
            for (d, &query) in query.iter().enumerate() {
                for i in 0..LANES {
                    dots[i] = simd.mul_add(query, keys[i][d], dots[i]);
                }
            }
            *scores = simd.mul(simd.sum_each(dots), [self.scale; LANES]);
        }
        if let Some(cap) = self.cap {
            weights.as_flattened_mut().iter_mut().for_each(|x| *x = cap * tanh(*x / cap));
        }
        weights.as_flattened_mut()[..seen.start].fill(f32::NEG_INFINITY);
        weights.as_flattened_mut()[seen.end..].fill(f32::NEG_INFINITY);
        let peaks = weights.iter().fold(*peak, |peaks, x| lanes(|i| larger(peaks[i], x[i])));
        let highest = fold(peaks, larger);
        if highest > peak[0] {
            let decay = [exp(peak[0] - highest); LANES];
            for sum in sums.iter_mut().chain([&mut *total]) {
                *sum = simd.mul(*sum, decay);
            }
            *peak = [highest; LANES];
        }
        for weight in weights.as_flattened_mut() {
            *weight = exp(*weight - highest);
        }
        for &weights in &*weights {
            *total = simd.add(*total, weights);
        }
        let (values, weights) = (&values[seen.start * size..], &weights.as_flattened()[seen]);
        let done = add_weighted::<8>(simd, weights, values, sums, 0);
        add_weighted::<2>(simd, weights, values, sums, done);
    }

    /// Joins the splits of each of a row's heads, and runs the epilogue.
    #[inline(always)]
    fn finish(&self, work: &mut Workspace, counts: Counts, row: &Row) {
        let (simd, size, len) = (self.simd, self.size, partial_len(self.size * LANES));
        let output: &mut [Floats] = work.skeleton.take(self.heads * size);
        output.fill([0.0; LANES]);
        for (head, output) in output.chunks_mut(size).enumerate() {
            let partials =
                self.partials.get::<Floats>(self.partial_at(row, head, 0), row.splits() * len);
            let partials = partials.expect("they fit").chunks(len);
            let highest =
                partials.clone().map(|partial| partial[len - 1][0]).fold(f32::MIN, larger);
            let weight = |partial: &[Floats]| exp(partial[len - 1][0] - highest);
            let mut total: f32 =
                partials.clone().map(|p| weight(p) * fold(p[size], |a, b| a + b)).sum();
            if let Some(sink) = &self.sink {
                let run = Run { counts, row: row.index, col: head, len: 1 };
                let sink: &[f32] = sink.run(simd, &mut work.hooks, run, |_, _| {}).output(0);
                total += (sink[0] - highest).exp();
            }
            for partial in partials {
                let share = [weight(partial) / total; LANES];
                for (output, &sum) in output.iter_mut().zip(partial) {
                    *output = simd.mul_add(sum, share, *output);
                }
            }
        }
        for run in Run::over(counts, row.index, 0..self.queries.width) {
            self.stores.run(simd, &mut work.hooks, run, |_, out| {
                out.copy_from_slice(cast_slice(&output[run.col / LANES..][..out.len()]));
            });
        }
    }
}

/// Adds weighted values to `sums` from vector `at` on, `N` vectors at a time while so many are
/// left, and returns where it stopped.
#[inline(always)]
fn add_weighted<const N: usize>(
    simd: impl Simd,
    weights: &[f32],
    values: &[Floats],
    sums: &mut [Floats],
    mut at: usize,
) -> usize {
    let size = sums.len();
    while let Some(part) = sums[at..].first_chunk_mut::<N>() {
        let mut held = *part;
        for (position, &weight) in weights.iter().enumerate() {
            let value = &values[position * size + at..][..N];
            for n in 0..N {
                held[n] = simd.mul_add(value[n], [weight; LANES], held[n]);
            }
        }
        (*part, at) = (held, at + N);
    }
    at
}

impl<S: Simd> Kernel for Attention<S> {
    fn run(&self, pool: &mut Pool<Workspace>, counts: Counts, rows: usize) {
        let rows: Vec<Row> =
            (0..rows).map(|row| self.row(&mut pool.local.hooks, counts, row)).collect();
        let sequences = rows.chunk_by(|a, b| a.sequence == b.sequence);
        let groups = sequences.flat_map(|rows| rows.chunks(self.task_rows));
        let splits: Vec<_> =
            groups.flat_map(|rows| (0..rows[0].splits()).map(move |n| (rows, n))).collect();
        pool.run(self.kv_heads * splits.len(), |work, task| {
            let (rows, split) = splits[task / self.kv_heads];
            self.simd.enter(
                #[inline(always)]
                || self.attend(&mut work.skeleton, rows, task % self.kv_heads, split),
            );
        });
        pool.run(rows.len(), |work, row| {
            self.simd.enter(
                #[inline(always)]
                || self.finish(work, counts, &rows[row]),
            );
        });
    }
}
