//! From the form that ComfyUI's editor saves to that of its API.
//!
//! The editor keeps links apart from nodes, and values as lists without names. A link may pass through
//! nodes that are bypassed, and into and out of subgraphs, each use of which has nodes of its own.

use std::collections::HashMap;

use anyhow::{Result, ensure};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Map, Value, json};

use super::nodes::{self, Nodes};

/// The ids that stand for a subgraph's inputs and for its outputs.
const INPUTS: i64 = -10;
const OUTPUTS: i64 = -20;
const MUTED: u8 = 2;
const BYPASSED: u8 = 4;
/// The classes that only the editor has.
const VIRTUAL: [&str; 4] = ["Note", "MarkdownNote", "Reroute", "PrimitiveNode"];
const MAX_DEPTH: usize = 64;
/// Of nodes and of the steps along their links, in all uses of all subgraphs.
const MAX_WORK: usize = 20_000;
/// Of the values that nodes are given, as JSON.
const MAX_VALUE_BYTES: usize = 64 << 20;

#[derive(Deserialize)]
struct Graph {
    #[serde(default)]
    id: Value,
    nodes: Vec<Node>,
    #[serde(default)]
    links: Vec<Option<Link>>,
    /// Of a subgraph.
    #[serde(default)]
    inputs: Vec<Port>,
}

#[derive(Deserialize)]
struct Node {
    id: i64,
    #[serde(rename = "type")]
    class: String,
    #[serde(default)]
    mode: u8,
    #[serde(default)]
    inputs: Vec<Port>,
    #[serde(default)]
    outputs: Vec<Port>,
    #[serde(default)]
    widgets_values: Value,
    #[serde(default)]
    properties: Value,
}

#[derive(Deserialize)]
struct Port {
    #[serde(default)]
    name: String,
    #[serde(default, rename = "type")]
    kind: Value,
    link: Option<i64>,
}

/// An object in a subgraph, and outside one an array of the same.
#[derive(Deserialize)]
struct Link {
    id: i64,
    origin_id: i64,
    origin_slot: usize,
    target_id: i64,
    target_slot: i64,
    #[serde(default, rename = "type")]
    _kind: IgnoredAny,
}

/// One use of a graph.
#[derive(Clone, Copy)]
struct Scope<'a> {
    graph: &'a Graph,
    /// The node that stands for it, and where that is.
    outer: Option<(&'a Node, &'a Scope<'a>)>,
}

impl Scope<'_> {
    fn id(&self, node: &Node) -> String {
        self.outer.map_or_else(
            || node.id.to_string(),
            |(own, outer)| format!("{}:{}", outer.id(own), node.id),
        )
    }
}

struct Flattener<'a> {
    subgraphs: HashMap<&'a str, &'a Graph>,
    nodes: Nodes,
    work: usize,
    value_bytes: usize,
}

pub fn flatten(json: &Value) -> Result<Nodes> {
    let graph: Graph = serde_path_to_error::deserialize(json)?;
    let listed: Option<Vec<Graph>> =
        serde_path_to_error::deserialize(&json["definitions"]["subgraphs"])?;
    let all = || listed.iter().flatten().chain([&graph]);
    let size: usize = all().map(|it| it.nodes.len() + it.links.len() + it.inputs.len()).sum();
    ensure!(size <= MAX_WORK, "it has over {MAX_WORK} nodes and links");
    let subgraphs = listed.iter().flatten().filter_map(|it| Some((it.id.as_str()?, it))).collect();
    let mut flattener = Flattener { subgraphs, nodes: Nodes::new(), work: 0, value_bytes: 0 };
    flattener.add(Scope { graph: &graph, outer: None }, 0)?;
    Ok(flattener.nodes)
}

impl Flattener<'_> {
    fn step(&mut self, depth: usize) -> Result<()> {
        self.work += 1;
        ensure!(
            depth <= MAX_DEPTH,
            "its links or subgraphs form a loop, or go over {MAX_DEPTH} deep"
        );
        ensure!(self.work <= MAX_WORK, "it has over {MAX_WORK} nodes and links");
        Ok(())
    }

    fn add(&mut self, scope: Scope, depth: usize) -> Result<()> {
        for node in &scope.graph.nodes {
            self.step(depth)?;
            if matches!(node.mode, MUTED | BYPASSED) || VIRTUAL.contains(&&*node.class) {
                continue;
            }
            if let Some(&graph) = self.subgraphs.get(&*node.class) {
                self.add(Scope { graph, outer: Some((node, &scope)) }, depth + 1)?;
                continue;
            }
            let names = nodes::widgets(&node.class).unwrap_or_default().iter();
            let values = names.zip(node.widgets_values.as_array().into_iter().flatten());
            let mut inputs =
                Map::from_iter(values.map(|(&name, value)| (name.into(), value.clone())));
            for port in &node.inputs {
                inputs.extend(
                    self.source(scope, port.link, 0)?.map(|value| (port.name.clone(), value)),
                );
            }
            self.count(&inputs)?;
            self.nodes
                .insert(scope.id(node), nodes::Node { class_type: node.class.clone(), inputs });
        }
        Ok(())
    }

    fn count(&mut self, value: &impl serde::Serialize) -> Result<()> {
        self.value_bytes += serde_json::to_vec(value)?.len();
        ensure!(
            self.value_bytes <= MAX_VALUE_BYTES,
            "its values are over {} MiB",
            MAX_VALUE_BYTES >> 20
        );
        Ok(())
    }

    /// What arrives by a link, as the API writes it. With none, an input keeps its own value.
    fn source(&mut self, scope: Scope, link: Option<i64>, depth: usize) -> Result<Option<Value>> {
        self.step(depth)?;
        let Some(link) = scope.graph.links.iter().flatten().find(|it| Some(it.id) == link) else {
            return Ok(None);
        };
        let slot = link.origin_slot;
        if let (INPUTS, Some((node, outer))) = (link.origin_id, scope.outer) {
            let Some(Port { name, .. }) = scope.graph.inputs.get(slot) else { return Ok(None) };
            let link =
                node.inputs.iter().find(|port| port.name == *name).and_then(|port| port.link);
            let own = own_value(node, scope.graph, name);
            self.count(&own)?;
            return Ok(self.source(*outer, link, depth + 1)?.or(own.cloned()));
        }
        let Some(node) = scope.graph.nodes.iter().find(|node| node.id == link.origin_id) else {
            return Ok(None);
        };
        match (node.mode, &*node.class, self.subgraphs.get(&*node.class)) {
            (MUTED, ..) | (_, "PrimitiveNode", _) => Ok(None),
            (_, "Reroute", _) => {
                self.source(scope, node.inputs.first().and_then(|port| port.link), depth + 1)
            }
            // The input of the same type passes through, and best of all that in the same place.
            (BYPASSED, ..) => {
                let suits = |port: &&Port| {
                    node.outputs.get(slot).is_some_and(|output| output.kind == port.kind)
                };
                let port = node.inputs.get(slot).into_iter().chain(&node.inputs).find(suits);
                self.source(scope, port.and_then(|port| port.link), depth + 1)
            }
            (.., Some(&graph)) => {
                let is_result =
                    |it: &&Link| (it.target_id, it.target_slot) == (OUTPUTS, slot as i64);
                let result = graph.links.iter().flatten().find(is_result).map(|it| it.id);
                self.source(Scope { graph, outer: Some((node, &scope)) }, result, depth + 1)
            }
            _ => Ok(Some(json!([scope.id(node), slot]))),
        }
    }
}

/// The value that a use of a subgraph has for one of its inputs. It lists those of its own controls,
/// in the order of `proxyWidgets` or else of the inputs that can have one.
fn own_value<'a>(node: &'a Node, graph: &Graph, name: &str) -> Option<&'a Value> {
    const WITH_CONTROLS: [&str; 5] = ["INT", "FLOAT", "STRING", "BOOLEAN", "COMBO"];
    let place = match node.properties["proxyWidgets"].as_array() {
        Some(proxies) => proxies.iter().position(|proxy| proxy[0] == "-1" && proxy[1] == name),
        None => {
            let has_control = |port: &&Port| WITH_CONTROLS.iter().any(|kind| port.kind == *kind);
            graph.inputs.iter().filter(has_control).position(|port| port.name == name)
        }
    };
    node.widgets_values.get(place?).filter(|value| !value.is_null())
}
