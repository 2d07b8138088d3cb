//! Schedules for prefill's matmuls: `wgmma` on sm_90, and `mmq` elsewhere.
//!
//! A block computes a tile of M rows of activations by N rows of weights, and takes the inner
//! dimension in stages of `depth` units. It always takes them in order, so no tile changes a bit.

use whipcrack_core::formats::F16;
use whipcrack_core::graph::Element;
use whipcrack_core::packing::UNIT;
use whipcrack_core::plan::Matmul;
use whipcrack_lowering::{Grid, THREADS, Workspace, routing_constants, segment_workgroups};

use super::{
    EPILOGUE_RUN, Job, MMA_M, ROW_PADDING, Schedule, WARP, WARPGROUP_M, WARPGROUP_WARPS,
    epilogue_run,
};

/// The rows of weights that a warp loads together, one for each lane.
const STRIP: usize = WARP;

/// The fixed cost of a `wgmma` block, and that of each of its strips, in units of the time that one
/// row of one strip takes.
const OVERHEAD_ROWS: usize = 64;
/// With no more units than this, a block spends as long on its start and its epilogue as on its sums.
const SHORT_UNITS: usize = 64;

/// A block of `wgmma`: a consumer warpgroup for every two strips, and producer warps that feed them.
#[derive(Clone, Copy)]
struct WgmmaTile {
    m: usize,
    /// N, in strips.
    strips: usize,
    depth: usize,
    producer_warps: usize,
    /// The blocks that share a multiprocessor, so that one's epilogue runs while another multiplies.
    resident: usize,
}

/// The pipeline of a [`WgmmaTile`].
struct Stages {
    /// The stages whose MMAs may still be running when the next starts.
    pending: usize,
    /// The stages of activations in shared memory.
    inputs: usize,
    /// Those of weights.
    weights: usize,
}

impl WgmmaTile {
    const fn new(m: usize, strips: usize, depth: usize, producer_warps: usize) -> Self {
        let resident = if m <= 32 && strips * depth <= 8 { 2 } else { 1 };
        Self { m, strips, depth, producer_warps, resident }
    }

    /// The tiles that suit a batch of so many rows.
    fn candidates(rows: usize) -> Vec<Self> {
        // Each is (m, strips, depth, producer_warps).
        let shapes: &[_] = match rows {
            ..=32 => {
                let m = rows.next_multiple_of(MMA_M);
                &[(m, 2, 8, 16), (m, 4, 2, 8), (m, 2, 4, 8), (m, 2, 2, 4)]
            }
            33..=64 => &[(64, 4, 4, 8), (64, 2, 4, 8), (64, 4, 2, 8), (64, 2, 8, 16)],
            65..=128 => &[(128, 4, 4, 8), (128, 4, 2, 8), (64, 4, 4, 8), (64, 2, 4, 8)],
            _ => &[
                (256, 4, 2, 4),
                (192, 4, 2, 4),
                (128, 4, 4, 8),
                (128, 4, 2, 8),
                (64, 4, 4, 8),
                (64, 2, 4, 8),
            ],
        };
        shapes.iter().map(|&(m, strips, depth, warps)| Self::new(m, strips, depth, warps)).collect()
    }

    /// The tile for weights that are f16 already.
    fn without_producers(self, units: usize) -> Self {
        match units {
            ..=SHORT_UNITS => {
                Self { m: self.m.min(128), depth: 2, producer_warps: 0, resident: 2, ..self }
            }
            _ => Self { producer_warps: 0, depth: self.depth.min(4), resident: 1, ..self },
        }
    }

    fn n(self) -> usize {
        self.strips * STRIP
    }

    fn warps(self) -> usize {
        self.n() / WARPGROUP_M * WARPGROUP_WARPS + self.producer_warps
    }

    /// The warps that bring weights in.
    fn loaders(self) -> usize {
        if self.producer_warps == 0 { self.warps() } else { self.producer_warps }
    }

    /// The units of weights that each of their threads takes for a stage.
    fn loads_per_thread(self) -> usize {
        (self.strips * self.depth).div_ceil(self.loaders())
    }

    /// Copies run two stages ahead, and decoding one.
    fn stages(self) -> Stages {
        let pending = usize::from(self.resident == 1 || self.producer_warps > 0);
        let weights = pending + if self.producer_warps == 0 { 3 } else { 2 };
        Stages { pending, inputs: pending + 3, weights }
    }

    /// The sums take the place of the stages, in rows that are padded by four.
    fn shared_bytes(self) -> usize {
        let Stages { inputs, weights, .. } = self.stages();
        let stages =
            (inputs * self.m + weights * self.n()) * Element::F16.size_of(self.depth * UNIT);
        stages.max(self.m * (self.n() + 4) * size_of::<f32>())
    }
}

/// A block of `mmq`. Each computing warp takes `fragments_m` MMAs' rows of two strips.
#[derive(Clone, Copy)]
struct MmqTile {
    warps_m: usize,
    warps_n: usize,
    fragments_m: usize,
    /// Further warps, which only load weights.
    loader_warps: usize,
    max_depth: usize,
}

impl MmqTile {
    /// For batches that fill them, largest first: 128 x 128, 64 x 128 and 64 x 64.
    const LARGE: [Self; 3] = [
        Self { warps_m: 4, warps_n: 2, fragments_m: 2, loader_warps: 0, max_depth: 2 },
        Self { warps_m: 2, warps_n: 2, fragments_m: 2, loader_warps: 0, max_depth: 2 },
        Self { warps_m: 4, warps_n: 1, fragments_m: 1, loader_warps: 0, max_depth: 2 },
    ];
    /// 16 x 64, for a batch so small that reading the weights is what takes the time.
    const SMALL: Self =
        Self { warps_m: 1, warps_n: 1, fragments_m: 1, loader_warps: 7, max_depth: 8 };

    fn m(self) -> usize {
        self.warps_m * self.fragments_m * MMA_M
    }

    fn strips(self) -> usize {
        2 * self.warps_n
    }

    fn n(self) -> usize {
        self.strips() * STRIP
    }

    fn warps(self) -> usize {
        self.warps_m * self.warps_n + self.loader_warps
    }

    /// With one fragment for each warp, there are registers for deeper stages.
    fn lone_depth(self) -> usize {
        if self.fragments_m == 1 { self.max_depth.max(4) } else { self.max_depth }
    }

    /// Two of the skeleton's `Stage`s. A decoded unit of weights is as large as one of the input.
    fn shared_bytes(self, input: Element, depth: usize) -> usize {
        2 * (self.m() + self.n()) * (input.size_of(depth * UNIT) + ROW_PADDING)
    }
}

impl Job<'_> {
    pub(super) fn matmul(&self, matmul: &Matmul) -> Vec<(Schedule, Grid)> {
        if self.arch.warpgroups { self.wgmma(matmul) } else { self.mmq(matmul) }
    }

    /// The blocks of a full batch, with tiles of `m` by `n`.
    fn blocks(&self, matmul: &Matmul, m: usize, n: usize) -> usize {
        self.lowering.row_tiles(matmul, m) * segment_blocks(matmul, n).iter().sum::<usize>()
    }

    fn wgmma(&self, matmul: &Matmul) -> Vec<(Schedule, Grid)> {
        let operands = matmul.segments.iter().flat_map(|segment| &segment.operands);
        let formats = Vec::from_iter(operands.map(|it| self.plan[it.weights].packing().format));
        let mut tiles = WgmmaTile::candidates(self.lowering.rows_per_matrix(matmul));
        if formats.iter().all(|&format| format == &F16) {
            let units = self.lowering.units(matmul);
            tiles.iter_mut().for_each(|tile| *tile = tile.without_producers(units));
            tiles.retain(|tile| {
                tile.shared_bytes() + pair_bytes(matmul, tile.m) <= self.arch.shared_bytes
            });
        }
        // Schedules are numbered by estimated time. A wave of blocks lasts as long if it is not full.
        tiles.sort_by_key(|tile| {
            let waves = self.blocks(matmul, tile.m, tile.n()).div_ceil(self.arch.processors);
            waves * ((tile.m + OVERHEAD_ROWS) * tile.strips + OVERHEAD_ROWS)
        });
        let tile = self.step.choose(&tiles);

        // The stages of weights that wait in registers. Fetching them together takes twice as many,
        // and floats take several times as many.
        let (prefetch_stages, fetch_together) = match () {
            _ if formats.iter().any(|format| format.quantized().is_none()) => (1, false),
            _ if tile.loads_per_thread() == 1 => (2, true),
            _ => (3, false),
        };
        let stages = tile.stages();
        let schedule = Schedule {
            uses_warpgroups: true,
            min_resident_blocks: Some(tile.resident),
            shared_bytes: tile.shared_bytes(),
            epilogue_run: self.wgmma_run(matmul),
            constants: vec![
                ("TILE_M", tile.m),
                ("STRIPS", tile.strips),
                ("DEPTH", tile.depth),
                ("LOADERS", tile.loaders()),
                ("PREFETCH_STAGES", prefetch_stages),
                ("FETCH_TOGETHER", fetch_together.into()),
                ("PENDING", stages.pending),
                ("INPUT_STAGES", stages.inputs),
                ("WEIGHT_STAGES", stages.weights),
            ],
            ..Schedule::new("wgmma", tile.warps() * WARP)
        };
        self.tiled(schedule, matmul, tile.m, tile.n())
    }

    /// With four floats to a lane, each store of a warp fills whole sectors. Quantizing takes eight.
    fn wgmma_run(&self, matmul: &Matmul) -> usize {
        let most = if self.lowering.quantizes(matmul) { EPILOGUE_RUN } else { EPILOGUE_RUN / 2 };
        epilogue_run(matmul).min(most)
    }

    fn mmq(&self, matmul: &Matmul) -> Vec<(Schedule, Grid)> {
        // Schedule zero is the largest tile that the batch fills and that occupies the device.
        let mut tiles = MmqTile::LARGE.to_vec();
        tiles.retain(|tile| self.lowering.fills_tile(matmul, tile.m()));
        let occupies_device = |tile: &MmqTile| {
            self.lowering.device.is_occupied_by(self.blocks(matmul, tile.m(), tile.n()))
        };
        let default =
            tiles.iter().position(occupies_device).unwrap_or(tiles.len().saturating_sub(1));
        tiles.rotate_left(default);
        tiles.push(MmqTile::SMALL);
        let tile = self.step.choose(&tiles);

        let input = self.plan[matmul.input].element;
        // No other block covers the waits of one that has a multiprocessor to itself.
        let is_alone = self.blocks(matmul, tile.m(), tile.n()) <= self.arch.processors;
        let mut depth = if is_alone { tile.lone_depth() } else { tile.max_depth };
        let room = self.arch.shared_bytes - pair_bytes(matmul, tile.m());
        while depth > 1 && tile.shared_bytes(input, depth) > room {
            depth /= 2;
        }
        let schedule = Schedule {
            min_resident_blocks: Some(1),
            shared_bytes: tile.shared_bytes(input, depth),
            epilogue_run: epilogue_run(matmul),
            constants: vec![
                ("TILE_M", tile.m()),
                ("STRIPS", tile.strips()),
                ("LOADERS", tile.warps()),
                ("FRAGMENTS", tile.fragments_m),
                ("DEPTH", depth),
                ("F16_INPUT", (input == Element::F16).into()),
            ],
            ..Schedule::new("mmq", tile.warps() * WARP)
        };
        self.tiled(schedule, matmul, tile.m(), tile.n())
    }

    /// Completes the schedule of a skeleton with tiles of `m` by `n`. If the rows are routed, the
    /// kernel that groups them comes first.
    fn tiled(
        &self,
        mut schedule: Schedule,
        matmul: &Matmul,
        m: usize,
        n: usize,
    ) -> Vec<(Schedule, Grid)> {
        schedule.segments = segment_blocks(matmul, n);
        schedule.constants.push(("STAGES_BYTES", schedule.shared_bytes));
        schedule.constants.extend(self.lowering.tile_constants(matmul));
        schedule.constants.extend(routing_constants(matmul));
        schedule.shared_bytes += pair_bytes(matmul, m);
        let grid = self.lowering.tile_grid(matmul, schedule.segments.iter().sum(), m);
        let grouping = self.lowering.expert_tiles(matmul, m).map(|tiles| {
            let bytes_per_row = tiles.workspace_bytes.div_ceil(self.lowering.capacity());
            let schedule = Schedule {
                // A count for each thread and each expert, and one of tiles.
                shared_bytes: (THREADS + tiles.grid.x + 1) * size_of::<u32>(),
                constants: [&routing_constants(matmul)[..], &[("TILE_M", m)]].concat(),
                workspace: Workspace { bytes_per_row, counters_per_row: 0 },
                ..Schedule::new("group_pairs", THREADS)
            };
            (schedule, tiles.grid)
        });
        grouping.into_iter().chain([(schedule, grid)]).collect()
    }
}

/// The blocks that each segment takes. Its operands share a tile's `n` rows of weights.
fn segment_blocks(matmul: &Matmul, n: usize) -> Vec<usize> {
    segment_workgroups(matmul, |segment| n / segment.operands.len())
}

/// The shared memory for the pairs of a tile with `m` rows.
fn pair_bytes(matmul: &Matmul, m: usize) -> usize {
    if matmul.routing.is_some() { m * size_of::<u32>() } else { 0 }
}
