//! The tiles of products on cooperative matrices.

use whipcrack_core::grid::largest_part;

use super::Job;

/// A workgroup's share of a product, in fragments, and how its subgroups are arranged over it.
#[derive(Clone, Copy)]
pub(super) struct Tile {
    pub down: usize,
    pub across: usize,
    pub subgroups: [usize; 2],
    /// The units that it takes at a time.
    pub depth: usize,
    /// The workgroups that make it worthwhile, in quarters of the device's processors.
    quarters: usize,
}

/// Workgroups that share a processor hide each other's waits, and must be small in shared memory.
/// One that has a processor to itself needs more subgroups and longer turns.
const TILES: [Tile; 8] = [
    Tile { down: 8, across: 8, subgroups: [2, 2], depth: 1, quarters: 4 },
    Tile { down: 8, across: 8, subgroups: [4, 2], depth: 2, quarters: 2 },
    Tile { down: 8, across: 4, subgroups: [2, 2], depth: 2, quarters: 4 },
    Tile { down: 4, across: 4, subgroups: [2, 2], depth: 2, quarters: 4 },
    Tile { down: 4, across: 4, subgroups: [4, 2], depth: 4, quarters: 1 },
    Tile { down: 1, across: 4, subgroups: [1, 4], depth: 2, quarters: 8 },
    Tile { down: 1, across: 4, subgroups: [1, 4], depth: 4, quarters: 0 },
    Tile { down: 1, across: 2, subgroups: [1, 2], depth: 4, quarters: 0 },
];

/// What a skeleton needs for its tile.
#[derive(Clone, Copy)]
pub(super) struct Footprint {
    /// Shared bytes for a unit of activations, and for one of weights.
    pub row: usize,
    pub line: usize,
    /// The most fragments of sums that a subgroup can keep.
    pub fragments: usize,
}

impl Job<'_> {
    /// The tiles that the batch fills. The first is the largest that keeps the device busy.
    pub(super) fn tiles_for(
        &self,
        lines: usize,
        units: usize,
        side: usize,
        footprint: Footprint,
    ) -> Vec<Tile> {
        let filled = |tile: &Tile| tile.down == 1 || 2 * self.capacity() > tile.down * side;
        let busy = |tile: &Tile| {
            let groups =
                self.capacity().div_ceil(tile.down * side) * lines.div_ceil(tile.across * side);
            4 * groups >= tile.quarters * self.target.processors
        };
        let fitted = |tile: Tile| self.fitted(tile, units, side, footprint);
        let tiles: Vec<Tile> = TILES.into_iter().filter(filled).filter_map(fitted).collect();
        let guess = tiles.iter().position(busy).unwrap_or(0);
        // Its neighbours are the likeliest to beat it.
        let mut numbered = Vec::from_iter(tiles.into_iter().enumerate());
        numbered.sort_by_key(|&(n, _)| n.abs_diff(guess));
        numbered.into_iter().map(|(_, tile)| tile).collect()
    }

    /// The tile with enough subgroups for its sums, and no deeper than shared memory allows.
    fn fitted(
        &self,
        mut tile: Tile,
        units: usize,
        side: usize,
        footprint: Footprint,
    ) -> Option<Tile> {
        let [tall, wide] = &mut tile.subgroups;
        while tile.down * tile.across > *tall * *wide * footprint.fragments {
            *if tile.down / *tall >= tile.across / *wide { &mut *tall } else { &mut *wide } *= 2;
        }
        let (subgroups, rows, lines) = (*tall * *wide, tile.down * side, tile.across * side);
        let staging_and_padding = subgroups * side * side * 4 + 16 * (rows + lines);
        let room = self.target.shared_bytes.checked_sub(staging_and_padding)?
            / (rows * footprint.row + lines * footprint.line);
        let fits = room > 0 && subgroups * self.target.subgroups.matrices <= self.target.threads;
        fits.then(|| Tile { depth: largest_part(units, 1, tile.depth.min(room)), ..tile })
    }
}
