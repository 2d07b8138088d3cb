//! A tensor of the output: where its rows lie in the source, and their re-encoding.

use std::ops::Range;
use std::{array, fmt};

use half::f16;
use rayon::prelude::*;
use whipcrack_core::formats::{BF16, F32, Format};
use whipcrack_core::tensor::{Bytes, Tensor};

use super::Error;
use super::source::Source;

/// A tensor under its GGUF name and shape, whose rows stay in the source until they are written.
#[derive(Clone)]
pub struct Weight {
    pub name: String,
    /// That of the source.
    pub format: &'static Format,
    pub shape: Vec<usize>,
    storage: Storage,
    /// The source's rows that it takes, if not all.
    alternation: Option<Alternation>,
    /// The order of the output, if it is not the source's.
    pub interleave: Option<Interleave>,
}

/// How the source holds its rows.
#[derive(Clone)]
pub enum Storage {
    /// One after another, in parts of equal size: a whole tensor, or one for each expert.
    Rows(Vec<Source>),
    /// As the columns of matrices, each of which has this many.
    Columns { data: Bytes, columns: usize },
    /// As MXFP4 blocks in two tensors: codes with neighbours sharing a byte, and exponents.
    Mxfp4 { codes: Bytes, scales: Bytes },
}

/// One of two tensors whose rows alternate in the source, `run` at a time.
#[derive(Clone, Copy)]
struct Alternation {
    run: usize,
    is_second: bool,
}

/// The bytes that hold the codes of an MXFP4 block.
pub const MXFP4_CODES: usize = 16;

impl Weight {
    pub fn new(name: String, format: &'static Format, shape: Vec<usize>, storage: Storage) -> Self {
        Self { name, format, shape, storage, alternation: None, interleave: None }
    }

    /// A tensor as it is, under a new name.
    pub fn named(name: String, tensor: Source) -> Self {
        Self { name, ..tensor.into() }
    }

    /// The innermost dimension.
    pub fn width(&self) -> usize {
        self.shape.last().copied().unwrap_or(1)
    }

    /// The product of all other dimensions.
    pub fn rows(&self) -> usize {
        self.shape.iter().rev().skip(1).product()
    }

    /// Deals the rows of each matrix to two weights in turn, `run` at a time.
    pub fn split(mut self, names: [String; 2], run: usize) -> [Self; 2] {
        let axis = self.shape.len() - 2;
        self.shape[axis] /= 2;
        let [first, second] = names;
        [(first, false), (second, true)].map(|(name, is_second)| Self {
            name,
            alternation: Some(Alternation { run, is_second }),
            ..self.clone()
        })
    }

    /// Some rows of the output. Those that are already in `format` are copied.
    pub fn encode(&self, rows: Range<usize>, format: &'static Format) -> Result<Vec<u8>, Error> {
        let width = self.width();
        let mut out = vec![0; rows.len() * format.size_of(width)];
        let rows = out.par_chunks_mut(format.size_of(width)).zip(rows);
        rows.try_for_each_init(Vec::new, |values, (out, row)| {
            let source = self.row(row);
            if format == self.format {
                out.copy_from_slice(&source);
                return Ok(());
            }
            values.resize(width, 0.0);
            self.format.decode(&source, values);
            let fits =
                |x: f32| x.abs() <= f16::MAX.to_f32_const() || [&F32, &BF16].contains(&format);
            if let Some(&value) = values.iter().find(|&&x| !fits(x)) {
                let tensor = self.name.clone();
                return Err(Error::OutOfRange { tensor, value, format: format.name });
            }
            format.encode(values, out);
            Ok(())
        })?;
        Ok(out)
    }

    /// As a tensor in memory, which shares the source's bytes if it can. FP8 becomes BF16.
    pub fn into_tensor(self) -> Result<Tensor, Error> {
        let stored = match (&self.storage, self.alternation, self.interleave) {
            (Storage::Rows(parts), None, None) if parts.len() == 1 => Some(&parts[0].tensor),
            _ => None,
        };
        let (format, data) = match stored {
            Some(tensor) if tensor.format == self.format => (self.format, tensor.data.clone()),
            _ => {
                let format = if stored.is_some() { &BF16 } else { self.format };
                (format, Bytes::new(self.encode(0..self.rows(), format)?))
            }
        };
        Ok(Tensor { name: self.name, format, shape: self.shape, data })
    }

    /// Applies `f` to every value, which leaves the tensor in memory as F32.
    pub fn map(&mut self, f: impl Fn(f32) -> f32) {
        let bytes = Vec::from_iter((0..self.rows()).flat_map(|row| self.row(row)));
        let mut values = vec![0.0; self.rows() * self.width()];
        self.format.decode(&bytes, &mut values);
        values.iter_mut().for_each(|value| *value = f(*value));
        *self = Tensor::from_f32(&self.name, &self.shape, &values).into();
    }

    /// Lets the system take back the memory of the source's pages.
    pub fn release(&self) {
        match &self.storage {
            Storage::Rows(parts) => parts.iter().for_each(|part| part.data.release()),
            Storage::Columns { data, .. } => data.release(),
            Storage::Mxfp4 { codes, scales } => {
                [codes, scales].into_iter().for_each(Bytes::release)
            }
        }
    }

    /// One row of the output, in the source's format. Heads run down a matrix, but along a vector.
    fn row(&self, row: usize) -> Vec<u8> {
        let Some(order) = self.interleave else { return self.stored_row(row) };
        if self.shape.len() > 1 && !order.of_columns {
            return self.stored_row(order.source(row));
        }
        let (bytes, size) = (self.stored_row(row), self.format.bytes);
        let run = |column| &bytes[order.source(column) * size..][..order.run * size];
        Vec::from_iter((0..self.width()).step_by(order.run).map(run)).concat()
    }

    /// One row before any interleaving.
    fn stored_row(&self, row: usize) -> Vec<u8> {
        let row = self.alternation.map_or(row, |alternation| alternation.source(row));
        let (width, size) = (self.width(), self.format.size_of(self.width()));
        let mut bytes = Vec::with_capacity(size);
        match &self.storage {
            Storage::Rows(parts) => {
                let rows = parts[0].data.len() / parts[0].format.size_of(width);
                return parts[row / rows].row(row % rows, width);
            }
            Storage::Columns { data, columns } => {
                let element = self.format.bytes;
                let matrix = &data[row / columns * columns * size..];
                for line in matrix.chunks(columns * element).take(width) {
                    bytes.extend(&line[row % columns * element..][..element]);
                }
            }
            Storage::Mxfp4 { codes, scales } => {
                let (blocks, codes) = (width / self.format.block, codes.as_chunks().0);
                for block in row * blocks..(row + 1) * blocks {
                    bytes.push(scales[block]);
                    bytes.extend(repack(&codes[block]));
                }
            }
        }
        bytes
    }
}

/// A checkpoint's byte `i` holds the codes `2i` and `2i + 1`; GGUF's holds `i` and `i + 16`.
fn repack(codes: &[u8; MXFP4_CODES]) -> [u8; MXFP4_CODES] {
    let code = |i: usize| (codes[i / 2] >> (i % 2 * 4)) & 0xF;
    array::from_fn(|i| code(i) | (code(i + MXFP4_CODES) << 4))
}

impl From<Tensor> for Weight {
    fn from(tensor: Tensor) -> Self {
        Source::from(tensor).into()
    }
}

impl From<Source> for Weight {
    fn from(source: Source) -> Self {
        let (name, shape) = (source.name.clone(), source.shape.clone());
        Self::new(name, source.row_format(), shape, Storage::Rows(vec![source]))
    }
}

impl fmt::Debug for Weight {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}{:?}", self.name, self.format.name, self.shape)
    }
}

impl Alternation {
    fn source(self, row: usize) -> usize {
        row + (row / self.run + usize::from(self.is_second)) * self.run
    }
}

/// An order that takes the first member of each group, then the second of each, and so on. It
/// repeats until the tensor ends.
#[derive(Clone, Copy)]
pub struct Interleave {
    pub groups: usize,
    pub members: usize,
    /// The rows that make up a member.
    pub run: usize,
    /// The rows before this one stay in place.
    pub start: usize,
    /// Whether a matrix's columns move, in place of its rows.
    pub of_columns: bool,
}

impl Interleave {
    /// Of single rows, from the first on.
    pub fn rows(groups: usize, members: usize) -> Self {
        Self { groups, members, run: 1, start: 0, of_columns: false }
    }

    fn source(self, row: usize) -> usize {
        let Self { groups, members, run, start, .. } = self;
        let Some(offset) = row.checked_sub(start) else { return row };
        let place = offset / run % (groups * members);
        row - place * run + (place % groups * members + place / groups) * run
    }
}
