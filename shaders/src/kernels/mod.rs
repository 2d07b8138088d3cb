//! Which skeleton runs a step, and with what constants and hooks.

mod attention;
mod delta;
mod fetch;
mod matmul;
mod matvec;
mod tiles;

use whipcrack_core::graph::NO_PICK;
use whipcrack_core::packing::UNIT;
use whipcrack_core::plan::{ArgMax, Cutoff, Gather, Kernel, Largest, Plan, RowLoop, Step, TopK};
use whipcrack_lowering::{
    BindingOffsets, CutoffPass, Grid, Lowering, Matrix, Selection, THREADS, by_pair,
};

use crate::source::{Source, skeleton};
use crate::{Binding, Launch, Target, hooks, weights};

/// A gather has a thread for each unit of a row, and most rows have no more units than this.
const GATHER_THREADS: usize = 64;

/// The launches that make up a step, in order. Each must wait for the one before it.
pub fn launches(plan: &Plan, step: &Step, target: &Target) -> Vec<Launch> {
    let (step, offsets) = &BindingOffsets::extract(plan, &by_pair(step));
    let job =
        Job { plan, step, target, lowering: Lowering { plan, step, device: target.device() } };
    let launches = match &step.kernel {
        Kernel::DeltaRule(rule) => job.delta_rule(rule),
        Kernel::Rows(rows) => vec![job.rows(rows)],
        Kernel::Matmul(matmul) => job.matmul(matmul),
        Kernel::Gather(gather) => vec![job.gather(gather)],
        Kernel::Attention(attention) => vec![job.attention(attention)],
        Kernel::ArgMax(argmax) => vec![job.argmax(argmax, false), job.argmax(argmax, true)],
        Kernel::Largest(largest) => vec![job.largest(largest, false), job.largest(largest, true)],
        Kernel::Cutoff(cutoff) => {
            CutoffPass::all(cutoff).map(|it| job.cutoff(cutoff, &it)).collect()
        }
        Kernel::TopK(top) => vec![job.top_k(top)],
        Kernel::Fetch(fetch) => vec![job.fetch(fetch)],
        Kernel::Admit(admit) => vec![job.admit(admit)],
    };
    launches.into_iter().map(|launch| Launch { offsets: offsets.clone(), ..launch }).collect()
}

struct Job<'p> {
    plan: &'p Plan,
    step: &'p Step,
    target: &'p Target,
    lowering: Lowering<'p>,
}

impl<'p> Job<'p> {
    /// The start of a memory-bound kernel.
    fn source(&self, threads: usize) -> Source<'p> {
        self.source_with(threads, self.lowering.device.subgroup)
    }

    fn source_with(&self, threads: usize, subgroup: usize) -> Source<'p> {
        Source::new(self.plan, self.step, self.target, threads, subgroup)
    }

    fn rows(&self, rows: &RowLoop) -> Launch {
        let layout = self.lowering.row_loop(rows);
        let span = layout.columns.min(rows.width);
        let mut source = self.source(layout.threads);
        source.constants(&[("WIDTH", rows.width), ("SPAN", span)]);
        hooks::row_loop(&mut source, rows, span, layout.order, false);
        source.include(skeleton!("rows"));
        source.launch("rows", layout.grid)
    }

    fn gather(&self, gather: &Gather) -> Launch {
        let width = self.plan[gather.table].width;
        let mut source = self.source(GATHER_THREADS);
        source.constants(&[("UNITS", width / UNIT)]);
        hooks::value(&mut source, "table_row(row: u32) -> u32", &gather.index);
        weights::as_f32(&mut source, &[Matrix::of_gather(gather)]);
        hooks::quad_epilogues(&mut source, &[&gather.stores], &[width]);
        source.include(skeleton!("gather"));
        source.launch("gather", Grid::by_rows(width.div_ceil(UNIT * GATHER_THREADS), 1))
    }

    fn argmax(&self, argmax: &ArgMax, merging: bool) -> Launch {
        let selection = Selection::argmax(argmax);
        let mut source = self.source(selection.threads);
        source.constants(&[
            ("WIDTH", argmax.width),
            ("PARTS", selection.parts),
            ("NO_PICK", NO_PICK as usize),
        ]);
        source.constant("MERGING", "bool", merging);
        source.bind("workspace", Binding::Workspace, "vec2<u32>");
        hooks::value(&mut source, "value(row: u32, col: u32) -> f32", &argmax.value);
        hooks::pick_epilogue(&mut source, &argmax.stores);
        source.include(skeleton!("argmax"));
        self.selection_launch(source, "argmax", selection, merging)
    }

    fn largest(&self, largest: &Largest, merging: bool) -> Launch {
        let selection = Selection::largest(largest, THREADS);
        let mut source = self.source(selection.threads);
        source.constants(&[
            ("WIDTH", largest.width),
            ("COUNT", largest.count),
            ("PARTS", selection.parts),
            (
                "EACH",
                if merging { selection.merged_per_thread } else { selection.scanned_per_thread },
            ),
        ]);
        source.constant("MERGING", "bool", merging);
        source.bind("workspace", Binding::Workspace, "u32");
        hooks::value(&mut source, "value(row: u32, col: u32) -> f32", &largest.value);
        hooks::epilogues(&mut source, &[&largest.stores], 1);
        source.include(skeleton!("largest"));
        self.selection_launch(source, "largest", selection, merging)
    }

    fn cutoff(&self, cutoff: &Cutoff, pass: &CutoffPass) -> Launch {
        let mut source = self.source(THREADS);
        source.constants(&pass.constants);
        source.bind("workspace", Binding::Workspace, "u32");
        hooks::value(&mut source, "value(row: u32, col: u32) -> f32", &cutoff.value);
        hooks::value(&mut source, "weight(row: u32, col: u32) -> u32", &cutoff.weight);
        hooks::value(&mut source, "goal(row: u32) -> u32", &cutoff.goal);
        hooks::pick_epilogue(&mut source, &cutoff.stores);
        source.include(skeleton!("cutoff"));
        let workspace = self.lowering.capacity() * pass.workspace.bytes_per_row;
        Launch { workspace, ..source.launch("cutoff", pass.grid) }
    }

    fn top_k(&self, top: &TopK) -> Launch {
        let mut source = self.source(self.lowering.device.subgroup);
        source.constants(&[("WIDTH", top.width), ("COUNT", top.count)]);
        hooks::value(&mut source, "value(row: u32, col: u32) -> f32", &top.value);
        hooks::pick_epilogue(&mut source, &top.stores);
        source.include(skeleton!("top_k"));
        source.launch("top-k", Grid::by_rows(1, 1))
    }

    /// The merge is a launch of its own, so a selection needs no counters.
    fn selection_launch(
        &self,
        source: Source,
        name: &'static str,
        selection: Selection,
        merging: bool,
    ) -> Launch {
        let grid = Grid::by_rows(if merging { 1 } else { selection.parts }, 1);
        let workspace = self.lowering.capacity() * selection.workspace.bytes_per_row;
        Launch { workspace, ..source.launch(name, grid) }
    }
}
