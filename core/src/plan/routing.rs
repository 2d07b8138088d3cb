//! The steps of a mixture of experts: the router's choice, and how a matmul follows it.

use super::{Segment, Store};
use crate::expr::Expr;

/// See [`Op::TopK`](crate::graph::Op::TopK). In the epilogue, [`Var::Pick`] is the column whose rank
/// is `Col`. For a softmax of the picked values, `Acc(0)` is the largest of them, and `Acc(1)` the sum
/// of `exp(value - Acc(0))` from the largest down.
///
/// [`Var::Pick`]: crate::expr::Var::Pick
#[derive(Clone, Debug, PartialEq)]
pub struct TopK {
    /// The range of `Col` in `value`.
    pub width: usize,
    /// The candidates.
    pub value: Expr,
    /// The range of `Col` in the epilogue.
    pub count: usize,
    /// The epilogue.
    pub stores: Vec<Store>,
}

/// Makes a [`Matmul`](super::Matmul) an [indexed](crate::graph::IndexedLinear) one, of one segment.
///
/// The experts lie one after another in each operand's weights. An
/// [operand's row](super::Operand::row) is `Col` plus a constant, and counts within one expert for
/// the columns of one slot. A row and one of its slots make a *pair*.
#[derive(Clone, Debug, PartialEq)]
pub struct Routing {
    /// The expert of slot `Col` of `Row`.
    pub expert: Expr,
    /// The slots of a row.
    pub slots: usize,
    /// The experts that the weights hold.
    pub experts: usize,
    /// The rows of the weights from one expert to the next.
    pub stride: usize,
    /// The experts that a row chooses from.
    pub all_experts: usize,
    /// Which of the input and the result have a part for each slot.
    pub fan: Fan,
}

/// How a row's slots meet the input and the result. Their parts of either lie side by side.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fan {
    /// They share the input, and each has a result.
    Out,
    /// Each has an input and a result.
    Each,
    /// Each has an input, and the result is their sum: one long dot product. Only decoding has this.
    In,
}

impl Routing {
    /// The parts of a row of the input.
    pub fn inputs(&self) -> usize {
        if self.fan == Fan::Out { 1 } else { self.slots }
    }

    /// The parts of a row of the result.
    pub fn results(&self) -> usize {
        if self.fan == Fan::In { 1 } else { self.slots }
    }

    /// The slots whose products are summed into each part of the result.
    pub fn summed_slots(&self) -> usize {
        self.slots / self.results()
    }

    /// The columns of each part of the result.
    pub fn columns(&self, segment: &Segment) -> usize {
        segment.width / self.results()
    }

    /// Whether other steps hold some of the experts. This one then skips the pairs whose `expert` is
    /// too large.
    pub fn is_shard(&self) -> bool {
        self.experts < self.all_experts
    }

    /// Whether every workgroup of a matvec runs, and reads the whole input.
    pub fn allows_prologue(&self) -> bool {
        self.fan != Fan::Each && !self.is_shard()
    }
}
