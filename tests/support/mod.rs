//! The `whip` program, devices and model files.

pub mod benchmarks;
pub mod browser;
pub mod process;
pub mod proxy;
mod reciting;
pub mod server;

use std::io::Write;
use std::process::Command;

use tempfile::NamedTempFile;
use whipcrack_core::gguf::{self, Gguf, Metadata};
use whipcrack_core::tensor::Tensor;
use whipcrack_engine::conform::tiny_model;
use whipcrack_engine::{Device, devices};

pub use self::reciting::reciting_file;
pub use crate::trials::*;

/// A backend's devices, of which there is at least one.
pub fn devices_of(backend: &str) -> Result<Vec<Device>, Skipped> {
    let found = Vec::from_iter(devices().into_iter().filter(|device| device.backend == backend));
    if found.is_empty() { Err(Skipped(format!("there is no {backend} device"))) } else { Ok(found) }
}

pub fn lavapipe() -> Result<Device, Skipped> {
    let found = devices_of("vulkan")?.into_iter().find(|device| device.name.contains("llvmpipe"));
    found.ok_or(Skipped("lavapipe is not installed".into()))
}

pub fn file_of(bytes: impl AsRef<[u8]>) -> NamedTempFile {
    let mut file = NamedTempFile::new().unwrap();
    file.write_all(bytes.as_ref()).unwrap();
    file
}

/// The vocabulary of [`tiny_file`].
pub const VOCABULARY: usize = 300;
/// Makes every token of [`chat_file`] the letter `x`. A byte's token is three past its value.
pub const ONLY_X: &str = "-l 123+1000";

pub fn tiny_file(architecture: &str) -> NamedTempFile {
    file_of(tiny_model(architecture, VOCABULARY))
}

pub fn gguf_file(metadata: &Metadata, tensors: &[Tensor]) -> NamedTempFile {
    let mut bytes = Vec::new();
    gguf::write(&mut bytes, metadata, tensors).unwrap();
    file_of(bytes)
}

const TEMPLATE: &str = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }};{% endfor %}a:\
    {% if enable_thinking %}<think>{% endif %}";

/// A tiny model with a template. Each byte of a prompt is a token, and four more come first.
pub fn chat_file() -> NamedTempFile {
    chat_file_of("llama")
}

pub fn chat_file_of(architecture: &str) -> NamedTempFile {
    let mut model = Gguf::open(tiny_file(architecture).path()).unwrap();
    model.metadata.insert("tokenizer.chat_template", TEMPLATE);
    gguf_file(&model.metadata, model.tensors())
}

/// `whip` with these words as its first arguments.
pub fn whip(words: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_whip"));
    command.args(words.split_whitespace());
    command
}
