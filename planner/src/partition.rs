//! Cutting a model's graph between layers, into a graph for each of several devices.
//!
//! A stage has the nodes from one cut to the next. What it needs of earlier ones it computes again if
//! that is cheap, as positions and rotations are, and otherwise finds in state that the host carries
//! over: as a rule, only the residual stream.

use std::collections::{BTreeSet, HashMap};

use whipcrack_core::graph::{Element, Error, Graph, NodeId, Op};

/// Names the layer that a constant or a state belongs to, if any.
pub type LayerOf = fn(&str) -> Option<usize>;

/// One device's part of a graph.
pub struct Stage {
    /// Its nodes. The last stage has the result.
    pub graph: Graph,
    /// The state that it leaves for other stages, in this run or a later one.
    pub writes: BTreeSet<String>,
}

/// What a graph's nodes need of each other, and of the layers.
pub struct Partition<'g> {
    graph: &'g Graph,
    /// For each node, the first and the last layer whose constants or state it is or reads.
    layers: Vec<Option<(usize, usize)>>,
    /// Whether it depends on no matmul and no effect.
    is_cheap: Vec<bool>,
    last_reader: Vec<usize>,
}

/// The layers before which all of some graphs can be cut. A layer that reads an earlier one's cache
/// must stay with it.
pub fn cut_points(partitions: &[Partition], layers: usize) -> Vec<usize> {
    (1..layers)
        .filter(|&layer| partitions.iter().all(|it| it.cut_before(layer).is_some()))
        .collect()
}

impl<'g> Partition<'g> {
    /// Analyzes a graph.
    pub fn new(graph: &'g Graph, layer_of: LayerOf) -> Self {
        let own = |id: NodeId| match &graph[id].op {
            Op::Constant(tensor) => layer_of(&tensor.name),
            _ => layer_of(graph.state(id)?.0),
        };
        let mut partition =
            Self { graph, layers: Vec::new(), is_cheap: Vec::new(), last_reader: Vec::new() };
        for (id, node) in graph.nodes() {
            let inputs = node.op.inputs();
            let touched = || inputs.iter().chain([&id]).filter_map(|&id| own(id));
            partition.layers.push(touched().min().zip(touched().max()));
            let is_costly =
                node.op.is_effect() || matches!(node.op, Op::Linear(_) | Op::IndexedLinear(_));
            partition
                .is_cheap
                .push(!is_costly && inputs.iter().all(|input| partition.is_cheap[input.0]));
            partition.last_reader.push(id.0);
            inputs.iter().for_each(|input| partition.last_reader[input.0] = id.0);
        }
        partition
    }

    /// The first node of a stage that begins with this layer: where the fewest values cross.
    fn cut_before(&self, layer: usize) -> Option<usize> {
        let is_earlier = |layers: &Option<(usize, usize)>| layers.is_some_and(|it| it.0 < layer);
        let is_later = |layers: &Option<(usize, usize)>| layers.is_some_and(|it| it.1 >= layer);
        let Some(last_earlier) = self.layers.iter().rposition(is_earlier) else { return Some(0) };
        let first_later = self.layers.iter().position(is_later)?;
        let crossing = |&cut: &usize| {
            let crosses = |&id: &usize| !self.is_cheap[id] && self.last_reader[id] >= cut;
            (0..cut)
                .filter(crosses)
                .map(|id| self.graph[NodeId(id)].shape.as_matrix().1)
                .sum::<usize>()
        };
        (last_earlier + 1..=first_later).rev().min_by_key(crossing)
    }

    /// The stages, of which all but the first begin with these [layers](cut_points), in order.
    pub fn stages(&self, first_layers: &[usize]) -> Result<Vec<Stage>, Error> {
        let cuts =
            first_layers.iter().map(|&layer| self.cut_before(layer).expect("it is a cut point"));
        let bounds = Vec::from_iter([0].into_iter().chain(cuts).chain([self.layers.len()]));
        let mut stages = Vec::new();
        for bounds in bounds.windows(2) {
            let mut builder =
                StageBuilder { partition: self, graph: Graph::default(), copies: HashMap::new() };
            let (end, mut writes) = (bounds[1], BTreeSet::new());
            for id in (bounds[0]..end).map(NodeId) {
                let copy = builder.copy(id)?;
                if let (Op::Assign(_) | Op::Scatter(_), Some((name, _))) =
                    (&self.graph[id].op, self.graph.state(id))
                {
                    writes.insert(name.into());
                }
                if !self.is_cheap[id.0] && self.last_reader[id.0] >= end {
                    let state = builder.graph.push(self.crossing(id))?;
                    builder.graph.push(Op::Assign([state, copy]))?;
                    writes.insert(crossing_name(id));
                }
            }
            let results = self.graph.results.iter().filter(|id| (bounds[0]..end).contains(&id.0));
            builder.graph.results = results.map(|id| builder.copies[id]).collect();
            stages.push(Stage { graph: builder.graph, writes });
        }
        Ok(stages)
    }

    fn crossing(&self, id: NodeId) -> Op {
        Op::State(crossing_name(id), Element::Word(self.graph[id].ty), self.graph[id].shape.clone())
    }
}

fn crossing_name(id: NodeId) -> String {
    format!("value {}", id.0)
}

struct StageBuilder<'s, 'g> {
    partition: &'s Partition<'g>,
    graph: Graph,
    copies: HashMap<NodeId, NodeId>,
}

impl StageBuilder<'_, '_> {
    fn copy(&mut self, id: NodeId) -> Result<NodeId, Error> {
        let mut op = self.partition.graph[id].op.clone();
        for input in op.inputs_mut() {
            *input = match self.copies.get(input) {
                Some(&copy) => copy,
                None if self.partition.is_cheap[input.0] => self.copy(*input)?,
                None => {
                    let state = self.graph.push(self.partition.crossing(*input))?;
                    *self.copies.entry(*input).or_insert(state)
                }
            };
        }
        let copy = self.graph.push(op)?;
        Ok(*self.copies.entry(id).or_insert(copy))
    }
}
