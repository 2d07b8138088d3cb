//! The ways in which a tensor's elements can be stored.

use std::fmt;

use bytemuck::cast_slice;
use half::f16;

use crate::expr::Type;
use crate::formats::{Format, PlanarRow};
use crate::packing::UNIT;

/// How memory holds the elements of a tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Element {
    /// 32 bits of this type.
    Word(Type),
    /// f16. Finite values saturate.
    F16,
    /// Activations quantized to int8, with an f32 scale for each [`UNIT`]: its largest magnitude
    /// over 127. A unit takes 48 bytes: the codes, the scale, and three words that are the
    /// backend's. Only matmuls read these.
    Q8,
    /// The blocks of a quantized format, for KV caches, in a [`PlanarRow`]. Only attention reads
    /// these.
    Blocks(&'static Format),
}

/// A unit of [`Element::Q8`]: its codes, then a scale and three sums of codes as f32.
const Q8_UNIT_BYTES: usize = UNIT + 4 * size_of::<f32>();

impl Element {
    /// Plain floats.
    pub const F32: Self = Self::Word(Type::F32);
    /// Plain integers.
    pub const U32: Self = Self::Word(Type::U32);

    /// The type that elements have when read.
    pub fn ty(self) -> Type {
        if let Self::Word(ty) = self { ty } else { Type::F32 }
    }

    /// Whether elements are quantized a unit at a time, so that no expression can load one.
    pub fn is_quantized(self) -> bool {
        matches!(self, Self::Q8 | Self::Blocks(_))
    }

    /// The bits of one element, without its share of any scale.
    pub fn bits(self) -> usize {
        match self {
            Self::Word(_) => 32,
            Self::F16 => 16,
            Self::Q8 => 8,
            Self::Blocks(format) => format.code_bits(),
        }
    }

    /// The bytes that a row of `len` elements takes.
    pub fn size_of(self, len: usize) -> usize {
        match self {
            Self::Word(_) | Self::F16 => len * (self.bits() / 8),
            Self::Q8 => len.div_ceil(UNIT) * Q8_UNIT_BYTES,
            Self::Blocks(format) => PlanarRow { format, len }.bytes(),
        }
    }

    /// Decodes whole rows of `width` floats, from the words that a device holds for them.
    ///
    /// # Panics
    /// For [`Element::Q8`], whose layout only its backend knows.
    pub fn decode(self, width: usize, words: &[u32]) -> Vec<f32> {
        match self {
            Self::Word(_) => cast_slice(words).to_vec(),
            Self::F16 => cast_slice(words).iter().copied().map(f16::to_f32).collect(),
            Self::Q8 => panic!("the host cannot read quantized activations"),
            Self::Blocks(format) => {
                let row = PlanarRow { format, len: width };
                cast_slice(words).chunks(row.bytes()).flat_map(|bytes| row.decode(bytes)).collect()
            }
        }
    }
}

impl fmt::Display for Element {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Word(ty) => write!(f, "{ty}"),
            Self::F16 => f.write_str("f16"),
            Self::Q8 => f.write_str("q8"),
            Self::Blocks(format) => f.write_str(&format.name.to_lowercase()),
        }
    }
}
