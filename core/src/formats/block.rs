//! A block on its way to being encoded.

use std::array;

use half::f16;

use super::{Bits, Format, Quantized};

/// What a format's `fit` works on. For a quantized format it sets every field, and the codes
/// follow from those; for a float format it writes the bytes.
pub struct Block<'a> {
    pub format: &'a Format,
    pub values: &'a [f32],
    /// All zero at first.
    pub bytes: &'a mut [u8],
}

/// The meaning of one group's codes: `scale * code - min`, with codes counted from zero's.
#[derive(Clone, Copy, Default)]
pub struct Line {
    pub scale: f32,
    pub min: f32,
}

/// The range of a format's codes, counted from zero's.
#[derive(Clone, Copy)]
pub struct Codes {
    pub low: f32,
    pub high: f32,
}

impl Block<'_> {
    /// The values, in `N` equal groups.
    pub fn groups<const N: usize>(&self) -> [&[f32]; N] {
        let size = self.values.len() / N;
        array::from_fn(|group| &self.values[group * size..][..size])
    }

    /// The codes on offer. A signed byte leaves out -128, which SIMD kernels cannot negate.
    pub fn codes(&self) -> Codes {
        let Quantized { planes, zero, .. } = self.description();
        match planes.iter().map(|plane| plane.width).sum() {
            8 => Codes { low: -127.0, high: 127.0 },
            width => Codes { low: -f32::from(*zero), high: f32::from((1 << width) - 1 - zero) },
        }
    }

    /// Sets the n-th field, for each span of the block in turn.
    pub fn set(&mut self, n: usize, values: &[i32]) {
        let pieces = self.description().fields[n].pieces;
        for (index, &value) in values.iter().enumerate() {
            Bits::scatter(pieces, self.bytes, index, value as u32);
        }
    }

    /// Sets the n-th field, a half-precision float that spans the block.
    pub fn set_half(&mut self, n: usize, value: f16) {
        self.set(n, &[value.to_bits().into()]);
    }

    /// Stores the nearest codes under `line` for the `count` values from `start` on.
    pub fn round(&mut self, start: usize, count: usize, line: Line) {
        let &Quantized { planes, zero, .. } = self.description();
        let (codes, inverse) = (self.codes(), line.inverse());
        for index in start..start + count {
            let code = codes.nearest((self.values[index] + line.min) * inverse) as i32;
            Bits::scatter(planes, self.bytes, index, (code + i32::from(zero)) as u32);
        }
    }

    fn description(&self) -> &Quantized {
        self.format.quantized().expect("only quantized formats have codes and fields")
    }
}

impl Line {
    /// The reciprocal of the scale, or zero if it has none.
    pub fn inverse(self) -> f32 {
        if self.scale.is_normal() { self.scale.recip() } else { 0.0 }
    }
}

impl Codes {
    /// The code that is nearest to `position`.
    pub fn nearest(self, position: f32) -> f32 {
        // Floats this large have no fraction. Unlike `round`, the sum vectorizes on every CPU.
        const WHOLE: f32 = (3 << 22) as f32;
        let position = if position > self.low { position } else { self.low };
        let position = if position < self.high { position } else { self.high };
        position + WHOLE - WHOLE
    }
}
