//! What naga's SPIR-V lacks: exact arithmetic, a sound use of shared memory, and unrolling.

use std::collections::{HashMap, HashSet};

use rspirv::binary::Assemble;
use rspirv::dr::{Instruction, Module, Operand};
use rspirv::spirv::{
    Capability, Decoration, ExecutionMode, GlslStd450Op, LoopControl, MemoryAccess, MemoryModel,
    MemorySemantics, Op, Scope, StorageClass, Word,
};

use crate::{F16Modes, Target};

/// Loops with a constant bound up to this are unrolled.
const MAX_UNROLLED: u32 = 16;

pub(crate) fn finish(mut module: Module, target: &Target) -> Vec<u32> {
    forbid_contraction(&mut module);
    bitcast_f16_pairs(&mut module);
    request_f16_modes(&mut module, target.f16_modes);
    strip_layouts(&mut module);
    avoid_null_matrices(&mut module);
    admit_aliases(&mut module);
    order_shared_memory(&mut module);
    if !target.subgroup_barriers {
        weaken_subgroup_barriers(&mut module);
    }
    share_workgroup_memory(&mut module);
    mark_short_loops(&mut module, target.unrolls);
    merge_duplicates(&mut module);
    module.assemble()
}

/// Two f16 that are unpacked from a word and narrowed again are just the word's bits.
fn bitcast_f16_pairs(module: &mut Module) {
    let unpack = Operand::LiteralExtInstInteger(GlslStd450Op::UnpackHalf2x16 as u32);
    let mut words: HashMap<Word, Operand> = HashMap::new();
    for instruction in code(module) {
        match (instruction.class.opcode, &instruction.operands[..]) {
            (Op::ExtInst, [_, which, word]) if *which == unpack => {
                words.extend(instruction.result_id.map(|id| (id, word.clone())));
            }
            (Op::FConvert, [Operand::IdRef(pair)]) if words.contains_key(pair) => {
                let (ty, id) = (instruction.result_type, instruction.result_id);
                *instruction = Instruction::new(Op::Bitcast, ty, id, vec![words[pair].clone()]);
            }
            _ => {}
        }
    }
}

fn request_f16_modes(module: &mut Module, modes: F16Modes) {
    let entry = module.entry_points[0].operands[1].clone();
    let requests = [
        (modes.nearest, Capability::RoundingModeRTE, ExecutionMode::RoundingModeRTE),
        (modes.subnormal, Capability::DenormPreserve, ExecutionMode::DenormPreserve),
    ];
    for (_, capability, mode) in requests.into_iter().filter(|&(offered, ..)| offered) {
        let operands = vec![entry.clone(), mode.into(), Operand::LiteralBit32(16)];
        module.execution_modes.push(Instruction::new(Op::ExecutionMode, None, None, operands));
        module.capabilities.push(Instruction::new(
            Op::Capability,
            None,
            None,
            vec![capability.into()],
        ));
    }
}

/// Older Mesa fails on a null cooperative matrix. One becomes a matrix filled with zero, and
/// arrays of them, which skeletons write before they read, start undefined.
fn avoid_null_matrices(module: &mut Module) {
    let (mut components, mut arrays): (HashMap<Word, Word>, HashSet<Word>) = Default::default();
    let mut dropped: HashSet<Word> = HashSet::new();
    for mut global in std::mem::take(&mut module.types_global_values) {
        let (id, ty) = (global.result_id.unwrap_or(0), global.result_type.unwrap_or(0));
        let first = global.operands.first().and_then(Operand::id_ref_any).unwrap_or(0);
        match global.class.opcode {
            Op::TypeCooperativeMatrixKHR => _ = components.insert(id, first),
            Op::TypeArray if components.contains_key(&first) => _ = arrays.insert(id),
            Op::ConstantNull if arrays.contains(&ty) => {
                dropped.insert(id);
                continue;
            }
            Op::ConstantNull if components.contains_key(&ty) => {
                let zero = vec![Operand::LiteralBit32(0)];
                let zero = self::global(module, Op::Constant, Some(components[&ty]), zero);
                global = Instruction::new(
                    Op::ConstantComposite,
                    Some(ty),
                    Some(id),
                    vec![Operand::IdRef(zero)],
                );
            }
            _ => {}
        }
        module.types_global_values.push(global);
    }
    for variable in module.all_inst_iter_mut().filter(|i| i.class.opcode == Op::Variable) {
        variable.operands.retain(|o| o.id_ref_any().is_none_or(|id| !dropped.contains(&id)));
    }
}

/// Drivers otherwise fuse and reorder float arithmetic, and differently from kernel to kernel.
fn forbid_contraction(module: &mut Module) {
    let arithmetic = |instruction: &&Instruction| match instruction.class.opcode {
        Op::FAdd
        | Op::FSub
        | Op::FMul
        | Op::FDiv
        | Op::FNegate
        | Op::VectorTimesScalar
        | Op::MatrixTimesScalar
        | Op::Dot => true,
        Op::ExtInst => {
            instruction.operands[1] == Operand::LiteralExtInstInteger(GlslStd450Op::Fma as u32)
        }
        _ => false,
    };
    let results: Vec<Word> =
        module.all_inst_iter().filter(arithmetic).filter_map(|i| i.result_id).collect();
    module.annotations.extend(results.into_iter().map(|id| {
        Instruction::new(
            Op::Decorate,
            None,
            None,
            vec![Operand::IdRef(id), Decoration::NoContraction.into()],
        )
    }));
}

/// naga lays out every array and structure, which Vulkan forbids outside buffers. Skeletons keep
/// only arrays of unknown length in buffers, each wrapped by naga in a block.
fn strip_layouts(module: &mut Module) {
    let decorates = |annotation: &Instruction, decoration: Decoration| {
        annotation.operands.contains(&decoration.into())
    };
    let target = |annotation: &Instruction| annotation.operands[0].unwrap_id_ref();
    let blocks = module.annotations.iter().filter(|a| decorates(a, Decoration::Block)).map(target);
    let unsized_arrays =
        module.types_global_values.iter().filter(|i| i.class.opcode == Op::TypeRuntimeArray);
    let in_buffers: HashSet<Word> =
        blocks.chain(unsized_arrays.filter_map(|i| i.result_id)).collect();
    module.annotations.retain(|annotation| {
        let layout = decorates(annotation, Decoration::ArrayStride)
            || decorates(annotation, Decoration::Offset);
        !layout || in_buffers.contains(&target(annotation))
    });
}

/// Replaces the ids that an instruction uses.
fn rename(instruction: &mut Instruction, names: &HashMap<Word, Word>) {
    let operands = instruction.operands.iter_mut().filter_map(Operand::id_ref_any_mut);
    operands
        .chain(&mut instruction.result_type)
        .for_each(|id| *id = names.get(id).copied().unwrap_or(*id));
}

/// naga gives an array type and its alias separate ids, and then mixes values of the two. The passes
/// here declare what they need without looking whether it is there.
fn merge_duplicates(module: &mut Module) {
    let (mut same, mut known): (HashMap<Word, Word>, HashMap<Vec<u32>, Word>) = Default::default();
    module.types_global_values.retain_mut(|global| {
        rename(global, &same);
        let distinct = [Op::Variable, Op::TypeStruct, Op::TypeRuntimeArray];
        let Some(id) = global.result_id.filter(|_| !distinct.contains(&global.class.opcode)) else {
            return true;
        };
        let nameless = Instruction { result_id: None, ..global.clone() };
        let first = *known.entry(nameless.assemble()).or_insert(id);
        same.insert(id, first);
        first == id
    });
    module.all_inst_iter_mut().for_each(|instruction| rename(instruction, &same));
}

/// A driver may assume that no two variables share memory, as the views of one binding do.
fn admit_aliases(module: &mut Module) {
    let with = |decoration: Decoration| {
        let found = module.annotations.iter().filter(move |a| a.operands[1] == decoration.into());
        found.map(|annotation| (&annotation.operands[0], annotation.operands.get(2)))
    };
    let aliases = with(Decoration::Binding).filter(|&(view, binding)| {
        with(Decoration::NonWritable).all(|(other, _)| other != view)
            && with(Decoration::Binding).filter(|&(_, other)| other == binding).count() > 1
    });
    let marks = aliases.map(|(view, _)| {
        Instruction::new(Op::Decorate, None, None, vec![view.clone(), Decoration::Aliased.into()])
    });
    let marks: Vec<Instruction> = marks.collect();
    module.annotations.extend(marks);
}

/// Skeletons mean every barrier to order shared memory, which naga's subgroup and storage barriers
/// do not. A storage barrier is for what other workgroups are to see.
fn order_shared_memory(module: &mut Module) {
    let shared = MemorySemantics::ACQUIRE_RELEASE | MemorySemantics::WORKGROUP_MEMORY;
    let all = shared | MemorySemantics::UNIFORM_MEMORY;
    let [shared, all] = [shared, all].map(|semantics| constant(module, semantics.bits()));
    let constants = constants(module);
    for barrier in code(module).filter(|instruction| instruction.class.opcode == Op::ControlBarrier)
    {
        let storage = constants[&barrier.operands[1].unwrap_id_scope()] == Scope::Device as u32;
        barrier.operands[2] = Operand::IdMemorySemantics(if storage { all } else { shared });
    }
}

/// Leaves of each subgroup barrier only its ordering of memory.
fn weaken_subgroup_barriers(module: &mut Module) {
    let constants = constants(module);
    for barrier in code(module).filter(|instruction| instruction.class.opcode == Op::ControlBarrier)
    {
        if constants[&barrier.operands[0].unwrap_id_scope()] == Scope::Subgroup as u32 {
            *barrier =
                Instruction::new(Op::MemoryBarrier, None, None, barrier.operands.split_off(1));
        }
    }
}

/// Cooperative matrices bring in the Vulkan memory model, under which a barrier orders only
/// accesses that are marked as shared.
fn share_workgroup_memory(module: &mut Module) {
    if !module.memory_model.iter().any(|model| model.operands.contains(&MemoryModel::Vulkan.into()))
    {
        return;
    }
    let scope = Operand::IdScope(constant(module, Scope::Workgroup as u32));
    let in_workgroup = |i: &&Instruction| {
        i.class.opcode == Op::TypePointer && i.operands[0] == StorageClass::Workgroup.into()
    };
    let types: HashSet<Word> =
        module.all_inst_iter().filter(in_workgroup).filter_map(|i| i.result_id).collect();
    let pointers =
        module.all_inst_iter().filter(|i| i.result_type.is_some_and(|ty| types.contains(&ty)));
    let pointers: HashSet<Word> = pointers.filter_map(|i| i.result_id).collect();
    for access in code(module) {
        let direction = match access.class.opcode {
            Op::Load | Op::CooperativeMatrixLoadKHR => MemoryAccess::MAKE_POINTER_VISIBLE,
            Op::Store | Op::CooperativeMatrixStoreKHR => MemoryAccess::MAKE_POINTER_AVAILABLE,
            _ => continue,
        };
        if pointers.contains(&access.operands[0].unwrap_id_ref()) {
            let given = access.operands.iter().position(|o| matches!(o, Operand::MemoryAccess(_)));
            access.operands.truncate(given.unwrap_or(usize::MAX));
            access
                .operands
                .extend([(direction | MemoryAccess::NON_PRIVATE_POINTER).into(), scope.clone()]);
        }
    }
}

/// WGSL has no way to ask for unrolling. naga puts a loop's test in the block after its header.
fn mark_short_loops(module: &mut Module, unrolls: bool) {
    let mut bounds = constants(module);
    // No driver can index a matrix in a loop, so such a loop is unrolled as surely as one of one turn.
    let lengths = code(module).filter(|i| i.class.opcode == Op::CooperativeMatrixLengthKHR);
    bounds.extend(lengths.filter_map(|length| Some((length.result_id?, 1))));
    let control = |test: &Instruction| {
        let bound = (test.class.opcode == Op::ULessThan).then(|| &test.operands[1])?;
        match *bounds.get(&bound.unwrap_id_ref())? {
            2..=MAX_UNROLLED if !unrolls => Some(LoopControl::DONT_UNROLL),
            bound => (bound <= MAX_UNROLLED).then_some(LoopControl::UNROLL),
        }
    };
    for blocks in module.functions.iter_mut().map(|function| &mut function.blocks) {
        for header in 1..blocks.len() {
            let control = blocks[header].instructions.iter().find_map(control);
            let merge = blocks[header - 1]
                .instructions
                .iter_mut()
                .find(|i| i.class.opcode == Op::LoopMerge);
            if let Some((merge, control)) = merge.zip(control) {
                merge.operands[2] = control.into();
            }
        }
    }
}

pub(crate) fn code(module: &mut Module) -> impl Iterator<Item = &mut Instruction> {
    module
        .functions
        .iter_mut()
        .flat_map(|function| &mut function.blocks)
        .flat_map(|block| &mut block.instructions)
}

/// The bits of every 32-bit constant.
pub(crate) fn constants(module: &Module) -> HashMap<Word, u32> {
    let constants =
        module.types_global_values.iter().filter_map(|i| match (i.class.opcode, &i.operands[..]) {
            (Op::Constant, &[Operand::LiteralBit32(value)]) => Some((i.result_id?, value)),
            _ => None,
        });
    constants.collect()
}

/// Adds an unsigned constant.
pub(crate) fn constant(module: &mut Module, value: u32) -> Word {
    let unsigned = global(module, Op::TypeInt, None, [32, 0].map(Operand::LiteralBit32).into());
    global(module, Op::Constant, Some(unsigned), vec![Operand::LiteralBit32(value)])
}

/// Adds a type or a constant.
pub(crate) fn global(
    module: &mut Module,
    op: Op,
    ty: Option<Word>,
    operands: Vec<Operand>,
) -> Word {
    let id = fresh_id(module);
    module.types_global_values.push(Instruction::new(op, ty, Some(id), operands));
    id
}

pub(crate) fn fresh_id(module: &mut Module) -> Word {
    let header = module.header.as_mut().expect("a loaded module has a header");
    header.bound += 1;
    header.bound - 1
}
