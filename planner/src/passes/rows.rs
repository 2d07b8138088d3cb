//! Fusing chains of elementwise operations and row reductions into generated kernels.

use whipcrack_core::expr::{BufferId, Expr, Node, Var};
use whipcrack_core::plan::{Kernel, RowLoop, Store};

use crate::rewrite::{Draft, Patch};

/// Takes into step `at` a row loop whose one result nothing else reads. Steps that only round
/// activations are left to the passes for that.
pub(super) fn fuse(draft: &Draft, at: usize) -> Vec<Patch> {
    let consumer = &draft.step(at).kernel;
    if consumer.writes().into_iter().any(|buffer| draft.is_rounded(buffer)) {
        return Vec::new();
    }
    let absorb = |buffer: BufferId| {
        let producer = draft.private_producer(buffer)?;
        let Kernel::Rows(rows) = &draft.step(producer).kernel else { return None };
        let [store] = &rows.stores[..] else { return None };
        let kernel = match consumer {
            _ if consumer.operands().contains(&buffer) || draft.is_rounded(buffer) => None,
            _ if rows.reductions.is_empty() => inline(consumer, store),
            Kernel::Rows(_) if draft.step(producer).rows == draft.step(at).rows => {
                chain(consumer, rows, store)
            }
            _ => None,
        };
        Some(Patch { absorbed: vec![producer], kernel: kernel? })
    };
    draft.reads(at).filter_map(absorb).collect()
}

/// Computes an elementwise result where it is needed, instead of loading it.
fn inline(consumer: &Kernel, store: &Store) -> Option<Kernel> {
    store.is_here().then(|| {
        rewritten(consumer, |node| match node.node() {
            Node::Load(buffer, [row, col]) if *buffer == store.buffer => {
                Some(store.value.substitute(&[(Var::Row, row.clone()), (Var::Col, col.clone())]))
            }
            _ => None,
        })
    })
}

/// Runs the producer's reductions ahead of the consumer's, if the two loop over the same spans
/// and each column reads only what the producer stored for it or for its span.
fn chain(consumer: &Kernel, producer: &RowLoop, store: &Store) -> Option<Kernel> {
    let stored_at = [store.row.clone(), store.col.clone()];
    let aligned = consumer
        .loads()
        .iter()
        .all(|(buffer, index)| *buffer != store.buffer || *index == stored_at);
    let earlier = producer.reductions.len();
    let Kernel::Rows(mut rows) = rewritten(consumer, |node| match node.node() {
        Node::Var(Var::Acc(n)) => Some(Var::Acc(earlier + n).into()),
        Node::Load(buffer, _) if *buffer == store.buffer => Some(store.value.clone()),
        _ => None,
    }) else {
        return None;
    };
    let same_spans =
        rows.width == producer.width && (rows.reductions.is_empty() || rows.span == producer.span);
    rows.span = producer.span;
    rows.reductions.splice(..0, producer.reductions.iter().cloned());
    (aligned && same_spans).then_some(Kernel::Rows(rows))
}

fn rewritten(kernel: &Kernel, rule: impl Fn(&Expr) -> Option<Expr>) -> Kernel {
    let mut kernel = kernel.clone();
    kernel.exprs_mut().into_iter().for_each(|expr| *expr = expr.rewrite(&rule));
    kernel
}
