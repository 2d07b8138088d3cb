//! What a backend may assume of a plan.

use std::collections::BTreeSet;

use super::{Buffer, Home, Kernel, Plan, Step};
use crate::expr::{BufferId, Var};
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
            let unwritten =
                |id: &BufferId| matches!(self[*id].home, Home::Scratch(_)) && !written.contains(id);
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
            let plain = buffer.element != Element::Q8 && !matches!(buffer.home, Home::Packed(..));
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
                matches!(buffer.home, Home::Scratch(_) | Home::State(_)),
                "it writes a constant",
            )?;
            require(store.value.ty() == buffer.element.ty(), "it stores the wrong type")?;
        }
        for epilogue in kernel.epilogues() {
            let mut quantized =
                epilogue.iter().filter(|s| buffers[s.buffer.0].element == Element::Q8);
            let whole_units = match kernel {
                Kernel::Rows(rows) => rows.span.is_multiple_of(UNIT),
                Kernel::Product(_) | Kernel::Attention(_) => true,
                Kernel::Gather(_) | Kernel::ArgMax(_) => false,
            };
            let first = quantized.next().is_none_or(|store| store.is_here() && whole_units);
            require(first && quantized.next().is_none(), "it quantizes parts of units")?;
        }
        Ok(())
    }
}
