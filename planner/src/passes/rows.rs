//! Fusing chains of elementwise operations and row reductions into generated kernels.

use whipcrack_core::expr::{BufferId, Expr, Node, Var};
use whipcrack_core::graph::Element;
use whipcrack_core::plan::{Kernel, RowLoop, Store};

use crate::rewrite::{Fusion, Patch};
use crate::space::is_within_span;

/// Takes into step `at` a row loop whose one result nothing else reads. Steps that only quantize
/// activations are left to the passes for that.
pub(super) fn fuse(fusion: &Fusion, at: usize) -> Vec<Patch> {
    let consumer = &fusion.step(at).kernel;
    if consumer.writes().into_iter().any(|buffer| fusion.is_quantized_input(buffer)) {
        return Vec::new();
    }
    let absorb = |buffer: BufferId| {
        let producer = fusion.private_producer(buffer)?;
        let Kernel::Rows(rows) = &fusion.step(producer).kernel else { return None };
        let [store] = &rows.stores[..] else { return None };
        let kernel = match consumer {
            _ if consumer.operands().contains(&buffer) || fusion.is_quantized_input(buffer) => None,
            _ if rows.reductions.is_empty() => inline(consumer, store),
            Kernel::Rows(_) if fusion.step(producer).rows == fusion.step(at).rows => {
                chain(consumer, rows, &rows.stores).map(Kernel::Rows)
            }
            _ => None,
        };
        Some(Patch { absorbed: vec![producer], kernel: kernel? })
    };
    fusion.reads(at).filter_map(absorb).collect()
}

/// Continues a row loop with step `at`, although other steps read its results too, if that step
/// reduces the row again or applies a reduction to it. A norm, the residual sum that it feeds and
/// the norm of that sum become one loop. So do finding a row's largest value and scaling by it.
pub(super) fn continued(fusion: &Fusion, at: usize) -> Vec<Patch> {
    let consumer = fusion.step(at);
    let absorb = |buffer: BufferId| {
        let producer =
            fusion.producer(buffer).filter(|&at| fusion.step(at).rows == consumer.rows)?;
        let Kernel::Rows(first) = &fusion.step(producer).kernel else { return None };
        let is_read = |store: &&Store| fusion.readers(store.buffer).contains(&at);
        let read = Vec::from_iter(first.stores.iter().filter(is_read).cloned());
        let is_exact_temporary = |&Store { buffer, .. }: &Store| {
            fusion.producer(buffer).is_some()
                && matches!(fusion.plan[buffer].element, Element::Word(_))
        };
        // A reduction's result is stored once for its span, and so not at the loop's own column.
        let reducer = if read.iter().all(Store::is_here) { at } else { producer };
        if fusion.reducing(reducer).is_none() || !read.iter().all(is_exact_temporary) {
            return None;
        }
        let mut rows = chain(&consumer.kernel, first, &read)?;
        let needed = |store: &&Store| !is_read(store) || fusion.readers(store.buffer).len() > 1;
        rows.stores.extend(first.stores.iter().filter(needed).cloned());
        Some(Patch { absorbed: vec![producer], kernel: without_repeats(rows) })
    };
    fusion.reads(at).filter_map(absorb).collect()
}

/// The loop with each reduction once. Several norms of one row share their sum of squares.
fn without_repeats(mut rows: RowLoop) -> Kernel {
    let mut numbers: Vec<(Var, Expr)> = Vec::new();
    for (old, (kind, term)) in std::mem::take(&mut rows.reductions).into_iter().enumerate() {
        let reduction = (kind, term.substitute(&numbers));
        let new = rows.reductions.iter().position(|known| *known == reduction);
        numbers.push((Var::Acc(old), Var::Acc(new.unwrap_or(rows.reductions.len())).into()));
        rows.reductions.extend(new.is_none().then_some(reduction));
    }
    for store in &mut rows.stores {
        *store = store.map(|expr| expr.substitute(&numbers));
    }
    Kernel::Rows(rows)
}

/// Computes an elementwise result where it is needed, instead of loading it.
fn inline(consumer: &Kernel, store: &Store) -> Option<Kernel> {
    store.is_here().then(|| {
        rewritten(consumer, |node| match node.node() {
            Node::Load(buffer, index) if *buffer == store.buffer => Some(value_at(store, index)),
            _ => None,
        })
    })
}

/// Runs the producer's reductions ahead of the consumer's, if the two loop over the same spans
/// and each column reads only what the producer's `stores` left within its span.
fn chain(consumer: &Kernel, producer: &RowLoop, stores: &[Store]) -> Option<RowLoop> {
    let store_to = |buffer: BufferId| stores.iter().find(|store| store.buffer == buffer);
    let is_target = |store: &Store, [row, col]: &[Expr; 2]| (row, col) == (&store.row, &store.col);
    let is_nearby = |store: &Store, [row, col]: &[Expr; 2]| {
        store.is_here() && row.is(Var::Row) && is_within_span(producer.span, col)
    };
    let aligned = consumer.loads().iter().all(|(buffer, index)| {
        store_to(*buffer).is_none_or(|store| is_target(store, index) || is_nearby(store, index))
    });
    let earlier = producer.reductions.len();
    let Kernel::Rows(mut rows) = rewritten(consumer, |node| match node.node() {
        Node::Var(Var::Acc(n)) => Some(Var::Acc(earlier + n).into()),
        Node::Load(buffer, index) => store_to(*buffer).map(|store| match is_target(store, index) {
            true => store.value.clone(),
            false => value_at(store, index),
        }),
        _ => None,
    }) else {
        return None;
    };
    if rows.reductions.is_empty() {
        rows.span = producer.span;
    }
    let same_spans = rows.width == producer.width && (earlier == 0 || rows.span == producer.span);
    rows.reductions.splice(..0, producer.reductions.iter().cloned());
    (aligned && same_spans).then_some(rows)
}

/// What a store that goes to its loop's own row and column leaves at an index.
fn value_at(store: &Store, [row, col]: &[Expr; 2]) -> Expr {
    store.value.substitute(&[(Var::Row, row.clone()), (Var::Col, col.clone())])
}

fn rewritten(kernel: &Kernel, rule: impl Fn(&Expr) -> Option<Expr>) -> Kernel {
    let mut kernel = kernel.clone();
    kernel.exprs_mut().into_iter().for_each(|expr| *expr = expr.rewrite(&rule));
    kernel
}
