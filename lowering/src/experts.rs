//! The geometry of matmuls whose rows choose their weights.
//!
//! Kernels see each *pair* of a row and a slot as a row of its own. A matvec gives each pair its own
//! workgroups. A prompt's matmul follows a launch that groups the pairs by expert, into tiles.

use whipcrack_core::expr::{Expr, Var};
use whipcrack_core::plan::{Fan, Kernel, Matmul, Routing, Step};

use crate::{Grid, Lowering};

/// The words before the pairs in a tile's record: its expert, and how many pairs it has.
const HEADER_WORDS: usize = 2;

/// The step as kernels see it. A routed matmul's [`Routing::expert`] is then that of pair `Row`.
/// Unless it sums its slots, its epilogue's `Row` is a pair too, and its segment one slot wide.
pub fn by_pair(step: &Step) -> Step {
    let mut step = step.clone();
    let Kernel::Matmul(Matmul { routing: Some(routing), segments, .. }) = &mut step.kernel else {
        return step;
    };
    let (row, slot) = (Var::Row / routing.slots, Var::Row % routing.slots);
    routing.expert =
        routing.expert.substitute(&[(Var::Row, row.clone()), (Var::Col, slot.clone())]);
    if routing.fan != Fan::In {
        let segment = &mut segments[0];
        segment.width = routing.columns(segment);
        let col = &slot * segment.width + Var::Col;
        let replacements: [(Expr, Expr); 4] = [
            (Var::Row.into(), row),
            (Var::Col.into(), col.clone()),
            (&col / segment.width, slot),
            (&col % segment.width, Var::Col.into()),
        ];
        let replace = |node: &Expr| {
            replacements.iter().find(|(old, _)| old == node).map(|(_, new)| new.clone())
        };
        for store in &mut segment.stores {
            *store = store.map(|expr| expr.rewrite(replace));
        }
    }
    step
}

/// The rows that kernels see in each of a step's own.
pub fn results_per_row(matmul: &Matmul) -> usize {
    matmul.routing.as_ref().map_or(1, Routing::results)
}

/// The constants that a skeleton needs to follow a matmul's routing. `EXPERTS` is zero if it has none.
pub fn routing_constants(matmul: &Matmul) -> [(&'static str, usize); 6] {
    let of =
        |value: fn(&Routing) -> usize, dense: usize| matmul.routing.as_ref().map_or(dense, value);
    [
        ("EXPERTS", of(|routing| routing.experts, 0)),
        ("EXPERT_ROWS", of(|routing| routing.stride, 0)),
        ("IS_SHARD", of(|routing| routing.is_shard().into(), 0)),
        ("RESULTS", results_per_row(matmul)),
        ("RESULTS_PER_INPUT", of(|routing| routing.slots / routing.inputs(), 1)),
        ("SUMMED_SLOTS", of(Routing::summed_slots, 1)),
    ]
}

/// The launch that groups a prompt's pairs by expert. It leaves a record in the workspace for each
/// tile of the matmul's [grid](Lowering::tile_grid), the empty ones last.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ExpertTiles {
    /// A workgroup for each expert.
    pub grid: Grid,
    /// The words in a record.
    pub record_words: usize,
    /// The bytes of all records.
    pub workspace_bytes: usize,
}

impl Lowering<'_> {
    /// The rows that a matmul's tile should have room for: a full batch, or if those are routed, half
    /// as many again as an expert gets on average.
    pub fn rows_per_matrix(&self, matmul: &Matmul) -> usize {
        let rows = self.capacity();
        let share = |routing: &Routing| (3 * rows * routing.slots).div_ceil(2 * routing.experts);
        matmul.routing.as_ref().map_or(rows, |routing| share(routing).min(rows))
    }

    /// The tiles of `m` rows that a full batch is likely to take. An expert's last is half empty.
    pub fn row_tiles(&self, matmul: &Matmul, m: usize) -> usize {
        let rows = self.capacity() * results_per_row(matmul);
        let experts = matmul.routing.as_ref().map_or(0, |routing| routing.experts);
        (rows.div_ceil(m) + experts / 2).max(experts).min(rows)
    }

    /// `x` workgroups for each tile of `m` rows that a batch can take, however it is routed.
    pub fn tile_grid(&self, matmul: &Matmul, x: usize, m: usize) -> Grid {
        let partial_groups = matmul.routing.as_ref().map_or(1, |routing| routing.experts);
        Grid { items_per_row: results_per_row(matmul), partial_groups, ..Grid::by_rows(x, m) }
    }

    /// The grouping for tiles of `m` rows, if the matmul is routed.
    pub fn expert_tiles(&self, matmul: &Matmul, m: usize) -> Option<ExpertTiles> {
        let [_, tiles, _] = self.tile_grid(matmul, 1, m).groups(self.capacity());
        Some(ExpertTiles {
            grid: Grid::by_rows(matmul.routing.as_ref()?.experts, self.capacity()),
            record_words: HEADER_WORDS + m,
            workspace_bytes: tiles * (HEADER_WORDS + m) * size_of::<u32>(),
        })
    }
}
