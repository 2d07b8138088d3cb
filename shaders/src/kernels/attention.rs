//! Schedules for attention.

use whipcrack_core::expr::Scalar;
use whipcrack_core::graph::{Element, PAGE};
use whipcrack_core::packing::UNIT;
use whipcrack_core::plan::{Attention, Role};

use super::{Job, THREADS, largest_part};
use crate::body::literal;
use crate::source::{Source, skeleton};
use crate::{Binding, Grid, Launch, hooks};

/// Positions in a split of decode attention. It fixes the order of sums, so it is a constant.
const SPLIT: usize = PAGE;

/// The sizes of an attention step.
#[derive(Clone, Copy)]
struct Heads {
    size: usize,
    kv_heads: usize,
    /// Query heads for each KV head.
    group: usize,
    /// Pages in the longest sequence.
    pages: usize,
    window: Option<usize>,
}

impl Heads {
    fn width(self) -> usize {
        self.size * self.kv_heads * self.group
    }
}

impl<'p> Job<'p> {
    pub(super) fn attention(&self, attention: &Attention) -> Vec<Launch> {
        let [queries, keys, pages] =
            [attention.queries, attention.keys, attention.pages].map(|id| self.plan[id].width);
        let heads = Heads {
            size: attention.head_size,
            kv_heads: keys / attention.head_size,
            group: queries / keys,
            pages,
            window: attention.window,
        };
        match (self.plan.role, self.target.matrix_side) {
            (Role::Decode, _) => vec![self.splits(attention, heads), self.merge(attention, heads)],
            (Role::Prompt, Some(side)) => vec![self.flash(attention, heads, side)],
            (Role::Prompt, None) => vec![self.whole(attention, heads)],
        }
    }

    fn splits(&self, attention: &Attention, heads: Heads) -> Launch {
        let queries = largest_part(heads.group, 1, most_queries(heads));
        let busy = (4 * self.target.processors).div_ceil(heads.kv_heads * heads.group / queries);
        let lanes = busy.min(split_count(heads));
        let mut source = self.tiles(attention, heads, queries, lanes);
        workspace(&mut source, heads);
        let grid = Grid {
            x: lanes,
            items_per_row: heads.group,
            items_per_group: queries,
            z: heads.kv_heads,
        };
        Launch { workspace: self.workspace_bytes(heads), ..source.launch("attention-splits", grid) }
    }

    fn merge(&self, attention: &Attention, heads: Heads) -> Launch {
        let mut source = self.with_heads(attention, heads, THREADS);
        workspace(&mut source, heads);
        hooks::column_epilogues(&mut source, &[&attention.stores], 1);
        source.include(skeleton!("attention_merge"));
        let launch =
            source.launch("attention-merge", Grid::by_rows(heads.width().div_ceil(UNIT), 1));
        Launch { workspace: self.workspace_bytes(heads), ..launch }
    }

    fn whole(&self, attention: &Attention, heads: Heads) -> Launch {
        let queries = most_queries(heads);
        let mut source = self.tiles(attention, heads, queries, 1);
        source.constants(&[("SPLIT", heads.pages * PAGE)]);
        hooks::epilogues(&mut source, &[&attention.stores], 2);
        source.include(skeleton!("attention_whole"));
        let grid =
            Grid { x: 1, items_per_row: heads.group, items_per_group: queries, z: heads.kv_heads };
        source.launch("attention", grid)
    }

    fn flash(&self, attention: &Attention, heads: Heads, side: usize) -> Launch {
        let (subgroups, slice) = (4, largest_part(heads.size, 16, 128));
        let mut source =
            self.with_cache(attention, heads, subgroups * self.target.subgroup, "vec4<f16>");
        source.matrices(side);
        source.constants(&[("SLICE", slice)]);
        hooks::quad_epilogues(&mut source, &[&attention.stores], &[heads.width()]);
        source.include(skeleton!("attention_flash"));
        let grid = Grid {
            x: heads.kv_heads,
            items_per_row: heads.group,
            items_per_group: subgroups * side,
            z: heads.size / slice,
        };
        source.launch("attention-flash", grid)
    }

    fn tiles(
        &self,
        attention: &Attention,
        heads: Heads,
        queries: usize,
        lanes: usize,
    ) -> Source<'p> {
        let mut source = self.with_cache(attention, heads, THREADS, "vec4<u32>");
        let left_for_values = self.target.shared_bytes - queries * (heads.size + PAGE + 1) * 4;
        let slice = largest_part(heads.size, 16, (left_for_values / (PAGE * 2)).min(128));
        source.constants(&[("QUERIES", queries), ("SLICE", slice), ("LANES", lanes)]);
        source.constant("DECODING", "bool", self.plan.role == Role::Decode);
        source.include(skeleton!("attention_tiles"));
        source
    }

    fn with_cache(
        &self,
        attention: &Attention,
        heads: Heads,
        threads: usize,
        halves: &str,
    ) -> Source<'p> {
        let mut source = self.with_heads(attention, heads, threads);
        // Scores are kept as logarithms to base two.
        source.constant(
            "SCALE",
            "f32",
            literal(Scalar::F32(attention.scale * std::f32::consts::LOG2_E)),
        );
        source.constants(&[("TABLE", heads.pages)]);
        source.bind("queries", Binding::Buffer(attention.queries), "vec4<f32>");
        source.constants(&[("CODED_BYTES", Element::Q8_0.size_of(heads.kv_heads * heads.size))]);
        for (name, cache) in [("key", attention.keys), ("value", attention.values)] {
            let coded = self.plan[cache].element == Element::Q8_0;
            source.constant(&format!("{}S_CODED", name.to_uppercase()), "bool", coded);
            for (view, element) in [("s", halves), ("_codes", "vec2<u32>"), ("_scales", "u32")] {
                source.bind(&format!("{name}{view}"), Binding::Buffer(cache), element);
            }
        }
        source.include(skeleton!("cache"));
        source.bind("pages", Binding::Buffer(attention.pages), "u32");
        hooks::value(&mut source, "sequence(row: u32) -> u32", &attention.sequence);
        source
    }

    fn with_heads(&self, attention: &Attention, heads: Heads, threads: usize) -> Source<'p> {
        let mut source = self.source(threads);
        source.constants(&[
            ("PAGE", PAGE),
            ("HEAD", heads.size),
            ("KV_HEADS", heads.kv_heads),
            ("GROUP", heads.group),
            ("WINDOW", heads.window.unwrap_or(0)),
        ]);
        hooks::value(&mut source, "position(row: u32) -> u32", &attention.position);
        source.include(skeleton!("heads"));
        source
    }

    fn workspace_bytes(&self, heads: Heads) -> usize {
        self.capacity()
            * split_count(heads)
            * (heads.width() + 2 * heads.kv_heads * heads.group)
            * 4
    }
}

/// The most queries that a workgroup without matrices can take, in 16 KiB of shared memory.
fn most_queries(heads: Heads) -> usize {
    (4096 / heads.size).min(16)
}

/// The most splits that a row can see some of.
fn split_count(heads: Heads) -> usize {
    let all = (heads.pages * PAGE).div_ceil(SPLIT);
    heads.window.map_or(all, |window| all.min((window - 1).div_ceil(SPLIT) + 1))
}

fn workspace(source: &mut Source, heads: Heads) {
    source.constants(&[("SPLIT", SPLIT), ("SPLITS", split_count(heads))]);
    source.bind("workspace", Binding::Workspace, "vec2<f32>");
    source.include(skeleton!("attention_splits"));
}
