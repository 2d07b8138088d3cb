//! The graph IR: what a model computes, with no word on how.
//!
//! A graph is a list of nodes, each of which refers only to earlier ones and means as if they ran
//! in order. Tensors hold floats, integers or truth values. A tensor's first dimension may be a
//! multiple of a symbolic count of rows; all others are constants.
//!
//! *State* is memory that outlives a run, found by name: the inputs, the KV cache, the logits.
//! [`Op::Assign`], [`Op::Scatter`] and [`Op::DeltaRule`] change it, and are a graph's only effects.

mod builder;
mod delta;
mod display;
mod element;
mod functions;
mod indexed;
mod infer;
mod shape;

use std::ops::Index;

pub use builder::{Builder, Operand, Value};
pub use delta::{CHUNK, DeltaRule, NO_SLOT, Recurrence, log_width};
pub use element::Element;
pub use indexed::{IndexedLinear, MAX_EXPERTS, MAX_SLOTS};
pub use infer::Error;
pub use shape::{Counts, Dim, Shape, Symbol};

use crate::expr::{Prim, Scalar, Type};
use crate::tensor::Tensor;

/// Positions in one page of a KV cache.
pub const PAGE: usize = 64;

/// The most elements in a head of attention: those of latent attention, 512 and a rotated 64.
pub const MAX_HEAD: usize = 576;

/// Every head size is a multiple of this, the side of a tensor core's tile.
pub const HEAD_STEP: usize = 16;

/// The longest run of [`Op::Hadamard`], all of which each element's expression reads.
pub const MAX_HADAMARD: usize = 64;

/// What [`Op::ArgMax`] picks in a row that holds an infinity or a NaN.
pub const NO_PICK: u32 = u32::MAX;

/// The most values that [`Op::Largest`] finds.
pub const MOST_LARGEST: usize = 64;

/// The longest row of [`Op::Largest`], all of which its kernels keep in registers.
pub const LONGEST_RANKING: usize = 1 << 19;

/// A handle to a node of a [`Graph`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct NodeId(pub usize);

/// An operation. The reference backend defines each one.
#[derive(Clone, Debug)]
pub enum Op {
    /// The state with this name, which starts as zeros.
    State(String, Element, Shape),
    /// Weights or another constant, read as floats.
    Constant(Tensor),
    /// A tensor of no dimensions.
    Scalar(Scalar),
    /// The integers from zero up to a length.
    Iota(Dim),
    /// A primitive applied element by element, with NumPy's broadcasting.
    Map(Prim, Vec<NodeId>),
    /// The same elements in the same order, in another shape.
    Reshape(NodeId, Shape),
    /// The operand, broadcast to a shape.
    Expand(NodeId, Shape),
    /// Axis `i` of the result is axis `axes[i]` of the operand.
    Permute(NodeId, Vec<usize>),
    /// A range of one axis.
    Slice(NodeId, usize, std::ops::Range<usize>),
    /// Two tensors joined along an axis.
    Concat([NodeId; 2], usize),
    /// The last axis reduced to length one.
    Reduce(Reduction, NodeId),
    /// `[table, ids]`: the entries of the table's first axis that the ids name, in the shape of
    /// the ids. Ids past the end of a fixed axis name its last entry.
    Gather([NodeId; 2]),
    /// `[x, ids]`: for each row of `[rows, n]`, the columns that its row of `[rows, k]` names.
    /// Ids past the end name the last.
    TakeAlong([NodeId; 2]),
    /// `[x, weights]`: `[rows, k]` times the transpose of `[n, k]`. A backend may quantize `x` to
    /// int8, or narrow it to f16, first. It may narrow weights that are not a constant, too.
    Linear([NodeId; 2]),
    /// The same with weights that each row chooses.
    IndexedLinear(IndexedLinear),
    /// `[.., m, k]` times `[.., k, n]` in floats, with the leading axes broadcast.
    MatMul([NodeId; 2]),
    /// `[x, table]`: rotates the pairs among the first `n` elements of each head of
    /// `[rows, heads, size]`. The table is `[rows, n]`: a cosine and a sine for each pair.
    Rope([NodeId; 2], Pairing),
    /// The orthonormal Walsh-Hadamard transform of each run of so many elements of the last axis, a
    /// power of two up to [`MAX_HADAMARD`]. It is its own inverse.
    Hadamard(NodeId, usize),
    /// Causal attention over a paged cache.
    Attention(Attention),
    /// Linear attention with a recurrent state.
    DeltaRule(DeltaRule),
    /// For each row of `[rows, n]`, the first column with the largest value, or [`NO_PICK`].
    ArgMax(NodeId),
    /// For each row of `[rows, n]`, so many of its largest values, from the largest down. The
    /// order is that of [`f32::total_cmp`].
    Largest(NodeId, usize),
    /// `[values, weights, goals]`: for each row of `[rows, n]`, the largest value such that the
    /// integer weights of those that reach it add up to the row's goal, as `[rows, 1]`. It is
    /// [`f32::MIN`] if the goal is zero or more than all weights, whose sum is below `2^32`. The
    /// order is that of [`f32::total_cmp`].
    Cutoff([NodeId; 3]),
    /// For each row of `[rows, n]`, the columns of so many of its largest values, from the largest
    /// down. Of equal values the first comes first, and NaN ranks above all others.
    TopK(NodeId, usize),
    /// `[state, value]`: overwrites the state, and stands for it afterwards.
    Assign([NodeId; 2]),
    /// `[state, ids, value]`: overwrites the entries of the state's first axis that `ids` names,
    /// which must be distinct and in range, and stands for the state afterwards.
    Scatter([NodeId; 3]),
}

/// How a run of floats becomes one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Reduction {
    /// Their sum.
    Sum,
    /// The largest.
    Max,
}

/// Which elements of a head rotate together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pairing {
    /// Elements `2i` and `2i + 1`.
    Adjacent,
    /// Elements `i` and `i + n / 2`, as in GPT-NeoX.
    Neox,
}

/// Each row's queries attend to the positions of its sequence up to and including its own.
/// Position `p` of sequence `s` lies in cell `pages[s, p / PAGE] * PAGE + p % PAGE`. Cells and
/// pages that no row attends to may hold anything, NaN included, unless their positions lie between
/// those of two rows of a prompt. Consecutive query heads share a KV head.
#[derive(Clone, Debug)]
pub struct Attention {
    /// `[rows, heads, size]`.
    pub queries: NodeId,
    /// State of `[cells, kv_heads, size]`, as [`Element::F16`] or [`Element::Blocks`].
    pub keys: NodeId,
    /// Like the keys, in either type.
    pub values: NodeId,
    /// Integer state of `[sequences, pages]`.
    pub pages: NodeId,
    /// `[rows]`: each row's sequence.
    pub sequences: NodeId,
    /// `[rows]`: each row's position. An encoder gives all rows of a text that of its last.
    pub positions: NodeId,
    /// `[rows]`: if present, the first position that each row sees, which is at most its own. In a
    /// prompt, neither goes down from one row to the next.
    pub starts: Option<NodeId>,
    /// Multiplies the scores before the softmax.
    pub scale: f32,
    /// If present, a scaled score `s` becomes `cap * tanh(s / cap)`. It is positive.
    pub cap: Option<f32>,
    /// If present, a row attends to this many positions at most, the last of which is its own.
    pub window: Option<usize>,
    /// `[heads]`: attention sinks. Each is one more score of its head, unscaled, with a value of zero.
    pub sinks: Option<NodeId>,
}

impl Op {
    /// The nodes that this operation reads.
    pub fn inputs(&self) -> Vec<NodeId> {
        self.clone().inputs_mut().into_iter().map(|id| *id).collect()
    }

    /// The same, for a pass to redirect.
    pub fn inputs_mut(&mut self) -> Vec<&mut NodeId> {
        use Op::*;
        match self {
            State(..) | Constant(_) | Scalar(_) | Iota(_) => Vec::new(),
            Reshape(x, _) | Expand(x, _) | Permute(x, _) | Slice(x, ..) => vec![x],
            Reduce(_, x) | Hadamard(x, _) | ArgMax(x) | Largest(x, _) | TopK(x, _) => vec![x],
            Concat(ids, _)
            | Gather(ids)
            | TakeAlong(ids)
            | Linear(ids)
            | MatMul(ids)
            | Rope(ids, _)
            | Assign(ids) => ids.iter_mut().collect(),
            Scatter(ids) | Cutoff(ids) => ids.iter_mut().collect(),
            Map(_, ids) => ids.iter_mut().collect(),
            IndexedLinear(l) => vec![&mut l.x, &mut l.weights, &mut l.ids],
            Attention(a) => {
                let cache = [&mut a.queries, &mut a.keys, &mut a.values, &mut a.pages];
                let places = [&mut a.sequences, &mut a.positions];
                cache.into_iter().chain(places).chain(&mut a.starts).chain(&mut a.sinks).collect()
            }
            DeltaRule(d) => {
                let (words, log) = d.recurrence.parts_mut();
                let inputs =
                    [&mut d.queries, &mut d.keys, &mut d.values, &mut d.decays, &mut d.betas];
                inputs.into_iter().chain([&mut d.states]).chain(log).chain(words).collect()
            }
        }
    }

    /// Whether the operation changes state.
    pub fn is_effect(&self) -> bool {
        matches!(self, Op::Assign(_) | Op::Scatter(_) | Op::DeltaRule(_))
    }
}

/// An operation with the type and shape of its result.
#[derive(Clone, Debug)]
pub struct Node {
    /// What is computed.
    pub op: Op,
    /// The type of each element.
    pub ty: Type,
    /// The dimensions.
    pub shape: Shape,
}

/// A list of nodes. [`Graph::push`] is the only way in and checks each one, so that every graph,
/// a pass's output included, is well formed.
#[derive(Clone, Debug, Default)]
pub struct Graph {
    nodes: Vec<Node>,
    /// The states that each run hands back to the host, in the order of their nodes.
    pub results: Vec<NodeId>,
}

impl Graph {
    /// Appends an operation, if its operands suit it.
    pub fn push(&mut self, op: Op) -> Result<NodeId, Error> {
        let (ty, shape) = infer::infer(self, &op)?;
        self.nodes.push(Node { op, ty, shape });
        Ok(NodeId(self.nodes.len() - 1))
    }

    /// The nodes in order.
    pub fn nodes(&self) -> impl DoubleEndedIterator<Item = (NodeId, &Node)> + ExactSizeIterator {
        self.nodes.iter().enumerate().map(|(index, node)| (NodeId(index), node))
    }

    /// The name and storage of the state that a node stands for, if it stands for any.
    pub fn state(&self, id: NodeId) -> Option<(&str, Element)> {
        match &self[id].op {
            Op::State(name, element, _) => Some((name, *element)),
            Op::Assign([state, _]) | Op::Scatter([state, ..]) => self.state(*state),
            _ => None,
        }
    }
}

impl Index<NodeId> for Graph {
    type Output = Node;

    fn index(&self, id: NodeId) -> &Node {
        &self.nodes[id.0]
    }
}
