//! The instance and the logical device, and an owner for the objects made from them.

use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use ash::vk;
use gpu_allocator::vulkan::{Allocator, AllocatorCreateDesc};
use whipcrack_core::backend::Error;

use crate::Checked;
use crate::probe::Adapter;

pub(crate) struct Instance {
    pub entry: ash::Entry,
    pub raw: ash::Instance,
}

impl Instance {
    pub fn new() -> Result<Self, Error> {
        let missing = |what: &str| {
            Error::Unavailable(format!(
                "{what}; install your GPU's Vulkan driver, or use --backend cpu"
            ))
        };
        // SAFETY: this loads the system's Vulkan loader, which is trusted as any system library is.
        let entry =
            unsafe { ash::Entry::load() }.map_err(|_| missing("there is no Vulkan loader"))?;
        let application = vk::ApplicationInfo::default()
            .engine_name(c"Whipcrack")
            .api_version(vk::API_VERSION_1_3);
        // SAFETY: the description outlives the call.
        let raw = unsafe {
            entry.create_instance(
                &vk::InstanceCreateInfo::default().application_info(&application),
                None,
            )
        };
        Ok(Self {
            raw: raw.map_err(|status| missing(&format!("Vulkan does not start ({status:?})")))?,
            entry,
        })
    }
}

impl Drop for Instance {
    fn drop(&mut self) {
        // SAFETY: a device keeps its instance until after its own end.
        unsafe { self.raw.destroy_instance(None) };
    }
}

pub(crate) struct Gpu {
    pub raw: ash::Device,
    pub adapter: Adapter,
    queue: Mutex<vk::Queue>,
    allocator: ManuallyDrop<Mutex<Allocator>>,
    pub instance: Instance,
}

impl Gpu {
    pub fn open(instance: Instance, adapter: Adapter) -> Result<Arc<Self>, Error> {
        let matrices = adapter.target.matrix_side.is_some();
        let mut v11 = vk::PhysicalDeviceVulkan11Features::default()
            .storage_buffer16_bit_access(true)
            .uniform_and_storage_buffer16_bit_access(true);
        let mut v12 = vk::PhysicalDeviceVulkan12Features::default()
            .shader_float16(true)
            .vulkan_memory_model(matrices);
        let mut v13 = vk::PhysicalDeviceVulkan13Features::default()
            .subgroup_size_control(true)
            .compute_full_subgroups(true)
            .shader_integer_dot_product(true);
        let mut matrix =
            vk::PhysicalDeviceCooperativeMatrixFeaturesKHR::default().cooperative_matrix(true);
        let extensions = [ash::khr::cooperative_matrix::NAME.as_ptr()];
        let queues = [vk::DeviceQueueCreateInfo::default()
            .queue_family_index(adapter.queue_family)
            .queue_priorities(&[1.0])];
        let mut info = vk::DeviceCreateInfo::default().queue_create_infos(&queues);
        info = info.push_next(&mut v11).push_next(&mut v12).push_next(&mut v13);
        if matrices {
            info = info.enabled_extension_names(&extensions).push_next(&mut matrix);
        }
        // SAFETY: the probe found each of these features, or Vulkan 1.3 requires it.
        let raw = unsafe { instance.raw.create_device(adapter.handle, &info, None) }.checked()?;
        // SAFETY: the device was made with this queue.
        let queue = Mutex::new(unsafe { raw.get_device_queue(adapter.queue_family, 0) });
        let allocator = Allocator::new(&AllocatorCreateDesc {
            instance: instance.raw.clone(),
            device: raw.clone(),
            physical_device: adapter.handle,
            debug_settings: Default::default(),
            buffer_device_address: false,
            allocation_sizes: gpu_allocator::AllocationSizes::new(64 << 20, 32 << 20),
        });
        let allocator = ManuallyDrop::new(Mutex::new(
            allocator.map_err(|error| Error::Driver(error.to_string()))?,
        ));
        Ok(Arc::new(Self { raw, adapter, queue, allocator, instance }))
    }

    pub fn queue(&self) -> MutexGuard<'_, vk::Queue> {
        self.queue.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn allocator(&self) -> MutexGuard<'_, Allocator> {
        self.allocator.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Takes over an object that this device has just made.
    pub fn own<T: Destroy>(
        self: &Arc<Self>,
        made: Result<T, vk::Result>,
    ) -> Result<Owned<T>, Error> {
        Ok(Owned { gpu: self.clone(), handle: made.checked()? })
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        // SAFETY: every object holds the device, so none is left; the allocator is not used again.
        unsafe {
            ManuallyDrop::drop(&mut self.allocator);
            self.raw.destroy_device(None);
        }
    }
}

/// An object that is destroyed with its owner, who must first wait for any work that uses it.
pub(crate) struct Owned<T: Destroy> {
    pub gpu: Arc<Gpu>,
    handle: T,
}

pub(crate) trait Destroy: Copy {
    /// # Safety
    /// The object is of this device, is not in use, and is never used again.
    unsafe fn destroy(self, device: &ash::Device);
}

macro_rules! destroy {
    ($($ty:ident $function:ident),*) => {$(
        impl Destroy for vk::$ty {
            unsafe fn destroy(self, device: &ash::Device) {
                // SAFETY: the caller's.
                unsafe { device.$function(self, None) }
            }
        }
    )*};
}

destroy!(
    Buffer destroy_buffer, CommandPool destroy_command_pool, DescriptorPool destroy_descriptor_pool,
    DescriptorSetLayout destroy_descriptor_set_layout, Fence destroy_fence, Pipeline destroy_pipeline,
    PipelineLayout destroy_pipeline_layout, QueryPool destroy_query_pool, ShaderModule destroy_shader_module
);

impl<T: Destroy> Deref for Owned<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.handle
    }
}

impl<T: Destroy> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: see `Owned`.
        unsafe { self.handle.destroy(&self.gpu.raw) }
    }
}
