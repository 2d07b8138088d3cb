//! Dot products of a tile with some rows of activations, and decoding of a row.
//!
//! Each lane adds up its row's units from first to last, and each row of activations has a sum of
//! its own, so no result depends on how the work is divided or on what else is in the batch.

use std::array;
use std::ops::Range;

use bytemuck::cast_slice;
use whipcrack_core::packing::UNIT;

use super::Weights;
use crate::memory::Scratch;
use crate::program::{RUN, Values};
use crate::q8::Unit;
use crate::simd::{Floats, LANES, Simd, Words, lanes};

/// Units, or columns of floats, whose fields are evaluated at once.
const CHUNK: usize = RUN / LANES;

/// How many bytes ahead of the arithmetic weights are prefetched: more than a core reads within
/// memory's latency. With less, the arithmetic and the reading would not overlap.
const LOOKAHEAD: usize = 8192;

/// How a unit's codes are stored: the widths of their planes, and the table that they index.
type Coding<'a> = (&'a [usize], Option<&'a [i8; 16]>);

/// A chunk of a quantized tile, and the activations that it multiplies.
struct Chunk<'a> {
    codes: &'a [Words],
    /// For each group of a unit.
    scales: [&'a [Floats]; 2],
    mins: Option<[&'a [Floats]; 2]>,
    /// For each unit, one for each of the `rows`.
    x: &'a [Unit],
    rows: usize,
    /// Where the first unit's sums are.
    first_sum: usize,
    /// Where to prefetch, and how far that moves with each unit.
    ahead: (*const u8, usize),
}

impl Weights {
    /// Sets each of `sums` to the dot products of a quantized tile with one row of the band `x`.
    pub fn dot_codes(
        &self,
        simd: impl Simd,
        scratch: &mut Scratch,
        tile: usize,
        x: &[Unit],
        sums: &mut [Floats],
    ) {
        let tile = self.tile(tile);
        self.dot_tile::<false>(
            simd,
            scratch,
            (tile, &[], tile.as_ptr().wrapping_add(LOOKAHEAD)),
            x,
            sums,
        );
    }

    /// Sets each of `sums` to the dot products of a tile of floats with one of the rows `x`.
    pub fn dot_floats(
        &self,
        simd: impl Simd,
        scratch: &mut Scratch,
        tile: usize,
        x: &[f32],
        sums: &mut [Floats],
    ) {
        let (tile, width) = (self.tile(tile), self.width());
        let (ahead, ahead_step) = (tile.as_ptr().wrapping_add(LOOKAHEAD), tile.len() / width);
        sums.fill([0.0; LANES]);
        simd.enter(
            #[inline(always)]
            || {
                for first in (0..width).step_by(CHUNK) {
                    simd.prefetch(ahead.wrapping_add(first * ahead_step), CHUNK * ahead_step);
                    let weights =
                        self.fields.run(simd, scratch, tile, first..first + CHUNK).output(0);
                    let (fours, rest) = sums.as_chunks_mut::<4>();
                    let rows = |row: usize| &x[row * width + first..];
                    for (n, sums) in fours.iter_mut().enumerate() {
                        add_floats(simd, weights, rows(4 * n), width, sums);
                    }
                    for (row, sum) in (4 * fours.len()..).zip(rest) {
                        add_floats(simd, weights, rows(row), width, array::from_mut(sum));
                    }
                }
            },
        );
    }

    /// Decodes the weights of a row from column `col` on, a whole number of units.
    pub fn decode(
        &self,
        simd: impl Simd,
        scratch: &mut Scratch,
        row: usize,
        col: usize,
        out: &mut [f32],
    ) {
        let (tile, lane) = (self.tile(row / LANES), row % LANES);
        for (unit, out) in (col / UNIT..).zip(out.as_chunks_mut::<UNIT>().0) {
            if self.groups == 0 {
                let floats = self.evaluate(simd, scratch, tile, unit * UNIT..(unit + 1) * UNIT);
                out.iter_mut().zip(floats.output::<Floats>(0)).for_each(|(out, x)| *out = x[lane]);
                continue;
            }
            let fields = self.evaluate(simd, scratch, tile, unit..unit + 1);
            let mut computed = Vec::new();
            let words = self.codes(tile, unit..unit + 1, &fields, &mut computed);
            let codes = simd.enter(
                #[inline(always)]
                || unpack(simd, words, (self.planes(), self.table)).map(|word| word[lane]),
            );
            let (field, size) = (|n: usize| fields.output::<f32>(n)[lane], UNIT / self.groups);
            let groups = out.chunks_mut(size).zip(cast_slice::<_, i8>(&codes).chunks(size));
            for (group, (out, codes)) in groups.enumerate() {
                let (scale, min) =
                    (field(group), if self.has_mins { field(self.groups + group) } else { 0.0 });
                out.iter_mut()
                    .zip(codes)
                    .for_each(|(out, &code)| *out = scale * f32::from(code) - min);
            }
        }
    }
}

impl Weights<()> {
    /// The partial sums that a GPU would compute from one of its tiles, each for every row of `x`. The
    /// next tile is prefetched.
    pub fn partial_sums(
        &self,
        simd: impl Simd,
        [staging, scratch]: &mut [Scratch; 2],
        records: &[u8],
        x: &[Unit],
        sums: &mut [Floats],
    ) {
        // Plain four-bit codes are the first stream, and are multiplied where they lie.
        let is_plain = (self.planes(), self.table, self.groups) == (&[4], None, 1);
        let in_place = cast_slice(&records[..if is_plain { self.width() * LANES / 2 } else { 0 }]);
        let tile = staging.take(records.len());
        simd.enter(
            #[inline(always)]
            || self.layout.interleave(simd, records, tile, usize::from(is_plain)),
        );
        let tile = (&*tile, in_place, records.as_ptr_range().end);
        self.dot_tile::<true>(simd, scratch, tile, x, sums);
    }
}

impl<Tiles> Weights<Tiles> {
    /// The dot products of a quantized tile. Unless `records` is empty, it holds the codes in the GPU's
    /// layout. A tile's worth of memory is prefetched from `ahead` on. With `AS_GPU`, this rounds as a
    /// GPU's matvec does, and the units go to the partial sums in `sums` in turn.
    fn dot_tile<const AS_GPU: bool>(
        &self,
        simd: impl Simd,
        scratch: &mut Scratch,
        (tile, records, ahead): (&[u8], &[Words], *const u8),
        x: &[Unit],
        sums: &mut [Floats],
    ) {
        let units = self.width() / UNIT;
        let (rows, ahead_step) = (x.len() / units, tile.len() / units);
        let mut computed = Vec::new();
        sums.fill([0.0; LANES]);
        for first in (0..units).step_by(CHUNK) {
            let units = first..units.min(first + CHUNK);
            let fields = self.evaluate(simd, scratch, tile, units.clone());
            let last = self.groups - 1;
            let chunk = Chunk {
                codes: match records {
                    [] => self.codes(tile, units.clone(), &fields, &mut computed),
                    _ => &records[4 * units.start..4 * units.end],
                },
                scales: [fields.output(0), fields.output(last)],
                mins: self
                    .has_mins
                    .then(|| [fields.output(self.groups), fields.output(self.groups + last)]),
                rows,
                first_sum: first * rows % sums.len(),
                x: &x[first * rows..units.end * rows],
                ahead: (ahead.wrapping_add(first * ahead_step), ahead_step),
            };
            macro_rules! add {
                ($planes:expr, $table:expr, $groups:expr) => {
                    add!($planes, $table, $groups, false)
                };
                ($planes:expr, $table:expr, $groups:expr, $are_records:expr) => {
                    simd.enter(
                        #[inline(always)]
                        || {
                            chunk.add::<AS_GPU>(
                                simd,
                                sums,
                                ($planes, $table),
                                ($groups, $are_records),
                            )
                        },
                    )
                };
            }
            // Common widths get a copy of the kernel in which they are constants.
            match (self.planes(), self.table, self.groups) {
                _ if AS_GPU && !records.is_empty() => add!(&[4], None, 1, true),
                ([8], None, 1) => add!(&[8], None, 1),
                ([8], None, 2) => add!(&[8], None, 2),
                ([4, 2], None, 2) => add!(&[4, 2], None, 2),
                ([4, 1], None, 1) => add!(&[4, 1], None, 1),
                ([4], None, 1) => add!(&[4], None, 1),
                ([4], Some(table), 1) => add!(&[4], Some(table), 1),
                ([2, 1], None, 2) => add!(&[2, 1], None, 2),
                ([2], None, 2) => add!(&[2], None, 2),
                (planes, table, groups) => add!(planes, table, groups),
            }
        }
    }

    fn evaluate<'a>(
        &'a self,
        simd: impl Simd,
        scratch: &'a mut Scratch,
        tile: &[u8],
        units: Range<usize>,
    ) -> Values<'a> {
        simd.enter(
            #[inline(always)]
            || self.fields.run(simd, scratch, tile, units),
        )
    }

    /// The widths of the planes that [`Self::codes`] gives.
    fn planes(&self) -> &[usize] {
        if self.layout.planes.is_empty() { &[8] } else { &self.layout.planes }
    }

    /// The words of the planes of some units. Codes that came with the `fields` become one of int8.
    fn codes<'a>(
        &self,
        tile: &'a [u8],
        units: Range<usize>,
        fields: &Values,
        computed: &'a mut Vec<Words>,
    ) -> &'a [Words] {
        let bits: usize = self.layout.planes.iter().sum();
        if bits > 0 {
            return &cast_slice(&tile[self.layout.body..])[units.start * bits..units.end * bits];
        }
        let first = self.groups * (1 + usize::from(self.has_mins));
        let words: [&[Words]; UNIT / 4] = array::from_fn(|j| fields.output(first + j));
        computed.clear();
        (0..units.len()).for_each(|unit| computed.extend(words.map(|words| words[unit])));
        computed
    }
}

/// A unit's codes as int8, four to a word, from the words of its planes.
#[inline(always)]
fn unpack(simd: impl Simd, words: &[Words], (planes, table): Coding) -> [Words; UNIT / 4] {
    let mut codes = add_plane(simd, [[0; LANES]; UNIT / 4], words, 0, planes[0]);
    for n in 1..planes.len() {
        codes = add_plane(simd, codes, words, planes[..n].iter().sum(), planes[n]);
    }
    match table {
        Some(table) => lanes(
            #[inline(always)]
            |j| simd.look_up(table, codes[j]),
        ),
        None => codes,
    }
}

/// Adds to the codes the plane of `width` bits that starts at their bit `place`.
#[inline(always)]
fn add_plane(
    simd: impl Simd,
    codes: [Words; UNIT / 4],
    words: &[Words],
    place: usize,
    width: usize,
) -> [Words; UNIT / 4] {
    let mask = (0x0101_0101 * ((1 << width) - 1)) << place;
    lanes(
        #[inline(always)]
        |j| simd.insert(codes[j], words[place + j % width], j / width * width, place, mask),
    )
}

/// Adds the dot products of a chunk of floats to `N` sums, whose rows start `width` apart in `x`.
#[inline(always)]
fn add_floats<const N: usize>(
    simd: impl Simd,
    weights: &[Floats],
    x: &[f32],
    width: usize,
    sums: &mut [Floats; N],
) {
    let (weights, mut parts) = (&weights[..CHUNK], [[[0.0; LANES]; 2]; N]);
    let x: [&[f32]; N] = array::from_fn(|row| &x[row * width..][..CHUNK]);
    for pair in 0..CHUNK / 2 {
        for row in 0..N {
            let ([even, odd], k) = (&mut parts[row], 2 * pair);
            *even = simd.mul_add(weights[k], [x[row][k]; LANES], *even);
            *odd = simd.mul_add(weights[k + 1], [x[row][k + 1]; LANES], *odd);
        }
    }
    for (sum, [even, odd]) in sums.iter_mut().zip(parts) {
        *sum = simd.add(*sum, simd.add(even, odd));
    }
}

impl Chunk<'_> {
    #[inline(always)]
    fn add<const AS_GPU: bool>(
        self,
        simd: impl Simd,
        sums: &mut [Floats],
        coding: Coding,
        form: (usize, bool),
    ) {
        match (self.rows, sums) {
            (1, sums) if AS_GPU => self.add_units::<true>(simd, sums, 1, coding, form),
            (_, [sum]) => {
                // A lone sum stays in a register.
                let mut local = [*sum];
                self.add_units::<AS_GPU>(simd, &mut local, 1, coding, form);
                *sum = local[0];
            }
            (rows, sums) => self.add_units::<AS_GPU>(simd, sums, rows, coding, form),
        }
    }

    #[inline(always)]
    fn add_units<const AS_GPU: bool>(
        self,
        simd: impl Simd,
        sums: &mut [Floats],
        rows: usize,
        coding: Coding,
        (groups, are_records): (usize, bool),
    ) {
        let (bits, size) = (coding.0.iter().sum::<usize>(), UNIT / 4 / groups);
        let code_bits = if coding.1.is_some() { 8 } else { bits };
        let ((ahead, ahead_step), mut first) =
            (self.ahead, if AS_GPU { self.first_sum } else { 0 });
        let units = self.codes.chunks_exact(bits).zip(self.x.chunks_exact(rows));
        for (unit, (words, x)) in (0..self.scales[0].len()).zip(units) {
            // A unit's share of the fields is at most another word.
            simd.prefetch(ahead.wrapping_add(unit * ahead_step), (bits + 1) * size_of::<Words>());
            let codes = unpack(simd, words, coding);
            let scales = [self.scales[0][unit], self.scales[groups - 1][unit]];
            let mins = self.mins.map(|mins| [mins[0][unit], mins[groups - 1][unit]]);
            for (x, sum) in x.iter().zip(&mut sums[first..]) {
                let low = match words.first_chunk().filter(|_| are_records) {
                    Some(records) => simd.dot_records(records, &x.codes),
                    None => simd.dot(&codes[..size], &x.codes[..size], code_bits),
                };
                let scale = [x.scale; LANES];
                let (a, b) = if groups == 2 {
                    let high = simd.dot(&codes[size..], &x.codes[size..], code_bits);
                    match AS_GPU {
                        true => (simd.mul_add(scales[0], low, simd.mul(scales[1], high)), scale),
                        false => (simd.mul_add(scales[1], high, simd.mul(scales[0], low)), scale),
                    }
                } else if AS_GPU {
                    (simd.mul(scales[0], scale), low)
                } else {
                    (simd.mul(scales[0], low), scale)
                };
                *sum = simd.mul_add(a, b, *sum);
                if let Some(mins) = mins {
                    *sum = simd.mul_add(mins[0], [x.offsets[groups - 1]; LANES], *sum);
                    if groups == 2 {
                        *sum = simd.mul_add(mins[1], [x.offsets[2]; LANES], *sum);
                    }
                }
            }
            if AS_GPU {
                first = if first + rows == sums.len() { 0 } else { first + rows };
            }
        }
    }
}
