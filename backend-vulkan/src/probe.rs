//! Asking physical devices what they offer.

use std::ffi::CStr;

use ash::vk::{self, ComponentTypeKHR as Component, ShaderStageFlags};
use whipcrack_core::backend::{Error, Kind};
use whipcrack_shaders::{F16Modes, Shape};

use crate::Checked;
use crate::facts::{Facts, Heap, is_amds_own};
use crate::gpu::Instance;

type Budgets = vk::PhysicalDeviceMemoryBudgetPropertiesEXT<'static>;

/// A physical device with what every kernel path needs.
pub(crate) struct Adapter {
    pub instance: &'static Instance,
    pub handle: vk::PhysicalDevice,
    pub facts: Facts,
    pub queue_family: u32,
    /// The bits in a timestamp, which may be none, and the nanoseconds in its tick.
    pub timestamps: (u32, f32),
    /// Whether it can tell what it compiled a kernel to.
    pub explains: bool,
}

impl Adapter {
    /// Every physical device, or why it is of no use.
    pub fn all() -> Result<Vec<Result<Self, Error>>, Error> {
        let instance = Instance::get()?;
        // SAFETY: the instance is alive.
        let handles = unsafe { instance.raw.enumerate_physical_devices() }.checked()?;
        Ok(handles.into_iter().map(|handle| Probe::new(instance, handle)?.adapter()).collect())
    }

    /// The one with this index among all.
    pub fn numbered(index: usize) -> Result<Self, Error> {
        Self::all()?.into_iter().nth(index).unwrap_or_else(|| {
            Err(Error::Unavailable(format!(
                "there is no Vulkan device {index}; `whip devices` lists them"
            )))
        })
    }

    /// Its facts, with what its heaps have left by now.
    pub fn current_facts(&self) -> Result<Facts, Error> {
        Ok(Facts { heaps: Probe::new(self.instance, self.handle)?.heaps(), ..self.facts.clone() })
    }

    /// What this process holds of the device's own heaps, if the driver keeps count.
    pub fn memory_in_use(&self) -> Option<usize> {
        let (memory, budgets) = Probe::new(self.instance, self.handle).ok()?.memory();
        let heaps = memory.memory_heaps_as_slice().iter().zip(budgets?.heap_usage);
        let own = heaps.filter(|(heap, _)| heap.flags.contains(vk::MemoryHeapFlags::DEVICE_LOCAL));
        Some(own.map(|(_, used)| used as usize).sum())
    }
}

/// A physical device of a live instance, which makes every query below safe.
struct Probe {
    instance: &'static Instance,
    handle: vk::PhysicalDevice,
    extensions: Vec<vk::ExtensionProperties>,
}

impl Probe {
    fn new(instance: &'static Instance, handle: vk::PhysicalDevice) -> Result<Self, Error> {
        // SAFETY: the device is the instance's.
        let extensions = unsafe { instance.raw.enumerate_device_extension_properties(handle) };
        Ok(Self { instance, handle, extensions: extensions.checked()? })
    }

    fn adapter(&self) -> Result<Adapter, Error> {
        // SAFETY: see `Probe`.
        let properties = unsafe { self.instance.raw.get_physical_device_properties(self.handle) };
        let (name, limits) = (text(properties.device_name_as_c_str()), &properties.limits);
        let lacks = |what: &str| Error::Unavailable(format!("{name} lacks {what}"));
        if properties.api_version < vk::API_VERSION_1_3 {
            return Err(lacks("Vulkan 1.3; a newer driver may have it"));
        }
        let v11: vk::PhysicalDeviceVulkan11Properties = self.properties();
        let v12: vk::PhysicalDeviceVulkan12Properties = self.properties();
        let v13: vk::PhysicalDeviceVulkan13Properties = self.properties();
        let operations = vk::SubgroupFeatureFlags::VOTE
            | vk::SubgroupFeatureFlags::ARITHMETIC
            | vk::SubgroupFeatureFlags::SHUFFLE;
        if !v11.subgroup_supported_operations.contains(operations) {
            return Err(lacks("subgroup operations"));
        }
        // From SPIR-V 1.6 on, a pipeline that names no size may get any.
        let varies = v13.min_subgroup_size < v13.max_subgroup_size;
        if varies && !v13.required_subgroup_size_stages.contains(ShaderStageFlags::COMPUTE) {
            return Err(lacks("a way to fix its subgroup size"));
        }
        let (queue_family, bits) = self.compute_queue().ok_or_else(|| lacks("a compute queue"))?;

        let storage: vk::PhysicalDeviceVulkan11Features = self.features();
        let f16_features = [
            self.features::<vk::PhysicalDeviceVulkan12Features>().shader_float16,
            storage.storage_buffer16_bit_access,
            storage.uniform_and_storage_buffer16_bit_access,
        ];
        // AMD's own driver has crashed on merely being asked for matrices, which it will not get.
        let shapes = |operands, sums| match is_amds_own(v12.driver_id) {
            true => Vec::new(),
            false => self.shapes(operands, sums),
        };
        let facts = Facts {
            driver: [v12.driver_name_as_c_str(), v12.driver_info_as_c_str()].map(text).join(" "),
            driver_id: v12.driver_id,
            vendor: properties.vendor_id,
            uuid: Some(v11.device_uuid),
            kind: match properties.device_type {
                vk::PhysicalDeviceType::DISCRETE_GPU => Kind::Discrete,
                vk::PhysicalDeviceType::CPU => Kind::Software,
                _ => Kind::Integrated,
            },
            subgroups: [v13.min_subgroup_size as usize, v13.max_subgroup_size as usize],
            max_subgroups: if varies {
                v13.max_compute_workgroup_subgroups as usize
            } else {
                usize::MAX
            },
            threads: limits
                .max_compute_work_group_invocations
                .min(limits.max_compute_work_group_size[0]) as usize,
            shared_bytes: limits.max_compute_shared_memory_size as usize,
            buffer_bytes: u64::from(limits.max_storage_buffer_range)
                .min(v11.max_memory_allocation_size)
                .min(v13.max_buffer_size) as usize,
            bindings: (limits.max_per_stage_descriptor_storage_buffers)
                .min(limits.max_descriptor_set_storage_buffers)
                .min(limits.max_per_stage_resources) as usize,
            has_f16: f16_features == [vk::TRUE; 3],
            f16_modes: F16Modes {
                nearest: v12.shader_rounding_mode_rte_float16 == vk::TRUE,
                subnormal: v12.shader_denorm_preserve_float16 == vk::TRUE,
            },
            f16_shapes: shapes(Component::FLOAT16, Component::FLOAT32),
            int8_shapes: shapes(Component::SINT8, Component::SINT32),
            mixed_dot: v13.integer_dot_product4x8_bit_packed_mixed_signedness_accelerated
                == vk::TRUE,
            float8: self.has(c"VK_EXT_shader_float8"),
            processors: self.processors().filter(|&count| count > 0).map(|count| count as usize),
            warps: self.multiprocessors().map(|it| it.shader_warps_per_sm as usize),
            heaps: self.heaps(),
            name,
        };
        Ok(Adapter {
            instance: self.instance,
            handle: self.handle,
            facts,
            queue_family,
            timestamps: (bits, limits.timestamp_period),
            explains: self.has(ash::khr::pipeline_executable_properties::NAME),
        })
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
        self.extensions.iter().any(|known| known.extension_name_as_c_str() == Ok(extension))
    }

    /// The first family that computes, and the bits in its timestamps.
    fn compute_queue(&self) -> Option<(u32, u32)> {
        // SAFETY: see `Probe`.
        let families =
            unsafe { self.instance.raw.get_physical_device_queue_family_properties(self.handle) };
        let (index, family) = (0..)
            .zip(families)
            .find(|(_, family)| family.queue_flags.contains(vk::QueueFlags::COMPUTE))?;
        Some((index, family.timestamp_valid_bits))
    }

    fn shapes(&self, operands: Component, sums: Component) -> Vec<Shape> {
        let offered = self.has(ash::khr::cooperative_matrix::NAME)
            && self.features::<vk::PhysicalDeviceCooperativeMatrixFeaturesKHR>().cooperative_matrix
                == vk::TRUE
            && (self.properties::<vk::PhysicalDeviceCooperativeMatrixPropertiesKHR>())
                .cooperative_matrix_supported_stages
                .contains(ShaderStageFlags::COMPUTE)
            && (operands != Component::SINT8
                || self.features::<vk::PhysicalDeviceVulkan12Features>().shader_int8 == vk::TRUE);
        if !offered {
            return Vec::new();
        }
        let extension =
            ash::khr::cooperative_matrix::Instance::new(&self.instance.entry, &self.instance.raw);
        // SAFETY: see `Probe`; the device has the extension.
        let all =
            unsafe { extension.get_physical_device_cooperative_matrix_properties(self.handle) };
        let wanted = all.unwrap_or_default().into_iter().filter(|shape| {
            [shape.a_type, shape.b_type, shape.c_type, shape.result_type]
                == [operands, operands, sums, sums]
                && shape.scope == vk::ScopeKHR::SUBGROUP
                && shape.saturating_accumulation == vk::FALSE
        });
        wanted
            .map(|s| Shape::new(s.m_size as usize, s.n_size as usize, s.k_size as usize))
            .collect()
    }

    fn multiprocessors(&self) -> Option<vk::PhysicalDeviceShaderSMBuiltinsPropertiesNV<'static>> {
        self.has(ash::nv::shader_sm_builtins::NAME).then(|| self.properties())
    }

    fn processors(&self) -> Option<u32> {
        if let Some(properties) = self.multiprocessors() {
            return Some(properties.shader_sm_count);
        }
        self.has(ash::amd::shader_core_properties2::NAME).then(|| {
            self.properties::<vk::PhysicalDeviceShaderCoreProperties2AMD>()
                .active_compute_unit_count
        })
    }

    fn memory(&self) -> (vk::PhysicalDeviceMemoryProperties, Option<Budgets>) {
        let budgeted = self.has(ash::ext::memory_budget::NAME);
        let mut budgets = Budgets::default();
        let mut all = vk::PhysicalDeviceMemoryProperties2::default();
        if budgeted {
            all = all.push_next(&mut budgets);
        }
        // SAFETY: as for `properties`.
        unsafe { self.instance.raw.get_physical_device_memory_properties2(self.handle, &mut all) };
        (all.memory_properties, budgeted.then_some(budgets))
    }

    /// A heap's budget allows for other programs, if the driver keeps one.
    fn heaps(&self) -> Vec<Heap> {
        let (memory, budgets) = self.memory();
        let heap = |(index, heap): (usize, &vk::MemoryHeap)| {
            let left =
                budgets.map(|all| all.heap_budget[index].saturating_sub(all.heap_usage[index]));
            let types = (0..).zip(memory.memory_types_as_slice());
            let types = types.filter(|(_, ty)| ty.heap_index as usize == index);
            Heap {
                budget: heap.size.min(left.unwrap_or(u64::MAX)) as usize,
                types: types.map(|(number, ty)| (number, ty.property_flags)).collect(),
            }
        };
        memory.memory_heaps_as_slice().iter().enumerate().map(heap).collect()
    }
}

fn text<E>(name: Result<&CStr, E>) -> String {
    name.map(|name| name.to_string_lossy().into_owned()).unwrap_or_default()
}
