//! Moving the norm of a recurrent layer's heads into the kernel that makes them.

use whipcrack_core::expr::{Expr, Node, Type, Var};
use whipcrack_core::graph::Reduction;
use whipcrack_core::plan::{DeltaRule, Kernel};

use crate::rewrite::{Fusion, Patch};

/// A loop that sums the squares of each head of the rule's result, and does the rest element by
/// element, becomes the epilogue. Only the kernel for
/// [steps](whipcrack_core::graph::Recurrence::Steps) has a whole head in one workgroup.
pub(super) fn head_norm(fusion: &Fusion, at: usize) -> Vec<Patch> {
    let Kernel::Rows(rows) = &fusion.step(at).kernel else { return Vec::new() };
    let absorb = |buffer| {
        let producer = fusion.private_producer(buffer)?;
        let Kernel::DeltaRule(rule) = &fusion.step(producer).kernel else { return None };
        let ([store], Some(_)) = (&rule.stores[..], rule.recurrence.log()) else { return None };
        let own = Expr::load(buffer, Type::F32, Var::Row, Var::Col);
        let fits = store.is_here()
            && store.value.is(Var::Acc(0))
            && (rows.width, rows.span) == (rule.value_heads * rule.head_size, rule.head_size)
            && rows.reductions == [(Reduction::Sum, &own * &own)]
            && fusion.loads_in_place(at, buffer);
        let result = |node: &Expr| match node.node() {
            Node::Var(Var::Acc(0)) => Some(Var::Acc(1).into()),
            _ => (*node == own).then(|| Var::Acc(0).into()),
        };
        let stores = rows.stores.iter().map(|store| store.map(|expr| expr.rewrite(result)));
        let kernel = Kernel::DeltaRule(DeltaRule { stores: stores.collect(), ..rule.clone() });
        fits.then_some(Patch { absorbed: vec![producer], kernel })
    };
    fusion.reads(at).filter_map(absorb).collect()
}
