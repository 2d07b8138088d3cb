//! The `whip` program, devices and model files.

use std::io::Write;
use std::process::Command;

use tempfile::NamedTempFile;
use whipcrack_engine::conform::tiny_model;
use whipcrack_engine::{Device, devices};

pub use crate::trials::*;

/// A backend's devices, of which there is at least one.
pub fn devices_of(backend: &str) -> Result<Vec<Device>, Skipped> {
    let found = Vec::from_iter(devices().into_iter().filter(|device| device.backend == backend));
    if found.is_empty() { Err(Skipped(format!("there is no {backend} device"))) } else { Ok(found) }
}

pub fn file_of(bytes: impl AsRef<[u8]>) -> NamedTempFile {
    let mut file = NamedTempFile::new().unwrap();
    file.write_all(bytes.as_ref()).unwrap();
    file
}

/// The vocabulary of [`tiny_file`].
pub const VOCABULARY: usize = 300;

pub fn tiny_file(architecture: &str) -> NamedTempFile {
    file_of(tiny_model(architecture, VOCABULARY))
}

/// `whip` with these words as its first arguments.
pub fn whip(words: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_whip"));
    command.args(words.split_whitespace());
    command
}
