//! A decoder's expressions, run over a tile: a lane for each row, a vector for each unit.
//!
//! Taking a field out of its word and converting it is most of such an expression. That is done
//! here, in one pass from the tile and once for all the units that share the field.

use std::ops::Range;

use bytemuck::{Pod, cast, cast_slice};
use whipcrack_core::expr::{Expr, Node, Prim, Type, Var};
use whipcrack_core::graph::Counts;

use super::Layout;
use super::layout::Strand;
use crate::memory::Scratch;
use crate::program::{Inputs, Program, Run, Values, Views};
use crate::simd::{LANES, Simd, U16s, Words, lanes};

pub struct Fields {
    program: Program,
    /// The program's inputs.
    inputs: Vec<(Strand, Reading)>,
}

/// What is made of a strand.
#[derive(Clone, Copy)]
enum Reading {
    /// It is a whole word.
    Word,
    /// It is an f16.
    F16,
    /// It holds an integer, found by a shift and a mask.
    Integer(usize, u32),
    /// The same, converted to a float.
    Float(usize, u32),
}

impl Fields {
    pub fn new(layout: &Layout, outputs: &[Expr]) -> Self {
        let input = |expr: &Expr| Some((expr.clone(), reading(layout, expr)?));
        let (exprs, inputs): (Vec<_>, _) =
            Expr::schedule(outputs).into_iter().filter_map(input).unzip();
        Self {
            program: Program::compile(&Views::new(), Inputs::Varying(&exprs), outputs, &[]),
            inputs,
        }
    }

    /// The outputs for a run's worth of a tile's units, or of its columns if it holds floats.
    #[inline(always)]
    pub fn run<'a>(
        &'a self,
        simd: impl Simd,
        scratch: &'a mut Scratch,
        tile: &[u8],
        units: Range<usize>,
    ) -> Values<'a> {
        let counts = Counts::default();
        let run = Run { counts, row: 0, col: 0, len: units.len() * LANES };
        self.program.run(
            simd,
            scratch,
            run,
            #[inline(always)]
            |input, out| {
                let (strand, reading) = &self.inputs[input];
                let cut = |bits: U16s, shift: usize, mask: u32| {
                    simd.insert([0; LANES], simd.extend(bits), shift % 16, 0, mask)
                };
                match *reading {
                    Reading::Word => read(strand, tile, units.start, out, |words| words),
                    Reading::F16 => read(strand, tile, units.start, out, |x| cast(simd.widen(x))),
                    Reading::Integer(shift, mask) => {
                        read_narrow(strand, tile, units.start, out, |x| cut(x, shift, mask))
                    }
                    Reading::Float(shift, mask) => {
                        read_narrow(strand, tile, units.start, out, |x| {
                            cast(simd.float(cut(x, shift, mask)))
                        })
                    }
                }
            },
        )
    }
}

/// Reads a strand of 8-bit or 16-bit values as 16-bit ones.
#[inline(always)]
fn read_narrow(
    strand: &Strand,
    tile: &[u8],
    first: usize,
    out: &mut [Words],
    convert: impl Fn(U16s) -> Words,
) {
    match strand.bytes {
        1 => {
            read(strand, tile, first, out, |bytes: [u8; LANES]| convert(lanes(|i| bytes[i].into())))
        }
        _ => read(strand, tile, first, out, convert),
    }
}

#[inline(always)]
fn read<T: Pod>(
    strand: &Strand,
    tile: &[u8],
    first: usize,
    out: &mut [Words],
    convert: impl Fn(T) -> Words,
) {
    let vectors = |first: usize, len: usize| -> &[T] {
        cast_slice(&tile[strand.at + first * size_of::<T>()..][..len * size_of::<T>()])
    };
    let units = strand.stream.units;
    if units == 1 {
        for (&vector, out) in vectors(first, out.len()).iter().zip(out) {
            *out = convert(vector);
        }
    } else {
        let (mut record, mut end, mut done) = (first / units, units - first % units, 0);
        while done < out.len() {
            let until = end.min(out.len());
            out[done..until].fill(convert(vectors(record, 1)[0]));
            (record, end, done) = (record + 1, end + units, end);
        }
    }
}

/// How to read an expression straight from a strand, if it is `convert(word >> shift & mask)`.
fn reading(layout: &Layout, expr: &Expr) -> Option<(Strand, Reading)> {
    /// The left operand and the constant right one, if the expression applies `prim` to such.
    fn peel(expr: &Expr, prim: Prim) -> Option<(&Expr, u32)> {
        match expr.node() {
            Node::Apply(applied, args) if *applied == prim => {
                Some((&args[0], args[1].constant()?.bits()))
            }
            _ => None,
        }
    }
    let (conversion, bits) = match expr.node() {
        Node::Apply(prim @ (Prim::HalfFromBits | Prim::Cast(Type::F32)), args) => {
            (Some(*prim), &args[0])
        }
        _ => (None, expr),
    };
    let (shifted, mask) = peel(bits, Prim::And).unwrap_or((bits, u32::MAX));
    let (word, shift) = peel(shifted, Prim::Shr).unwrap_or((shifted, 0));
    let &Node::Var(Var::Word(word)) = word.node() else { return None };
    let (mask, shift) = (mask & u32::MAX >> shift, shift as usize);
    let strand = layout.strand(4 * word + shift / 16 * 2)?;
    let reading = match (strand.bytes, conversion) {
        (4, None) if mask == u32::MAX => Reading::Word,
        (bytes, _) if bytes > 2 || mask > 0xffff >> (shift % 16) => return None,
        (_, Some(Prim::HalfFromBits)) => (mask == 0xffff).then_some(Reading::F16)?,
        (_, Some(_)) => Reading::Float(shift, mask),
        (_, None) => Reading::Integer(shift, mask),
    };
    Some((strand, reading))
}
