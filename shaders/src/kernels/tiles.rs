//! The tiles of matmuls on cooperative matrices. M counts rows of activations, and N of weights.

use whipcrack_core::formats::{Format, Levels};
use whipcrack_core::plan::Matmul;
use whipcrack_lowering::largest_divisor;

use super::Job;
use super::matmul::weight_rows;

/// Each row in shared memory is padded by this many bytes, to avoid bank conflicts.
const ROW_PADDING: usize = 16;
/// The shared memory that is left for the tables of weight formats: 16 words for each of four.
const LEVELS_BYTES: usize = 256;
/// How much slower workgroups run that have a processor to themselves than two that share one.
const UNPAIRED_COST: f32 = 1.15;

/// A workgroup's share of a matmul, and how its subgroups are arranged over it.
#[derive(Clone, Copy)]
pub(super) struct Tile {
    pub fragments_m: usize,
    pub fragments_n: usize,
    pub subgroups_m: usize,
    pub subgroups_n: usize,
    /// The units of the inner dimension in one stage.
    pub depth: usize,
    /// The workgroups for each processor that make it worthwhile.
    min_occupancy: f32,
    /// Whether two of them fill a processor, so that they run in waves of twice the processors.
    paired: bool,
}

/// Workgroups that share a processor hide each other's latency, and must be small in shared memory.
/// One that has a processor to itself needs more subgroups and deeper stages.
#[rustfmt::skip]
const TILES: [Tile; 8] = [
    Tile { fragments_m: 8, fragments_n: 8, subgroups_m: 2, subgroups_n: 2, depth: 1, min_occupancy: 1.0, paired: true },
    Tile { fragments_m: 8, fragments_n: 8, subgroups_m: 4, subgroups_n: 2, depth: 2, min_occupancy: 0.5, paired: false },
    Tile { fragments_m: 8, fragments_n: 4, subgroups_m: 2, subgroups_n: 2, depth: 2, min_occupancy: 1.0, paired: false },
    Tile { fragments_m: 4, fragments_n: 4, subgroups_m: 2, subgroups_n: 2, depth: 2, min_occupancy: 1.0, paired: false },
    Tile { fragments_m: 4, fragments_n: 4, subgroups_m: 4, subgroups_n: 2, depth: 4, min_occupancy: 0.25, paired: false },
    Tile { fragments_m: 1, fragments_n: 4, subgroups_m: 1, subgroups_n: 4, depth: 2, min_occupancy: 2.0, paired: false },
    Tile { fragments_m: 1, fragments_n: 4, subgroups_m: 1, subgroups_n: 4, depth: 4, min_occupancy: 0.0, paired: false },
    Tile { fragments_m: 1, fragments_n: 2, subgroups_m: 1, subgroups_n: 2, depth: 4, min_occupancy: 0.0, paired: false },
];

impl Tile {
    pub fn subgroups(&self) -> usize {
        self.subgroups_m * self.subgroups_n
    }
}

/// What a skeleton needs for its tile.
#[derive(Clone, Copy)]
pub(super) struct Footprint {
    /// Bytes of shared memory for a unit of activations.
    pub input_unit: usize,
    /// And for a unit of weights.
    pub weight_unit: usize,
    /// The most accumulator fragments that a subgroup can keep.
    pub fragments: usize,
    /// Whether two workgroups with the largest tile fit a processor's registers.
    pub may_pair: bool,
}

impl Job<'_> {
    /// The tiles that the batch fills, by schedule number. The first is the largest that keeps the
    /// device busy, its last wave included.
    pub(super) fn tiles_for(
        &self,
        matmul: &Matmul,
        side: usize,
        footprint: Footprint,
    ) -> Vec<Tile> {
        let weight_rows = weight_rows(matmul);
        // A paired tile has too few subgroups to hide the latency of looking levels up.
        let mut quantized = self.formats(matmul).filter_map(Format::quantized);
        let may_pair = footprint.may_pair
            && quantized.all(|format| matches!(format.levels, Levels::Even { .. }));
        let is_filled = |tile: &Tile| {
            tile.fragments_m == 1 || self.lowering.fills_tile(matmul, tile.fragments_m * side)
        };
        let is_worthwhile = |tile: &Tile| {
            let workgroups = self.lowering.row_tiles(matmul, tile.fragments_m * side)
                * weight_rows.div_ceil(tile.fragments_n * side);
            let time = |sharing: usize| {
                (workgroups.div_ceil(sharing * self.target.processors) * sharing) as f32
            };
            workgroups as f32 >= tile.min_occupancy * self.target.processors as f32
                && (!tile.paired || may_pair && time(2) <= UNPAIRED_COST * time(1))
        };
        let fitted = |tile: Tile| self.fitted(tile, matmul, side, footprint);
        let tiles: Vec<Tile> = TILES.into_iter().filter(is_filled).filter_map(fitted).collect();
        let default = tiles.iter().position(is_worthwhile).unwrap_or(0);
        // Its neighbours are the likeliest to beat it.
        let mut numbered = Vec::from_iter(tiles.into_iter().enumerate());
        numbered.sort_by_key(|&(n, _)| n.abs_diff(default));
        numbered.into_iter().map(|(_, tile)| tile).collect()
    }

    /// The tile with enough subgroups for its accumulators, and no deeper than shared memory allows.
    fn fitted(
        &self,
        mut tile: Tile,
        matmul: &Matmul,
        side: usize,
        footprint: Footprint,
    ) -> Option<Tile> {
        while tile.fragments_m * tile.fragments_n > tile.subgroups() * footprint.fragments {
            if tile.fragments_m / tile.subgroups_m >= tile.fragments_n / tile.subgroups_n {
                tile.subgroups_m *= 2;
            } else {
                tile.subgroups_n *= 2;
            }
        }
        let (m, n) = (tile.fragments_m * side, tile.fragments_n * side);
        // Each subgroup passes a fragment of sums to its epilogue through a staging tile.
        let staging = tile.subgroups() * side * side * size_of::<f32>();
        let pairs = if matmul.routing.is_some() { m * size_of::<u32>() } else { 0 };
        let others = staging + pairs + ROW_PADDING * (m + n) + LEVELS_BYTES;
        let room = self.target.shared_bytes.checked_sub(others)?;
        let max_depth = room / (m * footprint.input_unit + n * footprint.weight_unit);
        let threads = tile.subgroups() * self.target.subgroups.matrices;
        // With few registers, a thread brings in one unit of weights at most.
        let max_depth =
            max_depth.min(if self.target.few_registers { threads / n } else { usize::MAX });
        let units = self.lowering.units(matmul);
        (max_depth > 0 && threads <= self.target.threads)
            .then(|| Tile { depth: largest_divisor(units, 1, tile.depth.min(max_depth)), ..tile })
    }
}
