//! Runs quantized language models (GGUF) on one GPU or the CPU.

pub mod convert;
pub mod hub;
mod text;

pub use text::{ChatTemplate, Decoder, Message, TextError, Tokenizer, read_text};
