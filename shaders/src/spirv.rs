//! From a launch's text to SPIR-V, through naga.

use naga::back::spv::{self, Capability};
use naga::valid::{Capabilities, ValidationFlags, Validator};
use rspirv::binary::Disassemble;
use rspirv::dr::{self, Module};
use whipcrack_core::backend::Error;

use crate::{Launch, Target, finish, matrices};

/// SPIR-V as text.
pub fn disassemble(words: &[u32]) -> String {
    load(words).disassemble()
}

fn load(words: &[u32]) -> Module {
    dr::load_words(words).expect("compilers write well-formed SPIR-V")
}

/// Compiles a launch's shader.
pub fn compile(launch: &Launch, target: &Target) -> Result<Vec<u32>, Error> {
    let source = &launch.source[..];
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
        // Functions that stand for instructions are found by name.
        flags: spv::WriterFlags::DEBUG,
        capabilities: Some(capabilities(target).collect()),
        zero_initialize_workgroup_memory: spv::ZeroInitializeWorkgroupMemoryMode::None,
        force_loop_bounding: false,
        emit_int_div_checks: false,
        use_storage_input_output_16: false,
        ..Default::default()
    };
    let words = spv::write_vec(&module, &info, &options, None)
        .map_err(|error| Error::Compile(error.to_string()))?;
    let mut kernel = load(&words);
    if let Some(types) = launch.matrices {
        matrices::realize(&mut kernel, types);
    }
    kernel.debug_names.clear();
    Ok(finish::finish(kernel, target))
}

/// naga spells out the dot products itself when it may not use the instruction.
fn capabilities(target: &Target) -> impl Iterator<Item = Capability> {
    use Capability::*;
    let always = [
        Shader,
        GroupNonUniform,
        GroupNonUniformVote,
        GroupNonUniformArithmetic,
        GroupNonUniformShuffle,
        CooperativeMatrixKHR,
        VulkanMemoryModel,
    ];
    let dot = [DotProduct, DotProductInput4x8BitPacked].into_iter().filter(|_| target.integer_dot);
    let f16 = [Float16, StorageBuffer16BitAccess, UniformAndStorageBuffer16BitAccess];
    always.into_iter().chain(dot).chain(f16.into_iter().filter(|_| target.has_f16))
}
