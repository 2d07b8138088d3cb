//! What a device says of itself, as plain data. A probe fills it in, and so does a profile.

use ash::vk;
use whipcrack_core::backend::Kind;
use whipcrack_shaders::{F16Modes, Shape};

#[derive(Clone, Debug)]
pub(crate) struct Facts {
    pub name: String,
    pub driver: String,
    pub driver_id: vk::DriverId,
    pub vendor: u32,
    pub uuid: Option<[u8; 16]>,
    pub kind: Kind,
    /// The least and the greatest subgroup size. If they differ, a pipeline can name its own.
    pub subgroups: [usize; 2],
    /// The most subgroups in a workgroup that names their size.
    pub max_subgroups: usize,
    pub threads: usize,
    pub shared_bytes: usize,
    pub buffer_bytes: usize,
    pub bindings: usize,
    /// Whether it computes with f16, and keeps them in buffers.
    pub has_f16: bool,
    pub f16_modes: F16Modes,
    /// Its cooperative matrices of f16 and of int8, with 32-bit accumulators.
    pub f16_shapes: Vec<Shape>,
    pub int8_shapes: Vec<Shape>,
    /// Marks of a generation: a dot product of signed by unsigned bytes, and floats of eight bits.
    pub mixed_dot: bool,
    pub float8: bool,
    /// Multiprocessors or compute units, if it tells.
    pub processors: Option<usize>,
    /// The warps that one of NVIDIA's multiprocessors holds.
    pub warps: Option<usize>,
    pub heaps: Vec<Heap>,
}

impl Facts {
    /// Whether another driver serves this card better. RADV lists all that AMD's own drivers do.
    pub fn gives_way_to(&self, other: &Self) -> bool {
        is_amds_own(self.driver_id) && other.driver_id == vk::DriverId::MESA_RADV
    }
}

/// Whether a driver is AMDVLK or its closed twin, which is the only one on Windows.
pub(crate) fn is_amds_own(driver: vk::DriverId) -> bool {
    [vk::DriverId::AMD_OPEN_SOURCE, vk::DriverId::AMD_PROPRIETARY].contains(&driver)
}

#[derive(Clone, Debug)]
pub(crate) struct Heap {
    /// The bytes that this process can still take.
    pub budget: usize,
    /// The memory types that draw on it, by number.
    pub types: Vec<(u32, vk::MemoryPropertyFlags)>,
}
