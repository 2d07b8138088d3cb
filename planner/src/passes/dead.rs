//! Dead computation: whole nodes, and the rows of nodes, that nothing needs.

use std::collections::HashMap;

use whipcrack_core::graph::{Dim, Error, Graph, NodeId, Op, Symbol};

/// The [first need](first_needs) of a dead node. It sorts after all others.
const NEVER: NodeId = NodeId(usize::MAX);

/// Keeps the nodes that an effect or the result depends on.
pub(super) fn code(graph: &Graph) -> Result<Graph, Error> {
    let needed = first_needs(graph, |op| op.inputs());
    let mut copy = GraphCopy::new(graph);
    for (id, _) in graph.nodes().filter(|(id, _)| needed[id.0] != NEVER) {
        copy.node(id)?;
    }
    Ok(copy.finish())
}

/// A graph picks the rows whose logits are read just before its head. This moves that choice
/// back through every row-by-row operation whose other rows nothing needs, which in a model is all
/// that follows the last write to a cache. [`code`] then drops the originals, unless a later effect
/// needs them: what a graph does after its head does not change the arithmetic of its logits.
pub(super) fn rows(graph: &Graph) -> Result<Graph, Error> {
    let selection = |op: &Op| match *op {
        Op::Gather([x, ids]) if has_tokens(graph, x) && has_fewer_rows(graph, ids) => {
            Some((x, ids))
        }
        _ => None,
    };
    let whole =
        first_needs(graph, |op| selection(op).map_or_else(|| op.inputs(), |(_, ids)| vec![ids]));
    let mut copy = GraphCopy::new(graph);
    for (id, node) in graph.nodes() {
        let Some((x, ids)) = selection(&node.op) else {
            copy.node(id)?;
            continue;
        };
        let mut narrow =
            Narrow { copy: &mut copy, whole: &whole, at: id, ids, done: HashMap::new() };
        let selected = narrow.node(x)?;
        copy.ids.insert(id, selected);
    }
    Ok(copy.finish())
}

fn has_tokens(graph: &Graph, id: NodeId) -> bool {
    graph[id].shape.first() == Some(&Dim::TOKENS)
}

fn has_fewer_rows(graph: &Graph, id: NodeId) -> bool {
    matches!(graph[id].shape[..], [Dim::Symbolic(symbol, _)] if symbol != Symbol::Tokens)
}

/// For each node, the first effect or result from which `follow` leads to it.
fn first_needs(graph: &Graph, follow: impl Fn(&Op) -> Vec<NodeId>) -> Vec<NodeId> {
    let mut needs: Vec<NodeId> = vec![NEVER; graph.nodes().len()];
    for &result in &graph.results {
        needs[result.0] = result;
    }
    for (id, node) in graph.nodes().rev() {
        if node.op.is_effect() {
            needs[id.0] = id;
        }
        for input in follow(&node.op) {
            needs[input.0] = needs[input.0].min(needs[id.0]);
        }
    }
    needs
}

/// A new graph that is being made from an old one.
struct GraphCopy<'g> {
    old: &'g Graph,
    new: Graph,
    ids: HashMap<NodeId, NodeId>,
}

impl<'g> GraphCopy<'g> {
    fn new(old: &'g Graph) -> Self {
        Self { old, new: Graph::default(), ids: HashMap::new() }
    }

    fn node(&mut self, id: NodeId) -> Result<(), Error> {
        let mut op = self.old[id].op.clone();
        op.inputs_mut().into_iter().for_each(|input| *input = self.ids[input]);
        self.ids.insert(id, self.new.push(op)?);
        Ok(())
    }

    fn finish(mut self) -> Graph {
        self.new.results = self.old.results.iter().map(|id| self.ids[id]).collect();
        self.new
    }
}

/// Computes the rows `ids` of nodes, at the place of the selection `at`.
struct Narrow<'a, 'g> {
    copy: &'a mut GraphCopy<'g>,
    /// For each node, the first effect that needs all its rows.
    whole: &'a [NodeId],
    at: NodeId,
    ids: NodeId,
    done: HashMap<NodeId, NodeId>,
}

impl Narrow<'_, '_> {
    fn node(&mut self, id: NodeId) -> Result<NodeId, Error> {
        if let Some(&done) = self.done.get(&id) {
            return Ok(done);
        }
        let old = self.copy.old;
        let mut op = old[id].op.clone();
        if self.whole[id.0] < self.at || !self.can_narrow(id) {
            op = Op::Gather([self.copy.ids[&id], self.copy.ids[&self.ids]]);
        } else {
            for input in op.inputs_mut() {
                *input =
                    if has_tokens(old, *input) { self.node(*input)? } else { self.copy.ids[input] };
            }
            if let Op::Reshape(_, shape) | Op::Expand(_, shape) = &mut op {
                *shape = shape.with(0, old[self.ids].shape[0]);
            }
        }
        let narrowed = self.copy.new.push(op)?;
        self.done.insert(id, narrowed);
        Ok(narrowed)
    }

    /// Whether each row depends on that row of the inputs alone, and on no state that changes
    /// between the node and the selection.
    fn can_narrow(&self, id: NodeId) -> bool {
        let old = self.copy.old;
        let row_by_row = match old[id].op {
            Op::Gather([table, _]) => !has_tokens(old, table),
            Op::Iota(_) => false,
            Op::Reshape(x, _) => has_tokens(old, x),
            _ => old.state(id).is_none(),
        };
        let changes = |state: (&str, _)| {
            let mut later =
                (id.0..self.at.0).map(NodeId).filter(|&later| old[later].op.is_effect());
            later.any(|effect| old.state(effect) == Some(state))
        };
        row_by_row && !old[id].op.inputs().into_iter().filter_map(|x| old.state(x)).any(changes)
    }
}
