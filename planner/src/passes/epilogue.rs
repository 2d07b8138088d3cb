//! Moving an elementwise step into the epilogue of what it reads.
//!
//! There are two mechanisms. [`forward`] serves a step that reads one result at a time, wherever
//! the producer stores it. [`pair`] serves a step that reads two results of matmuls at a time, by
//! making one thread compute both. The rules say which steps they are applied to.

use whipcrack_core::expr::{BufferId, Expr, Node, Prim, Var};
use whipcrack_core::graph::Element;
use whipcrack_core::plan::{Home, Kernel, Matmul, Operand, Routing, Segment, Store};

use crate::rewrite::{Fusion, Patch};

pub(super) fn bias(fusion: &Fusion, at: usize) -> Vec<Patch> {
    addition(fusion, at, true)
}

pub(super) fn residual(fusion: &Fusion, at: usize) -> Vec<Patch> {
    addition(fusion, at, false)
}

pub(super) fn pair_matmuls(fusion: &Fusion, at: usize) -> Vec<Patch> {
    pair(fusion, at).filter(|patch| patch.absorbed.len() == 2).into_iter().collect()
}

pub(super) fn pair_columns(fusion: &Fusion, at: usize) -> Vec<Patch> {
    pair(fusion, at).filter(|patch| patch.absorbed.len() == 1).into_iter().collect()
}

pub(super) fn kv_store(fusion: &Fusion, at: usize) -> Vec<Patch> {
    only_store(fusion, at)
        .filter(|store| scatters(store))
        .map_or_else(Vec::new, |_| forward_private(fusion, at))
}

/// Fuses the elementwise steps that no other rule is for. Those of a disabled rule stay unfused.
pub(super) fn other(fusion: &Fusion, at: usize) -> Vec<Patch> {
    let unclaimed = |store: &&Store| {
        !scatters(store) && !is_addition(store) && !fusion.is_quantized_input(store.buffer)
    };
    only_store(fusion, at).filter(unclaimed).map_or_else(Vec::new, |_| forward_private(fusion, at))
}

/// The store of an elementwise step that has just one.
pub(super) fn only_store<'a>(fusion: &'a Fusion, at: usize) -> Option<&'a Store> {
    if let [store] = &fusion.elementwise(at)?.stores[..] { Some(store) } else { None }
}

fn scatters(store: &Store) -> bool {
    matches!(store.row.node(), Node::Load(..))
}

fn is_addition(store: &Store) -> bool {
    let is_load = |term: &Expr| matches!(term.node(), Node::Load(..));
    matches!(store.value.node(), Node::Apply(Prim::Add, terms) if terms.iter().all(is_load))
}

fn addition(fusion: &Fusion, at: usize, of_constant: bool) -> Vec<Patch> {
    let constant =
        fusion.reads(at).any(|buffer| matches!(fusion.plan[buffer].home, Home::Constant(_)));
    if constant != of_constant || !only_store(fusion, at).is_some_and(is_addition) {
        return Vec::new();
    }
    forward_private(fusion, at)
        .into_iter()
        .filter(|patch| matches!(patch.kernel, Kernel::Matmul(_)))
        .collect()
}

/// Forwards from each buffer that no other step reads, the latest first.
fn forward_private(fusion: &Fusion, at: usize) -> Vec<Patch> {
    let buffers =
        fusion.reads(at).rev().filter(|&buffer| fusion.private_producer(buffer).is_some());
    buffers.filter_map(|buffer| forward(fusion, at, buffer)).collect()
}

/// Wherever the producer of `buffer` stores an element, it does with it what step `at` would.
/// It keeps its own store only if another step reads that.
pub(super) fn forward(fusion: &Fusion, at: usize, buffer: BufferId) -> Option<Patch> {
    let (consumer, producer) = (fusion.elementwise(at)?, fusion.producer(buffer)?);
    let (step, source) = (fusion.step(at), &fusion.plan[buffer]);
    let aligned = fusion.loads_in_place(at, buffer);
    let same_size = (step.rows, consumer.width) == (source.rows, source.width);
    let exact = matches!(source.element, Element::Word(_));
    if !(aligned && same_size && exact && step.rows == fusion.step(producer).rows) {
        return None;
    }
    let continued = |first: &Store, then: &Store| {
        let store = then.map(|expr| {
            expr.rewrite(|node| match node.node() {
                Node::Var(Var::Row) => Some(first.row.clone()),
                Node::Var(Var::Col) => Some(first.col.clone()),
                Node::Load(read, _) if *read == buffer => Some(first.value.clone()),
                _ => None,
            })
        });
        Store { when: &first.when & &store.when, ..store }
    };
    let mut kernel = fusion.step(producer).kernel.clone();
    for stores in kernel.epilogues_mut() {
        let written = stores.iter().filter(|store| store.buffer == buffer);
        let added: Vec<Store> = written
            .flat_map(|first| consumer.stores.iter().map(|then| continued(first, then)))
            .collect();
        stores.retain(|store| store.buffer != buffer || fusion.readers(buffer).len() > 1);
        stores.extend(added);
    }
    Some(Patch { absorbed: vec![producer], kernel })
}

/// Step `at` reads two columns from matmuls of one input: they become the two operands of a
/// segment, whose epilogue is that step.
fn pair(fusion: &Fusion, at: usize) -> Option<Patch> {
    let consumer = fusion.elementwise(at)?;
    let loads = fusion.step(at).kernel.loads();
    let sources =
        loads.iter().filter_map(|(buffer, index)| Some((plain_matmul(fusion, *buffer)?, index)));
    let sources: Vec<(PlainMatmul, &[Expr; 2])> = sources.collect();
    let [(first, _), (second, _)] = &sources[..] else { return None };
    let by_column = |expr: &&Expr| !expr.is(Var::Row) && !matches!(expr.node(), Node::Load(..));
    let movable = |(source, [row, col]): &(PlainMatmul, &[Expr; 2])| {
        let same_rows = fusion.step(source.at).rows == fusion.step(at).rows;
        // A slot's columns stay where they are.
        let width = fusion.plan[source.store.buffer].width;
        let in_place = source.routing.is_none() || col.is(Var::Col) && consumer.width == width;
        same_rows && in_place && row.is(Var::Row) && Expr::schedule([col]).iter().all(by_column)
    };
    let alike = (first.input, first.routing) == (second.input, second.routing);
    if !alike || !sources.iter().all(movable) {
        return None;
    }
    let result = |node: &Expr| {
        let Node::Load(buffer, index) = node.node() else { return None };
        let n = sources
            .iter()
            .position(|(source, at)| source.store.buffer == *buffer && *at == index)?;
        let renamed = [(Var::Col, index[1].clone()), (Var::Acc(0), Var::Acc(n).into())];
        Some(sources[n].0.store.value.substitute(&renamed))
    };
    let operands = sources.iter().map(|(source, [_, col])| Operand {
        weights: source.operand.weights,
        row: source.operand.row.substitute(&[(Var::Col, col.clone())]),
    });
    let stores = consumer.stores.iter().map(|store| store.map(|expr| expr.rewrite(result)));
    let segment = Segment {
        width: consumer.width,
        other_columns: 0,
        operands: operands.collect(),
        stores: stores.collect(),
    };
    let mut absorbed = vec![first.at, second.at];
    absorbed.dedup();
    let (input, routing) = (first.input, first.routing.cloned());
    let kernel = Kernel::Matmul(Matmul::new(input, vec![segment], routing));
    Some(Patch { absorbed, kernel })
}

/// A matmul with one operand and one store.
struct PlainMatmul<'a> {
    at: usize,
    input: BufferId,
    routing: Option<&'a Routing>,
    operand: &'a Operand,
    store: &'a Store,
}

fn plain_matmul<'a>(fusion: &'a Fusion, buffer: BufferId) -> Option<PlainMatmul<'a>> {
    let at = fusion.private_producer(buffer)?;
    let Kernel::Matmul(Matmul { input, gathered_row: None, prologue: None, segments, routing }) =
        &fusion.step(at).kernel
    else {
        return None;
    };
    let [Segment { operands, stores, .. }] = &segments[..] else { return None };
    let ([operand], [store]) = (&operands[..], &stores[..]) else { return None };
    store.is_here().then_some(PlainMatmul {
        at,
        input: *input,
        routing: routing.as_ref(),
        operand,
        store,
    })
}
