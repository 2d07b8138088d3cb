//! Joins a part written in GLSL to a kernel written in WGSL, as SPIR-V.
//!
//! The kernel keeps its skeleton and its hooks, and has an empty function for each that the part
//! exports. Functions and shared variables of one name become one.

use std::collections::HashMap;

use naga::{Expression, Literal};
use rspirv::dr::{Instruction, Module, Operand};
use rspirv::spirv::{Op, StorageClass, Word};

use crate::finish::rename;

/// The name and parameters of each function that returns nothing. Parameters are `const uint`.
pub(crate) fn exports(part: &str) -> impl Iterator<Item = (&str, Vec<&str>)> {
    part.lines().filter_map(|line| {
        let (name, list) = line.strip_prefix("void ")?.strip_suffix(") {")?.split_once('(')?;
        Some((name, list.split(", ").map(|p| p.trim_start_matches("const uint ")).collect()))
    })
}

/// A part as a whole shader: with the kernel's constants, and a `main` that keeps the exports alive.
pub(crate) fn program(part: &str, kernel: &naga::Module) -> String {
    let constants = kernel.constants.iter().filter_map(|(_, constant)| {
        let Expression::Literal(Literal::U32(value)) = kernel.global_expressions[constant.init]
        else {
            return None;
        };
        Some(format!("#define {} {value}u\n", constant.name.as_ref()?))
    });
    let calls =
        exports(part).map(|(name, list)| format!("{name}({});", vec!["1u"; list.len()].join(", ")));
    let (constants, calls): (String, String) = (constants.collect(), calls.collect());
    format!("#version 460\n{constants}{part}\nvoid main() {{ {calls} }}\n")
}

/// Types and constants that both have are left double, for the finishing pass to merge.
pub(crate) fn link(kernel: &mut Module, mut part: Module) {
    let [Some(header), Some(other)] = [&mut kernel.header, &mut part.header] else {
        unreachable!("a loaded module has a header")
    };
    let offset = header.bound;
    header.bound += other.bound;
    for instruction in part.all_inst_iter_mut() {
        let operands = instruction.operands.iter_mut().filter_map(Operand::id_ref_any_mut);
        let ids = operands.chain(&mut instruction.result_type).chain(&mut instruction.result_id);
        ids.for_each(|id| *id += offset);
    }

    let (ours, theirs) = (linkable(kernel), linkable(&part));
    let main = theirs["main"];
    let pairs = ours.iter().filter_map(|(name, &id)| Some((id, *theirs.get(name)?)));
    let replaced: HashMap<Word, Word> = pairs.filter(|&(_, id)| id != main).collect();
    let stays = |id: Option<Word>| id.is_none_or(|id| id != main && !replaced.contains_key(&id));

    let variables = part.types_global_values.iter().filter(|i| i.class.opcode == Op::Variable);
    let interface = &mut kernel.entry_points[0].operands;
    interface.retain(|operand| stays(operand.id_ref_any()));
    interface.extend(variables.filter_map(|variable| variable.result_id.map(Operand::IdRef)));
    kernel.memory_model = part.memory_model;
    for (list, more) in
        [(&mut kernel.capabilities, part.capabilities), (&mut kernel.extensions, part.extensions)]
    {
        list.retain(|known| !more.contains(known));
        list.extend(more);
    }
    kernel.ext_inst_imports.extend(part.ext_inst_imports);
    kernel.types_global_values.extend(part.types_global_values);
    kernel.types_global_values.retain(|global| stays(global.result_id));
    kernel.functions.extend(part.functions);
    kernel.functions.retain(|function| stays(function.def_id()));
    kernel.debug_names.clear();
    kernel.all_inst_iter_mut().for_each(|instruction| rename(instruction, &replaced));
}

/// Functions and shared variables by name. glslang follows a function's with its parameters.
fn linkable(module: &Module) -> HashMap<String, Word> {
    let links = |i: &&Instruction| match i.class.opcode {
        Op::Variable => i.operands[0] == StorageClass::Workgroup.into(),
        code => code == Op::Function,
    };
    let ids: Vec<Word> = module.all_inst_iter().filter(links).filter_map(|i| i.result_id).collect();
    let named = module.debug_names.iter().filter_map(|name| match &name.operands[..] {
        [Operand::IdRef(id), Operand::LiteralString(name)] if ids.contains(id) => {
            Some((name.split('(').next()?.to_owned(), *id))
        }
        _ => None,
    });
    named.collect()
}
