//! What a backend may assume of a plan.

use std::collections::BTreeSet;

use super::{Buffer, Fan, Home, Kernel, Matmul, Plan, Role, Step, Store};
use crate::expr::{BufferId, Expr, Node, Var};
use crate::graph::Element;
use crate::packing::UNIT;

/// A step that breaks one of the rules of plans.
#[derive(Debug, thiserror::Error)]
#[error("step {step} is invalid: {rule}")]
pub struct Invalid {
    step: usize,
    rule: &'static str,
}

impl Plan {
    /// Checks every step, and that scratch memory is written before it is read.
    pub fn verify(&self) -> Result<(), Invalid> {
        let mut written: BTreeSet<BufferId> = BTreeSet::new();
        for (index, step) in self.steps.iter().enumerate() {
            let invalid = |rule: &'static str| Invalid { step: index, rule };
            step.verify(&self.buffers).map_err(invalid)?;
            let unwritten = |id: &BufferId| self[*id].home.is_temporary() && !written.contains(id);
            if step.kernel.reads().iter().any(unwritten) {
                return Err(invalid("it reads a buffer that nothing has written"));
            }
            written.extend(step.kernel.writes());
        }
        Ok(())
    }
}

impl Step {
    /// Checks the rules that concern one step, and names the one that is broken.
    pub fn verify(&self, buffers: &[Buffer]) -> Result<(), &'static str> {
        let require = |holds: bool, rule: &'static str| if holds { Ok(()) } else { Err(rule) };
        let (kernel, writes) = (&self.kernel, self.kernel.writes());
        let stores = || kernel.epilogues().into_iter().flatten();
        for (id, [row, col]) in kernel.loads() {
            let buffer = &buffers[id.0];
            let plain = !buffer.element.is_quantized() && buffer.home.packing().is_none();
            require(plain, "an expression loads from packed or quantized memory")?;
            if writes.contains(&id) {
                let own = row.is(Var::Row) && col.is(Var::Col);
                let elementwise =
                    matches!(kernel, Kernel::Rows(rows) if rows.reductions.is_empty());
                let alone = stores().count() == 1 && stores().all(|store| store.is_here());
                require(own && elementwise && alone, "it reads what another thread writes")?;
            }
        }
        require(
            kernel.operands().iter().all(|id| !writes.contains(id)),
            "it overwrites an operand",
        )?;
        for store in stores() {
            let buffer = &buffers[store.buffer.0];
            require(
                buffer.home.is_temporary() || matches!(buffer.home, Home::State(_)),
                "it writes a constant",
            )?;
            require(store.value.ty() == buffer.element.ty(), "it stores the wrong type")?;
        }
        let quantizes = |store: &&Store| buffers[store.buffer.0].element.is_quantized();
        let whole_units = |store: &Store| match (kernel, buffers[store.buffer.0].element) {
            (Kernel::Rows(rows), _) if !rows.span.is_multiple_of(UNIT) => false,
            (Kernel::Attention(a), _) if !a.head_size.is_multiple_of(UNIT) => false,
            (Kernel::Matmul(Matmul { routing: Some(routing), segments, .. }), _)
                if !routing.columns(&segments[0]).is_multiple_of(UNIT) =>
            {
                false
            }
            (Kernel::DeltaRule(d), Element::Q8) => d.recurrence.log().is_some() && store.is_here(),
            (Kernel::Rows(_), Element::Blocks(_)) => {
                store.col.is(Var::Col)
                    && store.when == true.into()
                    && depends_only_on_row(&store.row)
            }
            (Kernel::Rows(_) | Kernel::Matmul(_) | Kernel::Attention(_), Element::Q8) => {
                store.is_here()
            }
            _ => false,
        };
        for epilogue in kernel.epilogues() {
            let mut quantized = epilogue.iter().filter(quantizes);
            let first = quantized.next().is_none_or(whole_units);
            require(first && quantized.next().is_none(), "it quantizes parts of units")?;
        }
        if let Kernel::Matmul(_) = kernel {
            let is_pinned = |id: &BufferId| matches!(buffers[id.0].home, Home::Pinned(..));
            require(!kernel.operands().iter().any(is_pinned), "it multiplies over the bus")?;
        }
        if let Kernel::Matmul(Matmul { input, prologue: Some(rows), .. }) = kernel {
            let (first, others) = (&rows.stores[0], &rows.stores[1..]);
            let whole = first.buffer == *input && first.is_here() && rows.span == rows.width;
            require(whole, "its prologue does not compute its input")?;
            require(others.iter().find(quantizes).is_none(), "its prologue quantizes to memory")?;
        }
        if let Kernel::Matmul(Matmul { routing: Some(routing), prologue, segments, .. }) = kernel {
            require(segments.len() == 1, "it routes several segments")?;
            let sums = routing.fan == Fan::In;
            require(!sums || self.role == Role::Decode, "it sums the slots of a prompt")?;
            require(!sums || !routing.is_shard(), "it sums over a part of the experts")?;
            require(prologue.is_none() || routing.allows_prologue(), "it cannot have a prologue")?;
        }
        Ok(())
    }
}

/// Whether the row is the only variable in an expression.
fn depends_only_on_row(expr: &Expr) -> bool {
    let other = |node: &&Expr| matches!(node.node(), Node::Var(var) if *var != Var::Row);
    !Expr::schedule([expr]).iter().any(other)
}
