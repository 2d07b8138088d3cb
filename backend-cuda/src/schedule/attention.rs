//! Schedules for attention: `flash` for prefill, and `splits` for a decode step.

use whipcrack_core::graph::Element;
use whipcrack_core::packing::UNIT;
use whipcrack_core::plan::{Attention, Role};
use whipcrack_lowering::{Grid, Heads, MAX_SLICE, SplitKernel, SumOrder, is_ready};

use super::{EPILOGUE_RUN, Job, MMA_M, ROW_PADDING, Schedule, WARP, WARPGROUP_M, WARPGROUP_WARPS};

/// The most warps in a block of `flash`.
const MAX_FLASH_WARPS: usize = 8;
/// A warp of `flash` passes its output to the epilogue through eight padded rows of a unit.
const FLASH_STAGING_BYTES: usize = 8 * (UNIT + 8) * size_of::<f32>();
/// The dimensions in a panel of wgmma, and the keys in a stage of such panels.
const PANEL: usize = 64;
/// `splits` has eight warps. In a split, each takes two tiles of `MMA_K` keys.
const SPLIT_WARPS: usize = 8;
const MMA_K: usize = 16;
const SPLIT_POSITIONS: usize = 2 * SPLIT_WARPS * MMA_K;
/// A multiprocessor has registers for one block of `splits`, and the largest cards have about so many.
const ROW_STRANDS: usize = 128;

/// The part of `flash`'s tiling that fixes the order of its sums, and so depends on the heads and
/// the card alone.
#[derive(Clone, Copy)]
struct FlashTile {
    /// The warps that share 16 queries, each with a part of the head's dimensions.
    team: usize,
    /// The keys in a stage.
    keys: usize,
}

impl FlashTile {
    /// The largest team, and then the most keys, that fit registers and shared memory.
    fn choose(heads: &Heads, shared_bytes: usize) -> Self {
        let slices = heads.size / heads.slice();
        let teams = [4, 2, 1].into_iter().filter(|&team| slices.is_multiple_of(team));
        let mut tiles = teams.flat_map(|team| [64, 32, 16].map(|keys| Self { team, keys }));
        let fits = |tile: &Self| {
            tile.fits_registers(heads) && tile.shared_bytes(heads, MAX_FLASH_WARPS) <= shared_bytes
        };
        tiles.find(fits).unwrap_or(Self { team: 1, keys: 16 })
    }

    /// A warp keeps its part of the queries in registers, beside a score for each key.
    fn fits_registers(self, heads: &Heads) -> bool {
        let max_keys = match heads.size {
            ..=MAX_SLICE => 64,
            size if size / self.team <= 2 * MAX_SLICE => 32,
            _ => 16,
        };
        self.keys <= max_keys
    }

    /// Two stages of keys and values, and the partial scores that teams add up.
    fn shared_bytes(self, heads: &Heads, warps: usize) -> usize {
        let key = Element::F16.size_of(heads.size) + ROW_PADDING;
        let value = Element::F16.size_of(self.team * heads.slice()) + ROW_PADDING;
        let scores = if self.team > 1 { warps * MMA_M * self.keys } else { 0 };
        2 * self.keys * (key + value) + scores * size_of::<f32>()
    }

    /// Completes a schedule that has its threads.
    fn launch(self, schedule: Schedule, heads: &Heads) -> (Schedule, Grid) {
        let constants = vec![
            ("KEYS", self.keys),
            ("TEAM", self.team),
            ("SLICE", heads.slice()),
            ("WARPGROUPS", schedule.uses_warpgroups.into()),
        ];
        let grid = Grid {
            items_per_row: heads.group,
            z: heads.size / heads.slice() / self.team,
            ..Grid::by_rows(heads.kv_heads, schedule.threads / WARP / self.team * MMA_M)
        };
        (Schedule { constants, ..schedule }, grid)
    }
}

impl Job<'_> {
    pub(super) fn attention(&self, attention: &Attention) -> (Schedule, Grid) {
        let heads = self.lowering.heads(attention);
        let (mut schedule, grid) = match self.step.role {
            Role::Prompt if self.arch.warpgroups && (PANEL..=MAX_SLICE).contains(&heads.size) => {
                self.flash_on_warpgroups(&heads)
            }
            Role::Prompt => self.flash(&heads),
            Role::Decode => self.splits(&heads),
        };
        let is_settled = |id| self.is_settled(id);
        let early_positions = is_settled(attention.pages)
            && is_ready(&attention.sequence, &is_settled)
            && is_ready(&attention.position, &is_settled)
            && attention.start.iter().all(|start| is_ready(start, &is_settled));
        schedule.constants.extend(heads.constants());
        schedule.constants.extend([
            ("SCALE", heads.log2_scale.to_bits() as usize),
            ("CAP", heads.log2_cap.to_bits() as usize),
            ("EARLY_POSITIONS", early_positions.into()),
        ]);
        (Schedule { min_resident_blocks: Some(1), epilogue_run: EPILOGUE_RUN, ..schedule }, grid)
    }

    fn flash(&self, heads: &Heads) -> (Schedule, Grid) {
        let tile = FlashTile::choose(heads, self.arch.shared_bytes);
        let slices = heads.size / heads.slice();
        let query_tiles = (self.lowering.capacity() * heads.group).div_ceil(MMA_M);
        // A block of teams takes so much shared memory that a multiprocessor holds only one, so it
        // must be large once there is work for more than four warps on each.
        let all_warps = query_tiles * heads.kv_heads * slices;
        let is_crowded = tile.team > 1 && all_warps > 4 * self.arch.processors;
        let wanted_warps: usize = self.step.choose(if is_crowded { &[8, 4] } else { &[4, 8, 2] });
        let teams = query_tiles.min(wanted_warps.div_ceil(tile.team));
        let warps = teams * tile.team;
        let schedule = Schedule {
            shared_bytes: tile.shared_bytes(heads, warps).max(warps * FLASH_STAGING_BYTES),
            ..Schedule::new("flash", warps * WARP)
        };
        tile.launch(schedule, heads)
    }

    /// The warpgroups of a block share its keys, and one's softmax runs while another multiplies.
    fn flash_on_warpgroups(&self, heads: &Heads) -> (Schedule, Grid) {
        let query_tiles = (self.lowering.capacity() * heads.group).div_ceil(WARPGROUP_M);
        let is_occupied = self.lowering.device.is_occupied_by(query_tiles / 2 * heads.kv_heads);
        let warpgroups: usize = self.step.choose(if is_occupied { &[2, 3, 1] } else { &[1, 2, 3] });
        let schedule = Schedule {
            uses_warpgroups: true,
            // Two stages of keys and values.
            shared_bytes: 4 * PANEL * Element::F16.size_of(heads.size.next_multiple_of(PANEL)),
            ..Schedule::new("flash", warpgroups.min(query_tiles) * WARPGROUP_WARPS * WARP)
        };
        FlashTile { team: 1, keys: PANEL }.launch(schedule, heads)
    }

    fn splits(&self, heads: &Heads) -> (Schedule, Grid) {
        let kernel = SplitKernel {
            positions: SPLIT_POSITIONS,
            row_strands: Some(ROW_STRANDS),
            order: SumOrder::serial(SPLIT_WARPS, MMA_K),
            threads_per_partial: WARP,
            // They are the upper half of an MMA's rows.
            max_queries: MMA_M / 2,
            pays_per_query: false,
        };
        let splits = self.lowering.split_attention(heads, &kernel);
        let query_bytes =
            kernel.max_queries * Element::F16.size_of(heads.size.next_multiple_of(32));
        let Grid { x: strands, z: tasks, .. } = splits.grid;
        let is_crowded = strands * tasks * self.lowering.capacity() > self.arch.processors;
        let schedule = Schedule {
            shared_bytes: SPLIT_WARPS * splits.record_bytes + query_bytes,
            constants: [&splits.constants()[..], &[("CROWDED", is_crowded.into())]].concat(),
            workspace: splits.workspace,
            ..Schedule::new("splits", kernel.threads())
        };
        // Blocks start in order of the last axis, so a crowded grid has its strands there.
        let [x, z] = if is_crowded { [tasks, strands] } else { [strands, tasks] };
        (schedule, Grid { x, z, ..splits.grid })
    }
}
