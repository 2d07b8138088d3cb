//! From WGSL to SPIR-V, through naga.

use naga::back::spv::{self, Capability};
use naga::valid::{Capabilities, ValidationFlags, Validator};
use whipcrack_core::backend::Error;

use crate::{Target, finish};

/// Compiles a [`Launch::source`](crate::Launch::source).
pub fn compile(source: &str, target: &Target) -> Result<Vec<u32>, Error> {
    let module = naga::front::wgsl::parse_str(source)
        .map_err(|error| Error::Compile(error.emit_to_string(source)))?;
    // Views of one buffer share a binding, and naga cannot tell that a subgroup's vote is uniform.
    let checks = ValidationFlags::all()
        - ValidationFlags::BINDINGS
        - ValidationFlags::CONTROL_FLOW_UNIFORMITY;
    let info = Validator::new(checks, Capabilities::all())
        .validate(&module)
        .map_err(|error| Error::Compile(error.emit_to_string(source)))?;
    let options = spv::Options {
        lang_version: (1, 6),
        flags: spv::WriterFlags::empty(),
        capabilities: Some(capabilities(target).collect()),
        zero_initialize_workgroup_memory: spv::ZeroInitializeWorkgroupMemoryMode::None,
        force_loop_bounding: false,
        emit_int_div_checks: false,
        use_storage_input_output_16: false,
        ..Default::default()
    };
    let words = spv::write_vec(&module, &info, &options, None)
        .map_err(|error| Error::Compile(error.to_string()))?;
    Ok(finish::finish(&words, target))
}

/// naga spells out the dot products itself when it may not use the instruction.
fn capabilities(target: &Target) -> impl Iterator<Item = Capability> {
    use Capability::*;
    let always = [
        Shader,
        Float16,
        StorageBuffer16BitAccess,
        UniformAndStorageBuffer16BitAccess,
        GroupNonUniform,
        GroupNonUniformVote,
        GroupNonUniformArithmetic,
        GroupNonUniformShuffle,
        CooperativeMatrixKHR,
        VulkanMemoryModel,
    ];
    let dot = [DotProduct, DotProductInput4x8BitPacked].into_iter().filter(|_| target.integer_dot);
    always.into_iter().chain(dot)
}
