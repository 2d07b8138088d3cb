//! The geometry of attention: its heads, and for a decode step its splits (flash-decoding).
//!
//! A row's splits are dealt in turn to its *strands*. One workgroup sums a strand's splits in order, and
//! the last to finish merges the strands. That merge leaves the device idle, so strands are few.

use whipcrack_core::graph::{Element, HEAD_STEP, PAGE};
use whipcrack_core::packing::UNIT;
use whipcrack_core::plan::Attention;

use crate::{Grid, Lowering, SumOrder, Workspace, largest_divisor};

/// The most dimensions of a head whose output one workgroup or subgroup has registers for.
pub const MAX_SLICE: usize = 128;
/// The most query heads that share a workgroup's keys and values.
const MAX_QUERIES: usize = 8;
/// The fewest and the most strands of a deep row, for each slice of each set of queries.
const MIN_STRANDS: usize = 8;
const MAX_STRANDS: usize = 64;
/// The workgroups to launch for each processor, by schedule number.
const WORKGROUPS_PER_PROCESSOR: [usize; 4] = [4, 2, 8, 1];

/// The shape of an attention step.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Heads {
    /// Dimensions in a head.
    pub size: usize,
    /// Heads of keys and values.
    pub kv_heads: usize,
    /// Query heads for each KV head.
    pub group: usize,
    /// Pages in a row of the page table.
    pub pages: usize,
    /// The most positions that a row attends to.
    pub window: Option<usize>,
    /// What multiplies a score to make it an exponent of two.
    pub log2_scale: f32,
    /// The soft cap of such an exponent; zero if there is none.
    pub log2_cap: f32,
    /// Whether each row has a first position of its own.
    pub has_starts: bool,
    /// Whether each query head has a sink.
    pub has_sinks: bool,
    /// How the cache holds keys.
    pub keys: Element,
    /// How it holds values.
    pub values: Element,
}

impl Heads {
    /// The columns of the queries, and of the output.
    pub fn width(&self) -> usize {
        self.size * self.kv_heads * self.group
    }

    /// The most positions that any row can attend to.
    pub fn max_depth(&self) -> usize {
        self.window.unwrap_or(usize::MAX).min(self.pages * PAGE)
    }

    /// The largest equal slices of a head that have at most `max` dimensions.
    pub fn slice_within(&self, max: usize) -> usize {
        largest_divisor(self.size, HEAD_STEP, max.min(MAX_SLICE))
    }

    /// The largest equal slices of a head that cut no unit, which an epilogue may quantize.
    pub fn slice(&self) -> usize {
        let step = if self.size.is_multiple_of(UNIT) { UNIT } else { HEAD_STEP };
        largest_divisor(self.size, step, MAX_SLICE)
    }

    /// The constants that every attention skeleton declares. A window of zero means none.
    pub fn constants(&self) -> [(&'static str, usize); 12] {
        let cell = self.kv_heads * self.size;
        [
            ("PAGE", PAGE),
            ("TABLE", self.pages),
            ("HEAD", self.size),
            ("KV_HEADS", self.kv_heads),
            ("GROUP", self.group),
            ("WINDOW", self.window.unwrap_or(0)),
            ("HAS_STARTS", self.has_starts.into()),
            ("HAS_SINKS", self.has_sinks.into()),
            ("KEY_BITS", self.keys.bits()),
            ("VALUE_BITS", self.values.bits()),
            ("KEY_CELL_BYTES", self.keys.size_of(cell)),
            ("VALUE_CELL_BYTES", self.values.size_of(cell)),
        ]
    }
}

/// What a backend's kernel for decode attention does with one split.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SplitKernel {
    /// The positions in a split. Splits lie on multiples of it, so that a row's result does not
    /// depend on how many workgroups share them.
    pub positions: usize,
    /// The strands to aim at, for all of a row's heads together. They fix the order of its sums, and so
    /// must depend on neither the processors nor the batch. With none, each split is a strand.
    pub row_strands: Option<usize>,
    /// The order in which it sums a split's weighted values, a term for each position. A kernel
    /// whose partial sums keep their own running maximum rescales them as it adds.
    pub order: SumOrder,
    /// The threads that share the dimensions of one partial sum.
    pub threads_per_partial: usize,
    /// The most query heads that a workgroup has room for.
    pub max_queries: usize,
    /// Whether its time grows with its query heads, as it does without tensor cores. Each then
    /// gets workgroups of its own, in rows of so few splits that every workgroup finds a processor.
    pub pays_per_query: bool,
}

impl SplitKernel {
    /// The threads in a workgroup.
    pub fn threads(&self) -> usize {
        self.order.partials * self.threads_per_partial
    }
}

/// How decode attention is divided among workgroups.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SplitAttention {
    /// The dimensions of the output that a workgroup computes.
    pub slice: usize,
    /// The query heads that it computes them for, all of one KV head.
    pub queries: usize,
    /// The positions in a split.
    pub positions: usize,
    /// The most strands that a row can have.
    pub strands: usize,
    /// The most splits of a row whose `queries` each get workgroups of their own.
    pub spread_splits: usize,
    /// A strand's partial result: for each query a slice of sums, then its maximum and total weight.
    pub record_bytes: usize,
    /// The workgroups along its first axis take the strands in turn; its third counts the slices of
    /// the sets of queries.
    pub grid: Grid,
    /// For a record of every strand.
    pub workspace: Workspace,
}

impl SplitAttention {
    /// The constants that a skeleton for splits declares.
    pub fn constants(&self) -> [(&'static str, usize); 5] {
        [
            ("QUERIES", self.queries),
            ("SLICE", self.slice),
            ("SPLIT", self.positions),
            ("STRANDS", self.strands),
            ("STRAND_STRIDE", self.grid.x),
        ]
    }
}

impl Lowering<'_> {
    /// The shape of an attention step.
    pub fn heads(&self, attention: &Attention) -> Heads {
        let (plan, size) = (self.plan, attention.head_size);
        Heads {
            size,
            kv_heads: plan[attention.keys].width / size,
            group: plan[attention.queries].width / plan[attention.keys].width,
            pages: plan[attention.pages].width,
            window: attention.window,
            log2_scale: attention.scale * std::f32::consts::LOG2_E,
            log2_cap: attention.cap.unwrap_or(0.0) * std::f32::consts::LOG2_E,
            has_starts: attention.start.is_some(),
            has_sinks: attention.sink.is_some(),
            keys: plan[attention.keys].element,
            values: plan[attention.values].element,
        }
    }

    /// The geometry of decode attention.
    pub fn split_attention(&self, heads: &Heads, kernel: &SplitKernel) -> SplitAttention {
        let (slice, positions, rows) = (heads.slice(), kernel.positions, self.capacity());
        let all = (heads.pages * PAGE).div_ceil(positions);
        // A window need not start where a split does.
        let splits = heads.window.map_or(all, |len| all.min((len - 1).div_ceil(positions) + 1));
        let sets = heads.kv_heads * heads.group.div_ceil(MAX_QUERIES) * (heads.size / slice);
        let most = kernel.row_strands.map(|all| (all / sets).clamp(MIN_STRANDS, MAX_STRANDS));
        let strands = splits.min(most.unwrap_or(splits));

        let slices = heads.width() / slice;
        // The most splits for which each query can have a processor of its own.
        let shallow = usize::from(kernel.pays_per_query) * self.device.processors / rows / slices;
        let max_queries = if splits <= shallow { 1 } else { kernel.max_queries.min(MAX_QUERIES) };
        let queries = largest_divisor(heads.group, 1, max_queries);
        let tasks = slices / queries;

        // One launch serves every depth, so its size follows the device and not the context.
        let workgroups = self.step.choose(&WORKGROUPS_PER_PROCESSOR) * self.device.processors;
        let spread_splits = if queries > 1 { shallow.min(strands) } else { 0 };
        let turns = strands.div_ceil((workgroups / tasks / rows).max(1));
        let per_task = strands.div_ceil(turns).max(spread_splits * queries);
        // The maximum and the weight are padded to a vector of four.
        let record_bytes = queries * (slice + 4) * size_of::<f32>();
        SplitAttention {
            slice,
            queries,
            positions,
            strands,
            spread_splits,
            record_bytes,
            grid: Grid { z: tasks, ..Grid::by_rows(per_task, 1) },
            workspace: Workspace {
                bytes_per_row: tasks * strands * record_bytes,
                counters_per_row: tasks,
            },
        }
    }
}
