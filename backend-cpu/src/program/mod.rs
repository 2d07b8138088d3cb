//! Expressions compiled to a small register program.
//!
//! A program is interpreted over a *run* of columns of one row. Each instruction is a tight loop
//! over the run, which spreads the cost of interpreting it thin. A value that is the same in
//! every column takes a single vector and is computed once.

mod access;
mod execute;

use std::collections::HashMap;

use whipcrack_core::expr::{BufferId, Expr, Node, Prim, Type, Var};
use whipcrack_core::plan;

use crate::memory::View;
use crate::simd::{LANES, Words};

pub use execute::{Run, Values};

/// The most columns in a run.
pub const RUN: usize = 256;

/// Computes some outputs and performs some stores.
#[derive(Default)]
pub struct Program {
    constants: Vec<Words>,
    /// The inputs in use: each one's number, and where its value goes.
    inputs: Vec<(usize, Slot)>,
    /// Each writes a slot that lies after all those it reads.
    instructions: Vec<(Slot, Instruction)>,
    outputs: Vec<Slot>,
    stores: Vec<Store>,
    /// The vectors that all slots take.
    size: usize,
}

/// Where a value lies: among the constants, or in one or a run's worth of working vectors.
#[derive(Clone, Copy)]
enum Slot {
    Constant(usize),
    Uniform(usize),
    Varying(usize),
}

enum Instruction {
    Row,
    /// The columns; in a uniform slot, the first of them.
    Col,
    /// Repeats a uniform value for every column.
    Spread(Slot),
    /// With the type of the first operand. The last operand repeats to make three.
    Apply(Prim, Type, [Slot; 3]),
    Load(View, Address),
}

/// Indices of a buffer's elements.
#[derive(Clone, Copy)]
enum Address {
    /// Neighbours, from a uniform index on.
    From(Slot),
    /// One for each column.
    Each(Slot),
}

struct Store {
    view: View,
    address: Address,
    value: Slot,
    when: Slot,
}

/// The expressions whose values the caller of a program supplies.
#[derive(Clone, Copy)]
pub enum Inputs<'a> {
    /// One value of each for a run.
    Uniform(&'a [Expr]),
    /// One value of each for a column.
    Varying(&'a [Expr]),
}

impl Inputs<'_> {
    pub const NONE: Self = Self::Uniform(&[]);
}

/// The buffers of a plan that expressions can name.
pub type Views = HashMap<BufferId, View>;

impl Program {
    pub fn compile(
        views: &Views,
        inputs: Inputs,
        outputs: &[Expr],
        stores: &[plan::Store],
    ) -> Self {
        let mut compiler =
            Compiler { views, inputs, slots: HashMap::new(), program: Self::default() };
        let outputs = outputs.iter().map(|output| compiler.varying(output)).collect();
        let stores = stores.iter().map(|store| compiler.store(store)).collect();
        Self { outputs, stores, ..compiler.program }
    }
}

struct Compiler<'a> {
    views: &'a Views,
    inputs: Inputs<'a>,
    slots: HashMap<Expr, Slot>,
    program: Program,
}

impl Compiler<'_> {
    fn allocate(&mut self, varying: bool) -> Slot {
        let at = self.program.size;
        self.program.size += if varying { RUN / LANES } else { 1 };
        if varying { Slot::Varying(at) } else { Slot::Uniform(at) }
    }

    fn emit(&mut self, varying: bool, instruction: Instruction) -> Slot {
        let slot = self.allocate(varying);
        self.program.instructions.push((slot, instruction));
        slot
    }

    fn apply(&mut self, prim: Prim, ty: Type, args: &[Slot]) -> Slot {
        let varying = args.iter().any(|arg| matches!(arg, Slot::Varying(_)));
        let args = [0, 1, 2].map(|n| args[n.min(args.len() - 1)]);
        self.emit(varying, Instruction::Apply(prim, ty, args))
    }

    fn value(&mut self, expr: &Expr) -> Slot {
        if !self.slots.contains_key(expr) {
            let slot = self.input(expr).unwrap_or_else(|| self.compute(expr));
            self.slots.insert(expr.clone(), slot);
        }
        self.slots[expr]
    }

    /// The value, with a lane for every column even if they are all the same.
    fn varying(&mut self, expr: &Expr) -> Slot {
        match self.value(expr) {
            slot @ Slot::Varying(_) => slot,
            slot => self.emit(true, Instruction::Spread(slot)),
        }
    }

    fn input(&mut self, expr: &Expr) -> Option<Slot> {
        let (Inputs::Uniform(inputs) | Inputs::Varying(inputs)) = self.inputs;
        let number = inputs.iter().position(|input| input == expr)?;
        let slot = self.allocate(matches!(self.inputs, Inputs::Varying(_)));
        self.program.inputs.push((number, slot));
        Some(slot)
    }

    fn compute(&mut self, expr: &Expr) -> Slot {
        match expr.node() {
            Node::Const(value) => {
                self.program.constants.push([value.bits(); LANES]);
                Slot::Constant(self.program.constants.len() - 1)
            }
            Node::Var(Var::Row) => self.emit(false, Instruction::Row),
            Node::Var(Var::Col) => self.emit(true, Instruction::Col),
            Node::Var(var) => panic!("the skeleton has no {var}"),
            Node::Load(buffer, [row, col]) => {
                let view = self.views[buffer].clone();
                let index = row * view.width + col;
                let varying = self.varies(&index);
                let address =
                    if varying { self.address(&index) } else { Address::From(self.value(&index)) };
                self.emit(varying, Instruction::Load(view, address))
            }
            Node::Apply(prim, args) => {
                let divisor = args.get(1).and_then(Expr::constant).filter(|d| d.ty() == Type::U32);
                match (prim, divisor.map(|d| d.bits()).filter(|d| d.is_power_of_two())) {
                    (Prim::FloatFromBits, _) => self.value(&args[0]),
                    (Prim::Div, Some(divisor)) => self.value(&(&args[0] >> divisor.ilog2())),
                    (Prim::Rem, Some(divisor)) => self.value(&(&args[0] & (divisor - 1))),
                    _ => {
                        let slots: Vec<Slot> = args.iter().map(|arg| self.value(arg)).collect();
                        self.apply(*prim, args[0].ty(), &slots)
                    }
                }
            }
        }
    }

    fn varies(&self, expr: &Expr) -> bool {
        let inputs = if let Inputs::Varying(inputs) = self.inputs { inputs } else { &[] };
        Expr::schedule([expr]).into_iter().any(|part| part.is(Var::Col) || inputs.contains(part))
    }

    fn address(&mut self, index: &Expr) -> Address {
        self.start(index).map_or_else(|| Address::Each(self.varying(index)), Address::From)
    }

    /// The index at a run's first column, if it plainly grows by one with each column.
    fn start(&mut self, index: &Expr) -> Option<Slot> {
        let (prim, growing, offset) = match (index.node(), index.operands()) {
            (Node::Var(Var::Col), _) => return Some(self.emit(false, Instruction::Col)),
            (Node::Apply(prim @ (Prim::Add | Prim::Sub), _), [a, b]) if !self.varies(b) => {
                (*prim, a, b)
            }
            (Node::Apply(Prim::Add, _), [a, b]) if !self.varies(a) => (Prim::Add, b, a),
            _ => return None,
        };
        let args = [self.start(growing)?, self.value(offset)];
        Some(self.apply(prim, Type::U32, &args))
    }

    fn store(&mut self, store: &plan::Store) -> Store {
        let view = self.views[&store.buffer].clone();
        let index = &store.row * view.width + &store.col;
        Store {
            address: self.address(&index),
            value: self.varying(&store.value),
            when: self.value(&store.when),
            view,
        }
    }
}
