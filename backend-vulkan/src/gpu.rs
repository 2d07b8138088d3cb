//! The instance and the logical device, and an owner for the objects made from them.

use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};

use ash::khr::pipeline_executable_properties as explanations;
use ash::vk;
use gpu_allocator::vulkan::{Allocator, AllocatorCreateDesc};
use whipcrack_core::backend::Error;
use whipcrack_shaders::{Launch, Target};

use crate::probe::Adapter;
use crate::{Checked, Options};

pub(crate) struct Instance {
    pub entry: ash::Entry,
    pub raw: ash::Instance,
}

impl Instance {
    /// The process's only instance, which is never destroyed. The loader unloads a driver with its
    /// last instance, and NVIDIA's no longer starts once that has happened many times.
    pub fn get() -> Result<&'static Self, Error> {
        static ONLY: LazyLock<Result<Instance, String>> = LazyLock::new(Instance::start);
        ONLY.as_ref().map_err(|why| {
            Error::Unavailable(format!(
                "{why}; install your GPU's Vulkan driver, or use --backend cpu"
            ))
        })
    }

    fn start() -> Result<Self, String> {
        // SAFETY: this loads the system's Vulkan loader, which is trusted as any system library is.
        let entry = unsafe { ash::Entry::load() }.map_err(|_| "there is no Vulkan loader")?;
        let application = vk::ApplicationInfo::default()
            .engine_name(c"Whipcrack")
            .api_version(vk::API_VERSION_1_3);
        let info = vk::InstanceCreateInfo::default().application_info(&application);
        // SAFETY: the description outlives the call.
        let raw = unsafe { entry.create_instance(&info, None) }
            .map_err(|status| format!("Vulkan does not start ({status:?})"))?;
        Ok(Self { entry, raw })
    }
}

pub(crate) struct Gpu {
    pub raw: ash::Device,
    pub adapter: Adapter,
    pub target: Target,
    /// The multiply-adds in one submission.
    pub budget: usize,
    pub rewrite: Option<fn(&Launch) -> Launch>,
    pub explanations: Option<explanations::Device>,
    queue: Mutex<vk::Queue>,
    /// Before the device counts as lost. A real loss takes them all.
    submissions_left: AtomicUsize,
    allocator: ManuallyDrop<Mutex<Allocator>>,
}

impl Gpu {
    pub fn open(adapter: Adapter, target: Target, options: &Options) -> Result<Arc<Self>, Error> {
        let (instance, matrices) = (adapter.instance, target.matrices.is_some());
        let mut v11 = vk::PhysicalDeviceVulkan11Features::default()
            .storage_buffer16_bit_access(target.has_f16)
            .uniform_and_storage_buffer16_bit_access(target.has_f16);
        let mut v12 = vk::PhysicalDeviceVulkan12Features::default()
            .shader_float16(target.has_f16)
            .shader_int8(target.matrices.is_some_and(|matrices| matrices.int8.is_some()))
            .vulkan_memory_model(matrices)
            .vulkan_memory_model_device_scope(matrices);
        let mut v13 = vk::PhysicalDeviceVulkan13Features::default()
            .subgroup_size_control(true)
            .compute_full_subgroups(true)
            .shader_integer_dot_product(true);
        let mut matrix =
            vk::PhysicalDeviceCooperativeMatrixFeaturesKHR::default().cooperative_matrix(true);
        let mut explaining = vk::PhysicalDevicePipelineExecutablePropertiesFeaturesKHR::default()
            .pipeline_executable_info(true);
        let mut extensions = Vec::new();
        let queues = [vk::DeviceQueueCreateInfo::default()
            .queue_family_index(adapter.queue_family)
            .queue_priorities(&[1.0])];
        let mut info = vk::DeviceCreateInfo::default().queue_create_infos(&queues);
        info = info.push_next(&mut v11).push_next(&mut v12).push_next(&mut v13);
        if matrices {
            extensions.push(ash::khr::cooperative_matrix::NAME.as_ptr());
            info = info.push_next(&mut matrix);
        }
        if adapter.explains {
            extensions.push(explanations::NAME.as_ptr());
            info = info.push_next(&mut explaining);
        }
        let info = info.enabled_extension_names(&extensions);
        // SAFETY: the probe found each of these features, or its version or extension requires it.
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
        Ok(Arc::new(Self {
            budget: options.budget(&target),
            rewrite: options.rewrite,
            explanations: adapter.explains.then(|| explanations::Device::new(&instance.raw, &raw)),
            submissions_left: options.lost_after.unwrap_or(usize::MAX).into(),
            raw,
            adapter,
            target,
            queue,
            allocator,
        }))
    }

    /// # Safety
    /// The buffers are recorded and not pending, and the fence is null or unsignalled.
    pub unsafe fn submit(
        &self,
        buffers: &[vk::CommandBuffer],
        fence: vk::Fence,
    ) -> Result<(), Error> {
        let queue = self.queue.lock().unwrap_or_else(PoisonError::into_inner);
        let spend = |left: usize| left.checked_sub(1);
        let submitted =
            match self.submissions_left.fetch_update(Ordering::Relaxed, Ordering::Relaxed, spend) {
                // SAFETY: the caller's, and the queue is locked.
                Ok(_) => unsafe {
                    self.raw.queue_submit(
                        *queue,
                        &[vk::SubmitInfo::default().command_buffers(buffers)],
                        fence,
                    )
                },
                Err(_) => Err(vk::Result::ERROR_DEVICE_LOST),
            };
        if submitted.is_err() {
            // No fence will tell when the earlier parts of this run end, and it is left half done.
            // SAFETY: the queue is locked.
            _ = unsafe { self.raw.queue_wait_idle(*queue) };
            self.lose();
        }
        submitted.checked()
    }

    /// Makes every later submission fail.
    pub fn lose(&self) -> Error {
        self.submissions_left.store(0, Ordering::Relaxed);
        Error::Lost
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
