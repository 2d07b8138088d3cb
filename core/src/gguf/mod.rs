//! GGUF files: metadata, a table of tensors, then their data.
//!
//! Versions 2 and 3 are read and version 3 is written, little-endian only. Tensors borrow from
//! the mapped file, so opening one reads no weights.

mod cursor;
mod error;
mod metadata;
mod read;
mod split;
mod value;
mod write;

use std::collections::{BTreeSet, HashMap};
use std::path::Path;

use memmap2::MmapOptions;

pub use error::Error;
pub use metadata::{FromValue, Metadata};
pub use split::parts;
pub use value::{Array, Value};
pub use write::{Entry, Writer, write};

use crate::tensor::{Bytes, Tensor};

const MAGIC: &[u8; 4] = b"GGUF";
/// The version that is written.
const VERSION: u32 = 3;
/// The alignment of a file that has no `general.alignment`.
const DEFAULT_ALIGNMENT: usize = 32;
/// Bounds the padding that a file can ask for.
const MAX_ALIGNMENT: usize = 1 << 20;

/// An open GGUF file.
#[derive(Debug)]
pub struct Gguf {
    /// The version of the container: 2 or 3.
    pub version: u32,
    /// The key-value pairs, in the file's order.
    pub metadata: Metadata,
    tensors: Vec<Tensor>,
    by_name: HashMap<String, usize>,
    unsupported: Vec<Unsupported>,
}

/// A tensor stored in a type that has no [`Format`](crate::formats::Format).
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Unsupported {
    /// The tensor's name.
    pub name: String,
    /// The type's name, such as `Q8_K`, or `type 99` if it is unheard of.
    pub type_name: String,
}

impl Gguf {
    /// Maps and parses a file, or all the [parts] of the split model that it is one of. Errors
    /// start with a path.
    pub fn open(path: &Path) -> Result<Self, Error> {
        let gguf = Self::open_one(path)?;
        match gguf.metadata.optional("split.count").map_err(|cause| cause.in_file(path))? {
            Some(count @ 2..) => split::join(path, count),
            _ => Ok(gguf),
        }
    }

    fn open_one(path: &Path) -> Result<Self, Error> {
        let gguf = crate::file::map(path).map_err(Error::Io).and_then(Self::from_bytes);
        gguf.map_err(|cause| cause.in_file(path))
    }

    /// What a file of these would hold. Their names must differ.
    pub fn new(metadata: Metadata, tensors: Vec<Tensor>) -> Self {
        let by_name = tensors.iter().map(|tensor| tensor.name.clone()).zip(0..).collect();
        Self { version: VERSION, metadata, tensors, by_name, unsupported: Vec::new() }
    }

    /// Parses a file's contents.
    pub fn from_bytes(bytes: Bytes) -> Result<Self, Error> {
        read::parse(&bytes)
    }

    /// Parses the start of a file, and gives its tensors zeros that take no memory. `None` if the start
    /// does not hold the whole table of tensors.
    pub fn from_header(start: &[u8]) -> Result<Option<Self>, Error> {
        let size = match Self::from_bytes(Bytes::new(start.to_vec())) {
            Err(Error::Truncated { part: read::DATA, expected, .. }) => expected,
            Err(Error::Truncated { .. }) => return Ok(None),
            whole => return whole.map(Some),
        };
        let mut file =
            MmapOptions::new().len(size).no_reserve_swap().map_anon().map_err(Error::Io)?;
        file[..start.len()].copy_from_slice(start);
        Self::from_bytes(Bytes::new(file)).map(Some)
    }

    /// Adds the tensors of the next part of a split model. With the last, it is whole.
    pub fn append(&mut self, part: Self, is_last: bool) -> Result<(), Error> {
        split::append(self, part, is_last)
    }

    /// The tensor of this name, unless it is absent or of an unsupported type.
    pub fn tensor(&self, name: &str) -> Option<&Tensor> {
        self.by_name.get(name).map(|&index| &self.tensors[index])
    }

    /// Every tensor of a supported type, in the file's order.
    pub fn tensors(&self) -> &[Tensor] {
        &self.tensors
    }

    /// Every other tensor.
    pub fn unsupported(&self) -> &[Unsupported] {
        &self.unsupported
    }

    /// Fails unless [`tensors`](Self::tensors) holds all of the model's weights.
    pub fn require_supported(&self) -> Result<(), Error> {
        if let Some(parts @ 2..) = self.metadata.optional("split.count")? {
            return Err(Error::Split { parts });
        }
        let types: BTreeSet<_> = self.unsupported.iter().map(|t| t.type_name.clone()).collect();
        if types.is_empty() { Ok(()) } else { Err(Error::UnsupportedTypes(Vec::from_iter(types))) }
    }
}

/// The boundary that each tensor's data starts on.
fn alignment(metadata: &Metadata) -> Result<usize, Error> {
    let alignment: usize = metadata.optional("general.alignment")?.unwrap_or(DEFAULT_ALIGNMENT);
    if alignment.is_power_of_two() && alignment <= MAX_ALIGNMENT {
        Ok(alignment)
    } else {
        Err(Error::Damaged(format!("the alignment {alignment} is not a power of two up to 1 MiB")))
    }
}
