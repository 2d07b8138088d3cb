//! Turns the steps of a plan into Vulkan compute shaders.
//!
//! A shader is a hand-written WGSL skeleton (in `skeletons/`) plus the constants, bindings and
//! hooks that are generated for its step. [`launches`] writes that text and [`compile`] turns it
//! into SPIR-V. Neither needs a device, only a [`Target`].
//!
//! This crate is internal to Whipcrack, and has no stable API.

#![forbid(unsafe_code)]

mod access;
mod body;
mod finish;
mod hooks;
mod kernels;
mod matrices;
mod source;
mod spirv;
mod target;
mod weights;

pub use kernels::launches;
pub use matrices::MatrixTypes;
pub use spirv::{compile, disassemble};
pub use target::{F16Modes, Matrices, Shape, Subgroups, Target};
use whipcrack_core::expr::{BufferId, Codebook};
use whipcrack_lowering::{BindingOffsets, Grid};

/// One dispatch of a shader. Its push constants are [`Pushed`].
#[derive(Clone, Debug)]
pub struct Launch {
    /// The skeleton's name.
    pub name: &'static str,
    /// The whole shader as WGSL. Steps that differ only in their buffers have the same text.
    pub source: String,
    /// What its cooperative matrices stand for. The WGSL determines it.
    pub matrices: Option<MatrixTypes>,
    /// The subgroup size that it is written for.
    pub subgroup: usize,
    /// What to bind in set zero, in order.
    pub bindings: Vec<Binding>,
    /// Where the plan's buffers among them start.
    pub offsets: BindingOffsets,
    /// The workgroups to launch.
    pub grid: Grid,
    /// The bytes of [`Binding::Workspace`] that it uses.
    pub workspace: usize,
    /// The words of [`Binding::Counters`] that it uses.
    pub counters: usize,
    /// The most time that a row can take, in multiply-adds; zero if that is nothing to speak of.
    pub work: usize,
    /// The most bytes that it reads from host memory.
    pub bus_bytes: usize,
}

impl Launch {
    /// The same, with a shader that can run any box of the grid.
    ///
    /// `vkCmdDispatchBase` would need only a flag of the pipeline. But with NVIDIA's driver 580, a
    /// shader that its disk cache holds without that flag can give wrong results with it.
    pub fn in_pieces(self) -> Self {
        let source = self.source.replacen("IN_PIECES: bool = false", "IN_PIECES: bool = true", 1);
        Self { source, ..self }
    }
}

/// The first workgroup on each axis, which only a launch [in pieces](Launch::in_pieces) reads, and then
/// the step's row count.
pub type Pushed = [u32; 4];

/// The memory behind a storage binding.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Binding {
    /// One of the plan's buffers.
    Buffer(BufferId),
    /// Memory in which a step's workgroups and launches pass results on. All steps share it.
    Workspace,
    /// Words in which workgroups count their arrivals. They are zero before and after each launch.
    Counters,
    /// The entries of a weight format's codebook.
    Codebook(&'static Codebook),
}
