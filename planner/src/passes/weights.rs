//! How weights are laid out, and how they are split.

use std::collections::HashMap;

use whipcrack_core::backend::Capabilities;
use whipcrack_core::expr::{BufferId, Expr, Prim, Var};
use whipcrack_core::graph::Dim;
use whipcrack_core::packing::Packing;
use whipcrack_core::plan::{Buffer, Home, Kernel, Matmul, Plan, Step};

/// Narrows a matmul whose readers take only its first columns, such as an output head with a reduced
/// vocabulary. This runs before any fusion, when a matmul is one matrix.
pub(super) fn dead_columns(plan: &mut Plan, _: &Capabilities) {
    // How many of each buffer's first columns are read.
    let mut read = vec![0; plan.buffers.len()];
    for Step { kernel, .. } in &plan.steps {
        kernel.operands().into_iter().for_each(|buffer| read[buffer.0] = usize::MAX);
        for (buffer, [_, col]) in kernel.loads() {
            read[buffer.0] = read[buffer.0].max(match kernel {
                Kernel::Rows(rows) if col == Expr::from(Var::Col) => rows.width,
                _ => usize::MAX,
            });
        }
    }
    for step in &mut plan.steps {
        let Kernel::Matmul(Matmul { routing: None, segments, .. }) = &mut step.kernel else {
            continue;
        };
        let segment = &mut segments[0];
        let result = segment.stores[0].buffer.0;
        if (1..segment.width).contains(&read[result]) {
            (segment.width, plan.buffers[result].width) = (read[result], read[result]);
        }
    }
}

/// A matmul reads neighbouring rows together, so its weights get the backend's tiles. A table
/// that is only looked up keeps each row in one piece.
pub(super) fn layout(plan: &mut Plan, capabilities: &Capabilities) {
    for step in plan.steps.iter().filter(|step| matches!(step.kernel, Kernel::Matmul(_))) {
        for operand in step.kernel.operands() {
            if let Home::Packed(_, packing) = &mut plan.buffers[operand.0].home {
                *packing = Packing::new(packing.format, packing.width, capabilities.tile_rows);
            }
        }
    }
}

/// Cuts weights that no buffer can hold into runs of rows or of experts, with a step for each. This
/// runs before any fusion, when a matmul has one operand. Caches need no cutting: each layer has its
/// own.
pub(super) fn shard(plan: &mut Plan, capabilities: &Capabilities) {
    let mut shards: HashMap<BufferId, Vec<Shard>> = HashMap::new();
    for id in (0..plan.buffers.len()).map(BufferId) {
        if plan[id].bytes(plan.capacity) > capabilities.buffer_bytes {
            shards.extend(cut(plan, id, capabilities.buffer_bytes).map(|cut| (id, cut)));
        }
    }
    for step in std::mem::take(&mut plan.steps) {
        match step.kernel.operands().iter().find_map(|operand| shards.get(operand)) {
            Some(shards) => {
                plan.steps.extend(shards.iter().filter_map(|shard| shard.of(step.clone())))
            }
            None => plan.steps.push(step),
        }
    }
}

struct Shard {
    buffer: BufferId,
    start: usize,
    rows: usize,
}

fn cut(plan: &mut Plan, id: BufferId, limit: usize) -> Option<Vec<Shard>> {
    let whole = plan[id].clone();
    let Home::Packed(tensor, packing) = &whole.home else { return None };
    // An expert stays in one piece.
    let stride = if let [_, rows, _] = tensor.shape[..] { rows } else { 1 };
    let fit = (limit / packing.tile_bytes).max(1) * packing.tile_rows;
    let most = (fit / stride).max(1) * stride;
    let shard = |start: usize| {
        let rows = most.min(tensor.rows() - start);
        let home = Home::Packed(tensor.shard(start..start + rows), packing.clone());
        plan.buffers.push(Buffer { rows: Dim::Fixed(rows), home, ..whole });
        Shard { buffer: BufferId(plan.buffers.len() - 1), start, rows }
    };
    Some((0..tensor.rows()).step_by(most).map(shard).collect())
}

impl Shard {
    /// The part of a step that this shard serves, if any.
    fn of(&self, mut step: Step) -> Option<Step> {
        match &mut step.kernel {
            Kernel::Matmul(Matmul { routing: Some(routing), segments, .. }) => {
                // An earlier expert wraps round to a large number.
                routing.expert = &routing.expert - self.start / routing.stride;
                routing.experts = self.rows / routing.stride;
                segments[0].operands[0].weights = self.buffer;
            }
            Kernel::Matmul(matmul) => {
                let segment = &mut matmul.segments[0];
                let own = segment.width.checked_sub(self.start + 1)?.min(self.rows - 1) + 1;
                (segment.width, segment.other_columns) = (own, segment.width - own);
                segment.operands[0].weights = self.buffer;
                segment.stores[0].col = Var::Col + self.start;
            }
            Kernel::Gather(gather) => {
                let index = &gather.index - self.start;
                gather.table = self.buffer;
                gather.index = index.binary(Prim::Min, self.rows - 1);
                gather.stores[0].when = index.binary(Prim::Less, self.rows);
            }
            _ => unreachable!("only matmuls and gathers read packed weights"),
        }
        Some(step)
    }
}
