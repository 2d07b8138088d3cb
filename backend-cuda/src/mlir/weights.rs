//! The hooks of `weights.cuh`, from a matrix's packing and its format's decoder.

use whipcrack_core::expr::{Expr, Prim, Var};
use whipcrack_core::formats::{Format, Levels, Quantized};
use whipcrack_core::packing::{Decoder, Packing, Stream, UNIT};
use whipcrack_lowering::{Matrix, factor_of, has_minimum, has_sub_blocks};

use super::body::{Body, Scope};
use super::builder::{I32, PTR, Value};
use crate::arch::WARP;

/// What a skeleton wants of a unit.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Wanted {
    Floats,
    /// Codes, from the formats that have them.
    Codes,
    /// Codes with the format's zero point already subtracted, so that no minimum is needed. That
    /// pays where a decoded unit multiplies many rows.
    CentredCodes,
}

/// One stream's part of a unit.
struct Record<'c> {
    address: Value<'c>,
    /// Its first byte in its tile's part of the stream.
    offset: Value<'c>,
    bytes: Value<'c>,
    /// Its first word in a `Packed`.
    word: usize,
}

impl<'b, 'c> Scope<'b, 'c> {
    pub fn weights(self, matrices: &[Matrix], wanted: Wanted) {
        let ir = self.ir;
        let each = || matrices.iter().map(|matrix| (matrix.number, matrix));
        ir.cases("fetch", (&[PTR, I32, I32, I32, PTR], 1), each(), |values, matrix| {
            let &[frame, _, col, unit, packed] = values else { unreachable!() };
            for Record { address, bytes, word, .. } in self.records(matrix, [frame, unit, col]) {
                ir.call("fetch_record", &[address, bytes, ir.field(packed, I32, word)], &[]);
            }
        });

        let decoder = |matrix: &Matrix| match (self.packing(matrix).format, wanted) {
            (format, Wanted::CentredCodes) => centred(format),
            (format, _) => Decoder::of(format),
        };
        let coded = |matrix: &Matrix| {
            wanted != Wanted::Floats && self.packing(matrix).format.quantized().is_some()
        };
        for (name, as_codes) in [("dequantize", false), ("decode", true)] {
            let cases = each().filter(|&(_, matrix)| coded(matrix) == as_codes);
            ir.cases(name, (&[I32, PTR, PTR], 0), cases, |values, matrix| {
                let mut body = self.unpacked(matrix, values[1]);
                let outputs =
                    if as_codes { codes(decoder(matrix)) } else { floats(decoder(matrix)) };
                ir.put(values[2], &Vec::from_iter(outputs.iter().map(|expr| body.value(expr, 0))));
            });
        }
        ir.table("has_codes", each().map(|(n, matrix)| (n, coded(matrix).into())));

        let fact = |holds: fn(&Decoder) -> bool| {
            each().map(move |(n, matrix)| (n, holds(&decoder(matrix)).into()))
        };
        ir.table("has_sub_blocks", fact(has_sub_blocks));
        ir.table("has_minimum", fact(has_minimum));
    }

    fn packing(self, matrix: &Matrix) -> &'b Packing {
        self.slots[matrix.buffer.0].packing.as_ref().expect("weights are packed")
    }

    /// The hook with which `wgmma.cu` finds weights that need no decoding.
    pub fn located_weights(self, matrices: &[Matrix]) {
        let each = matrices.iter().map(|matrix| (matrix.number, matrix));
        self.ir.cases("locate", (&[PTR, I32, I32, I32, PTR], 1), each, |values, matrix| {
            let &[frame, _, col, unit, addresses] = values else { unreachable!() };
            let records = self.records(matrix, [frame, unit, col]).into_iter();
            self.ir.put(addresses, &Vec::from_iter(records.map(|record| record.address)));
        });
    }

    /// The hooks with which `multistage.cu` takes a unit through shared memory. There, each stream
    /// has a slot for every lane.
    pub fn staged_weights(self, matrices: &[Matrix]) {
        let (ir, each) = (self.ir, || matrices.iter().map(|matrix| (matrix.number, matrix)));
        let parameters = [PTR, I32, I32, I32, PTR, I32, PTR];
        ir.cases("stage_unit", (&parameters[..6], 1), each(), |values, matrix| {
            let &[frame, _, col, unit, line, slot] = values else { unreachable!() };
            for Record { address, offset, bytes, word } in self.records(matrix, [frame, unit, col])
            {
                let slots = ir.field(line, I32, word * WARP);
                ir.call("stage_record", &[address, offset, bytes, slots, slot], &[]);
            }
        });
        ir.cases("read_unit", (&parameters, 1), each(), |values, matrix| {
            let &[frame, _, col, unit, line, slot, packed] = values else { unreachable!() };
            for Record { offset, bytes, word, .. } in self.records(matrix, [frame, unit, col]) {
                let (slots, words) =
                    (ir.field(line, I32, word * WARP), ir.field(packed, I32, word));
                ir.call("read_record", &[offset, bytes, slots, slot, words], &[]);
            }
        });
    }

    /// A unit's record in each stream. The unit's number takes the place of the row. Addresses are
    /// a column's start, which a loop over units computes once, plus the unit's offset.
    fn records(self, matrix: &Matrix, place: [Value<'c>; 3]) -> Vec<Record<'c>> {
        let (ir, packing, mut body) = (self.ir, self.packing(matrix), self.body(place, 1));
        let (rows, mut words) = (packing.tile_rows, 0);
        let tile = body.value(&(&matrix.row / rows * packing.tile_bytes), 0);
        let tile = ir.element(self.buffer(place[0], matrix.buffer), "i8", tile);
        let record = |stream @ &Stream { bytes, units, offset }: &Stream| {
            let of_row = body.value(&(&matrix.row % rows * bytes), 0);
            let of_unit = body.value(&(Var::Row / units * (rows * bytes)), 0);
            let address = ir.element(ir.element(tile, "i8", of_row), "i8", of_unit);
            words += stream.words();
            Record {
                address: ir.field(address, "i8", offset),
                offset: ir.arith("addi", &[of_row, of_unit]),
                bytes: ir.int(bytes),
                word: words - stream.words(),
            }
        };
        packing.streams.iter().map(record).collect()
    }

    fn unpacked(self, matrix: &Matrix, packed: Value<'c>) -> Body<'b, 'c> {
        let (mut body, words) =
            (self.pure(), self.packing(matrix).streams.iter().map(Stream::words));
        (0..words.sum()).for_each(|n| body.bind(Var::Word(n), self.ir.get(packed, I32, n)));
        body
    }
}

/// The fields of the skeletons' `Codes`.
fn codes(decoder: Decoder) -> Vec<Expr> {
    let Decoder::Codes { codes, scales, mins } = decoder else {
        unreachable!("only quantized formats are asked for codes")
    };
    let factors =
        [&scales, &mins].map(|values| [0, UNIT - 1].map(|weight| factor_of(values, weight)));
    codes.into_iter().chain(factors.into_iter().flatten()).collect()
}

fn floats(decoder: Decoder) -> Vec<Expr> {
    let (codes, scales, mins) = match decoder {
        Decoder::Floats(weights) => return weights,
        Decoder::Codes { codes, scales, mins } => (codes, scales, mins),
    };
    // A byte, offset to be unsigned, in the low bits of 2^23 is a float with no conversion.
    let weight = |n: usize| {
        let byte = (codes[n / 4].binary(Prim::Xor, 0x8080_8080_u32) >> (n % 4 * 8)) & 0xff_u32;
        let code = (byte | 0x4b00_0000_u32).unary(Prim::FloatFromBits) - 8_388_736.0;
        code * factor_of(&scales, n) - factor_of(&mins, n)
    };
    (0..4 * codes.len()).map(weight).collect()
}

fn centred(format: &Format) -> Decoder {
    match (Decoder::of(format), format.quantized()) {
        (
            Decoder::Codes { codes, scales, .. },
            Some(&Quantized { levels: Levels::Even { zero: zero @ 1.. }, min: None, .. }),
        ) => {
            // With 128 added, no byte borrows from the next.
            let offset = 0x0101_0101 * (128 - u32::from(zero));
            let centre = |code: Expr| (code + offset).binary(Prim::Xor, 0x8080_8080_u32);
            Decoder::Codes {
                codes: codes.into_iter().map(centre).collect(),
                scales,
                mins: Vec::new(),
            }
        }
        (decoder, _) => decoder,
    }
}
