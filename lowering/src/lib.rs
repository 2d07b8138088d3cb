//! What all GPU backends decide alike about a plan's steps.
//!
//! A backend describes its [`Device`], and asks a [`Lowering`] for each step's geometry: the order
//! of its float sums ([`SumOrder`]), the workgroups and threads that follow from that, and its
//! workspace. The backend prints those values as its kernel's constants. Only tile shapes that
//! belong to one instruction set, such as wgmma's, are left to it.
//!
//! The words are Vulkan's: a workgroup is CUDA's block, and a subgroup its warp.
//!
//! This crate is internal to Whipcrack, and has no stable API.

#![forbid(unsafe_code)]

mod attention;
mod bindings;
mod delta;
mod device;
mod epilogue;
mod experts;
mod fetch;
mod grid;
mod lanes;
mod matvec;
mod rows;
mod selection;
#[cfg(test)]
mod tests;
mod weights;

pub use attention::{Heads, MAX_SLICE, SplitAttention, SplitKernel};
pub use bindings::BindingOffsets;
pub use delta::{DeltaChunks, DeltaRows};
pub use device::{Device, MatvecReduction, RowReduction};
pub use epilogue::{EarlyLoads, early_loads, intern, is_ready, quantizing_store, vector_width};
pub use experts::{ExpertTiles, by_pair, results_per_row, routing_constants};
pub use grid::{Grid, Workspace, largest_divisor};
pub use lanes::Lanes;
pub use matvec::{MAX_MATVEC_ROWS, Matvec, unsplit_workgroups};
pub use rows::RowLayout;
pub use selection::{CutoffPass, Selection};
pub use weights::{Matrix, factor_of, has_minimum, has_sub_blocks, segment_workgroups};
use whipcrack_core::packing::UNIT;
pub use whipcrack_core::plan::{Fold, Grouping, SumOrder};
use whipcrack_core::plan::{Matmul, Plan, Step};

/// The threads in most workgroups. Every device allows as many.
pub const THREADS: usize = 256;
/// The tiles of rows that a matmul's workgroups go down before they take the next columns, so that
/// those in flight share their operands in the L2 cache (CUTLASS's threadblock swizzle).
const BAND_TILES: usize = 8;

/// One step of a plan, on one device.
#[derive(Clone, Copy)]
pub struct Lowering<'p> {
    /// The plan whose buffers the step names.
    pub plan: &'p Plan,
    /// The step, [by pair](by_pair).
    pub step: &'p Step,
    /// The device.
    pub device: Device,
}

impl Lowering<'_> {
    /// The most rows that the step can have. No [`SumOrder`] may depend on it.
    pub fn capacity(&self) -> usize {
        self.step.rows.len(self.plan.capacity)
    }

    /// A matmul's inner dimension, in [`UNIT`]s.
    pub fn units(&self, matmul: &Matmul) -> usize {
        let summed = matmul.routing.as_ref().map_or(1, |routing| routing.summed_slots());
        summed * self.plan[matmul.segments[0].operands[0].weights].width / UNIT
    }

    /// Whether an epilogue of a matmul quantizes its results.
    pub fn quantizes(&self, matmul: &Matmul) -> bool {
        let mut epilogues = matmul.segments.iter().map(|segment| &segment.stores);
        epilogues.any(|stores| quantizing_store(stores, |id| self.plan[id].element).is_some())
    }

    /// The constants that a prompt's matmul needs to find its tile and its activations.
    pub fn tile_constants(&self, matmul: &Matmul) -> [(&'static str, usize); 4] {
        let (units, is_gathered) = (self.units(matmul), matmul.gathered_row.is_some());
        [
            ("UNITS", units),
            ("INPUT_UNITS", if is_gathered { self.plan[matmul.input].width / UNIT } else { units }),
            ("IS_GATHERED", is_gathered.into()),
            ("BAND_TILES", BAND_TILES),
        ]
    }

    /// Whether a full batch occupies more than half of a matmul's tile with this many rows.
    pub fn fills_tile(&self, matmul: &Matmul, rows: usize) -> bool {
        2 * self.rows_per_matrix(matmul) > rows
    }
}
