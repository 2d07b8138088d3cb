//! Graphs as text.

use std::fmt;

use super::{Attention, Graph, IndexedLinear, NodeId, Op};

impl Op {
    /// The operation and its attributes, without its operands.
    pub fn name(&self) -> String {
        match self {
            Op::State(name, element, _) => format!("state {name} as {element}"),
            Op::Constant(tensor) => format!("constant {} as {}", tensor.name, tensor.format.name),
            Op::Scalar(value) => value.to_string(),
            Op::Iota(_) => "iota".into(),
            Op::Map(prim, _) => prim.to_string(),
            Op::Reshape(_, shape) => format!("reshape to {shape}"),
            Op::Expand(_, shape) => format!("expand to {shape}"),
            Op::Permute(_, axes) => format!("permute {axes:?}"),
            Op::Slice(_, axis, range) => format!("slice {range:?} of axis {axis}"),
            Op::Concat(_, axis) => format!("concat along axis {axis}"),
            Op::Reduce(reduction, _) => format!("reduce {reduction:?}").to_lowercase(),
            Op::Gather(_) => "gather".into(),
            Op::TakeAlong(_) => "take along".into(),
            Op::Linear(_) => "linear".into(),
            Op::IndexedLinear(IndexedLinear { columns, summed, .. }) => {
                format!("{}indexed linear to {columns:?}", if *summed { "summed " } else { "" })
            }
            Op::MatMul(_) => "matmul".into(),
            Op::Hadamard(_, size) => format!("hadamard {size}"),
            Op::Rope(_, pairing) => format!("rope {pairing:?}").to_lowercase(),
            Op::Attention(Attention { scale, window, .. }) => match window {
                Some(window) => format!("attention in a window of {window} scaled by {scale}"),
                None => format!("attention scaled by {scale}"),
            },
            Op::DeltaRule(rule) => match rule.recurrence.log() {
                Some(_) => format!("delta rule in steps with epsilon {}", rule.epsilon),
                None => format!("delta rule in a scan with epsilon {}", rule.epsilon),
            },
            Op::Cutoff(_) => "cutoff".into(),
            Op::Largest(_, count) => format!("largest {count}"),
            Op::TopK(_, count) => format!("top {count}"),
            Op::ArgMax(_) => "argmax".into(),
            Op::Assign(_) => "assign".into(),
            Op::Scatter(_) => "scatter".into(),
        }
    }
}

impl fmt::Display for NodeId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "%{}", self.0)
    }
}

impl fmt::Display for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (id, node) in self.nodes() {
            write!(f, "{id}: {}{} = {}", node.ty, node.shape, node.op.name())?;
            node.op.inputs().iter().try_for_each(|input| write!(f, " {input}"))?;
            writeln!(f)?;
        }
        self.results.iter().try_for_each(|result| writeln!(f, "return {result}"))
    }
}
