//! Matmuls with packed weights.
//!
//! A task is a *strip* of a segment's columns and a band of rows. It multiplies the band by each
//! tile that holds a row of weights for the strip, then hands the sums to the epilogue row by row.
//! Which tiles and lanes those are is worked out at load, so operands may name any rows.

use std::ops::Range;
use std::sync::Arc;

use bytemuck::cast_slice;
use whipcrack_core::expr::BufferId;
use whipcrack_core::graph::{Counts, Element};
use whipcrack_core::packing::UNIT;
use whipcrack_core::plan;

use super::rows::RowLoop;
use super::{Context, Kernel, Workspace, accumulators};
use crate::memory::View;
use crate::pool::Pool;
use crate::program::{Inputs, Program, Run};
use crate::q8::{self, BAND};
use crate::simd::{LANES, Simd};
use crate::weights::Weights;

/// The most columns in a strip, which keeps its sums in the cache.
const WIDEST: usize = 128;

/// Strips for each thread, where there are columns enough, so that threads finish together.
const STRIPS: usize = 8;

/// The columns in a strip, if the threads share so many in all.
pub fn strip_width(columns: usize, threads: usize) -> usize {
    columns.div_ceil(threads * STRIPS).next_multiple_of(UNIT).min(WIDEST)
}

/// Whether a matmul was planned for this backend's capabilities.
pub fn is_native(plan: &plan::Plan, matmul: &plan::Matmul) -> bool {
    let suits = |operand: &plan::Operand| {
        let quantized = plan[operand.weights].packing().format.quantized().is_some();
        plan[matmul.input].element == if quantized { Element::Q8 } else { Element::F32 }
    };
    matmul.prologue.is_none() && matmul.operands().all(suits)
}

pub struct Matmul<S> {
    simd: S,
    input: View,
    segments: Vec<Segment>,
    strips: Vec<Strip>,
}

struct Segment {
    /// For each operand.
    weights: Vec<Arc<Weights>>,
    stores: Program,
}

struct Strip {
    segment: usize,
    cols: Range<usize>,
    /// An operand, and a tile of its weights.
    tiles: Vec<(usize, usize)>,
    /// For each operand and then each column, its lane among those of all the tiles; none if
    /// that is simply one lane after another.
    lanes: Option<Vec<u16>>,
}

impl<S: Simd> Matmul<S> {
    pub fn new(context: &Context<S>, matmul: &plan::Matmul) -> Self {
        let input = context.views[&matmul.input].clone();
        let total: usize = matmul.segments.iter().map(|segment| segment.width).sum();
        let width = strip_width(total, context.threads);
        let (mut segments, mut strips) = (Vec::new(), Vec::new());
        for (index, segment) in matmul.segments.iter().enumerate() {
            let results = accumulators(segment.operands.len());
            segments.push(Segment {
                weights: segment
                    .operands
                    .iter()
                    .map(|o| context.weights[&o.weights].clone())
                    .collect(),
                stores: Program::compile(
                    &context.views,
                    Inputs::Varying(&results),
                    &[],
                    &segment.stores,
                ),
            });
            let strip = |col: usize| {
                Strip::new(index, &segment.operands, col..segment.width.min(col + width))
            };
            strips.extend((0..segment.width).step_by(width).map(strip));
        }
        Self { simd: context.simd, input, segments, strips }
    }

    fn multiply(
        &self,
        work: &mut Workspace,
        counts: Counts,
        strip: &Strip,
        band: usize,
        rows: usize,
    ) {
        let Self { simd, input, .. } = self;
        let (Segment { weights, stores }, width) = (&self.segments[strip.segment], input.width);
        let (band, first_unit) = q8::band(input, counts, band * BAND);
        // Each row's sums lie side by side, tile after tile.
        let stride = strip.tiles.len();
        let (sums, column) =
            work.skeleton.take((stride + 1) * band.len()).split_at_mut(stride * band.len());
        for (n, &(operand, tile)) in strip.tiles.iter().enumerate() {
            if input.element == Element::Q8 {
                let x = input.region.get(first_unit, band.len() * width / UNIT).expect("it fits");
                weights[operand].dot_codes(*simd, &mut work.hooks, tile, x, column);
            } else {
                let x = input.region.get(band.start * width, band.len() * width).expect("it fits");
                weights[operand].dot_floats(*simd, &mut work.hooks, tile, x, column);
            }
            column.iter().enumerate().for_each(|(row, &sum)| sums[row * stride + n] = sum);
        }
        for (row, sums) in (band.start..rows).zip(sums.chunks(stride)) {
            let run = Run { counts, row, col: strip.cols.start, len: strip.cols.len() };
            stores.run(*simd, &mut work.hooks, run, |operand, out| {
                let (out, sums) = (&mut out.as_flattened_mut()[..run.len], cast_slice(sums));
                match &strip.lanes {
                    None => out.copy_from_slice(&sums[operand * run.len..][..run.len]),
                    Some(lanes) => {
                        let lanes = out.iter_mut().zip(&lanes[operand * run.len..]);
                        lanes.for_each(|(out, &lane)| *out = sums[usize::from(lane)]);
                    }
                }
            });
        }
    }
}

impl<S: Simd> Kernel for Matmul<S> {
    fn run(&self, pool: &mut Pool<Workspace>, counts: Counts, rows: usize) {
        let bands = rows.div_ceil(BAND);
        pool.run(self.strips.len() * bands, |work, task| {
            self.multiply(work, counts, &self.strips[task / bands], task % bands, rows);
        });
    }
}

impl Strip {
    fn new(segment: usize, operands: &[plan::Operand], cols: Range<usize>) -> Self {
        // Operands that read the same weights share their tiles, under the first of them.
        let owner =
            |of: &plan::Operand| operands.iter().take_while(|o| o.weights != of.weights).count();
        let mut rows = Vec::new();
        for operand in operands {
            rows.extend(cols.clone().map(|col| (owner(operand), operand.row_at(col))));
        }
        let mut tiles: Vec<_> = rows.iter().map(|&(owner, row)| (owner, row / LANES)).collect();
        tiles.sort_unstable();
        tiles.dedup();
        let lane = |&(owner, row): &(usize, usize)| {
            (tiles.partition_point(|&tile| tile < (owner, row / LANES)) * LANES + row % LANES)
                as u16
        };
        let lanes: Vec<u16> = rows.iter().map(lane).collect();
        let in_order = lanes.iter().copied().eq(0..lanes.len() as u16);
        Self { segment, cols, tiles, lanes: (!in_order).then_some(lanes) }
    }
}

/// A row loop that computes a matmul's weights, which are then interleaved for it.
pub struct ComputedWeights<S> {
    simd: S,
    stores: RowLoop<S>,
    weights: Arc<Weights>,
    tiles: usize,
}

impl<S: Simd> ComputedWeights<S> {
    pub fn new(context: &Context<S>, rows: &plan::RowLoop, weights: BufferId) -> Self {
        Self {
            simd: context.simd,
            stores: RowLoop::new(context, rows),
            weights: context.weights[&weights].clone(),
            tiles: context.plan[weights].rows.factor() / LANES,
        }
    }
}

impl<S: Simd> Kernel for ComputedWeights<S> {
    fn run(&self, pool: &mut Pool<Workspace>, counts: Counts, rows: usize) {
        self.stores.run(pool, counts, rows);
        pool.run(self.tiles, |work, tile| {
            self.weights.interleave(self.simd, &mut work.skeleton, tile)
        });
    }
}
