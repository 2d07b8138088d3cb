//! Where a step's time goes.

use std::time::Duration;

use whipcrack_core::graph::Counts;
use whipcrack_core::plan::{Buffer, Home, Kernel, Plan, Role, Step};
use whipcrack_core::tensor::Tensor;

use super::{Sequence, Session};
use crate::Error;

/// The device's time for one step of a plan, run on its own.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct StepTime {
    /// What the step does, the same in every layer.
    pub label: String,
    /// How long it took.
    pub time: Duration,
    /// The bytes of weights that it multiplies by.
    pub weight_bytes: usize,
    /// Twice the multiplications in its products.
    pub operations: usize,
}

impl Session {
    /// Times each step of one run of `rows` tokens at the end of a sequence, which stays as it is.
    /// A prompt is cut to one chunk, and decoding to one row. Some backends time no steps.
    pub fn profile(
        &mut self,
        sequence: &Sequence,
        role: Role,
        rows: usize,
    ) -> Result<Vec<StepTime>, Error> {
        let index = self.blueprint.plan_for(role, 1);
        let plan = self.blueprint.plans[index].clone();
        let rows = rows.clamp(1, plan.capacity.tokens);
        let start = self.sequences.claim(sequence)?.next(rows)?;
        let sampled = self.write_sampling(&[(sequence, start + rows - 1)])?;
        let counts = Counts { tokens: rows, outputs: 1, sampled };
        let tokens: Vec<u32> =
            (0..counts.tokens).map(|row| (row % self.blueprint.vocabulary) as u32).collect();
        self.write_prompt(sequence, start, &tokens, &[counts.tokens as u32 - 1])?;
        self.logit_rows = 0;
        let times = self.executor.profile(index, counts)?;
        Ok(plan
            .steps
            .iter()
            .zip(times)
            .filter(|(step, _)| step.rows.len(counts) > 0)
            .map(|(step, time)| describe(&plan, step, counts, time))
            .collect())
    }
}

fn describe(plan: &Plan, step: &Step, counts: Counts, time: Duration) -> StepTime {
    let (mut label, mut weight_bytes, mut operations) = (step.rows.to_string(), 0, 0);
    label += match &step.kernel {
        Kernel::Rows(rows) if rows.reductions.is_empty() => " elementwise",
        Kernel::Rows(_) => " reduction",
        Kernel::Product(_) => " x",
        Kernel::Gather(_) => " gather",
        Kernel::Attention(_) => " attention",
        Kernel::ArgMax(_) => " argmax",
        Kernel::Largest(_) => " largest",
    };
    for (buffer, tensor) in multiplied(plan, step) {
        let module = tensor.name.rsplit('.').nth(1).unwrap_or(&tensor.name);
        label += &format!(" {module}:{}", tensor.format.name);
        weight_bytes += buffer.bytes(counts);
        operations += 2 * step.rows.len(counts) * tensor.rows() * tensor.width();
    }
    StepTime { label, time, weight_bytes, operations }
}

/// The weights that a step multiplies by, each once.
pub(super) fn multiplied<'p>(
    plan: &'p Plan,
    step: &Step,
) -> impl Iterator<Item = (&'p Buffer, &'p Tensor)> {
    let mut operands =
        if let Kernel::Product(_) = step.kernel { step.kernel.operands() } else { Vec::new() };
    operands.dedup();
    operands.into_iter().filter_map(|id| match &plan[id].home {
        Home::Packed(tensor, _) => Some((&plan[id], tensor)),
        _ => None,
    })
}
