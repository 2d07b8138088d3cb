//! What every other Whipcrack crate agrees on: model files, weight formats, the graph IR, the
//! kernel expression IR, plans, and the contract between plans and backends.
//!
//! This crate is internal to Whipcrack, and has no stable API.

pub mod backend;
pub mod cache;
pub mod draft;
mod error;
pub mod expr;
mod file;
pub mod formats;
pub mod gguf;
pub mod graph;
pub mod packing;
pub mod plan;
pub mod safetensors;
pub mod tensor;
pub mod transfer;
pub mod upload;

pub use error::Error;
