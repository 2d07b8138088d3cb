//! The least memory traffic and arithmetic that a step needs.

use whipcrack_core::expr::BufferId;
use whipcrack_core::graph::Counts;
use whipcrack_core::plan::{Attention, Kernel, Plan, Role, Routing, Step};

#[derive(Debug, Default, PartialEq)]
pub(crate) struct Work {
    /// Read or written, each once.
    pub bytes: usize,
    /// Twice the multiplications in matmuls and in attention.
    pub operations: usize,
}

impl Work {
    /// For a batch whose tokens are at these positions.
    pub fn of(plan: &Plan, step: &Step, counts: Counts, positions: &[usize]) -> Self {
        let (rows, kernel) = (step.rows.len(counts), &step.kernel);
        // What a fetch moves depends on its cache, and is counted as it runs.
        if rows == 0 || matches!(kernel, Kernel::Fetch(_)) {
            return Self::default();
        }
        // Of a table or a cache, each of the step's rows touches one. Matmuls read whole matrices,
        // but only those that some row chose.
        let touched = |id: BufferId| {
            let (bytes, len) = (plan[id].bytes(counts), plan[id].rows.len(counts));
            match (kernel, plan[id].home.packing()) {
                (Kernel::Matmul(matmul), Some(_)) => {
                    let share = matmul.routing.as_ref().map_or(1.0, |it| chosen_share(it, rows));
                    (bytes as f64 * share).round() as usize
                }
                _ => bytes / len.max(1) * len.min(rows),
            }
        };
        let mut buffers = &kernel.reads() | &kernel.writes();
        let own = match kernel {
            Kernel::Matmul(matmul) => {
                let columns = matmul.segments.iter().map(|s| s.width * s.operands.len());
                let width = plan[matmul.segments[0].operands[0].weights].width;
                let mut operations = 2 * rows * width * columns.sum::<usize>();
                if let Some(routing) = &matmul.routing {
                    let summed = routing.slots / routing.results();
                    operations = operations * summed * routing.experts / routing.all_experts;
                }
                Self { bytes: 0, operations }
            }
            Kernel::Attention(attention) => {
                buffers.retain(|id| ![attention.keys, attention.values].contains(id));
                Self::attending(plan, attention, &positions[positions.len() - rows..])
            }
            Kernel::DeltaRule(rule) => {
                buffers.retain(|id| !kernel.updates().contains(id));
                // A scan reads and writes one slot, and steps one for each row at most.
                let slots = if rule.recurrence.log().is_some() { rows } else { 1 };
                let state = plan[rule.states].width;
                Self { bytes: 2 * slots * 4 * state, operations: 6 * rows * state }
            }
            _ => Self::default(),
        };
        Self { bytes: own.bytes + buffers.into_iter().map(touched).sum::<usize>(), ..own }
    }

    fn attending(plan: &Plan, attention: &Attention, positions: &[usize]) -> Self {
        let seen = |position: &usize| attention.window.unwrap_or(usize::MAX).min(position + 1);
        let pairs: usize = positions.iter().map(seen).sum();
        // The rows of a prompt share their cells.
        let cells = match plan.role {
            Role::Prompt => seen(&positions[0]) + positions.len() - 1,
            Role::Decode => pairs,
        };
        let cell = |id: BufferId| plan[id].element.size_of(plan[id].width);
        Self {
            bytes: cells * (cell(attention.keys) + cell(attention.values)),
            operations: 4 * pairs * plan[attention.queries].width,
        }
    }
}

/// The share of the experts that so many rows are expected to choose, if all are equally likely.
fn chosen_share(routing: &Routing, rows: usize) -> f64 {
    let missed = 1.0 - (routing.slots as f64 / routing.all_experts as f64).min(1.0);
    1.0 - missed.powi(rows as i32)
}
