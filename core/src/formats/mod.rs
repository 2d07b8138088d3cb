//! Weight formats, each described once.
//!
//! A format says where the bits of a block lie and what they mean. Everything else is derived
//! from that: decoding on the host, bit packing, repacking, and the decoder inside every backend's
//! kernels. The blocks are ggml's; only the descriptions are ours.

mod bits;
mod block;
mod float;
mod iq1_m;
mod iq1_s;
mod iq2_s;
mod iq2_xs;
mod iq2_xxs;
mod iq3_s;
mod iq3_xxs;
mod iq4_nl;
mod iq4_xs;
mod mxfp4;
mod noise;
mod nvfp4;
mod planar;
mod q1_0;
mod q2_k;
mod q3_k;
mod q4_0;
mod q4_1;
mod q4_k;
mod q5_0;
mod q5_1;
mod q5_k;
mod q6_k;
mod q8_0;
mod search;
mod tq1_0;
mod tq2_0;
mod vectors;

use std::borrow::Cow;
use std::hash::{Hash, Hasher};
use std::{array, fmt};

pub use bits::Bits;
pub use float::{BF16, F8_E4M3, F16, F32, U8};
pub use planar::PlanarRow;
pub use {iq1_m::IQ1_M, iq1_s::IQ1_S, iq3_s::IQ3_S, iq3_xxs::IQ3_XXS};
pub use {iq2_s::IQ2_S, iq2_xs::IQ2_XS, iq2_xxs::IQ2_XXS};
pub use {iq4_nl::IQ4_NL, iq4_xs::IQ4_XS, mxfp4::MXFP4, nvfp4::NVFP4};
pub use {q1_0::Q1_0, tq1_0::TQ1_0, tq2_0::TQ2_0};
pub use {q2_k::Q2_K, q3_k::Q3_K, q4_k::Q4_K, q5_k::Q5_K, q6_k::Q6_K};
pub use {q4_0::Q4_0, q4_1::Q4_1, q5_0::Q5_0, q5_1::Q5_1, q8_0::Q8_0};

use self::block::{Block, Line};
use crate::expr::{Expr, Scalar, Var};

/// Every format that is read from GGUF.
pub static ALL: &[&Format] = &[
    &F32, &F16, &BF16, &Q8_0, &Q4_0, &Q4_1, &Q5_0, &Q5_1, &Q2_K, &Q3_K, &Q4_K, &Q5_K, &Q6_K,
    &IQ4_NL, &IQ4_XS, &MXFP4, &NVFP4, &IQ3_S, &IQ3_XXS, &IQ2_S, &IQ2_XS, &IQ2_XXS, &IQ1_M, &IQ1_S,
    &TQ2_0, &TQ1_0, &Q1_0,
];

/// The format with this GGUF type number.
pub fn by_id(id: u32) -> Option<&'static Format> {
    ALL.iter().copied().find(|format| format.id == id)
}

/// A way of storing weights, in blocks.
pub struct Format {
    /// The name that GGUF tools use.
    pub name: &'static str,
    /// The GGUF type number.
    pub id: u32,
    /// Weights in a block.
    pub block: usize,
    /// Bytes in a block.
    pub bytes: usize,
    /// What a block's bits mean.
    pub coding: Coding,
    /// Chooses the bits that best stand for a block's values, unless the format is only read.
    fit: Option<fn(&mut Block)>,
}

/// What a block's bits mean.
pub enum Coding {
    /// A block is one float: this expression of its bits, which are field 0.
    Float(fn() -> Expr),
    /// A block is small integer codes with scales.
    Quantized(Quantized),
    /// The same, where codes are not runs of bits. The function appends them to a block as such.
    Folded(Quantized, fn(&mut Vec<u8>)),
}

/// Weights of the form `scale * level - min`, where a code picks the level.
pub struct Quantized {
    /// The pieces of each weight's code, from its low bits up; each is 1, 2, 4 or 8 bits wide.
    /// An 8-bit code is signed, and narrower ones are not.
    pub planes: &'static [Bits],
    /// The values that scales, minimums and vectors are made of. The first sets the weights' size.
    pub fields: &'static [Field],
    /// What each code stands for.
    pub levels: Levels,
    /// The scale, as an expression of the fields.
    pub scale: fn() -> Expr,
    /// The minimum, as an expression of the fields.
    pub min: Option<fn() -> Expr>,
}

/// The whole numbers that codes stand for.
#[derive(Clone, Copy)]
pub enum Levels {
    /// One step for each code.
    Even {
        /// The code that stands for zero.
        zero: u8,
    },
    /// Any sixteen above -128, for four-bit codes.
    Table(&'static [i8; 16]),
    /// In place of planes: the levels of eight neighbouring weights, as an expression of the
    /// fields. They are two words of four int8 above -128, the first weight lowest.
    Vectors(fn() -> [Expr; 2]),
}

/// The weights that [`Levels::Vectors`] gives at once.
pub(crate) const VECTOR: usize = 8;

impl Levels {
    fn of(self, code: u32) -> f32 {
        match self {
            Self::Even { zero } => f32::from(code as i8) - f32::from(zero),
            Self::Table(table) => table[code as usize].into(),
            Self::Vectors(_) => unreachable!("no weight of a vector has a code of its own"),
        }
    }

    fn code_of(self, level: f32) -> u32 {
        match self {
            Self::Even { zero } => (level as i32 + i32::from(zero)) as u32,
            Self::Table(table) => {
                table.iter().take_while(|&&l| f32::from(l) != level).count() as u32
            }
            Self::Vectors(_) => unreachable!("no weight of a vector has a code of its own"),
        }
    }
}

/// A value of at most 16 bits that consecutive weights share.
pub struct Field {
    /// How many weights share it: 16 or a multiple of 32; for vectors, also eight.
    pub span: usize,
    /// Its pieces, from the low bits up.
    pub pieces: &'static [Bits],
}

/// The raw bits of a format's n-th field.
fn field(n: usize) -> Expr {
    Var::Field(n).into()
}

impl Format {
    /// The bytes that `weights` weights take, a whole number of blocks.
    pub fn size_of(&self, weights: usize) -> usize {
        weights / self.block * self.bytes
    }

    /// The description of the codes, unless this is a float format.
    pub fn quantized(&self) -> Option<&Quantized> {
        match &self.coding {
            Coding::Float(_) => None,
            Coding::Quantized(quantized) | Coding::Folded(quantized, _) => Some(quantized),
        }
    }

    /// A block as its description sees it.
    #[inline]
    pub(crate) fn unfolded<'a>(&self, block: &'a [u8]) -> Cow<'a, [u8]> {
        let mut block = Cow::from(block);
        if let Coding::Folded(_, unfold) = self.coding {
            unfold(block.to_mut());
        }
        block
    }

    /// Whether [`encode`](Self::encode) can write it.
    pub fn has_encoder(&self) -> bool {
        self.fit.is_some()
    }

    /// The bits of a weight's code, or of the whole weight in a float format.
    pub fn code_bits(&self) -> usize {
        self.quantized().map_or(8 * self.bytes, |q| Bits::total(q.planes))
    }

    /// Decodes whole blocks. This defines what the format means.
    pub fn decode(&self, data: &[u8], out: &mut [f32]) {
        assert_eq!(data.len(), self.size_of(out.len()));
        let blocks = data.chunks_exact(self.bytes).zip(out.chunks_exact_mut(self.block));
        match &self.coding {
            Coding::Float(value) => {
                let value = value();
                for (block, out) in blocks {
                    let bits =
                        block.iter().rev().fold(0, |bits, &byte| bits << 8 | u32::from(byte));
                    out[0] = value.eval(&|_| Scalar::U32(bits)).float();
                }
            }
            Coding::Quantized(q) | Coding::Folded(q, _) => {
                let (line, vector, group) = (q.line(), q.vector(), q.group());
                for (block, out) in blocks {
                    let block = self.unfolded(block);
                    for (start, out) in (0..).step_by(group).zip(out.chunks_exact_mut(group)) {
                        let Line { scale, min } = line(&block, start);
                        for (first, out) in (start..).step_by(VECTOR).zip(out.as_chunks_mut().0) {
                            *out = vector(&block, first).map(|level| scale * level - min);
                        }
                    }
                }
            }
        }
    }

    /// Encodes whole blocks. Quantized formats expect finite values.
    ///
    /// # Panics
    /// Unless the format [has an encoder](Self::has_encoder).
    pub fn encode(&self, values: &[f32], out: &mut [u8]) {
        assert_eq!(out.len(), self.size_of(values.len()));
        let fit = self.fit.expect("the format has an encoder");
        out.fill(0);
        let blocks = values.chunks_exact(self.block).zip(out.chunks_exact_mut(self.bytes));
        let blocks = blocks.map(|(values, bytes)| Block { format: self, values, bytes });
        let Some(q) = self.quantized() else {
            return blocks.for_each(|mut block| fit(&mut block));
        };
        let (line, group) = (q.line(), q.group());
        for mut block in blocks {
            fit(&mut block);
            for start in (0..self.block).step_by(group) {
                block.quantize(start, group, line(block.bytes, start));
            }
        }
    }
}

impl Quantized {
    /// How many weights share a scale and a minimum: 16 or 32.
    pub(crate) fn group(&self) -> usize {
        self.fields
            .iter()
            .map(|field| field.span)
            .filter(|&span| span > VECTOR)
            .fold(32, usize::min)
    }

    /// Whether the bytes that the format's decoder yields can be negative.
    pub fn signed(&self) -> bool {
        !matches!(self.levels, Levels::Even { .. }) || self.planes[0].width == 8
    }

    /// A function from a block and a weight's index to that weight's scale and minimum.
    fn line(&self) -> impl Fn(&[u8], usize) -> Line {
        let (scale, min) = ((self.scale)(), self.min.map(|min| min()));
        move |block, weight| {
            let value = |expr: &Expr| expr.eval(&|var| self.field_at(var, block, weight)).float();
            Line { scale: value(&scale), min: min.as_ref().map_or(0.0, value) }
        }
    }

    /// A function from a block and a multiple of [`VECTOR`] to the levels from that weight on.
    fn vector(&self) -> impl Fn(&[u8], usize) -> [f32; VECTOR] {
        let words = if let Levels::Vectors(words) = self.levels { Some(words()) } else { None };
        move |block, first| match &words {
            Some(words) => {
                let eval = |word: &Expr| word.eval(&|var| self.field_at(var, block, first)).bits();
                bytemuck::cast::<_, [i8; VECTOR]>(words.each_ref().map(eval)).map(f32::from)
            }
            None => array::from_fn(|i| self.levels.of(Bits::gather(self.planes, block, first + i))),
        }
    }

    fn field_at(&self, var: Var, block: &[u8], weight: usize) -> Scalar {
        let Var::Field(n) = var else { panic!("a format cannot mention {var}") };
        Bits::gather(self.fields[n].pieces, block, weight / self.fields[n].span).into()
    }
}

impl PartialEq for Format {
    fn eq(&self, other: &Self) -> bool {
        self.id == other.id
    }
}

impl Eq for Format {}

impl Hash for Format {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.id.hash(state);
    }
}

impl fmt::Debug for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name)
    }
}
