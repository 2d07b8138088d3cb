//! Schedules for attention.

use whipcrack_core::expr::{Expr, Node};
use whipcrack_core::graph::PAGE;
use whipcrack_core::plan::{Attention, Role};

use super::{Grid, Job, Schedule, WARP};

/// The most dimensions of a head that one block sums.
const MOST_SLICE: usize = 128;

/// The shape of an attention.
#[derive(Clone, Copy)]
struct Heads {
    size: usize,
    kv: usize,
    /// Query heads for each KV head.
    group: usize,
    slice: usize,
    /// Pages in a row of the table.
    table: usize,
    window: Option<usize>,
}

impl Job<'_> {
    pub(super) fn attention(&self, attention: &Attention) -> (Schedule, Grid) {
        let size = attention.head_size;
        let kv = self.plan[attention.keys].width / size;
        // A slice must not split the units that an epilogue may round.
        let step = if size.is_multiple_of(32) { 32 } else { 16 };
        let heads = Heads {
            size,
            kv,
            group: self.plan[attention.queries].width / size / kv,
            slice: largest_part(size, step, MOST_SLICE),
            window: attention.window,
            table: self.plan[attention.pages].width,
        };
        let (mut schedule, grid) = match self.plan.role {
            Role::Prompt => self.flash(heads),
            Role::Decode => self.splits(heads),
        };
        let settled = |node: &&Expr| match node.node() {
            Node::Load(buffer, _) => self.is_settled(*buffer),
            _ => true,
        };
        let placed_early = self.is_settled(attention.pages)
            && Expr::schedule([&attention.sequence, &attention.position]).iter().all(settled);
        schedule.constants.extend([
            ("RUN", 8),
            ("PAGE", PAGE),
            ("TABLE", heads.table),
            ("HEAD", heads.size),
            ("KV_HEADS", heads.kv),
            ("GROUP", heads.group),
            ("SLICE", heads.slice),
            ("SCALE", (attention.scale * std::f32::consts::LOG2_E).to_bits() as usize),
            ("WINDOW", heads.window.unwrap_or(0)),
            ("ROUNDED_KEYS", self.plan[attention.keys].element.is_quantized().into()),
            ("ROUNDED_VALUES", self.plan[attention.values].element.is_quantized().into()),
            ("PLACED_EARLY", placed_early.into()),
        ]);
        (schedule, grid)
    }

    /// The keys in a tile fix the order of the sums, so they depend on the heads alone.
    fn flash(&self, heads: Heads) -> (Schedule, Grid) {
        let tiles = |keys: usize| 2 * keys * (2 * (heads.size + heads.slice) + 32);
        let keys = match heads.size {
            ..=128 => 64,
            129..=256 => 32,
            _ => 16,
        };
        let keys = if tiles(keys) > self.arch.shared_bytes { keys / 2 } else { keys };
        let warps = (self.capacity() * heads.group).div_ceil(16).min(self.step.choose(&[4, 8, 2]));
        let schedule = Schedule {
            skeleton: "flash",
            threads: warps * WARP,
            resident: 1,
            shared_bytes: tiles(keys).max(8 * warps * 40 * 4),
            constants: vec![("KEYS", keys)],
            ..Schedule::default()
        };
        let grid = Grid::by_rows(heads.kv, 16 * warps);
        (schedule, Grid { items_per_row: heads.group, z: heads.size / heads.slice, ..grid })
    }

    fn splits(&self, heads: Heads) -> (Schedule, Grid) {
        let (warps, split, queries) = (8, 256, largest_part(heads.group, 1, 8));
        let tasks = heads.kv * heads.group / queries * (heads.size / heads.slice);
        let splits = (heads.table * PAGE).div_ceil(split);
        let splits = heads.window.map_or(splits, |len| splits.min((len - 1).div_ceil(split) + 1));
        let blocks = self.step.choose(&[4, 2, 8, 1]) * self.arch.processors;
        let lanes = (blocks / tasks / self.capacity()).clamp(1, splits);
        let record = queries * (heads.slice * 4 + 16);
        let schedule = Schedule {
            skeleton: "splits",
            threads: warps * WARP,
            resident: 1,
            shared_bytes: warps * record + heads.size.div_ceil(32) * WARP * 16,
            constants: vec![
                ("QUERIES", queries),
                ("SPLIT", split),
                ("SPLITS", splits),
                ("LANES", lanes),
            ],
            ..Schedule::default()
        };
        let (workspace_per_row, grid) = (tasks * splits * record, Grid::by_rows(lanes, 1));
        (schedule, Grid { z: tasks, workspace_per_row, counters_per_row: tasks, ..grid })
    }
}

/// The largest divisor of `whole` that is a multiple of `step` and at most `most`.
fn largest_part(whole: usize, step: usize, most: usize) -> usize {
    (step..=most).step_by(step).filter(|&part| whole.is_multiple_of(part)).max().unwrap_or(step)
}
