//! Where a run's time goes.

use std::sync::Arc;
use std::time::Duration;

use whipcrack_core::graph::Counts;
use whipcrack_core::plan::{Kernel, Plan, Role, Step};
use whipcrack_core::tensor::Tensor;

use super::Session;
use crate::blueprint::Work;
use crate::state::Prompt;
use crate::{Error, Sequence};

/// The device's time for one step of a plan.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct StepTime {
    /// What the step does, the same in every layer.
    pub label: String,
    /// How long it took.
    pub time: Duration,
    /// The bytes that it has to read and write.
    pub bytes: usize,
    /// Twice the multiplications in its matmuls and its attention.
    pub operations: usize,
}

/// One run of a plan, with the time of each step.
pub(crate) struct Timed {
    pub plan: Arc<Plan>,
    pub times: Vec<Duration>,
    pub counts: Counts,
    positions: Vec<usize>,
}

impl Session {
    /// Times each step of one run at the ends of some sequences, which stay as they are: a chunk of
    /// up to `tokens` for the first if the role is a prompt's, or else a token for each. Some
    /// backends time no steps. After a prompt's profile, a recurrent model goes on from its last
    /// checkpoint, as it does for any prefill.
    pub fn profile(
        &mut self,
        sequences: &[&Sequence],
        role: Role,
        tokens: usize,
    ) -> Result<Vec<StepTime>, Error> {
        let Timed { plan, times, counts, positions } = self.time_steps(sequences, role, tokens)?;
        let ran = plan.steps.iter().zip(times).filter(|(step, _)| step.rows.len(counts) > 0);
        let describe = |(step, time)| {
            let Work { bytes, operations } = Work::of(&plan, step, counts, &positions);
            StepTime { label: label(&plan, step), time, bytes, operations }
        };
        Ok(ran.map(describe).collect())
    }

    pub(crate) fn time_steps(
        &mut self,
        sequences: &[&Sequence],
        role: Role,
        tokens: usize,
    ) -> Result<Timed, Error> {
        let (count, most) = (sequences.len(), self.blueprint.sequences);
        if !(1..=most).contains(&count) {
            let fault = format!("a profile takes from 1 to {most} sequences, not {count}");
            return Err(Error::Invalid(fault));
        }
        let (sequences, each) = match role {
            Role::Prompt => (&sequences[..1], tokens.clamp(1, self.blueprint.prompt_rows())),
            Role::Decode => (sequences, 1),
        };
        let rows = sequences.len() * each;
        let index = self.blueprint.plan_for(role, rows);
        let plan = self.blueprint.plans[index].clone();
        let tokens = Vec::from_iter((0..rows).map(|row| (row % self.blueprint.vocabulary) as u32));
        let (mut positions, mut outputs) = (Vec::new(), Vec::new());
        for (n, &sequence) in sequences.iter().enumerate() {
            let is_repeated = sequences[..n].iter().any(|earlier| earlier.slot == sequence.slot);
            if is_repeated && self.blueprint.checkpoints() > 0 {
                return Err(Error::Invalid("a sequence can be in a batch only once".into()));
            }
            self.ready_to_decode(sequence)?;
            let start = self.sequences.get(sequence)?.next(each)?;
            positions.extend(start..start + each);
            outputs.push((sequence, start + each - 1));
        }
        if role == Role::Decode {
            self.start_decoding(&outputs, &tokens)?;
            // A backend that cannot time the step may not run it, so it must settle nothing.
            self.extend(&outputs, usize::MAX)?;
        } else {
            let run = positions[0]..positions[0] + each;
            self.write_prompt(sequences[0], &Prompt::default(), run, &tokens, &[each as u32 - 1])?;
            self.rewind(sequences[0], positions[0])?;
        }
        self.write_sampling(&outputs)?;
        let counts = self.with_sampled(Counts::greedy(rows, outputs.len()), &outputs);
        self.logit_rows = 0;
        Ok(Timed { plan, times: self.executor.profile(index, counts)?, counts, positions })
    }
}

fn label(plan: &Plan, step: &Step) -> String {
    let what = match &step.kernel {
        Kernel::Rows(rows) if rows.reductions.is_empty() => format!("elementwise {}", rows.width),
        Kernel::Rows(rows) => format!("reduction {}", rows.width),
        Kernel::Matmul(_) => {
            let weights = multiplied(plan, step).map(|tensor| {
                let module = tensor.name.rsplit('.').nth(1).unwrap_or(&tensor.name);
                format!(" {module}:{}", tensor.format.name)
            });
            format!("x{}", String::from_iter(weights))
        }
        Kernel::Gather(_) => "gather".into(),
        Kernel::Attention(attention) if attention.window.is_some() => "sliding attention".into(),
        Kernel::Attention(_) => "attention".into(),
        Kernel::DeltaRule(_) => "delta rule".into(),
        Kernel::ArgMax(_) => "argmax".into(),
        Kernel::Largest(_) => "largest".into(),
        Kernel::Cutoff(_) => "cutoff".into(),
        Kernel::TopK(_) => "top-k".into(),
        Kernel::Fetch(_) => "fetch".into(),
        Kernel::Admit(_) => "admit".into(),
    };
    format!("{} {what}", step.rows)
}

/// The weights that a step multiplies by, each once.
pub(super) fn multiplied<'p>(plan: &'p Plan, step: &Step) -> impl Iterator<Item = &'p Tensor> {
    let mut operands =
        if let Kernel::Matmul(_) = step.kernel { step.kernel.operands() } else { Vec::new() };
    operands.dedup();
    operands.into_iter().filter_map(|id| Some(plan[id].home.packed()?.0))
}
