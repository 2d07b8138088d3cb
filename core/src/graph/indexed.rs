//! The indexed matmul: each row chooses its weights from a stack, as in a mixture of experts.

use std::ops::Range;

use super::NodeId;

/// The most matrices that a row can choose, and the most columns that [`TopK`] picks.
///
/// [`TopK`]: super::Op::TopK
pub const MAX_SLOTS: usize = 32;

/// The most matrices in a stack, and the most columns that [`TopK`] picks from.
///
/// [`TopK`]: super::Op::TopK
pub const MAX_EXPERTS: usize = 2048;

/// Each row has some *slots*, and each slot names an *expert*: a matrix of the stack.
///
/// ```text
/// result[row, slot] = weights[ids[row, slot]][columns] x[row, slot]
/// ```
///
/// A backend may quantize `x` to int8, or narrow it to f16, first.
#[derive(Clone, Debug)]
pub struct IndexedLinear {
    /// `[rows, slots, k]`, or `[rows, k]` if a row's slots share their input.
    pub x: NodeId,
    /// `[experts, n, k]`, as for [`Op::Linear`](super::Op::Linear).
    pub weights: NodeId,
    /// Integers of `[rows, slots]`. Ids past the last expert name that one.
    pub ids: NodeId,
    /// The rows of each matrix that are used, and so the columns of each slot's result.
    pub columns: Range<usize>,
    /// Whether the result is the sum over the slots, `[rows, columns]`. Each needs its own input.
    pub summed: bool,
}
