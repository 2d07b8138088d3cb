//! What shaders may assume of the device they are written for.

use whipcrack_core::backend::{Arithmetic, Capabilities};
use whipcrack_core::graph::Element;
use whipcrack_core::packing::UNIT;
use whipcrack_lowering::{Device, MatvecReduction, RowReduction};

/// The facts about a device that shape its shaders.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Target {
    /// The sizes that pipelines are pinned to.
    pub subgroups: Subgroups,
    /// The most threads in a workgroup; at least 256.
    pub threads: usize,
    /// Shared memory for one workgroup; at least 32 KiB.
    pub shared_bytes: usize,
    /// Whether to use the packed integer dot product. Without it, the same sums are spelled out.
    pub integer_dot: bool,
    /// Whether f16 is a type. Without it, pairs are packed into words.
    pub has_f16: bool,
    /// What it can promise of f16, as a type or packed.
    pub f16_modes: F16Modes,
    /// The cooperative matrices to use.
    pub matrices: Option<Matrices>,
    /// Whether attention uses them too.
    pub matrix_attention: bool,
    /// How many of a matvec's sums a thread has registers for, with the loads that feed them.
    pub matvec_sums: usize,
    /// Whether a thread has only 128 registers, and a compiler that starts all of a block's loads
    /// at once. Skeletons then prefetch less, and of the matrix kernels only matmuls are used.
    pub few_registers: bool,
    /// Whether short loops are unrolled. A GPU needs that to keep arrays in registers; a software
    /// device gains little, and takes minutes to compile the result.
    pub unrolls: bool,
    /// Whether a subgroup can wait at a barrier of its own. If not, its lanes must run in lockstep.
    pub subgroup_barriers: bool,
    /// Roughly how many workgroups make the device busy: its multiprocessors or compute units.
    pub processors: usize,
    /// The size of the largest storage binding.
    pub buffer_bytes: usize,
    /// How many storage bindings a shader can have.
    pub bindings: usize,
}

/// A subgroup size, from 4 to 64, for each kind of kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Subgroups {
    /// For the memory-bound ones: all of decoding, and row loops. A loop sums in the same order
    /// as a step and as a prologue, so these go together.
    pub streams: usize,
    /// For prefill's matmuls and attention without cooperative matrices.
    pub tiles: usize,
    /// For those with them.
    pub matrices: usize,
}

/// Unless a shader asks for these, a driver may truncate f16 and flush the smallest to zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct F16Modes {
    /// Rounding to the nearest.
    pub nearest: bool,
    /// Subnormal values, which the scales of small weights are.
    pub subnormal: bool,
}

/// The shape of a cooperative matrix multiply-add.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Shape {
    /// The rows of the result.
    pub m: usize,
    /// Its columns.
    pub n: usize,
    /// The inner dimension.
    pub k: usize,
}

impl Shape {
    /// M, N and K.
    pub const fn new(m: usize, n: usize, k: usize) -> Self {
        Self { m, n, k }
    }

    /// All three dimensions.
    pub fn sides(self) -> [usize; 3] {
        [self.m, self.n, self.k]
    }
}

/// Cooperative matrices with 32-bit accumulators.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Matrices {
    /// Those of f16. Each dimension is 8 or 16.
    pub f16: Shape,
    /// Those of int8, if matmuls of quantized weights are to use them.
    pub int8: Option<Shape>,
    /// The side of a fragment, the square that skeletons work in: a multiple of every dimension.
    pub side: usize,
    /// How many accumulator fragments a subgroup has registers for.
    pub fragments: usize,
    /// And how many A fragments beside them.
    pub operands: usize,
}

impl Matrices {
    /// Whether the lanes of such a subgroup can share a fragment's rows out, in fours.
    pub fn suit(&self, subgroup: usize) -> bool {
        (self.side..=self.side.pow(2) / 4).contains(&subgroup)
    }
}

/// The shared memory that a matvec needs besides its input.
const MATVEC_SHARED_BYTES: usize = 8192;

impl Target {
    /// The device and these shaders, as lowering sees them.
    pub fn device(&self) -> Device {
        Device {
            processors: self.processors,
            subgroup: self.subgroups.streams,
            max_threads: self.threads,
            shared_bytes: self.shared_bytes,
            wide_matvec_below: 3.0,
            matvec_reduction: MatvecReduction::SharedVec4,
            row_reduction: RowReduction::Serial,
        }
    }

    /// What the planner may ask of these shaders.
    pub fn capabilities(&self) -> Capabilities {
        let integers = Arithmetic {
            for_quantized: Element::Q8,
            for_floats: Element::F32,
            quantizing_epilogues: false,
        };
        let on_matrices = |matrices: Matrices| Arithmetic {
            for_quantized: matrices.int8.map_or(Element::F16, |_| Element::Q8),
            for_floats: Element::F16,
            ..integers
        };
        Capabilities {
            buffer_bytes: self.buffer_bytes,
            step_buffers: self.bindings - 2,
            tile_rows: 8,
            prologue_width: (self.shared_bytes - MATVEC_SHARED_BYTES) / Element::Q8.size_of(UNIT)
                * UNIT,
            schedules: 4,
            prompt: self.matrices.map_or(integers, on_matrices),
            decode: Arithmetic { quantizing_epilogues: true, ..integers },
        }
    }

    /// The kernel paths, for people. Tuning results are stored under this text, so it must not
    /// change.
    pub fn describe(&self) -> String {
        let shape = |Shape { m, n, k }| format!("{m}x{n}x{k}");
        let Subgroups { streams, tiles, matrices } = self.subgroups;
        let mut sizes = vec![streams, if self.matrices.is_some() { matrices } else { tiles }];
        sizes.dedup();
        let sizes: Vec<String> = sizes.iter().map(usize::to_string).collect();
        let parts = [
            self.matrices.map(|matrices| format!("{} cooperative matrices", shape(matrices.f16))),
            self.matrices.and_then(|m| m.int8).map(|int8| format!("{} of bytes", shape(int8))),
            Some(if self.integer_dot { "integer dot" } else { "no integer dot" }.into()),
            (!self.has_f16).then(|| "no half floats".into()),
            Some(format!("subgroups of {}", sizes.join(" and "))),
        ];
        parts.into_iter().flatten().collect::<Vec<String>>().join(", ")
    }
}
