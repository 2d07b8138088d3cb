//! The geometry of a decode step's matmuls, which are bound by reading the weights.
//!
//! A workgroup computes a few columns of one segment. Thread `t` takes column `t % columns` and
//! partial sum `t / columns`, so neighbouring threads read neighbouring rows of a tile of weights.

use whipcrack_core::graph::Element;
use whipcrack_core::packing::UNIT;
use whipcrack_core::plan::Matmul;

use crate::{
    Fold, Grid, Grouping, Lowering, MatvecReduction, SumOrder, THREADS, results_per_row,
    segment_workgroups,
};

/// The most rows that share one reading of the weights. Each takes a register for each operand.
pub const MAX_MATVEC_ROWS: usize = 8;
/// The workgroups that a processor needs to hide the latency of memory.
const WORKGROUPS_PER_PROCESSOR: usize = 3;
/// More columns share each load of the activations, but leave fewer workgroups.
const PREFERRED_COLUMNS: [usize; 2] = [32, 16];
/// The rows in a tile of packed weights. With fewer columns, loads would not coalesce.
const MIN_COLUMNS: usize = 8;
/// The units that each of [`THREADS`] threads must have before twice as many threads pay.
const LONG_LOOP: usize = 4;
/// With a shorter loop, and so many workgroups for each processor, half as many threads pay: fewer
/// partial sums then meet in shared memory.
const NARROW_FROM: f32 = 8.0;

/// How a matvec is divided among workgroups and threads.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Matvec {
    /// The order of each dot product. Its n-th term is the n-th [`UNIT`] of weights times that of
    /// the activations. For quantized weights, the sum within a unit is of integers, and exact.
    pub order: SumOrder,
    /// The terms in a dot product.
    pub units: usize,
    /// The columns that a workgroup computes.
    pub columns: usize,
    /// The rows that it computes them for. Routed rows share no weights, so of those it takes one.
    pub rows: usize,
    /// The results that each of the step's rows has, each with workgroups of its own.
    pub results: usize,
    /// The most matrices that a segment multiplies by: two for a gate and its value.
    pub operands: usize,
    /// Whether the activations are f32, and not int8.
    pub f32_input: bool,
    /// The workgroups that each segment takes.
    pub workgroups: Vec<usize>,
}

impl Lowering<'_> {
    /// The geometry of a matmul as a matvec.
    pub fn matvec(&self, matmul: &Matmul) -> Matvec {
        let (device, units) = (self.device, self.units(matmul));
        let columns = self.matvec_columns(matmul);
        let per_processor = unsplit_workgroups(matmul, columns) as f32 / device.processors as f32;
        let is_long = units * columns >= LONG_LOOP * THREADS;
        let is_shared = device.matvec_reduction == MatvecReduction::SharedVec4;
        let threads = match is_long {
            true if per_processor < device.wide_matvec_below => device.wide_threads(),
            false if is_shared && per_processor >= NARROW_FROM => THREADS / 2,
            _ => THREADS,
        };
        let partials = threads / columns;
        let (grouping, across_groups) = match device.matvec_reduction {
            MatvecReduction::SharedVec4 => (Grouping::Interleaved { groups: 4 }, Fold::Tree),
            MatvecReduction::Shuffle => {
                (Grouping::Adjacent { size: device.subgroup / columns }, Fold::Serial)
            }
        };

        // Every row's partial sums pass through shared memory. A quarter of that is for a prologue.
        let operands = matmul.segments.iter().map(|s| s.operands.len()).max().unwrap_or(1);
        let row_bytes = operands * partials * columns * size_of::<f32>();
        let rows_that_fit = 1 << (device.shared_bytes * 3 / 4 / row_bytes).ilog2();
        let sharing = if matmul.routing.is_some() { 1 } else { self.capacity() };
        Matvec {
            order: SumOrder { grouping, across_groups, ..SumOrder::serial(partials, 1) },
            units,
            columns,
            rows: sharing.min(MAX_MATVEC_ROWS).min(rows_that_fit),
            results: results_per_row(matmul),
            operands,
            f32_input: self.plan[matmul.input].element == Element::F32,
            workgroups: segment_workgroups(matmul, |_| columns),
        }
    }

    /// The most columns that still fill the device. An epilogue that quantizes needs a whole unit.
    fn matvec_columns(&self, matmul: &Matmul) -> usize {
        if self.quantizes(matmul) {
            return UNIT;
        }
        let fills_device = |&columns: &usize| {
            unsplit_workgroups(matmul, columns) >= WORKGROUPS_PER_PROCESSOR * self.device.processors
        };
        PREFERRED_COLUMNS.into_iter().find(fills_device).unwrap_or(MIN_COLUMNS)
    }
}

/// The workgroups that one row would take if no weights were split among buffers. The order of the
/// sums follows from this, so that each shard of a matrix sums as the whole would.
pub fn unsplit_workgroups(matmul: &Matmul, columns: usize) -> usize {
    let widths = matmul.segments.iter().map(|segment| segment.width + segment.other_columns);
    results_per_row(matmul) * widths.map(|width| width.div_ceil(columns)).sum::<usize>()
}

impl Matvec {
    /// One for each partial sum of each column.
    pub fn threads(&self) -> usize {
        self.order.partials * self.columns
    }

    /// The most units that go to one partial sum.
    pub fn units_per_partial(&self) -> usize {
        self.units.div_ceil(self.order.partials)
    }

    /// The units of each operand that a thread prefetches, to have about `in_flight` in all. A unit
    /// of float weights takes too many registers for more than one.
    pub fn prefetch_depth(&self, in_flight: usize) -> usize {
        let wanted = if self.f32_input { 1 } else { in_flight.div_ceil(self.operands) };
        wanted.min(self.units_per_partial())
    }

    /// The segments' workgroups lie one after another along the first axis.
    pub fn grid(&self) -> Grid {
        Grid {
            items_per_row: self.results,
            ..Grid::by_rows(self.workgroups.iter().sum(), self.rows)
        }
    }

    /// The workgroups that one of the step's rows takes.
    pub fn workgroups_per_row(&self) -> usize {
        self.results * self.workgroups.iter().sum::<usize>()
    }
}
