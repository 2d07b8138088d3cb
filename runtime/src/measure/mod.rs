//! What `whip bench` measures besides a session's speed. It is no part of the stable API.

mod bandwidth;
mod matrices;
mod stand_ins;
mod timing;

pub use crate::devices::check_switch;
pub use bandwidth::bandwidth;
pub use matrices::{Matrices, Rates};
pub use stand_ins::StandIn;
use whipcrack_core::graph::Counts;

use crate::blueprint::Work;
use crate::{Blueprint, Kind, Model, Role, devices};

/// The bytes that are taken of the device's memory now, by its driver's count.
pub fn memory_in_use(blueprint: &Blueprint) -> Option<usize> {
    // A software GPU counts the whole machine's.
    blueprint.backend.memory_in_use().filter(|_| blueprint.device().kind != Kind::Software)
}

/// The bytes that one greedy decode step moves for this many sequences, each at this position.
/// It panics if no plan holds so many.
pub fn decode_bytes(blueprint: &Blueprint, sequences: usize, position: usize) -> usize {
    let plan = &blueprint.plans[blueprint.plan_for(Role::Decode, sequences)];
    let (counts, positions) = (Counts::greedy(sequences, sequences), [position]);
    let positions = positions.repeat(sequences);
    plan.steps.iter().map(|step| Work::of(plan, step, counts, &positions).bytes).sum()
}

/// How many layers make the logits.
pub fn layers(model: &Model) -> usize {
    model.config.layers.len()
}

/// Whether the weights that a step reads depend on its tokens.
pub fn has_experts(model: &Model) -> bool {
    model.config.experts.is_some()
}

/// The [switches](devices::switches) that can change how these plans run.
pub fn switches(blueprint: &Blueprint) -> Vec<&'static str> {
    devices::switches_of(blueprint.device())
}
