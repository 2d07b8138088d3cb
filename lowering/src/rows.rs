//! The geometry of row loops: norms, softmaxes and elementwise steps.

use whipcrack_core::plan::{Role, RowLoop};

use crate::{
    Fold, Grid, Grouping, Lowering, RowReduction, SumOrder, THREADS, quantizing_store, vector_width,
};

/// The columns that a thread takes at a time: two 16-byte loads of f32, or a quarter of a unit.
const RUN: usize = 8;

/// How a row loop is divided among workgroups and threads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RowLayout {
    /// The order of each reduction, whose terms are the columns of a span. Thread `t` computes
    /// partial sum `t % partials`, and takes the same runs of columns when it stores.
    pub order: SumOrder,
    /// The threads in a workgroup, when the loop is a step of its own. If they outnumber the
    /// partial sums, it takes several spans.
    pub threads: usize,
    /// The columns that a workgroup takes. The last of a row may have fewer.
    pub columns: usize,
    /// One workgroup for every `columns` of each row.
    pub grid: Grid,
}

impl Lowering<'_> {
    /// The geometry of a row loop.
    pub fn row_loop(&self, rows: &RowLoop) -> RowLayout {
        let (subgroup, reduces) = (self.device.subgroup, !rows.reductions.is_empty());
        let run = vector_width(self.preferred_run(rows), [rows.span]);
        // Threads beyond the runs of a short span would only add zeros.
        let runs = rows.span / run;
        let (fold, wanted, max) = match self.device.row_reduction {
            RowReduction::Serial => (Fold::Serial, runs.next_power_of_two(), THREADS),
            RowReduction::Tree => {
                (Fold::Tree, runs.next_multiple_of(subgroup), self.device.max_threads)
            }
        };
        // A prompt has too many heads to launch a workgroup for each.
        let is_packed = self.step.role == Role::Prompt
            && reduces
            && fold == Fold::Tree
            && subgroup.is_multiple_of(runs);
        let most = if reduces { max } else { THREADS };
        let partials = if is_packed { runs } else { wanted.clamp(subgroup, most) };
        let order = SumOrder {
            run,
            within_run: fold,
            partials,
            grouping: Grouping::Adjacent { size: subgroup.min(partials) },
            within_group: Fold::Tree,
            across_groups: fold,
        };
        let threads = match is_packed {
            true => (rows.width / run).next_multiple_of(subgroup).min(THREADS),
            false => partials,
        };
        let columns = if reduces && !is_packed { rows.span } else { threads * run };
        RowLayout { order, threads, columns, grid: Grid::by_rows(rows.width.div_ceil(columns), 1) }
    }

    /// A decode step has few heads to normalize, so its time is that of one thread's code. Where a
    /// thread sums serially, half a run makes that shorter. Quantizing takes a whole one.
    fn preferred_run(&self, rows: &RowLoop) -> usize {
        let is_by_head = !rows.reductions.is_empty() && rows.span < rows.width;
        let may_halve = self.step.role == Role::Decode
            && self.device.row_reduction == RowReduction::Serial
            && rows.span <= THREADS * RUN / 4
            && quantizing_store(&rows.stores, |id| self.plan[id].element).is_none();
        if is_by_head && may_halve { RUN / 2 } else { RUN }
    }
}
