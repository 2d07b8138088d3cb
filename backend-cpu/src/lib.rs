//! The backends that run on the processor: [`Cpu`] for speed, and [`Reference`] for truth.
//!
//! This crate is internal to Whipcrack, and has no stable API.

mod bandwidth;
mod cache;
mod cpu;
mod kernels;
mod memory;
mod pool;
mod program;
mod q8;
mod reference;
mod share;
mod simd;
mod weights;

pub use bandwidth::read_bandwidth;
pub use cpu::Cpu;
pub use reference::Reference;
pub use share::{HostShare, Task};
