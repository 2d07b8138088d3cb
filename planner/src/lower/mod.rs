//! From a graph to the naive plan: a step and a buffer for each node, and a barrier before each.

mod matmul;
mod rope;

use std::collections::HashMap;

use whipcrack_core::expr::{BufferId, Expr, Prim, Type, Var};
use whipcrack_core::graph::{
    self, Dim, Element, Graph, Node, NodeId, Op, Recurrence, Reduction, Shape,
};
use whipcrack_core::packing::{Packing, UNIT};
use whipcrack_core::plan::{
    Allocation, ArgMax, Attention, Buffer, Cutoff, DeltaRule, Gather, Home, Kernel, Largest,
    RowLoop, Step, Store, TopK,
};
use whipcrack_core::tensor::Tensor;

use crate::space::{Space, broadcast};
use crate::target::Target;

/// The buffers, steps and results of the naive plan.
pub(crate) fn lower(graph: &Graph, target: Target) -> (Vec<Buffer>, Vec<Step>, Vec<BufferId>) {
    let mut lowering = Lowering {
        graph,
        target,
        buffers: Vec::new(),
        steps: Vec::new(),
        computed: HashMap::new(),
        named: HashMap::new(),
    };
    for (id, node) in graph.nodes() {
        if let Some(buffer) = lowering.node(node) {
            lowering.computed.insert(id, buffer);
        }
    }
    let results = graph.results.iter().map(|&id| lowering.buffer(id)).collect();
    (lowering.buffers, lowering.steps, results)
}

struct Lowering<'g> {
    graph: &'g Graph,
    target: Target<'g>,
    buffers: Vec<Buffer>,
    steps: Vec<Step>,
    computed: HashMap<NodeId, BufferId>,
    /// State and constants have one buffer however often the graph names them.
    named: HashMap<Allocation, BufferId>,
}

impl<'g> Lowering<'g> {
    /// Emits a node's steps. Constants and scalars get no buffer until something needs one.
    fn node(&mut self, node: &Node) -> Option<BufferId> {
        let space = Space::of(&node.shape);
        let mut at = space.coords.clone();
        let value = match &node.op {
            Op::Constant(_) | Op::Scalar(_) | Op::Iota(_) => return None,
            Op::State(name, element, shape) => {
                return Some(self.declare(shape, *element, Home::State(name.clone())));
            }
            Op::Map(prim, args) => {
                let args =
                    args.iter().map(|&x| self.load(x, &space, &broadcast(self.shape(x), &at)));
                Expr::apply(*prim, args.collect())
            }
            Op::Reshape(x, shape) => {
                let (from, to) = (self.shape(*x).as_matrix(), shape.as_matrix());
                let source = self.buffer(*x);
                // State may change before the reshaped value is read, so that is copied.
                if from == to && self.graph.state(*x).is_none() {
                    return Some(source);
                }
                let flat = Var::Row * to.1 + Var::Col;
                match from == to {
                    true => Expr::load(source, node.ty, Var::Row, Var::Col),
                    false => Expr::load(source, node.ty, &flat / from.1, flat % from.1),
                }
            }
            Op::Expand(x, _) => self.load(*x, &space, &broadcast(self.shape(*x), &at)),
            Op::Permute(x, axes) => {
                axes.iter().zip(&space.coords).for_each(|(&axis, coord)| at[axis] = coord.clone());
                self.load(*x, &space, &at)
            }
            Op::Slice(x, axis, range) => {
                at[*axis] = &at[*axis] + range.start;
                self.load(*x, &space, &at)
            }
            Op::Concat([a, b], axis) => {
                let (coord, len) = (at[*axis].clone(), self.shape(*a).at(*axis));
                at[*axis] = coord.binary(Prim::Min, len - 1);
                let first = self.load(*a, &space, &at);
                at[*axis] = coord.binary(Prim::Max, len) - len;
                coord.binary(Prim::Less, len).select(first, self.load(*b, &space, &at))
            }
            Op::Gather([table, ids]) => {
                let rank = self.shape(*ids).len();
                let id = self.load(*ids, &space, &at[..rank]);
                at.splice(..rank, [id]);
                if let Some(len) = self.shape(*table)[0].fixed() {
                    at[0] = at[0].binary(Prim::Min, len - 1);
                }
                if let Some(table) = (rank == 1).then(|| self.packed(*table)).flatten() {
                    let index = at.swap_remove(0);
                    return Some(self.emit(node, Var::Acc(0), |stores| {
                        Kernel::Gather(Gather { table, index, stores })
                    }));
                }
                self.load(*table, &space, &at)
            }
            Op::TakeAlong([x, ids]) => {
                let last = self.shape(*x).at(1) - 1;
                at[1] = self.load(*ids, &space, &at).binary(Prim::Min, last);
                self.load(*x, &space, &at)
            }
            Op::Reduce(reduction, x) => {
                let space = Space::of(self.shape(*x));
                let value = self.load(*x, &space, &space.coords);
                return Some(self.reduce(node, &space, *reduction, value));
            }
            Op::MatMul([a, b]) => return Some(self.matmul(node, *a, *b)),
            Op::Linear([x, weights]) => return Some(self.linear(node, *x, *weights)),
            Op::IndexedLinear(linear) => return Some(self.indexed_linear(node, linear)),
            Op::Rope([x, table], pairing)
                if self.is_projection(*x) && self.shape(*table).at(1) == node.shape.at(2) =>
            {
                return Some(self.rope_by_pair(node, *x, *table, *pairing));
            }
            Op::Rope([x, table], pairing) => self.rope_by_column(node, *x, *table, *pairing),
            Op::Hadamard(x, size) => self.hadamard(*x, *size),
            Op::Attention(attention) => return Some(self.attention(node, attention)),
            Op::DeltaRule(rule) => return Some(self.delta_rule(node, rule)),
            Op::ArgMax(x) => {
                let (width, value) = (self.shape(*x).at(1), self.element(*x));
                return Some(self.argmax(node, width, value));
            }
            Op::Largest(x, count) => {
                let (width, value) = (self.shape(*x).at(1), self.element(*x));
                return Some(self.emit(node, Var::Acc(0), |stores| {
                    Kernel::Largest(Largest { width, value, count: *count, stores })
                }));
            }
            Op::Cutoff(operands) => {
                let width = self.shape(operands[0]).at(1);
                let [value, weight] = [0, 1].map(|n| self.element(operands[n]));
                let goal = self.element(operands[2]).substitute(&[(Var::Col, 0_u32.into())]);
                return Some(self.emit(node, Var::Acc(0), |stores| {
                    Kernel::Cutoff(Cutoff { width, value, weight, goal, stores })
                }));
            }
            Op::TopK(x, count) => {
                let (width, value) = (self.shape(*x).at(1), self.element(*x));
                return Some(self.emit(node, Var::Pick, |stores| {
                    Kernel::TopK(TopK { width, value, count: *count, stores })
                }));
            }
            Op::Assign([state, value]) => return Some(self.store(*state, None, *value)),
            Op::Scatter([state, ids, value]) => {
                return Some(self.store(*state, Some(*ids), *value));
            }
        };
        let (_, width) = node.shape.as_matrix();
        Some(self.emit(node, value, |stores| Kernel::Rows(RowLoop::elementwise(width, stores))))
    }

    /// Reduces `value` over the last axis of `space`.
    fn reduce(
        &mut self,
        node: &Node,
        space: &Space,
        reduction: Reduction,
        value: Expr,
    ) -> BufferId {
        let (rows, width) = space.shape.as_matrix();
        let last = space.shape.len() - 1;
        let buffer = self.scratch(&node.shape, Element::F32);
        let span = space.shape.at(last);
        let col = if span == width { 0_u32.into() } else { Var::Col / span };
        let when = space.coords[last].binary(Prim::Equal, 0_u32);
        let stores = vec![Store { col, when, ..Store::here(buffer, Var::Acc(0)) }];
        self.push(
            rows,
            Kernel::Rows(RowLoop { width, span, reductions: vec![(reduction, value)], stores }),
        );
        buffer
    }

    /// Each column goes down the one path of the butterfly that leads to it. The widest stages come
    /// first, so that the neighbouring columns of a thread share them.
    fn hadamard(&mut self, x: NodeId, size: usize) -> Expr {
        let (buffer, first) = (self.buffer(x), Var::Col / size * size);
        let load = |n: usize| Expr::load(buffer, Type::F32, Var::Row, &first + n);
        let mut terms = Vec::from_iter((0..size).map(load));
        while let half @ 1.. = terms.len() / 2 {
            let is_low = (Var::Col / half % 2_u32).binary(Prim::Equal, 0_u32);
            let sign = is_low.select(1.0, -1.0);
            terms = (0..half).map(|n| &terms[n] + &terms[half + n] * &sign).collect();
        }
        &terms[0] * (size as f32).sqrt().recip()
    }

    fn attention(&mut self, node: &Node, op: &graph::Attention) -> BufferId {
        let space = Space::of(&node.shape);
        let [sequence, position] =
            [op.sequences, op.positions].map(|ids| self.load(ids, &space, &space.coords[..1]));
        let start = op.starts.map(|ids| self.load(ids, &space, &space.coords[..1]));
        let queries = self.stored_as(op.queries, Element::F32);
        let [keys, values, pages] = [op.keys, op.values, op.pages].map(|id| self.buffer(id));
        let (head_size, scale) = (node.shape.at(2), op.scale);
        // No sequence fills a longer window, and kernels would take it for a negative distance.
        let window = op.window.filter(|&len| i32::try_from(len).is_ok());
        let sink = op.sinks.map(|sinks| self.element(sinks));
        self.emit(node, Var::Acc(0), |stores| {
            Kernel::Attention(Attention {
                queries,
                keys,
                values,
                pages,
                sequence,
                position,
                start,
                head_size,
                scale,
                cap: op.cap,
                window,
                sink,
                stores,
            })
        })
    }

    fn delta_rule(&mut self, node: &Node, op: &graph::DeltaRule) -> BufferId {
        let [query, key, value, decay, beta] =
            [op.queries, op.keys, op.values, op.decays, op.betas].map(|input| self.element(input));
        let (space, words) = (Space::of(&node.shape), op.recurrence.words());
        let log = op.recurrence.log().map(|&log| self.buffer(log));
        let row = [if log.is_some() { Var::Row.into() } else { 0_u32.into() }];
        let recurrence = Recurrence::from_fn(log, |n| self.load(*words[n], &space, &row));
        let (states, key_heads) = (self.buffer(op.states), self.shape(op.keys).at(1));
        self.emit(node, Var::Acc(0), |stores| {
            Kernel::DeltaRule(DeltaRule {
                key_heads,
                value_heads: node.shape.at(1),
                head_size: node.shape.at(2),
                epsilon: op.epsilon,
                query,
                key,
                value,
                decay,
                beta,
                states,
                recurrence,
                stores,
            })
        })
    }

    fn argmax(&mut self, node: &Node, width: usize, value: Expr) -> BufferId {
        let buffer = self.scratch(&node.shape, Element::U32);
        let mut store = Store::here(buffer, Var::Pick);
        if node.shape[0].fixed().is_some() {
            // A vector of constant length lies in one row.
            std::mem::swap(&mut store.row, &mut store.col);
        }
        self.push(node.shape[0], Kernel::ArgMax(ArgMax { width, value, stores: vec![store] }));
        buffer
    }

    /// Copies `value` into state, to the entries that `ids` names or else to all.
    fn store(&mut self, state: NodeId, ids: Option<NodeId>, value: NodeId) -> BufferId {
        let space = Space::of(self.shape(value));
        let mut at = space.coords.clone();
        let value = self.load(value, &space, &at);
        if let Some(ids) = ids {
            at[0] = self.load(ids, &space, &at[..1]);
        }
        let (buffer, [row, col]) = (self.buffer(state), space.index(self.shape(state), &at));
        let (rows, width) = space.shape.as_matrix();
        let stores = vec![Store { row, col, ..Store::here(buffer, value) }];
        self.push(rows, Kernel::Rows(RowLoop::elementwise(width, stores)));
        buffer
    }

    fn shape(&self, id: NodeId) -> &'g Shape {
        &self.graph[id].shape
    }

    /// A node's element at the step's own row and column.
    fn element(&mut self, id: NodeId) -> Expr {
        let space = Space::of(self.shape(id));
        self.load(id, &space, &space.coords)
    }

    /// A node's element at some coordinates.
    fn load(&mut self, id: NodeId, space: &Space, coords: &[Expr]) -> Expr {
        match self.graph[id].op {
            Op::Scalar(value) => value.into(),
            Op::Iota(_) => coords[0].clone(),
            _ => {
                let [row, col] = space.index(self.shape(id), coords);
                Expr::load(self.buffer(id), self.graph[id].ty, row, col)
            }
        }
    }

    /// A buffer that holds a node's elements one by one.
    fn buffer(&mut self, id: NodeId) -> BufferId {
        let node = &self.graph[id];
        match &node.op {
            Op::Constant(tensor) => {
                self.declare(&node.shape, Element::F32, Home::Constant(tensor.clone()))
            }
            Op::Scalar(_) | Op::Iota(_) => self.copy(id, Element::Word(node.ty)),
            _ => self.computed[&id],
        }
    }

    fn stored_as(&mut self, id: NodeId, element: Element) -> BufferId {
        let buffer = self.buffer(id);
        if self.buffers[buffer.0].element == element { buffer } else { self.copy(id, element) }
    }

    fn copy(&mut self, id: NodeId, element: Element) -> BufferId {
        let space = Space::of(self.shape(id));
        let (value, (rows, width)) =
            (self.load(id, &space, &space.coords), space.shape.as_matrix());
        let buffer = self.scratch(&space.shape, element);
        self.push(
            rows,
            Kernel::Rows(RowLoop::elementwise(width, vec![Store::here(buffer, value)])),
        );
        buffer
    }

    /// The node in tiles, if it is a constant matrix of whole units.
    fn packed(&mut self, id: NodeId) -> Option<BufferId> {
        let Op::Constant(tensor @ Tensor { shape, format, .. }) = &self.graph[id].op else {
            return None;
        };
        (shape.len() == 2 && tensor.width().is_multiple_of(UNIT)).then(|| {
            let home = Home::Packed(tensor.clone(), Packing::new(format, tensor.width(), 1));
            self.declare(self.shape(id), Element::F32, home)
        })
    }

    fn scratch(&mut self, shape: &Shape, element: Element) -> BufferId {
        self.declare(shape, element, Home::Scratch(self.buffers.len()))
    }

    fn declare(&mut self, shape: &Shape, element: Element, home: Home) -> BufferId {
        let (rows, width) = shape.as_matrix();
        let buffer = Buffer { rows, width, element, home };
        *self.named.entry(buffer.allocation()).or_insert_with(|| {
            self.buffers.push(buffer);
            BufferId(self.buffers.len() - 1)
        })
    }

    /// Adds a step whose epilogue stores `value` as the node's element.
    fn emit(
        &mut self,
        node: &Node,
        value: impl Into<Expr>,
        kernel: impl FnOnce(Vec<Store>) -> Kernel,
    ) -> BufferId {
        let buffer = self.scratch(&node.shape, Element::Word(node.ty));
        self.push(node.shape.as_matrix().0, kernel(vec![Store::here(buffer, value)]));
        buffer
    }

    fn push(&mut self, rows: Dim, kernel: Kernel) {
        let role = self.target.role_of(rows);
        self.steps.push(Step { rows, role, kernel, barrier: true, schedule: 0 });
    }
}
