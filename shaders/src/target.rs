//! What shaders may assume of the device they are written for.

use whipcrack_core::backend::{Arithmetic, Capabilities};
use whipcrack_core::graph::Element;
use whipcrack_core::packing::UNIT;

/// The facts about a device that shape its shaders.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Target {
    /// The subgroup size that pipelines are pinned to, from 4 to 64.
    pub subgroup: usize,
    /// The most threads in a workgroup; at least 256.
    pub threads: usize,
    /// Shared memory for one workgroup; at least 32 KiB.
    pub shared_bytes: usize,
    /// Whether to use the packed integer dot product. Without it, the same sums are spelled out.
    pub integer_dot: bool,
    /// The side, 8 or 16 and at most a subgroup, of square cooperative matrices of halves with
    /// single-precision sums.
    pub matrix_side: Option<usize>,
    /// Whether short loops are unrolled. A GPU needs that to keep arrays in registers; a software
    /// device gains little, and takes minutes to compile the result.
    pub unrolls: bool,
    /// Whether a subgroup can wait at a barrier of its own. llvmpipe counts that as one of the
    /// workgroup's, and falls out of step when only some subgroups reach it. Its lanes run in
    /// lockstep, so a memory barrier is all that it needs.
    pub subgroup_barriers: bool,
    /// Roughly how many workgroups make the device busy: its multiprocessors or compute units.
    pub processors: usize,
    /// The size of the largest storage binding.
    pub buffer_bytes: usize,
    /// How many storage bindings a shader can have.
    pub bindings: usize,
}

/// The shared memory that a matrix-vector product needs besides its input.
const PRODUCT_SHARED_BYTES: usize = 4096;

impl Target {
    /// What the planner may ask of these shaders.
    pub fn capabilities(&self) -> Capabilities {
        let integers = Arithmetic {
            for_quantized: Element::Q8,
            for_floats: Element::F32,
            quantizing_epilogues: false,
        };
        let halves =
            Arithmetic { for_quantized: Element::F16, for_floats: Element::F16, ..integers };
        Capabilities {
            buffer_bytes: self.buffer_bytes,
            step_buffers: self.bindings - 2,
            tile_rows: 8,
            prologue_width: (self.shared_bytes - PRODUCT_SHARED_BYTES) / Element::Q8.size_of(UNIT)
                * UNIT,
            schedules: 4,
            prompt: if self.matrix_side.is_some() { halves } else { integers },
            decode: Arithmetic { quantizing_epilogues: true, ..integers },
        }
    }

    /// The kernel paths, for people.
    pub fn describe(&self) -> String {
        let matrices = self.matrix_side.map(|side| format!("{side}x{side} cooperative matrices, "));
        let dot = if self.integer_dot { "integer dot" } else { "no integer dot" };
        format!("{}{dot}, subgroups of {}", matrices.unwrap_or_default(), self.subgroup)
    }
}
