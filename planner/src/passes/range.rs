//! Keeps the activations of f16 matmuls within the range of f16.
//!
//! A row whose largest value would not fit is scaled down, and its results are scaled up again. Other
//! rows keep their bits. Finding that value takes a pass over the row, which two kinds of matmul are
//! spared: those that read a norm or attention, whose results are bounded, and those whose results join
//! a residual stream as they are, so that training has kept them small. A result that is normalized first
//! is free to grow, and does.

use whipcrack_core::expr::Prim;
use whipcrack_core::graph::{
    Builder, Dim, Element, Error, Graph, IndexedLinear, NodeId, Op, Reduction, Value,
};

use super::Target;

/// The largest value that a row keeps: a power of two within f16.
const LIMIT: f32 = 32768.0;

pub(super) fn scale_rows(graph: &Graph, target: Target) -> Result<Graph, Error> {
    let mut readers = vec![Vec::new(); graph.nodes().len()];
    for (id, node) in graph.nodes() {
        node.op.inputs().into_iter().for_each(|input| readers[input.0].push(id));
    }
    let g = Builder::default();
    g.rewrite(graph, |id, op| {
        let (x, weights) = matmul_operands(&graph[id].op)?;
        let Op::Constant(weights) = &graph[weights].op else { return None };
        let is_narrowed = target.input(graph[id].shape[0], weights.format) == Element::F16;
        let is_exposed = is_narrowed && !is_bounded(graph, x);
        (is_exposed && !joins_residual(graph, &readers, x, id)).then(|| scaled(&g, op.clone()))
    })
}

/// A matmul's activations and weights.
fn matmul_operands(op: &Op) -> Option<(NodeId, NodeId)> {
    match *op {
        Op::Linear([x, weights]) | Op::IndexedLinear(IndexedLinear { x, weights, .. }) => {
            Some((x, weights))
        }
        _ => None,
    }
}

fn scaled(g: &Builder, mut matmul: Op) -> Value<'_> {
    let x = Value { builder: g, id: matmul.inputs()[0] };
    let for_each_row = |factor: Value<'_>, like: Value<'_>| Value {
        builder: g,
        id: factor.reshape_rows(&vec![1; like.shape().len() - 1]).id,
    };
    let row = x.reshape_rows(&[x.shape().as_matrix().1]);
    let largest = row.map(Prim::Abs).reduce(Reduction::Max).zip(Prim::Max, LIMIT);
    let (excess, limit) = (largest * LIMIT.recip(), g.push(Op::Scalar(LIMIT.into())));
    let shrink = limit.zip(Prim::Less, largest).select(limit / largest, 1.0);
    *matmul.inputs_mut()[0] = (row * shrink).reshape(x.shape()).id;
    let result = g.push(matmul);
    result * for_each_row(excess, result)
}

/// Whether a value comes from f16, from a norm or from attention, perhaps with a gain and a bias.
fn is_bounded(graph: &Graph, id: NodeId) -> bool {
    let rows = |id: NodeId| graph[id].shape.as_matrix().0;
    let is_parameter = |term: NodeId| match graph[term].op {
        Op::Constant(_) | Op::Scalar(_) => true,
        _ => rows(id).symbol().is_some() && rows(term) == Dim::Fixed(1),
    };
    match &graph[id].op {
        Op::Attention(_) | Op::State(_, Element::F16, _) => true,
        Op::Scalar(value) => *value == 0.0.into(),
        Op::Reshape(x, _)
        | Op::Expand(x, _)
        | Op::Slice(x, ..)
        | Op::Gather([x, _])
        | Op::Rope([x, _], _)
        | Op::Hadamard(x, _) => is_bounded(graph, *x),
        Op::Concat(parts, _) => parts.iter().all(|&part| is_bounded(graph, part)),
        Op::Map(Prim::Mul, terms) if matches!(graph[terms[1]].op, Op::Map(Prim::Rsqrt, _)) => true,
        Op::Map(Prim::Add | Prim::Mul | Prim::Div, terms) => {
            is_parameter(terms[1]) && is_bounded(graph, terms[0])
        }
        _ => false,
    }
}

/// Whether the result of a matmul of `x` goes, element by element, only into a sum with something
/// older than `x`.
fn joins_residual(graph: &Graph, readers: &[Vec<NodeId>], x: NodeId, mut result: NodeId) -> bool {
    while let [reader] = readers[result.0][..] {
        let is_stream = |term: &NodeId| *term < x && graph[*term].shape == graph[reader].shape;
        match &graph[reader].op {
            Op::Map(Prim::Add, terms) if terms.iter().any(is_stream) => return true,
            Op::Map(..) | Op::Reshape(..) => result = reader,
            _ => break,
        }
    }
    false
}
