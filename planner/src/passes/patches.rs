//! A convolution as an implicit GEMM: its matmul gathers the patches as it loads them.

use whipcrack_core::expr::{Expr, Node, Var};
use whipcrack_core::graph::Element;
use whipcrack_core::packing::UNIT;
use whipcrack_core::plan::{Kernel, Matmul};

use super::epilogue::only_store;
use crate::rewrite::{Fusion, Patch};

/// Takes into a matmul the step that lays whole rows of f16 end to end as its input.
pub(super) fn gather(fusion: &Fusion, at: usize) -> Vec<Patch> {
    let fuse = || {
        let Kernel::Matmul(matmul @ Matmul { gathered_row: None, routing: None, .. }) =
            &fusion.step(at).kernel
        else {
            return None;
        };
        let producer = fusion.private_producer(matmul.input)?;
        let store = only_store(fusion, producer).filter(|store| store.is_here())?;
        let Node::Load(source, [row, col]) = store.value.node() else { return None };
        let width = fusion.plan[*source].width;
        let are_f16 =
            [*source, matmul.input].map(|id| fusion.plan[id].element) == [Element::F16; 2];
        let is_whole = *col == Var::Col % width && uses_col_only_in(row, &(Var::Col / width));
        let gathering =
            Matmul { input: *source, gathered_row: Some(row.clone()), ..matmul.clone() };
        (are_f16 && is_whole && width.is_multiple_of(UNIT))
            .then(|| Patch { absorbed: vec![producer], kernel: Kernel::Matmul(gathering) })
    };
    fuse().into_iter().collect()
}

/// Whether an expression sees the column only through `part`.
fn uses_col_only_in(expr: &Expr, part: &Expr) -> bool {
    let without = expr.rewrite(|node| (node == part).then(|| Var::Pick.into()));
    !Expr::schedule([&without]).iter().any(|node| node.is(Var::Col))
}
