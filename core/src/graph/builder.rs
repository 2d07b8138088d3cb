//! Writing graphs as equations.

use std::cell::RefCell;
use std::ops::{self, Range};

use super::{Dim, Element, Error, Graph, IndexedLinear, NodeId, Op, Pairing, Reduction, Shape};
use crate::expr::{Prim, Scalar, Type};
use crate::tensor::Tensor;

/// Builds a [`Graph`]. The first mistake is kept for [`Builder::finish`] and makes all that
/// follows a no-op, so that a model needs no `?` between its terms.
pub struct Builder(RefCell<Result<Graph, Error>>);

/// A tensor in a graph that is being built.
#[derive(Clone, Copy)]
pub struct Value<'g> {
    /// The graph that it is in.
    pub builder: &'g Builder,
    /// The node that computes it.
    pub id: NodeId,
}

/// A [`Value`], or a number to be made into one.
pub trait Operand<'g> {
    /// The operand as a value of this graph.
    fn value(self, builder: &'g Builder) -> Value<'g>;
}

impl<'g> Operand<'g> for Value<'g> {
    fn value(self, _: &'g Builder) -> Value<'g> {
        self
    }
}

impl<'g, T: Into<Scalar>> Operand<'g> for T {
    fn value(self, builder: &'g Builder) -> Value<'g> {
        builder.push(Op::Scalar(self.into()))
    }
}

impl Default for Builder {
    fn default() -> Self {
        Self(RefCell::new(Ok(Graph::default())))
    }
}

impl Builder {
    /// Appends any operation.
    pub fn push(&self, op: Op) -> Value<'_> {
        let mut state = self.0.borrow_mut();
        let id = match state.as_mut().map(|graph| graph.push(op)) {
            Ok(Ok(id)) => id,
            Ok(Err(error)) => {
                *state = Err(error);
                NodeId(0)
            }
            Err(_) => NodeId(0),
        };
        Value { builder: self, id }
    }

    /// See [`Op::State`].
    pub fn state(&self, name: impl Into<String>, element: Element, shape: Shape) -> Value<'_> {
        self.push(Op::State(name.into(), element, shape))
    }

    /// See [`Op::Constant`].
    pub fn constant(&self, tensor: &Tensor) -> Value<'_> {
        self.push(Op::Constant(tensor.clone()))
    }

    /// See [`Op::Iota`].
    pub fn iota(&self, len: Dim) -> Value<'_> {
        self.push(Op::Iota(len))
    }

    /// The first mistake so far, if there is one.
    pub fn check(&self) -> Result<(), Error> {
        self.0.borrow().as_ref().map(drop).map_err(Error::clone)
    }

    /// The graph, or the first mistake in it. See [`Graph::results`].
    pub fn finish<'g>(&self, results: impl IntoIterator<Item = Value<'g>>) -> Result<Graph, Error> {
        let mut graph = self.0.replace(Ok(Graph::default()))?;
        graph.results = results.into_iter().map(|value| value.id).collect();
        Ok(graph)
    }

    /// Copies a graph, but for the nodes that `rule` builds something else for. It is given each
    /// node's old id, and its operation on the new nodes.
    pub fn rewrite<'g>(
        &'g self,
        graph: &Graph,
        mut rule: impl FnMut(NodeId, &Op) -> Option<Value<'g>>,
    ) -> Result<Graph, Error> {
        let mut copies: Vec<Value> = Vec::new();
        for (id, node) in graph.nodes() {
            let mut op = node.op.clone();
            op.inputs_mut().into_iter().for_each(|input| *input = copies[input.0].id);
            copies.push(rule(id, &op).unwrap_or_else(|| self.push(op)));
        }
        self.finish(graph.results.iter().map(|id| copies[id.0]))
    }
}

impl<'g> Value<'g> {
    /// The dimensions.
    pub fn shape(self) -> Shape {
        let state = self.builder.0.borrow();
        state.as_ref().map_or_else(|_| Shape::default(), |graph| graph[self.id].shape.clone())
    }

    /// The type of each element.
    pub fn ty(self) -> Type {
        self.builder.0.borrow().as_ref().map_or(Type::F32, |graph| graph[self.id].ty)
    }

    /// The operation that computes it, unless the graph has a mistake.
    pub fn op(self) -> Option<Op> {
        self.builder.0.borrow().as_ref().ok().map(|graph| graph[self.id].op.clone())
    }

    /// How the state that it stands for is stored, if it stands for any.
    pub fn element(self) -> Option<Element> {
        Some(self.builder.0.borrow().as_ref().ok()?.state(self.id)?.1)
    }

    /// The first dimension.
    pub fn rows(self) -> Dim {
        self.shape().first().copied().unwrap_or(Dim::Fixed(1))
    }

    /// The last dimension.
    pub fn width(self) -> usize {
        self.shape().last().and_then(|dim| dim.fixed()).unwrap_or(1)
    }

    /// Applies a primitive with one operand.
    pub fn map(self, prim: Prim) -> Self {
        self.builder.push(Op::Map(prim, vec![self.id]))
    }

    /// Applies a primitive with two operands.
    pub fn zip(self, prim: Prim, other: impl Operand<'g>) -> Self {
        self.builder.push(Op::Map(prim, vec![self.id, other.value(self.builder).id]))
    }

    /// The value in a type, with no operation if it has that type or is a literal.
    pub fn cast(self, ty: Type) -> Self {
        match self.op() {
            _ if self.ty() == ty => self,
            Some(Op::Scalar(value)) => Prim::Cast(ty).eval(&[value]).value(self.builder),
            _ => self.map(Prim::Cast(ty)),
        }
    }

    /// `yes` where this is true, else `no`.
    pub fn select(self, yes: impl Operand<'g>, no: impl Operand<'g>) -> Self {
        let (yes, no) = (yes.value(self.builder), no.value(self.builder));
        self.builder.push(Op::Map(Prim::Select, vec![self.id, yes.id, no.id]))
    }

    /// See [`Op::Reshape`].
    pub fn reshape(self, shape: Shape) -> Self {
        self.builder.push(Op::Reshape(self.id, shape))
    }

    /// Gives each row another shape.
    pub fn reshape_rows(self, inner: &[usize]) -> Self {
        self.reshape(Shape::new(self.rows(), inner))
    }

    /// See [`Op::Expand`].
    pub fn expand(self, shape: Shape) -> Self {
        self.builder.push(Op::Expand(self.id, shape))
    }

    /// See [`Op::Permute`].
    pub fn permute(self, axes: &[usize]) -> Self {
        self.builder.push(Op::Permute(self.id, axes.to_vec()))
    }

    /// See [`Op::Slice`].
    pub fn slice(self, axis: usize, range: Range<usize>) -> Self {
        self.builder.push(Op::Slice(self.id, axis, range))
    }

    /// See [`Op::Concat`].
    pub fn concat(self, other: Self, axis: usize) -> Self {
        self.builder.push(Op::Concat([self.id, other.id], axis))
    }

    /// With zeros that make the last axis a multiple of `step` long.
    pub fn padded(self, step: usize) -> Self {
        let (shape, missing) = (self.shape(), self.width().next_multiple_of(step) - self.width());
        let Some(last) = shape.len().checked_sub(1).filter(|_| missing > 0) else { return self };
        self.concat(0.0.value(self.builder).expand(shape.with(last, Dim::Fixed(missing))), last)
    }

    /// See [`Op::Reduce`].
    pub fn reduce(self, reduction: Reduction) -> Self {
        self.builder.push(Op::Reduce(reduction, self.id))
    }

    /// See [`Op::Gather`].
    pub fn gather(self, ids: Self) -> Self {
        self.builder.push(Op::Gather([self.id, ids.id]))
    }

    /// See [`Op::TakeAlong`].
    pub fn take_along(self, ids: Self) -> Self {
        self.builder.push(Op::TakeAlong([self.id, ids.id]))
    }

    /// See [`Op::Linear`].
    pub fn linear(self, weights: Self) -> Self {
        self.builder.push(Op::Linear([self.id, weights.id]))
    }

    /// The [`IndexedLinear`] with a result for each slot.
    pub fn indexed_linear(self, weights: Self, ids: Self, columns: Range<usize>) -> Self {
        self.indexed(weights, ids, columns, false)
    }

    /// The [`IndexedLinear`] that sums over the slots, for all columns.
    pub fn summed_linear(self, weights: Self, ids: Self) -> Self {
        let columns = weights.shape().get(1).map_or(0, |dim| dim.factor());
        self.indexed(weights, ids, 0..columns, true)
    }

    fn indexed(self, weights: Self, ids: Self, columns: Range<usize>, summed: bool) -> Self {
        let (x, weights, ids) = (self.id, weights.id, ids.id);
        self.builder.push(Op::IndexedLinear(IndexedLinear { x, weights, ids, columns, summed }))
    }

    /// See [`Op::MatMul`].
    pub fn matmul(self, other: Self) -> Self {
        self.builder.push(Op::MatMul([self.id, other.id]))
    }

    /// See [`Op::Rope`].
    pub fn rope(self, table: Self, pairing: Pairing) -> Self {
        self.builder.push(Op::Rope([self.id, table.id], pairing))
    }

    /// See [`Op::Hadamard`].
    pub fn hadamard(self, size: usize) -> Self {
        self.builder.push(Op::Hadamard(self.id, size))
    }

    /// See [`Op::ArgMax`].
    pub fn argmax(self) -> Self {
        self.builder.push(Op::ArgMax(self.id))
    }

    /// See [`Op::Largest`].
    pub fn largest(self, count: usize) -> Self {
        self.builder.push(Op::Largest(self.id, count))
    }

    /// See [`Op::Cutoff`]. The weights are broadcast.
    pub fn cutoff(self, weights: impl Operand<'g>, goals: Self) -> Self {
        let weights = weights.value(self.builder).expand(self.shape());
        self.builder.push(Op::Cutoff([self.id, weights.id, goals.id]))
    }

    /// See [`Op::TopK`].
    pub fn top_k(self, count: usize) -> Self {
        self.builder.push(Op::TopK(self.id, count))
    }

    /// See [`Op::Assign`].
    pub fn assign(self, value: Self) -> Self {
        self.builder.push(Op::Assign([self.id, value.id]))
    }

    /// See [`Op::Scatter`].
    pub fn scatter(self, ids: Self, value: Self) -> Self {
        self.builder.push(Op::Scatter([self.id, ids.id, value.id]))
    }
}

macro_rules! operators {
    ($($name:ident $method:ident $prim:ident),*) => {$(
        impl<'g, T: Operand<'g>> ops::$name<T> for Value<'g> {
            type Output = Self;

            fn $method(self, other: T) -> Self {
                self.zip(Prim::$prim, other)
            }
        }
    )*};
}

operators!(
    Add add Add, Sub sub Sub, Mul mul Mul, Div div Div, Rem rem Rem,
    BitXor bitxor Xor, Shr shr Shr
);

impl ops::Neg for Value<'_> {
    type Output = Self;

    fn neg(self) -> Self {
        self.map(Prim::Neg)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_mistake_is_reported_with_both_shapes() {
        let g = Builder::default();
        let x = g.state("x", Element::F32, Shape::new(Dim::TOKENS, &[64]));
        let weights = g.constant(&Tensor::from_f32("w", &[2, 32], &[0.0; 64]));
        x.linear(weights).rms_norm(1e-6).reshape_rows(&[7]);
        assert_eq!(
            g.finish(None).unwrap_err().to_string(),
            "linear cannot take (f32[tokens, 64], w: F32[2, 32]): the widths differ"
        );
    }

    #[test]
    fn a_symbolic_axis_stays_first() {
        let g = Builder::default();
        g.state("x", Element::F32, Shape::new(Dim::TOKENS, &[4])).permute(&[1, 0]);
        assert!(g.finish(None).unwrap_err().to_string().contains("only the first axis"));
    }
}
