//! Compute pipelines, and the descriptor sets that bind buffers to them.

use std::sync::Arc;

use ash::vk;
use whipcrack_core::backend::Error;
use whipcrack_shaders::{Launch, Pushed};

use crate::Checked;
use crate::buffer::Buffer;
use crate::gpu::{Gpu, Owned};

const STAGE: vk::ShaderStageFlags = vk::ShaderStageFlags::COMPUTE;
const STORAGE: vk::DescriptorType = vk::DescriptorType::STORAGE_BUFFER;

pub(crate) struct Pipeline {
    pub raw: Owned<vk::Pipeline>,
    pub layout: Owned<vk::PipelineLayout>,
    set_layout: Owned<vk::DescriptorSetLayout>,
}

impl Pipeline {
    pub fn compile(
        gpu: &Arc<Gpu>,
        launch: &Launch,
        flags: vk::PipelineCreateFlags,
    ) -> Result<Self, Error> {
        let rewritten = gpu.rewrite.map(|rewrite| rewrite(launch));
        let launch = rewritten.as_ref().unwrap_or(launch);
        let code = whipcrack_shaders::compile(launch, &gpu.target)?;
        // SAFETY: the code is valid SPIR-V for the target, whose features the device was opened with.
        let module = gpu.own(unsafe {
            gpu.raw.create_shader_module(&vk::ShaderModuleCreateInfo::default().code(&code), None)
        })?;

        let binding = vk::DescriptorSetLayoutBinding::default()
            .descriptor_type(STORAGE)
            .descriptor_count(1)
            .stage_flags(STAGE);
        let bindings: Vec<_> =
            (0..launch.bindings.len() as u32).map(|number| binding.binding(number)).collect();
        let info = vk::DescriptorSetLayoutCreateInfo::default().bindings(&bindings);
        // SAFETY: the planner kept the bindings within the device's limit.
        let set_layout = gpu.own(unsafe { gpu.raw.create_descriptor_set_layout(&info, None) })?;
        let pushed = vk::PushConstantRange::default().size(size_of::<Pushed>() as u32);
        let (sets, pushed) = ([*set_layout], [pushed.stage_flags(STAGE)]);
        let info = vk::PipelineLayoutCreateInfo::default()
            .set_layouts(&sets)
            .push_constant_ranges(&pushed);
        // SAFETY: the description is valid.
        let layout = gpu.own(unsafe { gpu.raw.create_pipeline_layout(&info, None) })?;

        let mut subgroup = vk::PipelineShaderStageRequiredSubgroupSizeCreateInfo::default()
            .required_subgroup_size(launch.subgroup as u32);
        let mut stage = vk::PipelineShaderStageCreateInfo::default()
            .flags(vk::PipelineShaderStageCreateFlags::REQUIRE_FULL_SUBGROUPS)
            .stage(STAGE)
            .module(*module)
            .name(c"main");
        let [least, most] = gpu.adapter.facts.subgroups;
        if least < most {
            stage = stage.push_next(&mut subgroup);
        }
        let info =
            vk::ComputePipelineCreateInfo::default().flags(flags).stage(stage).layout(*layout);
        // SAFETY: the layout has the shader's bindings, and the shader was written for this device.
        let made =
            unsafe { gpu.raw.create_compute_pipelines(vk::PipelineCache::null(), &[info], None) };
        let made = made.map_err(|(_, status)| {
            Error::Compile(format!("the driver refused {} ({status:?})", launch.name))
        })?;
        Ok(Self { raw: gpu.own(Ok(made[0]))?, layout, set_layout })
    }
}

/// Descriptor sets that all end together.
pub(crate) struct Descriptors(Owned<vk::DescriptorPool>);

impl Descriptors {
    /// Room for a set for each of these launches.
    pub fn new<'a>(
        gpu: &Arc<Gpu>,
        launches: impl Iterator<Item = &'a Launch>,
    ) -> Result<Self, Error> {
        let (sets, buffers) = launches
            .fold((1, 1), |(sets, buffers), launch| (sets + 1, buffers + launch.bindings.len()));
        let sizes = [vk::DescriptorPoolSize { ty: STORAGE, descriptor_count: buffers as u32 }];
        let info = vk::DescriptorPoolCreateInfo::default().max_sets(sets).pool_sizes(&sizes);
        // SAFETY: the description is valid.
        gpu.own(unsafe { gpu.raw.create_descriptor_pool(&info, None) }).map(Self)
    }

    /// Binds each buffer from some byte on.
    pub fn bind(
        &mut self,
        pipeline: &Pipeline,
        buffers: &[(&Buffer, usize)],
    ) -> Result<vk::DescriptorSet, Error> {
        let (device, layouts) = (&self.0.gpu.raw, [*pipeline.set_layout]);
        let info =
            vk::DescriptorSetAllocateInfo::default().descriptor_pool(*self.0).set_layouts(&layouts);
        // SAFETY: the pool is borrowed exclusively.
        let set = unsafe { device.allocate_descriptor_sets(&info) }.checked()?[0];
        let rest = |&(buffer, start): &(&Buffer, usize)| vk::DescriptorBufferInfo {
            buffer: *buffer.raw,
            offset: start as u64,
            range: vk::WHOLE_SIZE,
        };
        let buffers: Vec<_> = buffers.iter().map(rest).collect();
        let write = vk::WriteDescriptorSet::default()
            .dst_set(set)
            .descriptor_type(STORAGE)
            .buffer_info(&buffers);
        // SAFETY: the set is new, and has a binding for each buffer.
        unsafe { device.update_descriptor_sets(&[write], &[]) };
        Ok(set)
    }
}
