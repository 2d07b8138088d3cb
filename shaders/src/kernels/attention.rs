//! Attention: in splits for a decode step, and flash attention for prefill.

use whipcrack_core::expr::Scalar;
use whipcrack_core::graph::PAGE;
use whipcrack_core::plan::{Attention, Role};
use whipcrack_lowering::{Grid, Heads, MAX_SLICE, SplitKernel, SumOrder, THREADS};

use super::Job;
use crate::body::literal;
use crate::source::{Source, skeleton};
use crate::{Binding, Launch, Matrices, hooks};

/// Two workgroups of decode attention for each processor of the largest cards.
const ROW_STRANDS: usize = 256;
/// The most threads that share an item of its merge. One of them must then join their results.
const MAX_MERGERS: usize = 4;
/// On AMD's GCN, a wide workgroup of it leaves a lane registers for so many dimensions of queries.
const MAX_GCN_GROUP_WIDTH: usize = 1024;
/// The keys in a tile of flash attention. They fix the order of its sums.
const FLASH_KEYS: usize = 32;
/// The subgroups that a workgroup of flash attention may have, and how many if none of those fits.
const FLASH_SUBGROUPS: [usize; 4] = [8, 4, 2, 1];
const SPILLING_SUBGROUPS: usize = 4;
/// Each row in shared memory is padded by this many bytes, to avoid bank conflicts.
const ROW_PADDING: usize = 16;
/// Without cooperative matrices, a workgroup's queries: at most so many, in so much shared memory.
const MAX_TILE_QUERIES: usize = 16;
const TILE_QUERY_BYTES: usize = 16 << 10;

const F16_BYTES: usize = 2;
const F32_BYTES: usize = 4;

impl Job<'_> {
    pub(super) fn attention(&self, attention: &Attention) -> Launch {
        let heads = self.lowering.heads(attention);
        let matrices = self.target.matrices.filter(|_| self.target.matrix_attention);
        let launch = match (self.step.role, matrices) {
            (Role::Decode, _) => self.splits(attention, heads),
            (Role::Prompt, Some(matrices)) => self.flash(attention, heads, matrices),
            (Role::Prompt, None) => self.tiles(attention, heads),
        };
        // A recording serves every depth, so it must allow for the greatest. Wide heads are scored
        // again for each slice.
        let passes = 1 + heads.size.div_ceil(MAX_SLICE);
        Launch { work: passes * heads.width() * heads.max_depth(), ..launch }
    }

    /// What `attention_splits.wgsl` can do with these heads. A thread takes keys, dimensions and
    /// values four at a time.
    fn split_kernel(&self, heads: &Heads) -> SplitKernel {
        let device = self.lowering.device;
        // A thread must have registers for its share of a split's keys.
        let positions = if heads.size <= 256 { 128 } else { 64 };
        let threads_per_partial = if heads.slice() <= 64 { 16 } else { 32 };
        // For each query: a vector for each thread, a weight for each key, and its softmax.
        let query_bytes = |threads: usize| (4 * threads + positions + 4) * F32_BYTES;
        // More threads shorten each one's chain of work, unless they leave no room for a whole
        // group of queries. Four keys or values take no more than a subgroup.
        let wide = device.wide_threads();
        let wide_fits = heads.group * query_bytes(wide) <= device.shared_bytes
            && (device.subgroup < 64 || heads.group * heads.size <= MAX_GCN_GROUP_WIDTH);
        let useful = positions / 4 * device.subgroup.min(threads_per_partial);
        let threads = useful.min(if wide_fits { wide } else { THREADS });
        let partials = threads / threads_per_partial;
        SplitKernel {
            positions,
            row_strands: (!self.target.few_registers).then_some(ROW_STRANDS),
            order: SumOrder::serial(partials, positions / partials),
            threads_per_partial,
            // At the end, a thread finishes four dimensions of one query.
            max_queries: (device.shared_bytes / query_bytes(threads)).min(4 * threads / MAX_SLICE),
            pays_per_query: true,
        }
    }

    fn splits(&self, attention: &Attention, heads: Heads) -> Launch {
        let kernel = self.split_kernel(&heads);
        let splits = self.lowering.split_attention(&heads, &kernel);
        let mut source = with_cache(self.source(kernel.threads()), attention, heads, "vec2<u32>");
        source.constants(&splits.constants());
        source.constants(&[
            ("MERGERS", mergers(&heads, &kernel)),
            ("SPREAD_SPLITS", splits.spread_splits),
            ("VALUE_LANES", kernel.threads_per_partial),
            ("VALUE_RUN", kernel.order.run),
        ]);
        source.bind("counters", Binding::Counters, "atomic<u32>");
        source.bind("workspace", Binding::Workspace, "vec4<f32>");
        hooks::epilogues(&mut source, &[&attention.stores], 4);
        source.include(skeleton!("quantize"));
        source.include(skeleton!("attention_splits"));
        let rows = self.lowering.capacity();
        Launch {
            workspace: rows * splits.workspace.bytes_per_row,
            counters: rows * splits.workspace.counters_per_row,
            ..source.launch("attention-splits", splits.grid)
        }
    }

    /// Flash attention without cooperative matrices, a page of keys at a time.
    fn tiles(&self, attention: &Attention, heads: Heads) -> Launch {
        let queries = (TILE_QUERY_BYTES / F32_BYTES / heads.size).min(MAX_TILE_QUERIES);
        let source = self.source_with(THREADS, self.target.subgroups.tiles);
        let mut source = with_cache(source, attention, heads, "vec4<u32>");
        // Each query has its dimensions, a score for each key, and a factor. Values get the rest.
        let query_bytes = queries * (heads.size + PAGE + 1) * F32_BYTES;
        let slice =
            heads.slice_within((self.target.shared_bytes - query_bytes) / (PAGE * F16_BYTES));
        source.constants(&[("QUERIES", queries), ("SLICE", slice)]);
        hooks::epilogues(&mut source, &[&attention.stores], 2);
        source.include(skeleton!("attention_tiles"));
        let grid =
            Grid { items_per_row: heads.group, z: heads.kv_heads, ..Grid::by_rows(1, queries) };
        source.launch("attention", grid)
    }

    /// Flash attention on cooperative matrices. A subgroup takes a fragment's rows of queries.
    fn flash(&self, attention: &Attention, heads: Heads, matrices: Matrices) -> Launch {
        let (lanes, side) = (self.target.subgroups.matrices, matrices.side);
        let slice = heads.slice_within(matrices.fragments * side);
        let slices = heads.size / slice;
        // The slices of the queries that stay in registers. The others take shared memory.
        let kept = (matrices.operands * side / slice).min(slices);
        let shared_bytes = |subgroups: usize| {
            let (queries, slice_row) = (subgroups * side, slice * F16_BYTES + ROW_PADDING);
            let keys_and_values = 2 * FLASH_KEYS * slice_row;
            let probabilities = queries * (FLASH_KEYS * F16_BYTES + ROW_PADDING);
            // The queries pass through the same memory first.
            let tiles = (keys_and_values + probabilities).max(queries * slice_row);
            let staging = queries * (side * F32_BYTES + ROW_PADDING);
            tiles + staging + queries * (slices - kept) * slice_row
        };
        // Twice the subgroups halve the tiles that each must load, if they leave no processor idle.
        let query_tiles =
            (self.lowering.capacity() * heads.group).div_ceil(FLASH_SUBGROUPS[0] * side);
        let occupied = self.lowering.device.is_occupied_by(query_tiles * heads.kv_heads * slices);
        let wanted =
            self.step.choose(if occupied { &[8, 4] } else { &[4, 8] }).min(THREADS / lanes);
        let fits = |&n: &usize| n <= wanted && shared_bytes(n) <= self.target.shared_bytes;
        let (subgroups, kept) = match FLASH_SUBGROUPS.into_iter().find(fits) {
            Some(subgroups) => (subgroups, kept),
            // Even one subgroup's queries are too many, so the driver must spill them.
            None => (SPILLING_SUBGROUPS, slices),
        };

        let mut source = self.source_with(subgroups * lanes, lanes);
        source.pin([attention.keys, attention.values, attention.pages]);
        let mut source = with_cache(source, attention, heads, "vec4<u32>");
        source.fragments(matrices);
        source.constants(&[("SLICE", slice), ("KEPT", kept), ("KEYS", FLASH_KEYS)]);
        hooks::quad_epilogues(&mut source, &[&attention.stores], &[heads.width()]);
        source.include(skeleton!("elements"));
        source.include(skeleton!("attention_flash"));
        let grid = Grid {
            items_per_row: heads.group,
            z: slices,
            ..Grid::by_rows(heads.kv_heads, subgroups * side)
        };
        source.launch("attention-flash", grid)
    }
}

/// The threads that share the merging of four dimensions. They fix the order of its sums, and so
/// follow the most queries that a workgroup serves in any batch. Each leaves two vectors in shared
/// memory, which has one for each partial sum.
fn mergers(heads: &Heads, kernel: &SplitKernel) -> usize {
    let items = heads.group.min(kernel.max_queries) * heads.slice() / 4;
    (kernel.threads() / items).min(kernel.order.partials / 2).min(MAX_MERGERS)
}

/// Adds the heads' sizes and the cache. Values in f16 are read as `value_vector`s.
fn with_cache<'p>(
    mut source: Source<'p>,
    attention: &Attention,
    heads: Heads,
    value_vector: &str,
) -> Source<'p> {
    source.constants(&heads.constants());
    hooks::value(&mut source, "position(row: u32) -> u32", &attention.position);
    let start = attention.start.clone().unwrap_or(0_u32.into());
    hooks::value(&mut source, "text_start(row: u32) -> u32", &start);
    hooks::value(
        &mut source,
        "sink(col: u32) -> f32",
        attention.sink.as_ref().unwrap_or(&0.0.into()),
    );
    source.include(skeleton!("heads"));
    source.constant("SCALE", "f32", literal(Scalar::F32(heads.log2_scale)));
    source.constant("CAP", "f32", literal(Scalar::F32(heads.log2_cap)));
    source.bind("queries", Binding::Buffer(attention.queries), "vec4<f32>");
    for (name, cache, vector) in
        [("key", attention.keys, "vec4<u32>"), ("value", attention.values, value_vector)]
    {
        for (view, element) in [("s", vector), ("_codes", "vec2<u32>"), ("_words", "u32")] {
            source.bind(&format!("{name}{view}"), Binding::Buffer(cache), element);
        }
    }
    source.include(skeleton!("cache"));
    source.bind("pages", Binding::Buffer(attention.pages), "u32");
    hooks::value(&mut source, "sequence(row: u32) -> u32", &attention.sequence);
    source
}
