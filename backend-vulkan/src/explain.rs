//! What a driver compiles a kernel to, in its own words.

use std::sync::{Arc, Mutex};

use ash::khr::pipeline_executable_properties::Device as Extension;
use ash::vk::{self, PipelineCreateFlags as Flags, PipelineExecutableStatisticFormatKHR as Format};
use whipcrack_core::backend::Error;
use whipcrack_shaders::Launch;

use crate::Checked;
use crate::gpu::Gpu;
use crate::pipeline::Pipeline;

/// The kernel's name, and then a `name: value` line for each of the driver's figures.
pub(crate) fn statistics(gpu: &Arc<Gpu>, launch: &Launch) -> Result<String, Error> {
    let (pipeline, extension) = compile(gpu, launch, Flags::empty())?;
    figures(launch, &pipeline, &extension)
}

fn figures(launch: &Launch, pipeline: &Pipeline, extension: &Extension) -> Result<String, Error> {
    let info = vk::PipelineExecutableInfoKHR::default().pipeline(*pipeline.raw);
    // SAFETY: the pipeline was made to keep its statistics, and has an executable.
    let all = unsafe { extension.get_pipeline_executable_statistics(&info) }.checked()?;
    let line = |statistic: &vk::PipelineExecutableStatisticKHR| {
        // SAFETY: the format says which of the union's fields is there.
        let value = unsafe {
            match statistic.format {
                Format::BOOL32 => statistic.value.b32.to_string(),
                Format::INT64 => statistic.value.i64.to_string(),
                Format::UINT64 => statistic.value.u64.to_string(),
                _ => statistic.value.f64.to_string(),
            }
        };
        format!("{}: {value}\n", statistic.name_as_c_str().unwrap_or_default().to_string_lossy())
    };
    let heading = format!("Kernel: {}\nSubgroup: {}\n", launch.name, launch.subgroup);
    Ok(heading + &all.iter().map(line).collect::<String>())
}

/// The kernel's statistics, and then the last stage of compilation that the driver shows as text.
pub(crate) fn assembly(gpu: &Arc<Gpu>, launch: &Launch) -> Result<String, Error> {
    let (pipeline, extension) = compile(gpu, launch, Flags::CAPTURE_INTERNAL_REPRESENTATIONS_KHR)?;
    let info = vk::PipelineExecutableInfoKHR::default().pipeline(*pipeline.raw);
    // Intel's disassembler keeps its column in a global, so a text's length depends on other threads.
    static DISASSEMBLER: Mutex<()> = Mutex::new(());
    let _turn = DISASSEMBLER.lock();
    // SAFETY: the pipeline was made to keep these, and has an executable.
    let stages = unsafe { extension.get_pipeline_executable_internal_representations(&info) };
    let mut stages = stages.checked()?;
    let mut count = stages.len() as u32;
    let last = stages.iter_mut().rfind(|stage| stage.is_text == vk::TRUE && stage.data_size > 0);
    let last = last.ok_or_else(|| Error::Unavailable("this driver shows no assembly".into()))?;
    let mut text: Vec<u8> = vec![0; last.data_size];
    last.p_data = text.as_mut_ptr().cast();
    let fill = extension.fp().get_pipeline_executable_internal_representations_khr;
    // SAFETY: as before. The one stage that has a place for its text has room for all of it.
    unsafe { fill(gpu.raw.handle(), &info, &mut count, stages.as_mut_ptr()) }.result().checked()?;
    Ok(figures(launch, &pipeline, &extension)?
        + String::from_utf8_lossy(&text).trim_end_matches('\0'))
}

fn compile(gpu: &Arc<Gpu>, launch: &Launch, flags: Flags) -> Result<(Pipeline, Extension), Error> {
    let silent =
        || Error::Unavailable("this driver tells nothing of the kernels it compiles".into());
    let extension = gpu.explanations.clone().ok_or_else(silent)?;
    Ok((Pipeline::compile(gpu, launch, flags | Flags::CAPTURE_STATISTICS_KHR)?, extension))
}
