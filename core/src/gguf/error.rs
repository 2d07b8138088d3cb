//! What can be wrong with a GGUF file.

use std::io;
use std::path::{Path, PathBuf};

use crate::formats;

/// A fault in a GGUF file. The message is complete: it names the cause and the way out.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// Another error, with the file that it concerns.
    #[error("{}: {cause}", path.display())]
    InFile {
        /// The file.
        path: PathBuf,
        /// What is wrong with it.
        cause: Box<Error>,
    },
    /// The file cannot be read.
    #[error(transparent)]
    Io(io::Error),
    /// The file is something else.
    #[error("{0}")]
    NotGguf(&'static str),
    /// The file ends early.
    #[error(
        "the file is truncated in its {part}: it has {actual} bytes and needs at least \
         {expected}; download it again"
    )]
    Truncated {
        /// Where it ends.
        part: &'static str,
        /// The least size that what was read implies.
        expected: usize,
        /// Its size.
        actual: usize,
    },
    /// The container's version is from before 2.
    #[error("GGUF version {0} is obsolete; download a newer file, or convert the model again")]
    OldVersion(u32),
    /// The container's version is from after 3.
    #[error("GGUF version {0} is unknown; use a file of version 2 or 3, or a newer Whipcrack")]
    NewVersion(u32),
    /// The file is for a big-endian machine.
    #[error("this is a big-endian GGUF file; download the little-endian one")]
    BigEndian,
    /// The file has more of something than any real model has.
    #[error(
        "the file claims {count} {things}, and the limit is {limit}; it is probably damaged, so \
         download it again"
    )]
    OverLimit {
        /// How many it claims.
        count: u64,
        /// Of what.
        things: &'static str,
        /// How many it may have.
        limit: usize,
    },
    /// The file contradicts itself.
    #[error("the file is damaged: {0}; download it again")]
    Damaged(String),
    /// The file is one part of several, and its name does not lead to the others.
    #[error(
        "this is one of the {parts} parts of a split model; keep them in one folder, with names \
         that end like -00001-of-{parts:05}.gguf"
    )]
    Split {
        /// How many parts there are.
        parts: usize,
    },
    /// A part of a split model is absent.
    #[error("part {part} of the model's {parts} is missing; download it into the same folder")]
    MissingPart {
        /// Its number, from one.
        part: usize,
        /// How many parts there are.
        parts: usize,
    },
    /// A file has the name of a part, and other contents.
    #[error("this is not part {part} of the model's {parts}; download the parts again")]
    StrayPart {
        /// The number in its name.
        part: usize,
        /// How many parts there are.
        parts: usize,
    },
    /// Some tensors are stored in these types, which have no format.
    #[error(
        "the model has tensors of unsupported types ({}); use a file that holds only {}",
        .0.join(", "),
        Vec::from_iter(formats::ALL.iter().map(|format| format.name)).join(", ")
    )]
    UnsupportedTypes(Vec<String>),
    /// A metadata key is absent.
    #[error("the model's metadata lacks `{0}`; use another file, or convert the model again")]
    MissingKey(String),
    /// A metadata value is not of the kind that its key calls for.
    #[error(
        "the model's `{key}` should be {expected} but is {found}; use another file, or convert \
         the model again"
    )]
    WrongType {
        /// The key.
        key: String,
        /// What it should hold.
        expected: &'static str,
        /// What it holds, abbreviated.
        found: String,
    },
}

impl Error {
    pub(super) fn in_file(self, path: &Path) -> Self {
        Self::InFile { path: path.into(), cause: self.into() }
    }
}
