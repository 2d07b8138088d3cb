//! When steps wait for each other, and which temporaries share memory.

use std::collections::BTreeMap;

use whipcrack_core::backend::Capabilities;
use whipcrack_core::expr::BufferId;
use whipcrack_core::plan::{Home, Plan};

use crate::mentions;
use crate::rewrite::Access;

/// Keeps a barrier only before a step that conflicts with one since the last barrier.
pub(super) fn barriers(plan: &mut Plan, _: &Capabilities) {
    let mut running = Access::default();
    for step in &mut plan.steps {
        let access = Access::of(&step.kernel);
        step.barrier = access.conflicts(&running);
        if step.barrier {
            running = Access::default();
        }
        running.reads.extend(access.reads);
        running.writes.extend(access.writes);
    }
}

/// Hands a temporary's memory on once a barrier has passed since its last use, so that sharing
/// adds no waiting.
pub(super) fn reuse(plan: &mut Plan, _: &Capabilities) {
    // Each temporary's first and last phase; a phase is the steps between two barriers.
    let mut lives: BTreeMap<BufferId, (usize, usize)> = BTreeMap::new();
    let mut phase = 0;
    for step in &plan.steps {
        phase += usize::from(step.barrier);
        for id in mentions(&step.kernel).into_iter().filter(|&id| plan[id].home.is_temporary()) {
            lives.entry(id).or_insert((phase, phase)).1 = phase;
        }
    }
    let mut lives = Vec::from_iter(lives);
    lives.sort_by_key(|&(_, (first, _))| first);

    // Each slot's size, and the last phase in which it is taken.
    let mut slots: Vec<(usize, usize)> = Vec::new();
    for (id, (first, last)) in lives {
        let bytes = plan[id].bytes(plan.capacity);
        let free = (0..slots.len()).filter(|&slot| slots[slot].1 < first);
        let slot = free.min_by_key(|&slot| slots[slot].0.abs_diff(bytes)).unwrap_or_else(|| {
            slots.push((0, 0));
            slots.len() - 1
        });
        slots[slot] = (slots[slot].0.max(bytes), last);
        if let Home::Scratch(own) | Home::Tiles(own, _) = &mut plan.buffers[id.0].home {
            *own = slot;
        }
    }
}
