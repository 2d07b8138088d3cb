//! Packed weights, in any format that a description can express.
//!
//! A tile is eight rows, one for each lane of a vector, so dot products need no sums across lanes.
//! Codes are unpacked in registers, by kernels that know only the planes' widths and the table of
//! levels, if there is one. Scales and minimums are left to the format's own expressions, run over
//! many units at once, and so are the vectors of a codebook.

mod dot;
mod fields;
mod layout;

use std::sync::Arc;

use memmap2::MmapMut;
use whipcrack_core::formats::Levels;
use whipcrack_core::packing::{Decoder, Packing};
use whipcrack_core::tensor::Tensor;

use crate::memory::{Region, Scratch};
use crate::simd::{LANES, Simd};
use fields::Fields;
use layout::Layout;

/// A matrix in tiles. `Weights<()>` has no tiles of its own, and reads those of a GPU.
pub struct Weights<Tiles = Arc<Region>> {
    tiles: Tiles,
    layout: Layout,
    /// Gives each unit's scales, its minimums and any codes that lie in no plane, or else each float.
    fields: Fields,
    /// Scales in a unit; none for floats.
    groups: usize,
    has_mins: bool,
    table: Option<&'static [i8; 16]>,
}

impl Weights {
    /// The bytes that a tensor takes.
    pub fn size_of(tensor: &Tensor) -> usize {
        Packing::new(tensor.format, tensor.width(), LANES).size_of(tensor.rows())
    }

    /// Repacks a tensor into `tiles`, which has that size.
    pub fn new(tensor: &Tensor, mut tiles: MmapMut) -> Self {
        let layout = Layout::new(Packing::new(tensor.format, tensor.width(), LANES));
        layout.fill(tensor, &mut tiles);
        Self::with(layout, Region::of(tiles))
    }

    /// Weights that a step will leave in `tiles`, for [`Self::interleave`].
    pub fn computed(packing: &Packing, tiles: Arc<Region>) -> Self {
        Self::with(Layout::new(packing.clone()), tiles)
    }

    /// Turns one of [`Packing`]'s tiles into ours, in place.
    pub fn interleave(&self, simd: impl Simd, scratch: &mut Scratch, tile: usize) {
        let size = self.layout.packing.tile_bytes;
        self.layout.interleave(simd, self.tile(tile), scratch.take(size), 0);
        self.tiles.put::<u8>(tile * size, scratch.take(size));
    }

    fn tile(&self, tile: usize) -> &[u8] {
        let size = self.layout.packing.tile_bytes;
        self.tiles.get(tile * size, size).expect("the matrix has that tile")
    }
}

impl Weights<()> {
    /// For weights of this packing, whose tiles must have a row for each lane.
    pub fn of(packing: &Packing) -> Self {
        assert_eq!(packing.tile_rows, LANES);
        Self::with(Layout::new(packing.clone()), ())
    }
}

impl<Tiles> Weights<Tiles> {
    fn with(layout: Layout, tiles: Tiles) -> Self {
        let format = layout.packing.format;
        let (fields, groups, has_mins) = match Decoder::of(format) {
            Decoder::Floats(weights) => (Fields::new(&layout, &weights[..1]), 0, false),
            Decoder::Codes { scales, mins, codes } => {
                let computed = if layout.planes.is_empty() { &codes[..] } else { &[] };
                let outputs = [&scales[..], &mins, computed].concat();
                (Fields::new(&layout, &outputs), scales.len(), !mins.is_empty())
            }
        };
        let table = format.quantized().and_then(|quantized| match quantized.levels {
            Levels::Even { .. } | Levels::Vectors(_) => None,
            Levels::Table(table) => Some(table),
        });
        Self { tiles, layout, fields, groups, has_mins, table }
    }

    /// Weights in a row.
    pub fn width(&self) -> usize {
        self.layout.packing.width
    }
}
