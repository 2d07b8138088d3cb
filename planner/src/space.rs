//! Index arithmetic: from a step's row and column to a tensor's coordinates, and back.

use whipcrack_core::expr::{Expr, Node, Prim, Var};
use whipcrack_core::graph::{Dim, Shape};

/// The elements of a shape, as a step visits them.
pub(crate) struct Space {
    pub shape: Shape,
    /// Each axis's coordinate, in terms of the row and column.
    pub coords: Vec<Expr>,
}

impl Space {
    pub fn of(shape: &Shape) -> Self {
        let (_, width) = shape.as_matrix();
        let first = first_column_axis(shape);
        let mut stride = width;
        let inner = (first..shape.len()).map(|axis| {
            let (len, outermost) = (shape.at(axis), stride == width);
            stride /= len;
            match len {
                1 => 0_u32.into(),
                _ if outermost => Var::Col / stride,
                _ => Var::Col / stride % len,
            }
        });
        let coords = (0..first).map(|_| Var::Row.into()).chain(inner).collect();
        Self { shape: shape.clone(), coords }
    }

    /// The row and column at which a tensor of `shape` keeps the element at `coords`.
    pub fn index(&self, shape: &Shape, coords: &[Expr]) -> [Expr; 2] {
        let (first, own) = (first_column_axis(shape), first_column_axis(&self.shape));
        let row = if first == 0 { 0_u32.into() } else { coords[0].clone() };
        // Fusion recognizes neighbours by this spelling of "the same column".
        if shape[first..] == self.shape[own..] && coords[first..] == self.coords[own..] {
            return [row, Var::Col.into()];
        }
        let flatten = |col: Expr, axis: usize| col * shape.at(axis) + &coords[axis];
        [row, (first..shape.len()).fold(0_u32.into(), flatten)]
    }
}

/// The coordinates of the element of `shape` that broadcasting stretches to `coords`.
pub(crate) fn broadcast(shape: &[Dim], coords: &[Expr]) -> Vec<Expr> {
    let aligned = shape.iter().zip(&coords[coords.len() - shape.len()..]);
    aligned
        .map(|(&dim, coord)| if dim == Dim::Fixed(1) { 0_u32.into() } else { coord.clone() })
        .collect()
}

/// The column at `offset`, wrapped round, in the run of `span` columns that holds the step's own.
pub(crate) fn within_span(span: usize, offset: Expr) -> Expr {
    Var::Col / span * span + offset % span
}

/// Whether a column plainly lies in the same run of `span` columns as the step's own.
pub(crate) fn is_within_span(span: usize, col: &Expr) -> bool {
    let Node::Apply(Prim::Add, terms) = col.node() else { return col.is(Var::Col) };
    let Node::Apply(Prim::Rem, args) = terms[1].node() else { return false };
    let len = args[1].constant().map(|len| len.bits() as usize);
    len.is_some_and(|len| span.is_multiple_of(len) && *col == within_span(len, args[0].clone()))
}

/// See [`Shape::as_matrix`].
fn first_column_axis(shape: &Shape) -> usize {
    usize::from(!matches!(shape[..], [] | [Dim::Fixed(_)]))
}
