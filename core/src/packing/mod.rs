//! How weights lie in a backend's memory, derived from their format's description.
//!
//! A thread handles a *unit* of 32 weights at a time. A unit's bits are spread over a few
//! *streams*, one for each bit plane and one for each span of scales, whose records are aligned
//! and 1 to 16 bytes long. Rows are interleaved in *tiles*: within a tile, a stream holds the first
//! record of every row, then the second, and so on. Threads that take neighbouring rows and
//! neighbouring units therefore read neighbouring bytes.
//!
//! A plane of `w` bits takes `w` words. The four codes that make the decoder's word `j` lie in
//! the four bytes of plane word `j % w`, at bit `j / w * w`, so one shift and one mask free them.
//! A format with a codebook has no planes, and its fields lie end to end instead. Nothing is
//! requantized; only scales narrower than a byte, and folded codes, take more room than in the file.

mod decoder;
mod records;
mod repack;

pub use decoder::Decoder;

use self::records::Records;
use crate::expr::Expr;
use crate::formats::Format;

/// Weights in a unit, and activations that share a scale.
pub const UNIT: usize = 32;

/// The layout of one matrix.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Packing {
    /// The weights' format.
    pub format: &'static Format,
    /// Weights in a row, a multiple of [`UNIT`] and of the format's block.
    pub width: usize,
    /// Rows in a tile. The last tile is padded with zeros.
    pub tile_rows: usize,
    /// The streams. [`Decoder`] numbers a unit's words through them in order.
    pub streams: Vec<Stream>,
    /// The size of a tile, a multiple of 16.
    pub tile_bytes: usize,
}

/// One part of every unit's bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stream {
    /// The size of a record: 1, 2, 4, 8 or 16. A record of one or two bytes is the low end of a
    /// word whose other bits may hold anything.
    pub bytes: usize,
    /// How many consecutive units share a record.
    pub units: usize,
    /// Where the stream starts in a tile, a multiple of 16.
    pub offset: usize,
}

impl Stream {
    /// The words that a record fills.
    pub fn words(&self) -> usize {
        self.bytes.div_ceil(4)
    }
}

impl Packing {
    /// Lays out rows of `width` weights in tiles of `tile_rows`.
    pub fn new(format: &'static Format, width: usize, tile_rows: usize) -> Self {
        assert!(width.is_multiple_of(UNIT.max(format.block)));
        let mut tile_bytes = 0;
        let streams = Records::of(format).sizes.into_iter().map(|(bytes, units)| {
            let offset = tile_bytes;
            tile_bytes += (width / UNIT / units * tile_rows * bytes).next_multiple_of(16);
            Stream { bytes, units, offset }
        });
        Self { format, width, tile_rows, streams: streams.collect(), tile_bytes }
    }

    /// The bytes that a matrix of `rows` rows takes.
    pub fn size_of(&self, rows: usize) -> usize {
        rows.div_ceil(self.tile_rows) * self.tile_bytes
    }

    /// For a format of floats, the row and column of the one that lies at a place, if the tiles are
    /// read as a plain matrix of the same width.
    pub fn float_at(&self, [row, col]: [Expr; 2]) -> [Expr; 2] {
        let (record, units) = (self.streams[0].bytes / self.format.bytes, self.width / UNIT);
        let place = &row % self.tile_rows * self.width + col;
        let (line, run) = (&place / record % self.tile_rows, &place / (record * self.tile_rows));
        let (stream, unit) = (&run / units, run % units);
        [
            row / self.tile_rows * self.tile_rows + line,
            unit * UNIT + stream * record + place % record,
        ]
    }

    /// The byte at which a stream keeps its record for one unit of one row.
    #[inline]
    fn address(&self, stream: &Stream, row: usize, unit: usize) -> usize {
        let record = unit / stream.units * self.tile_rows + row % self.tile_rows;
        row / self.tile_rows * self.tile_bytes + stream.offset + record * stream.bytes
    }
}
