//! Gives a kernel the cooperative matrices that WGSL has no words for: those of any shape, those of
//! int8, and their elements.

use std::collections::HashMap;

use rspirv::dr::{Instruction, Module, Operand};
use rspirv::spirv::{
    Capability, CooperativeMatrixOperands as Signs, CooperativeMatrixUse as Use, Op, StorageClass,
    Word,
};

use crate::Shape;
use crate::finish::{code, constant, constants, fresh_id, global};

/// The matrices that those in a kernel's WGSL stand for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MatrixTypes {
    /// That of a multiplication.
    pub shape: Shape,
    /// Whether operands of f16 are int8, and accumulators of f16 are i32.
    pub is_int8: bool,
}

pub(crate) fn realize(module: &mut Module, types: MatrixTypes) {
    retype(module, types);
    expand_calls(module);
    if types.is_int8 {
        let int8 = vec![Capability::Int8.into()];
        module.capabilities.push(Instruction::new(Op::Capability, None, None, int8));
        let signs = Signs::MATRIX_A_SIGNED_COMPONENTS_KHR
            | Signs::MATRIX_B_SIGNED_COMPONENTS_KHR
            | Signs::MATRIX_C_SIGNED_COMPONENTS_KHR
            | Signs::MATRIX_RESULT_SIGNED_COMPONENTS_KHR;
        let multiplications =
            code(module).filter(|i| i.class.opcode == Op::CooperativeMatrixMulAddKHR);
        multiplications.for_each(|instruction| instruction.operands.push(signs.into()));
    }
}

/// The constants and types that a matrix needs go just before it.
fn retype(module: &mut Module, MatrixTypes { shape: Shape { m, n, k }, is_int8 }: MatrixTypes) {
    let (constants, mut f16) = (constants(module), None);
    for mut ty in std::mem::take(&mut module.types_global_values) {
        if ty.class.opcode == Op::TypeFloat && ty.operands[0] == Operand::LiteralBit32(16) {
            f16 = ty.result_id;
        }
        if let (Op::TypeCooperativeMatrixKHR, [component, _, rows, columns, role]) =
            (ty.class.opcode, &mut ty.operands[..])
        {
            let (sides, bits) = match Use::from_u32(constants[&role.unwrap_id_ref()]) {
                Some(Use::MatrixAKHR) => ([m, k], 8),
                Some(Use::MatrixBKHR) => ([k, n], 8),
                _ => ([m, n], 32),
            };
            [*rows, *columns] = sides.map(|len| Operand::IdRef(constant(module, len as u32)));
            if is_int8 && component.id_ref_any() == f16 {
                let signed = [bits, 1].map(Operand::LiteralBit32).into();
                *component = Operand::IdRef(global(module, Op::TypeInt, None, signed));
            }
        }
        module.types_global_values.push(ty);
    }
}

/// Replaces the calls of the functions in `elements.wgsl` that stand for instructions.
fn expand_calls(module: &mut Module) {
    let stub = |name: &Instruction| match &name.operands[..] {
        [Operand::IdRef(id), Operand::LiteralString(name)] => {
            let function = module.functions.iter().find(|it| it.def_id() == Some(*id))?;
            let first_type = function.parameters.first()?.result_type?;
            Some((*id, (name.strip_prefix("matrix_")?.to_owned(), first_type)))
        }
        _ => None,
    };
    let stubs: HashMap<Word, (String, Word)> = module.debug_names.iter().filter_map(stub).collect();
    let mut functions = std::mem::take(&mut module.functions);
    functions.retain(|function| function.def_id().is_none_or(|id| !stubs.contains_key(&id)));
    for block in functions.iter_mut().flat_map(|function| &mut function.blocks) {
        for call in std::mem::take(&mut block.instructions) {
            let callee = (call.class.opcode == Op::FunctionCall).then(|| &call.operands[0]);
            match callee.and_then(|callee| stubs.get(&callee.unwrap_id_ref())) {
                Some((name, ty)) => block.instructions.extend(expansion(module, &call, name, *ty)),
                None => block.instructions.push(call),
            }
        }
    }
    module.functions = functions;
}

/// The instructions for a call, whose first argument has the type `first_type`.
fn expansion(
    module: &mut Module,
    call: &Instruction,
    name: &str,
    first_type: Word,
) -> Vec<Instruction> {
    let (arguments, id) = (&call.operands[1..], fresh_id(module));
    let result = |op: Op, operand: Operand| {
        Instruction::new(op, call.result_type, call.result_id, vec![operand])
    };
    let mut element = || {
        let float = global(module, Op::TypeFloat, None, vec![Operand::LiteralBit32(32)]);
        let pointee = vec![StorageClass::Function.into(), Operand::IdRef(float)];
        let pointer = global(module, Op::TypePointer, None, pointee);
        Instruction::new(Op::AccessChain, Some(pointer), Some(id), arguments[..2].into())
    };
    match name {
        "element" => vec![element(), result(Op::Load, Operand::IdRef(id))],
        "set" => {
            let operands = vec![Operand::IdRef(id), arguments[2].clone()];
            vec![element(), Instruction::new(Op::Store, None, None, operands)]
        }
        "length" => vec![result(Op::CooperativeMatrixLengthKHR, Operand::IdRef(first_type))],
        "from_bits" => vec![result(Op::Bitcast, arguments[0].clone())],
        "filled" => {
            let signed =
                global(module, Op::TypeInt, None, [32, 1].map(Operand::LiteralBit32).into());
            let integer = Instruction::new(Op::Bitcast, Some(signed), Some(id), arguments.into());
            vec![integer, result(Op::CompositeConstruct, Operand::IdRef(id))]
        }
        _ => unreachable!("no instruction is named {name}"),
    }
}
