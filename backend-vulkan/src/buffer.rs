//! Buffers with their memory.

use std::sync::Arc;

use ash::vk;
use gpu_allocator::MemoryLocation;
use gpu_allocator::vulkan::{Allocation, AllocationCreateDesc, AllocationScheme};
use whipcrack_core::backend::Error;

use crate::Checked;
use crate::gpu::{Gpu, Owned};
use crate::heaps::Heaps;

/// Larger buffers would leave too much of a shared block unused.
const MAX_SHARED: usize = 16 << 20;

pub(crate) struct Buffer {
    pub raw: Owned<vk::Buffer>,
    /// As asked for. The buffer is padded to whole vectors.
    pub bytes: usize,
    memory: Allocation,
}

impl Buffer {
    pub fn on_device(gpu: &Arc<Gpu>, bytes: usize, heaps: &mut Heaps) -> Result<Self, Error> {
        Self::new(gpu, bytes, MemoryLocation::Unknown, |allowed| {
            Some(1 << heaps.take(bytes, allowed)?)
        })
    }

    /// Cached host memory serves both directions, and stays out of a card's small window.
    pub fn on_host(gpu: &Arc<Gpu>, bytes: usize) -> Result<Self, Error> {
        Self::new(gpu, bytes, MemoryLocation::GpuToCpu, Some)
    }

    /// `types` narrows a set of memory types.
    fn new(
        gpu: &Arc<Gpu>,
        bytes: usize,
        location: MemoryLocation,
        types: impl FnOnce(u32) -> Option<u32>,
    ) -> Result<Self, Error> {
        use vk::BufferUsageFlags as Usage;
        let info = vk::BufferCreateInfo::default()
            .size(bytes.max(1).next_multiple_of(16) as u64)
            .usage(Usage::STORAGE_BUFFER | Usage::TRANSFER_SRC | Usage::TRANSFER_DST);
        // SAFETY: the description is valid.
        let raw = gpu.own(unsafe { gpu.raw.create_buffer(&info, None) })?;
        // SAFETY: the buffer is this device's.
        let mut requirements = unsafe { gpu.raw.get_buffer_memory_requirements(*raw) };
        // A tile's 128-byte lines should not straddle the cache's.
        requirements.alignment = requirements.alignment.max(256);
        requirements.memory_type_bits =
            types(requirements.memory_type_bits).ok_or(Error::OutOfMemory(bytes))?;
        let allocation_scheme = match bytes {
            ..=MAX_SHARED => AllocationScheme::GpuAllocatorManaged,
            _ => AllocationScheme::DedicatedBuffer(*raw),
        };
        let wish = AllocationCreateDesc {
            name: "",
            requirements,
            location,
            linear: true,
            allocation_scheme,
        };
        let memory = gpu.allocator().allocate(&wish).map_err(|error| match error {
            gpu_allocator::AllocationError::OutOfMemory => Error::OutOfMemory(bytes),
            _ => Error::Driver(error.to_string()),
        })?;
        let buffer = Self { raw, bytes, memory };
        // SAFETY: the memory meets the buffer's requirements and lives as long as it does.
        unsafe {
            gpu.raw.bind_buffer_memory(*buffer.raw, buffer.memory.memory(), buffer.memory.offset())
        }
        .checked()?;
        Ok(buffer)
    }

    /// The contents, if the host can see them. The device must not be writing to them.
    pub fn contents(&self) -> Option<&[u8]> {
        Some(&self.memory.mapped_slice()?[..self.bytes])
    }

    /// The contents of a buffer that the host can see, which the device must be done with.
    pub fn mapped(&mut self) -> &mut [u8] {
        &mut self.memory.mapped_slice_mut().expect("the buffer is in host memory")[..self.bytes]
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if let Err(error) = self.raw.gpu.allocator().free(std::mem::take(&mut self.memory)) {
            tracing::warn!("cannot free device memory: {error}");
        }
    }
}
