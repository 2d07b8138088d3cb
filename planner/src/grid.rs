//! Row loops of more rows, or of more spans in a row, than a GPU launches along one axis.
//!
//! No model has one, but a tall tensor or a matmul of float matrices does. Such a loop numbers its
//! spans in order, and deals them out anew to rows of a size that every device takes.

use whipcrack_core::expr::{Expr, Prim, Var};
use whipcrack_core::graph::Dim;
use whipcrack_core::plan::{Kernel, MAX_WORKGROUPS, Plan, RowLoop};

/// The fewest columns that a workgroup takes of a loop without reductions.
const MIN_RUN: usize = 256;
/// The columns in a new row of a loop without reductions: few workgroups, and for any 32-bit count
/// of elements fewer than [`MAX_WORKGROUPS`] rows.
const FOLDED_COLUMNS: usize = 1 << 17;
/// The spans in a new row of a loop with reductions: a power of two below [`MAX_WORKGROUPS`].
const FOLDED_SPANS: usize = 1 << 15;

pub(crate) fn fold(plan: &mut Plan) {
    for step in &mut plan.steps {
        let (Dim::Fixed(rows), Kernel::Rows(RowLoop { width, span, reductions, stores })) =
            (step.rows, &mut step.kernel)
        else {
            continue;
        };
        let elementwise = reductions.is_empty();
        let (len, group) = if elementwise { (1, MIN_RUN) } else { (*span, *span) };
        let fits = rows.max(width.div_ceil(group)) <= MAX_WORKGROUPS;
        // Quantized activations go to the loop's own row and column.
        if fits || stores.iter().any(|store| plan.buffers[store.buffer.0].element.is_quantized()) {
            continue;
        }
        let (old, most) = (*width / len, if elementwise { FOLDED_COLUMNS } else { FOLDED_SPANS });
        let (spans, new) = (rows * old, most.min(u32::MAX as usize / len));
        let number = Var::Row * new + Var::Col / len;
        // The last row's spare spans repeat the last real one, and store nothing.
        let real = number.binary(Prim::Min, spans - 1);
        let place: [(Var, Expr); 2] =
            [(Var::Row, &real / old), (Var::Col, real % old * len + Var::Col % len)];
        for (_, term) in reductions {
            *term = term.substitute(&place);
        }
        for store in stores {
            *store = store.map(|expr| expr.substitute(&place));
            store.when = &store.when & number.binary(Prim::Less, spans);
        }
        (step.rows, *width) = (Dim::Fixed(spans.div_ceil(new)), new * len);
        if elementwise {
            *span = *width;
        }
    }
}
