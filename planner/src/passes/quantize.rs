//! Where activations are quantized for matmuls: once, and as early or as late as saves a step.

use std::collections::HashMap;

use whipcrack_core::backend::Capabilities;
use whipcrack_core::expr::{BufferId, Node};
use whipcrack_core::graph::Element;
use whipcrack_core::plan::{
    Buffer, Home, Kernel, Matmul, Plan, Role, Routing, RowLoop, Step, Store,
};

use super::epilogue::{forward, only_store};
use crate::rewrite::{Fusion, Patch};

/// A prologue's loads of its row and its gain. They are free: the wait for the first weights hides them.
const LOADS_OF_A_NORM: usize = 2;
/// A prologue's further loads times the matmul's columns, beyond which a step of its own costs less.
const MAX_REPEATED_LOADS: usize = 40_000;

/// Lowering quantizes the input of every matmul. Matmuls of one input can share the first copy.
pub(super) fn once(plan: &mut Plan, _: &Capabilities) {
    let mut first: HashMap<(BufferId, Element), BufferId> = HashMap::new();
    let mut same: HashMap<BufferId, BufferId> = HashMap::new();
    for mut step in std::mem::take(&mut plan.steps) {
        if let Kernel::Matmul(matmul) = &mut step.kernel {
            matmul.input = same.get(&matmul.input).copied().unwrap_or(matmul.input);
        }
        if let Some((source, copy)) = quantization(plan, &step) {
            let kept = *first.entry((source, plan[copy].element)).or_insert(copy);
            if kept != copy {
                same.insert(copy, kept);
                continue;
            }
        }
        plan.steps.push(step);
    }
}

/// The source and target of a step that quantizes a temporary, which never changes once written.
fn quantization(plan: &Plan, step: &Step) -> Option<(BufferId, BufferId)> {
    let Kernel::Rows(RowLoop { stores, .. }) = &step.kernel else { return None };
    let Node::Load(source, _) = *stores[0].value.node() else { return None };
    let copy = stores[0].buffer;
    let temporaries = [source, copy].iter().all(|&id| matches!(plan[id].home, Home::Scratch(_)));
    (temporaries && matches!(plan[copy].element, Element::F16 | Element::Q8))
        .then_some((source, copy))
}

pub(super) fn after_norm(fusion: &Fusion, at: usize) -> Vec<Patch> {
    at_source(fusion, at).filter(|patch| is_norm(&patch.kernel)).into_iter().collect()
}

pub(super) fn after_activation(fusion: &Fusion, at: usize) -> Vec<Patch> {
    at_source(fusion, at).filter(|patch| !is_norm(&patch.kernel)).into_iter().collect()
}

fn is_norm(kernel: &Kernel) -> bool {
    matches!(kernel, Kernel::Rows(rows) if !rows.reductions.is_empty())
}

fn at_source(fusion: &Fusion, at: usize) -> Option<Patch> {
    let store = only_store(fusion, at).filter(|store| fusion.is_quantized_input(store.buffer))?;
    let Node::Load(source, _) = store.value.node() else { return None };
    forward(fusion, at, *source)
}

/// A router, the experts and a shared expert read one norm, in different types and steps. Each gets a
/// loop of its own, which [`prologue`] then takes in.
pub(super) fn for_each_matmul(plan: &mut Plan, capabilities: &Capabilities) {
    let mut at = 0;
    while at < plan.steps.len() {
        at += usize::from(!copy_for_last_matmul(plan, capabilities, at));
    }
}

/// If step `at` computes the inputs of several matmuls, adds a copy of it for the last of them.
fn copy_for_last_matmul(plan: &mut Plan, capabilities: &Capabilities, at: usize) -> bool {
    let step = plan.steps[at].clone();
    let Kernel::Rows(rows) = &step.kernel else { return false };
    let fed = |(index, later): (usize, &Step)| {
        let Kernel::Matmul(matmul) = &later.kernel else { return None };
        let store = rows.stores.iter().find(|store| store.buffer == matmul.input)?;
        let temporary = matches!(plan[matmul.input].home, Home::Scratch(_));
        (temporary && fits_prologue(plan, capabilities, later, rows)).then_some((index, store))
    };
    let matmuls = Vec::from_iter(plan.steps.iter().enumerate().skip(at).filter_map(fed));
    let [_, .., (last, store)] = matmuls[..] else { return false };

    let (shared, own) = (store.buffer, BufferId(plan.buffers.len()));
    plan.buffers.push(Buffer { home: Home::Scratch(own.0), ..plan[shared].clone() });
    let Kernel::Matmul(matmul) = &mut plan.steps[last].kernel else { unreachable!("it was found") };
    matmul.input = own;
    let loop_of = |stores: Vec<Store>| Step {
        kernel: Kernel::Rows(RowLoop { stores, ..rows.clone() }),
        ..step.clone()
    };
    if !plan.steps[at..].iter().any(|later| later.kernel.reads().contains(&shared)) {
        let others = rows.stores.iter().filter(|store| store.buffer != shared);
        plan.steps[at] = loop_of(others.cloned().collect());
    }
    plan.steps.insert(at + 1, loop_of(vec![Store { buffer: own, ..store.clone() }]));
    true
}

/// Whether a step is a matmul of a lone row, which could run the loop that computes its input.
fn fits_prologue(plan: &Plan, capabilities: &Capabilities, step: &Step, rows: &RowLoop) -> bool {
    let Kernel::Matmul(Matmul { input, prologue: None, routing, segments, .. }) = &step.kernel
    else {
        return false;
    };
    let columns: usize = segments.iter().map(|segment| segment.width).sum();
    let loads = Kernel::Rows(rows.clone()).loads().len().saturating_sub(LOADS_OF_A_NORM);
    let (input, room) = (&plan[*input], Element::Q8.size_of(capabilities.prologue_width));
    step.role == Role::Decode
        && step.rows.len(plan.capacity) == 1
        && routing.as_ref().is_none_or(Routing::allows_prologue)
        && matches!(input.element, Element::Q8 | Element::F32)
        && input.element.size_of(input.width) <= room
        && (rows.width, rows.span) == (input.width, input.width)
        && loads * columns <= MAX_REPEATED_LOADS
}

/// For a single row, every workgroup of a matmul redoing the norm and the quantization costs less
/// than a step of their own with its barrier.
pub(super) fn prologue(fusion: &Fusion, at: usize) -> Vec<Patch> {
    let fuse = || {
        let step = fusion.step(at);
        let Kernel::Matmul(matmul) = &step.kernel else { return None };
        let producer = fusion.producer(matmul.input)?;
        let Kernel::Rows(rows) = &fusion.step(producer).kernel else { return None };
        let first = rows.stores.iter().find(|store| store.buffer == matmul.input)?;
        let needed = |store: &&Store| *store != first || fusion.readers(matmul.input).len() > 1;
        let stores =
            [first].into_iter().chain(rows.stores.iter().filter(needed)).cloned().collect();
        let prologue = Some(RowLoop { stores, ..rows.clone() });
        let kernel = Kernel::Matmul(Matmul { prologue, ..matmul.clone() });
        fits_prologue(fusion.plan, fusion.capabilities, step, rows)
            .then_some(Patch { absorbed: vec![producer], kernel })
    };
    fuse().into_iter().collect()
}
