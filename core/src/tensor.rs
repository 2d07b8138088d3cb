//! Constant tensors: a format, a shape and bytes that live in a mapped file or in memory.

use std::any::Any;
use std::fmt;
use std::ops::{Deref, Range};
use std::sync::Arc;

use crate::file::Mapping;
use crate::formats::{self, Format};

/// A cheaply cloned range of immutable bytes.
#[derive(Clone)]
pub struct Bytes {
    owner: Arc<dyn Owner>,
    range: Range<usize>,
}

trait Owner: AsRef<[u8]> + Any + Send + Sync {}

impl<T: AsRef<[u8]> + Any + Send + Sync> Owner for T {}

impl Bytes {
    /// Takes over a vector or a file mapping.
    pub fn new(owner: impl AsRef<[u8]> + Send + Sync + 'static) -> Self {
        Self { range: 0..owner.as_ref().len(), owner: Arc::new(owner) }
    }

    /// A part of these bytes, or `None` if `range` does not lie within them.
    pub fn slice(&self, range: Range<usize>) -> Option<Self> {
        self.get(range.clone())?;
        let range = self.range.start + range.start..self.range.start + range.end;
        Some(Self { owner: self.owner.clone(), range })
    }

    /// A copy of a part of these bytes, unless `range` does not lie within them or they are those of
    /// a file that has changed.
    pub fn read(&self, range: Range<usize>) -> Option<Vec<u8>> {
        // Slicing touches none of the mapped pages.
        let part = self.get(range.clone())?;
        let Some(mapping) = self.mapping() else { return Some(part.to_vec()) };
        let mut bytes = vec![0; range.len()];
        mapping.read(self.range.start + range.start, &mut bytes).ok()?;
        (!mapping.has_changed()).then_some(bytes)
    }

    fn mapping(&self) -> Option<&Mapping> {
        (&*self.owner as &dyn Any).downcast_ref()
    }

    /// Lets the system take back the memory of a mapped file. Reading it again still works.
    pub fn release(&self) {
        #[cfg(unix)]
        if let Some(Mapping { map, .. }) = self.mapping() {
            let advice = memmap2::UncheckedAdvice::DontNeed;
            // SAFETY: the mapping is of a file and read-only, so its pages come back unchanged.
            _ = unsafe { map.unchecked_advise_range(advice, self.range.start, self.range.len()) };
        }
    }
}

impl Deref for Bytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &(*self.owner).as_ref()[self.range.clone()]
    }
}

/// A named constant, stored row after row as its format's blocks.
#[derive(Clone)]
pub struct Tensor {
    /// Identifies the tensor within a model: backends keep one copy per name.
    pub name: String,
    /// How the bytes encode numbers.
    pub format: &'static Format,
    /// Dimensions, outermost first: a matrix is `[rows, width]`. GGUF lists them in reverse.
    pub shape: Vec<usize>,
    /// Exactly `rows() * format.size_of(width())` bytes, at any alignment.
    pub data: Bytes,
}

impl Tensor {
    /// An F32 tensor that holds `values`.
    pub fn from_f32(name: impl Into<String>, shape: &[usize], values: &[f32]) -> Self {
        assert_eq!(values.len(), shape.iter().product::<usize>());
        let data = Bytes::new(bytemuck::cast_slice::<f32, u8>(values).to_vec());
        Self { name: name.into(), format: &formats::F32, shape: shape.to_vec(), data }
    }

    /// The innermost dimension.
    pub fn width(&self) -> usize {
        self.shape.last().copied().unwrap_or(1)
    }

    /// The product of all other dimensions.
    pub fn rows(&self) -> usize {
        self.shape.iter().rev().skip(1).product()
    }

    /// The blocks of one row.
    pub fn row(&self, row: usize) -> &[u8] {
        let size = self.format.size_of(self.width());
        &self.data[row * size..][..size]
    }

    /// Some consecutive rows, as a matrix with a name of its own.
    pub fn shard(&self, rows: Range<usize>) -> Self {
        let size = self.format.size_of(self.width());
        Self {
            name: format!("{}[{rows:?}]", self.name),
            format: self.format,
            shape: vec![rows.len(), self.width()],
            data: self.data.slice(rows.start * size..rows.end * size).expect("rows are in range"),
        }
    }

    /// The name of the tensor that it is a [shard](Self::shard) of, or else its own; and its rows there.
    pub fn origin(&self) -> (&str, Range<usize>) {
        let shard = self.name.strip_suffix(']').and_then(|name| {
            let (name, rows) = name.split_once('[')?;
            Some((name, rows.split_once("..")?.0.parse().ok()?))
        });
        let (name, first) = shard.unwrap_or((&self.name, 0));
        (name, first..first + self.rows())
    }

    /// Every value, decoded.
    pub fn to_f32(&self) -> Vec<f32> {
        let mut values = vec![0.0; self.rows() * self.width()];
        self.format.decode(&self.data, &mut values);
        values
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}{:?}", self.name, self.format.name, self.shape)
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_read_from_a_file_stays_within_its_slice() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, b"abcdef").unwrap();
        let middle = crate::file::map(file.path()).unwrap().slice(1..4).unwrap();
        assert_eq!(middle.read(1..3).unwrap(), b"cd");
        assert_eq!(middle.read(2..4), None);
    }
}
