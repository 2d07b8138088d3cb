//! Where a tile keeps what.
//!
//! Tiles are those of [`Packing`] with their records cut into *strands*, so that the same piece of
//! all eight rows is one vector. Fields come first, each byte or 16-bit word a strand of its own,
//! and then unit after unit the words of the planes. A tile of floats is a vector for each column.

use bytemuck::{bytes_of, pod_read_unaligned};
use rayon::prelude::*;
use whipcrack_core::packing::{Packing, Stream, UNIT};
use whipcrack_core::tensor::Tensor;

use crate::simd::{LANES, Portable, Simd, Words};

pub struct Layout {
    pub packing: Packing,
    /// The width of each plane; none for floats, or for vectors of a codebook.
    pub planes: Vec<usize>,
    /// Where the planes, or the floats, start.
    pub body: usize,
    strands: Vec<Strand>,
}

/// The same bytes of each record of a stream.
#[derive(Clone, Copy)]
pub struct Strand {
    pub stream: Stream,
    /// Its first byte among a record's, and among those of the decoder's words.
    in_record: usize,
    in_words: usize,
    /// Its size in one row.
    pub bytes: usize,
    /// Where its first vector lies, and how far apart they are.
    pub at: usize,
    stride: usize,
}

impl Layout {
    pub fn new(packing: Packing) -> Self {
        let format = packing.format;
        let planes: Vec<usize> =
            format.quantized().iter().flat_map(|q| q.planes).map(|plane| plane.width).collect();
        // The size of a unit's codes or floats, and of the pieces that they are cut into.
        let (unit_bytes, piece) = match planes.iter().sum::<usize>() {
            0 if format.quantized().is_none() => (UNIT * format.bytes, format.bytes),
            bits => (UNIT * bits / 8, 4),
        };
        let units = packing.width / UNIT;
        let body = packing.tile_bytes - units * unit_bytes * LANES;
        let (mut strands, mut first, mut next_field) = (Vec::new(), 0, 0);
        for &stream in &packing.streams {
            // Where fields take the place of planes, they may lie across the halves of a word.
            let field = if unit_bytes == 0 { 4 } else { 2 };
            let bytes = if first < unit_bytes { piece } else { stream.bytes.min(field) };
            for in_record in (0..stream.bytes).step_by(bytes) {
                let in_words = first + in_record;
                let (at, stride) = if in_words < unit_bytes {
                    (body + in_words * LANES, unit_bytes * LANES)
                } else {
                    let at = next_field;
                    next_field += units / stream.units * bytes * LANES;
                    (at, bytes * LANES)
                };
                strands.push(Strand { stream, in_record, in_words, bytes, at, stride });
            }
            first += 4 * stream.words();
        }
        Self { packing, planes, body, strands }
    }

    /// The strand that starts at this byte of the decoder's words.
    pub fn strand(&self, byte: usize) -> Option<Strand> {
        self.strands.iter().copied().find(|strand| strand.in_words == byte)
    }

    /// Writes a tensor's tiles.
    pub fn fill(&self, tensor: &Tensor, tiles: &mut [u8]) {
        self.packing.repack(tensor, 0..tensor.rows(), tiles);
        tiles.par_chunks_mut(self.packing.tile_bytes).for_each_init(Vec::new, |records, tile| {
            (*tile).clone_into(records);
            self.interleave(Portable, records, tile, 0);
        });
    }

    /// Cuts the records of one of [`Packing`]'s tiles into strands, leaving out the first `skipped` streams.
    #[inline(always)]
    pub fn interleave(&self, simd: impl Simd, records: &[u8], tile: &mut [u8], skipped: usize) {
        for strands in self.strands.chunk_by(|a, b| a.stream == b.stream).skip(skipped) {
            let Strand { stream, bytes, at, stride, .. } = strands[0];
            let len = self.packing.width / UNIT / stream.units * stream.bytes * LANES;
            let records = &records[stream.offset..][..len];
            // The four words of a plane's record become neighbouring vectors.
            if (stream.bytes, bytes) == (16, 4) && strands[3].at == at + 3 * size_of::<Words>() {
                const BYTES: usize = size_of::<[Words; 4]>();
                for (rows, vectors) in
                    records.as_chunks::<BYTES>().0.iter().zip(tile[at..].chunks_mut(stride))
                {
                    vectors[..BYTES]
                        .copy_from_slice(bytes_of(&simd.deinterleave(pod_read_unaligned(rows))));
                }
                continue;
            }
            for strand in strands {
                match (stream.bytes, bytes) {
                    (1, _) => strand.copy::<1>(records, 1, tile),
                    (2, 2) => strand.copy::<2>(records, 2, tile),
                    (8, 4) => strand.copy::<4>(records, 8, tile),
                    (record, 2) => strand.copy::<2>(records, record, tile),
                    (record, _) => strand.copy::<4>(records, record, tile),
                }
            }
        }
    }
}

impl Strand {
    /// `record` is the stream's size, as a constant where it is a common one.
    #[inline(always)]
    fn copy<const BYTES: usize>(&self, records: &[u8], record: usize, tile: &mut [u8]) {
        let first = self.in_record.min(record - BYTES);
        let vectors = tile[self.at..].chunks_mut(self.stride);
        for (rows, vector) in records.chunks_exact(record * LANES).zip(vectors) {
            let lanes: &mut [[u8; BYTES]] = &mut vector.as_chunks_mut().0[..LANES];
            for (row, lane) in lanes.iter_mut().enumerate() {
                lane.copy_from_slice(&rows[row * record + first..][..BYTES]);
            }
        }
    }
}
