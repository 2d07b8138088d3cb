//! The plain reference, which defines every op.
//!
//! It ignores a plan's steps and interprets its graph node by node, so it checks the planner as
//! well as the kernels. Weights are decoded, activations are never quantized, caches of any type
//! are kept as floats, and sums are taken in double precision.

mod array;
mod delta;
mod ops;

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use bytemuck::cast_slice;
use whipcrack_core::backend::{
    Arithmetic, Backend, Capabilities, Device, Error, Executor, Filled, Kind,
};
use whipcrack_core::graph::{Counts, Element, Graph, NodeId, Op};
use whipcrack_core::plan::Plan;

use array::Array;

/// The backend that all others are checked against.
pub struct Reference {
    device: Device,
    capabilities: Capabilities,
}

impl Reference {
    /// Opens it, which cannot fail.
    pub fn new() -> Self {
        let floats = Arithmetic {
            for_quantized: Element::F32,
            for_floats: Element::F32,
            quantizing_epilogues: false,
        };
        Self {
            device: Device {
                backend: "reference",
                index: 0,
                name: "graph interpreter".into(),
                uuid: None,
                driver: String::new(),
                kind: Kind::Processor,
                memory: None,
                path: "decoded weights, f64 sums".into(),
            },
            capabilities: Capabilities {
                buffer_bytes: usize::MAX,
                step_buffers: usize::MAX,
                tile_rows: 1,
                prologue_width: 0,
                schedules: 1,
                prompt: floats,
                decode: floats,
            },
        }
    }
}

impl Default for Reference {
    fn default() -> Self {
        Self::new()
    }
}

impl Backend for Reference {
    fn device(&self) -> &Device {
        &self.device
    }

    fn capabilities(&self) -> &Capabilities {
        &self.capabilities
    }

    fn load(&self, plans: &[Arc<Plan>], _: &Filled) -> Result<Box<dyn Executor>, Error> {
        let mut sizes: HashMap<&str, (Element, usize, usize)> = HashMap::new();
        for plan in plans {
            for (_, node) in plan.graph.nodes() {
                if let Op::State(name, element, shape) = &node.op {
                    let (.., len) = sizes.entry(name).or_insert((*element, shape.as_matrix().1, 0));
                    *len = shape.lens(plan.capacity).iter().product::<usize>().max(*len);
                }
            }
        }
        let zeros = |(name, (element, width, len)): (&str, _)| {
            (name.to_owned(), State { element, width, words: Arc::new(vec![0; len]) })
        };
        Ok(Box::new(Interpreter {
            graphs: plans.iter().map(|plan| plan.graph.clone()).collect(),
            states: sizes.into_iter().map(zeros).collect(),
            results: VecDeque::new(),
        }))
    }
}

/// A word for each element, shared with the arrays that stand for it until it is next written.
struct State {
    element: Element,
    /// Elements in a row.
    width: usize,
    words: Arc<Vec<u32>>,
}

impl State {
    /// Takes words as a device would hold them. Those of quantized state must be whole rows.
    fn write(&mut self, offset: usize, words: &[u32]) {
        let start = match self.element {
            Element::Blocks(_) => 4 * offset / self.element.size_of(self.width) * self.width,
            element => 32 * offset / element.bits(),
        };
        let elements = self.element.decode(self.width, words);
        Arc::make_mut(&mut self.words)[start..][..elements.len()]
            .copy_from_slice(cast_slice(&elements));
    }
}

struct Interpreter {
    graphs: Vec<Arc<Graph>>,
    states: HashMap<String, State>,
    results: VecDeque<Vec<u32>>,
}

impl Interpreter {
    /// The elements of the state that a node stands for.
    fn words(&mut self, graph: &Graph, state: NodeId) -> &mut Arc<Vec<u32>> {
        let (name, _) = graph.state(state).expect("only state is written");
        &mut self.states.get_mut(name).expect("it was loaded").words
    }

    fn change(&mut self, graph: &Graph, state: NodeId, at: usize, new: &[u32]) {
        Arc::make_mut(self.words(graph, state))[at..][..new.len()].copy_from_slice(new);
    }

    fn run(&mut self, graph: &Graph, counts: Counts) {
        let reads =
            graph.nodes().flat_map(|(id, node)| node.op.inputs().into_iter().map(move |x| (x, id)));
        let last_reader: HashMap<NodeId, NodeId> = reads.collect();
        let mut live: HashMap<NodeId, Array> = HashMap::new();
        for (id, node) in graph.nodes() {
            let lens = node.shape.lens(counts);
            let value = match (&node.op, graph.state(id)) {
                // Whoever reads a constant decodes as much of it as it needs.
                (Op::Constant(_), _) => continue,
                (Op::DeltaRule(rule), _) => {
                    let (words, changes) = delta::compute(rule, &|x| operand(graph, &live, x));
                    live.retain(|x, _| last_reader[x] > id);
                    for (state, at, new) in changes {
                        self.change(graph, state, at, &new);
                    }
                    // Unlike a scatter, it yields no new value of the state for later readers.
                    for state in [&rule.states].into_iter().chain(rule.recurrence.log()) {
                        if let Some(array) = live.get_mut(state) {
                            let words = self.words(graph, *state).clone();
                            *array = Array::shared(array.ty, array.lens.clone(), words);
                        }
                    }
                    Array::new(node.ty, lens, words)
                }
                (op, Some(_)) => {
                    let changes = ops::changes(op, &|x| operand(graph, &live, x));
                    // With its old value gone, the state can change in place.
                    live.retain(|x, _| last_reader[x] > id);
                    changes.into_iter().for_each(|(at, new)| self.change(graph, id, at, &new));
                    Array::shared(node.ty, lens, self.words(graph, id).clone())
                }
                _ => {
                    let words = ops::compute(graph, &node.op, &lens, &|x| operand(graph, &live, x));
                    Array::new(node.ty, lens, words)
                }
            };
            live.insert(id, value);
            live.retain(|x, _| last_reader.get(x).is_some_and(|&reader| reader > id));
        }
    }
}

fn operand(graph: &Graph, live: &HashMap<NodeId, Array>, id: NodeId) -> Array {
    match &graph[id].op {
        Op::Constant(tensor) => Array::decoded(tensor),
        _ => live[&id].clone(),
    }
}

impl Executor for Interpreter {
    fn write(&mut self, state: &str, offset: usize, words: &[u32]) -> Result<(), Error> {
        if let Some(state) = self.states.get_mut(state) {
            state.write(offset, words);
        }
        Ok(())
    }

    fn read(&mut self, state: &str, offset: usize, words: &mut [u32]) -> Result<(), Error> {
        let missing = || Error::UnknownState(state.into());
        words.copy_from_slice(
            &self.states.get(state).ok_or_else(missing)?.words[offset..][..words.len()],
        );
        Ok(())
    }

    fn submit(&mut self, plan: usize, counts: Counts) -> Result<(), Error> {
        let graph = self.graphs[plan].clone();
        self.run(&graph, counts);
        let mut result = Vec::new();
        for &id in &graph.results {
            let mut words = vec![0; graph[id].shape.lens(counts).iter().product()];
            self.read(graph.state(id).expect("a result is state").0, 0, &mut words)?;
            result.extend(words);
        }
        self.results.push_back(result);
        Ok(())
    }

    fn wait(&mut self) -> Result<Vec<u32>, Error> {
        Ok(self.results.pop_front().expect("a run was submitted"))
    }

    fn profile(&mut self, plan: usize, counts: Counts) -> Result<Vec<Duration>, Error> {
        self.run(&self.graphs[plan].clone(), counts);
        Ok(Vec::new())
    }
}
