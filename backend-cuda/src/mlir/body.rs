//! Expressions as operations.
//!
//! A body covers a run of neighbouring columns. What its lanes share is computed once, and accesses
//! that they make side by side state their alignment, from which LLVM makes vector accesses.

use std::collections::HashMap;

use whipcrack_core::expr::{BufferId, Expr, Node, Prim, Type, Var};
use whipcrack_core::graph::Element;
use whipcrack_core::plan::Store;
use whipcrack_lowering::{Lanes, quantizing_store};

use super::builder::{Builder, F32, I32, PTR, Value};
use crate::schedule::Slot;

/// The widest access, in bytes.
const VECTOR: usize = 16;

/// What all the code of one kernel shares.
#[derive(Clone, Copy)]
pub(super) struct Scope<'b, 'c> {
    pub ir: &'b Builder<'c>,
    pub slots: &'b [Slot],
}

pub(super) struct Body<'b, 'c> {
    pub ir: &'b Builder<'c>,
    slots: &'b [Slot],
    /// The array of the kernel's buffers, if the body may use them.
    frame: Option<Value<'c>>,
    pub run: usize,
    values: HashMap<(Expr, usize), Value<'c>>,
}

impl<'b, 'c> Scope<'b, 'c> {
    /// A body that only computes.
    pub fn pure(self) -> Body<'b, 'c> {
        Body { ir: self.ir, slots: self.slots, frame: None, run: 1, values: HashMap::new() }
    }

    /// A body for `run` columns from `col`, which is a multiple of it.
    pub fn body(self, [frame, row, col]: [Value<'c>; 3], run: usize) -> Body<'b, 'c> {
        let mut body = Body { frame: Some(frame), run, ..self.pure() };
        body.bind(Var::Row, row);
        body.assume(&Var::Col.into(), 0, col);
        body
    }

    pub fn buffer(self, frame: Value<'c>, id: BufferId) -> Value<'c> {
        self.ir.get(frame, PTR, id.0)
    }

    /// The store that takes whole units of columns, and so more than one thread.
    pub fn quantizing(self, stores: &[Store]) -> Option<&Store> {
        quantizing_store(stores, |buffer| self.slots[buffer.0].element)
    }
}

impl<'c> Body<'_, 'c> {
    /// Says that an expression's value in a lane is at hand.
    pub fn assume(&mut self, expr: &Expr, lane: usize, value: Value<'c>) {
        self.values.insert((expr.clone(), lane), value);
    }

    /// Gives a variable one value in all lanes.
    pub fn bind(&mut self, var: Var, value: Value<'c>) {
        (0..self.run).for_each(|lane| self.assume(&var.into(), lane, value));
    }

    pub fn value(&mut self, expr: &Expr, lane: usize) -> Value<'c> {
        if let Some(&known) = self.values.get(&(expr.clone(), lane)) {
            return known;
        }
        let ir = self.ir;
        let value = match expr.node() {
            _ if lane > 0 && Lanes::are_uniform(expr, self.run as u32) => self.value(expr, 0),
            Node::Const(value) => ir.literal(value.bits(), type_name(expr.ty())),
            Node::Var(Var::Col) => ir.arith("ori", &[self.value(expr, 0), ir.int(lane)]),
            Node::Var(var) => unreachable!("{var} has no value here"),
            Node::Load(buffer, index) => self.load(*buffer, index, lane),
            Node::Apply(Prim::LookUp(table), codes)
                if let Some((word, high)) = nibbles(&codes[0]) =>
            {
                let source = [self.value(word, lane), ir.int(high.into())];
                ir.call("look_up_nibbles", &[&source[..], &table_words(ir, table)].concat(), &[I32])
                    [0]
            }
            Node::Apply(prim, operands) => {
                let values: Vec<Value> = operands.iter().map(|x| self.value(x, lane)).collect();
                apply(ir, *prim, operands[0].ty(), &values)
            }
        };
        self.assume(expr, lane, value);
        value
    }

    /// The expression in every lane.
    pub fn lanes(&mut self, expr: &Expr) -> Vec<Value<'c>> {
        (0..self.run).map(|lane| self.value(expr, lane)).collect()
    }

    /// Makes the stores, each only if the lanes `exist`. All their loads come first.
    pub fn stores(&mut self, stores: &[&Store], exist: Option<Value<'c>>) {
        let ir = self.ir;
        let prepared: Vec<Vec<_>> = stores.iter().map(|store| self.prepare(store)).collect();
        for (store, writes) in stores.iter().zip(prepared) {
            let together =
                if Lanes::are_uniform(&store.when, self.run as u32) { self.run } else { 1 };
            for (lane, writes) in (0..).step_by(together).zip(writes.chunks(together)) {
                let when = self.value(&store.when, lane);
                ir.when(exist.map_or(when, |exist| ir.arith("andi", &[exist, when])), || {
                    for &(value, (address, alignment)) in writes {
                        let op = ir.op("llvm.store", &[value, address]);
                        op.with("alignment", format!("{alignment} : i64")).effect();
                    }
                });
            }
        }
    }

    /// What each lane writes, and where.
    fn prepare(&mut self, store: &Store) -> Vec<(Value<'c>, (Value<'c>, usize))> {
        let (ir, run, index) = (self.ir, self.run, [store.row.clone(), store.col.clone()]);
        self.lanes(&store.when);
        let write = |lane: usize| {
            let value = self.value(&store.value, lane);
            let stored = match self.slots[store.buffer.0].element {
                Element::F16 => {
                    ir.convert("truncf", ir.call("saturated", &[value], &[F32])[0], "f16")
                }
                Element::Word(Type::Bool) => ir.convert("extui", value, I32),
                _ => value,
            };
            (stored, self.address(store.buffer, &index, lane))
        };
        (0..run).map(write).collect()
    }

    fn load(&mut self, buffer: BufferId, index: &[Expr; 2], lane: usize) -> Value<'c> {
        let (ir, element) = (self.ir, self.slots[buffer.0].element);
        let (address, alignment) = self.address(buffer, index, lane);
        let op = ir.op("llvm.load", &[address]).with("alignment", format!("{alignment} : i64"));
        let stored = op.result(storage_name(element));
        match element {
            Element::F16 => ir.convert("extf", stored, F32),
            Element::Word(Type::Bool) => ir.below(ir.int(0), stored),
            _ => stored,
        }
    }

    /// A lane's address and its alignment. Where it can, this is a constant away from an address
    /// that the other lanes, and other accesses nearby, compute too.
    fn address(
        &mut self,
        buffer: BufferId,
        [row, col]: &[Expr; 2],
        lane: usize,
    ) -> (Value<'c>, usize) {
        let (ir, slot) = (self.ir, &self.slots[buffer.0]);
        let (ty, size) = (storage_name(slot.element), slot.element.size_of(1));
        let (col, offset) = match col.node() {
            Node::Apply(Prim::Add, terms) => match terms[1].constant().map(|term| term.bits()) {
                Some(offset @ ..0x1_0000) => (&terms[0], offset as usize),
                _ => (col, 0),
            },
            _ => (col, 0),
        };
        let index = row * slot.width + col;
        let (first, offset, multiple) = match Lanes::of(&index, self.run as u32) {
            Some(lanes) => (0, offset + lane * lanes.stride as usize, lanes.multiple as usize),
            None => (lane, offset, 1),
        };
        let start = ir.get(self.frame.expect("the body has buffers"), PTR, buffer.0);
        let address = ir.field(ir.element(start, ty, self.value(&index, first)), ty, offset);
        (address, 1 << (((multiple | offset) * size) | VECTOR).trailing_zeros())
    }
}

pub(super) fn type_name(ty: Type) -> &'static str {
    match ty {
        Type::F32 => F32,
        Type::U32 => I32,
        Type::Bool => "i1",
    }
}

fn storage_name(element: Element) -> &'static str {
    match element {
        Element::Word(Type::F32) => F32,
        Element::Word(Type::U32 | Type::Bool) => I32,
        Element::F16 => "f16",
        Element::Q8 | Element::Blocks(_) => {
            unreachable!("quantized activations are written in units")
        }
    }
}

/// `ty` is the type of the first operand. What MLIR would lower to a call into the CUDA toolkit's
/// library calls `library.cuh` instead.
pub(super) fn apply<'c>(ir: &Builder<'c>, prim: Prim, ty: Type, values: &[Value<'c>]) -> Value<'c> {
    let (x, float) = (values[0], ty == Type::F32);
    let library = |name: &str| ir.call(name, values, &[F32])[0];
    let shift = |name: &str| ir.arith(name, &[x, ir.arith("andi", &[values[1], ir.int(31)])]);
    match prim {
        Prim::Add => ir.arith(if float { "addf" } else { "addi" }, values),
        Prim::Sub => ir.arith(if float { "subf" } else { "subi" }, values),
        Prim::Mul => ir.arith(if float { "mulf" } else { "muli" }, values),
        Prim::Div if float => library("f32_div"),
        Prim::Min if float => library("f32_min"),
        Prim::Max if float => library("f32_max"),
        Prim::Div => ir.arith("divui", values),
        Prim::Rem => ir.arith("remui", values),
        Prim::Min => ir.arith("minui", values),
        Prim::Max => ir.arith("maxui", values),
        Prim::Neg => ir.arith("negf", values),
        Prim::Abs => library("f32_abs"),
        Prim::Exp => library("f32_exp"),
        Prim::Log => library("f32_log"),
        Prim::Tanh => library("f32_tanh"),
        Prim::Rsqrt => library("f32_rsqrt"),
        Prim::And => ir.arith("andi", values),
        Prim::Or => ir.arith("ori", values),
        Prim::Xor => ir.arith("xori", values),
        Prim::Shl => shift("shli"),
        Prim::Shr => shift("shrui"),
        Prim::Less if float => ir.compare("arith.cmpf", ORDERED_LESS, values),
        Prim::Equal if float => ir.compare("arith.cmpf", ORDERED_EQUAL, values),
        Prim::Less => ir.below(x, values[1]),
        Prim::Equal => ir.equal(x, values[1]),
        Prim::Select => ir.arith("select", values),
        Prim::Cast(Type::F32) => ir.convert("uitofp", x, F32),
        Prim::Cast(Type::U32) if float => ir.call("f32_to_u32", values, &[I32])[0],
        Prim::Cast(Type::U32) => ir.convert("extui", x, I32),
        Prim::Cast(Type::Bool) if float => {
            ir.compare("arith.cmpf", NOT_EQUAL, &[x, ir.literal(0, F32)])
        }
        Prim::Cast(Type::Bool) => ir.below(ir.int(0), x),
        Prim::LookUp(table) => {
            ir.call("look_up", &[values, &table_words(ir, table)].concat(), &[I32])[0]
        }
        Prim::Entry(codebook) => {
            let entries = ir.array(&format!("codebook_{codebook:?}"), codebook.entries);
            ir.call("load_constant", &[ir.element(entries, I32, x)], &[I32])[0]
        }
        Prim::FloatFromBits => ir.convert("bitcast", x, F32),
        Prim::HalfFromBits => {
            ir.convert("extf", ir.convert("bitcast", ir.convert("trunci", x, "i16"), "f16"), F32)
        }
    }
}

// Predicates of `arith.cmpf`.
const ORDERED_EQUAL: usize = 1;
const ORDERED_LESS: usize = 4;
const NOT_EQUAL: usize = 13;

fn table_words<'c>(ir: &Builder<'c>, table: &[i8; 16]) -> [Value<'c>; 4] {
    bytemuck::cast::<_, [u32; 4]>(*table).map(|word| ir.literal(word, I32))
}

/// The word whose bytes' nibbles some codes are, and whether they are the high ones.
fn nibbles(codes: &Expr) -> Option<(&Expr, bool)> {
    fn left(expr: &Expr, prim: Prim, right: u32) -> Option<&Expr> {
        let Node::Apply(own, operands) = expr.node() else { return None };
        (*own == prim && operands[1] == right.into()).then(|| &operands[0])
    }
    let bits = left(codes, Prim::And, 0x0f0f_0f0f)?;
    let word = left(bits, Prim::Shr, 4);
    Some(word.map_or((bits, false), |word| (word, true)))
}
