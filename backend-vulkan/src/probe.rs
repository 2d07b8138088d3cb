//! What each physical device offers, asked once and put in the terms that shaders need.

use std::ffi::CStr;

use ash::vk;
use whipcrack_core::backend::{Device, Error, Kind};
use whipcrack_shaders::Target;

use crate::gpu::Instance;
use crate::{Checked, Options};

/// A physical device that can run plans.
pub(crate) struct Adapter {
    pub handle: vk::PhysicalDevice,
    pub device: Device,
    pub target: Target,
    pub queue_family: u32,
    /// Whether a pipeline can name its subgroup size. If not, there is only one.
    pub pins_subgroup: bool,
    /// Nanoseconds in a timestamp's tick, if the queue has timestamps.
    pub tick: Option<f32>,
}

impl Adapter {
    /// Every physical device, or why it is of no use.
    pub fn all(instance: &Instance, options: &Options) -> Result<Vec<Result<Self, Error>>, Error> {
        // SAFETY: the instance is alive.
        let handles = unsafe { instance.raw.enumerate_physical_devices() }.checked()?;
        let probe = |(index, handle)| Probe { instance, handle }.adapter(index, options);
        Ok(handles.into_iter().enumerate().map(probe).collect())
    }

    /// What this process holds of the device's own heaps, if the driver keeps count.
    pub fn memory_in_use(&self, instance: &Instance) -> Option<usize> {
        Probe { instance, handle: self.handle }.has(ash::ext::memory_budget::NAME).then(|| {
            let mut budget = vk::PhysicalDeviceMemoryBudgetPropertiesEXT::default();
            let mut all = vk::PhysicalDeviceMemoryProperties2::default().push_next(&mut budget);
            // SAFETY: the instance is alive, and the device has the extension.
            unsafe { instance.raw.get_physical_device_memory_properties2(self.handle, &mut all) };
            let memory = all.memory_properties;
            let heaps = memory.memory_heaps_as_slice().iter().zip(budget.heap_usage);
            let own =
                heaps.filter(|(heap, _)| heap.flags.contains(vk::MemoryHeapFlags::DEVICE_LOCAL));
            own.map(|(_, used)| used as usize).sum()
        })
    }
}

/// A physical device of a live instance, which makes every query below safe.
struct Probe<'a> {
    instance: &'a Instance,
    handle: vk::PhysicalDevice,
}

impl Probe<'_> {
    fn adapter(&self, index: usize, options: &Options) -> Result<Adapter, Error> {
        // SAFETY: see `Probe`.
        let properties = unsafe { self.instance.raw.get_physical_device_properties(self.handle) };
        let (name, limits) = (text(properties.device_name_as_c_str()), &properties.limits);
        let require = |holds: bool, what: &str| match holds {
            true => Ok(()),
            false => {
                Err(Error::Unavailable(format!("Vulkan device {index}, {name}, lacks {what}")))
            }
        };
        require(
            properties.api_version >= vk::API_VERSION_1_3,
            "Vulkan 1.3; a newer driver may have it",
        )?;

        let v11: vk::PhysicalDeviceVulkan11Properties = self.properties();
        let v12: vk::PhysicalDeviceVulkan12Properties = self.properties();
        let v13: vk::PhysicalDeviceVulkan13Properties = self.properties();
        let storage: vk::PhysicalDeviceVulkan11Features = self.features();
        let halves = [
            self.features::<vk::PhysicalDeviceVulkan12Features>().shader_float16,
            storage.storage_buffer16_bit_access,
            storage.uniform_and_storage_buffer16_bit_access,
        ];
        require(halves == [vk::TRUE; 3], "half-precision floats")?;
        let operations = vk::SubgroupFeatureFlags::VOTE
            | vk::SubgroupFeatureFlags::ARITHMETIC
            | vk::SubgroupFeatureFlags::SHUFFLE;
        require(v11.subgroup_supported_operations.contains(operations), "subgroup operations")?;
        let pins_subgroup = v13.min_subgroup_size < v13.max_subgroup_size
            && v13.required_subgroup_size_stages.contains(vk::ShaderStageFlags::COMPUTE);
        let subgroup = match pins_subgroup {
            true => 32.clamp(v13.min_subgroup_size, v13.max_subgroup_size),
            false => v11.subgroup_size,
        } as usize;
        require((4..=64).contains(&subgroup), "subgroups of 4 to 64")?;
        require(limits.max_compute_shared_memory_size >= 32 << 10, "32 KiB of shared memory")?;
        let subgroups = if pins_subgroup { v13.max_compute_workgroup_subgroups } else { u32::MAX };
        let threads = (limits.max_compute_work_group_invocations)
            .min(limits.max_compute_work_group_size[0])
            .min(subgroups.saturating_mul(subgroup as u32)) as usize;
        require(threads >= 256, "workgroups of 256")?;
        require(limits.max_per_stage_descriptor_storage_buffers >= 12, "12 storage buffers")?;
        let queue = self.compute_queue();
        require(queue.is_some(), "a compute queue")?;
        let (queue_family, timestamps) = queue.unwrap_or_default();

        let enabled = |name: &str| !options.disabled.iter().any(|disabled| disabled == name);
        // Byte offsets stay clear of the sign bit, which not every driver treats as a digit.
        let binding = u64::from(limits.max_storage_buffer_range)
            .min(v11.max_memory_allocation_size)
            .min(1 << 31);
        let target = Target {
            subgroup,
            threads,
            shared_bytes: options
                .shared_bytes
                .unwrap_or(usize::MAX)
                .min(limits.max_compute_shared_memory_size as usize),
            integer_dot: enabled("integer-dot"),
            matrix_side: self.matrix_side(subgroup).filter(|_| enabled("cooperative-matrix")),
            unrolls: properties.device_type != vk::PhysicalDeviceType::CPU,
            subgroup_barriers: v12.driver_id != vk::DriverId::MESA_LLVMPIPE,
            processors: self.processors(),
            buffer_bytes: binding as usize,
            bindings: limits.max_per_stage_descriptor_storage_buffers.min(32) as usize,
        };
        let kind = match properties.device_type {
            vk::PhysicalDeviceType::DISCRETE_GPU => Kind::Discrete,
            vk::PhysicalDeviceType::CPU => Kind::Software,
            _ => Kind::Integrated,
        };
        let driver =
            format!("{} {}", text(v12.driver_name_as_c_str()), text(v12.driver_info_as_c_str()));
        let device = Device {
            backend: "vulkan",
            index,
            name,
            uuid: Some(v11.device_uuid),
            driver,
            kind,
            memory: Some(self.memory()),
            path: target.describe(),
        };
        let tick = timestamps.then_some(limits.timestamp_period);
        Ok(Adapter { handle: self.handle, device, target, queue_family, pins_subgroup, tick })
    }

    fn properties<T: vk::ExtendsPhysicalDeviceProperties2 + Default>(&self) -> T {
        let mut part = T::default();
        let mut all = vk::PhysicalDeviceProperties2::default().push_next(&mut part);
        // SAFETY: see `Probe`. Callers ask only for what the device's version or extensions define.
        unsafe { self.instance.raw.get_physical_device_properties2(self.handle, &mut all) };
        part
    }

    fn features<T: vk::ExtendsPhysicalDeviceFeatures2 + Default>(&self) -> T {
        let mut part = T::default();
        let mut all = vk::PhysicalDeviceFeatures2::default().push_next(&mut part);
        // SAFETY: as for `properties`.
        unsafe { self.instance.raw.get_physical_device_features2(self.handle, &mut all) };
        part
    }

    fn has(&self, extension: &CStr) -> bool {
        // SAFETY: see `Probe`.
        let all = unsafe { self.instance.raw.enumerate_device_extension_properties(self.handle) };
        all.unwrap_or_default().iter().any(|known| known.extension_name_as_c_str() == Ok(extension))
    }

    /// The first family that computes, and whether it has timestamps.
    fn compute_queue(&self) -> Option<(u32, bool)> {
        // SAFETY: see `Probe`.
        let families =
            unsafe { self.instance.raw.get_physical_device_queue_family_properties(self.handle) };
        let (index, family) = (0..)
            .zip(families)
            .find(|(_, family)| family.queue_flags.contains(vk::QueueFlags::COMPUTE))?;
        Some((index, family.timestamp_valid_bits > 0))
    }

    fn matrix_side(&self, subgroup: usize) -> Option<usize> {
        let offered = self.has(ash::khr::cooperative_matrix::NAME)
            && self.features::<vk::PhysicalDeviceCooperativeMatrixFeaturesKHR>().cooperative_matrix
                == vk::TRUE;
        if !offered {
            return None;
        }
        let extension =
            ash::khr::cooperative_matrix::Instance::new(&self.instance.entry, &self.instance.raw);
        // SAFETY: see `Probe`; the device has the extension.
        let shapes =
            unsafe { extension.get_physical_device_cooperative_matrix_properties(self.handle) }
                .ok()?;
        let has_square = |side: u32| {
            shapes.iter().any(|shape| {
                [shape.m_size, shape.n_size, shape.k_size] == [side; 3]
                    && [shape.a_type, shape.b_type] == [vk::ComponentTypeKHR::FLOAT16; 2]
                    && [shape.c_type, shape.result_type] == [vk::ComponentTypeKHR::FLOAT32; 2]
                    && shape.scope == vk::ScopeKHR::SUBGROUP
            })
        };
        // The lanes of a subgroup share a matrix's rows out, four elements at a time.
        [16, 8]
            .into_iter()
            .find(|&side| has_square(side as u32) && (side..=side * side / 4).contains(&subgroup))
    }

    fn processors(&self) -> usize {
        if self.has(ash::nv::shader_sm_builtins::NAME) {
            self.properties::<vk::PhysicalDeviceShaderSMBuiltinsPropertiesNV>().shader_sm_count
                as usize
        } else if self.has(ash::amd::shader_core_properties2::NAME) {
            self.properties::<vk::PhysicalDeviceShaderCoreProperties2AMD>()
                .active_compute_unit_count as usize
        } else {
            16
        }
    }

    /// The size of the heaps that are the device's own, a small window into one of them aside.
    fn memory(&self) -> usize {
        // SAFETY: see `Probe`.
        let memory =
            unsafe { self.instance.raw.get_physical_device_memory_properties(self.handle) };
        let local = memory
            .memory_heaps_as_slice()
            .iter()
            .filter(|heap| heap.flags.contains(vk::MemoryHeapFlags::DEVICE_LOCAL));
        local.map(|heap| heap.size as usize).max().unwrap_or(0)
    }
}

fn text<E>(name: Result<&CStr, E>) -> String {
    name.map(|name| name.to_string_lossy().into_owned()).unwrap_or_default()
}
