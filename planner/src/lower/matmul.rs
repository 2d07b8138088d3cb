//! Matmuls: of two activations, by weights, and by the weights that each row chooses.

use whipcrack_core::expr::{BufferId, Expr, Prim, Type, Var};
use whipcrack_core::formats::{F16, F32};
use whipcrack_core::graph::{Dim, Element, IndexedLinear, Node, NodeId, Op, Reduction, Shape};
use whipcrack_core::packing::Packing;
use whipcrack_core::plan::{
    Buffer, Fan, Home, Kernel, Matmul, Operand, Role, Routing, RowLoop, Segment, Store,
};

use super::Lowering;
use crate::space::{Space, broadcast};

impl Lowering<'_> {
    pub(super) fn matmul(&mut self, node: &Node, a: NodeId, b: NodeId) -> BufferId {
        let inner = self.shape(a)[self.shape(a).len() - 1];
        let space = Space::of(&Shape([&node.shape[..], &[inner]].concat()));
        let [batch @ .., m, n, k] = &space.coords[..] else {
            unreachable!("a matmul has two axes")
        };
        let mut factor = |x: NodeId, last: [&Expr; 2]| {
            let coords: Vec<Expr> = batch.iter().chain(last).cloned().collect();
            self.load(x, &space, &broadcast(self.shape(x), &coords))
        };
        let value = factor(a, [m, k]) * factor(b, [k, n]);
        self.reduce(node, &space, Reduction::Sum, value)
    }

    pub(super) fn linear(&mut self, node: &Node, x: NodeId, weights: NodeId) -> BufferId {
        let weights = self.weights(weights, node.shape[0]);
        self.multiply(&node.shape, x, Operand { weights, row: Var::Col.into() }, None)
    }

    /// A matvec sums a row's slots as it goes. A prompt's matmul takes one expert at a time, and a
    /// shard has only some, so those leave the sum to a step of its own.
    pub(super) fn indexed_linear(&mut self, node: &Node, op: &IndexedLinear) -> BufferId {
        let weights = self.weights(op.weights, node.shape[0]);
        let Buffer { rows: all_rows, width, .. } = self.buffers[weights.0];
        let (format, capabilities) =
            (self.buffers[weights.0].packing().format, self.target.capabilities);
        let bytes =
            |tile_rows: usize| Packing::new(format, width, tile_rows).size_of(all_rows.factor());
        let is_whole = bytes(1).max(bytes(capabilities.tile_rows)) <= capabilities.buffer_bytes;
        let (rows, slots, columns) = (node.shape[0], self.shape(op.ids).at(1), op.columns.len());
        let fan = match self.shape(op.x).len() {
            2 => Fan::Out,
            _ if op.summed && is_whole && self.target.role_of(rows) == Role::Decode => Fan::In,
            _ => Fan::Each,
        };

        let (experts, stride) = (self.shape(op.weights).at(0), self.shape(op.weights).at(1));
        let expert = self.element(op.ids).binary(Prim::Min, experts - 1);
        let routing = Routing { expert, slots, experts, stride, all_experts: experts, fan };
        let operand = Operand { weights, row: Var::Col + op.columns.start };
        let shape = Shape::new(rows, &[routing.results(), columns]);
        let results = self.multiply(&shape, op.x, operand, Some(routing));
        if !op.summed || fan == Fan::In {
            return results;
        }
        let of_slot =
            |slot: usize| Expr::load(results, Type::F32, Var::Row, Var::Col + slot * columns);
        let sum = (1..slots).fold(of_slot(0), |sum, slot| sum + of_slot(slot));
        self.emit(node, sum, |stores| Kernel::Rows(RowLoop::elementwise(columns, stores)))
    }

    /// A matrix, or a stack of them end to end, in tiles for a matmul of `rows`. A row loop lays out
    /// one that is computed, so it meets the same kernels as a constant, and its producer can fuse
    /// into that loop.
    fn weights(&mut self, id: NodeId, rows: Dim) -> BufferId {
        let shape = self.shape(id);
        let (width, stride) = (shape.at(shape.len() - 1), shape.at(shape.len() - 2));
        let height = stride * if shape.len() == 3 { shape.at(0) } else { 1 };
        if let Op::Constant(tensor) = &self.graph[id].op {
            let home = Home::Packed(tensor.clone(), Packing::new(tensor.format, width, 1));
            return self.declare(&Shape::fixed(&[height, width]), Element::F32, home);
        }
        let element = self.target.input(rows, &F32);
        let format = if element == Element::F16 { &F16 } else { &F32 };
        let packing = Packing::new(format, width, self.target.capabilities.tile_rows);
        let space = Space::of(&Shape::fixed(&[height.next_multiple_of(packing.tile_rows), width]));
        let [row, col] = packing.float_at([Var::Row.into(), Var::Col.into()]);
        let row = row.binary(Prim::Min, height - 1);
        let value = match shape.len() {
            3 => self.load(id, &space, &[&row / stride, row % stride, col]),
            _ => self.load(id, &space, &[row, col]),
        };
        let tiles = self.declare(&space.shape, element, Home::Tiles(self.buffers.len(), packing));
        let stores = vec![Store::here(tiles, value)];
        self.push(space.shape[0], Kernel::Rows(RowLoop::elementwise(width, stores)));
        tiles
    }

    /// Quantizes the activations as the backend's kernel wants them, then multiplies.
    fn multiply(
        &mut self,
        shape: &Shape,
        x: NodeId,
        operand: Operand,
        routing: Option<Routing>,
    ) -> BufferId {
        let (rows, width) = shape.as_matrix();
        let format = self.buffers[operand.weights.0].packing().format;
        let input = self.stored_as(x, self.target.input(rows, format));
        let result = self.scratch(shape, Element::F32);
        let stores = vec![Store::here(result, Var::Acc(0))];
        let segments = vec![Segment { width, other_columns: 0, operands: vec![operand], stores }];
        self.push(rows, Kernel::Matmul(Matmul::new(input, segments, routing)));
        result
    }
}
