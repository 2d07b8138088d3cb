//! Turns a graph into a plan for a backend, of which it knows only the capabilities.
//!
//! The first stage gives every node a step of its own, which is already a correct plan. The
//! [passes](PASSES) make it a fast one, and each can be switched off.
//!
//! This crate is internal to Whipcrack, and has no stable API.

#![forbid(unsafe_code)]

mod grid;
mod lower;
mod partition;
mod passes;
mod placement;
mod rewrite;
mod space;
mod target;

use std::collections::BTreeSet;
use std::sync::Arc;

pub use partition::{Partition, cut_points};
pub use passes::{PASSES, Pass};
pub use placement::{ExpertCache, Placement, is_cacheable, is_shareable};
use whipcrack_core::backend::Capabilities;
use whipcrack_core::expr::BufferId;
use whipcrack_core::graph::{Counts, Graph};
pub use whipcrack_core::plan::Error;
use whipcrack_core::plan::{Kernel, Plan, Role};

use passes::Stage;
use target::Target;

/// Makes plans for one backend.
pub struct Planner {
    capabilities: Capabilities,
    passes: Vec<&'static Pass>,
}

impl Planner {
    /// A planner that skips the passes named in `disabled`, and ignores other names.
    pub fn new(capabilities: Capabilities, disabled: &[String]) -> Self {
        let passes = PASSES.iter().filter(|pass| !disabled.iter().any(|name| pass.is_named(name)));
        Self { capabilities, passes: passes.collect() }
    }

    /// The plan that runs `graph` on batches up to `capacity`.
    pub fn plan(&self, graph: Graph, role: Role, capacity: Counts) -> Result<Arc<Plan>, Error> {
        let source = Arc::new(graph);
        let (mut graph, target) =
            ((*source).clone(), Target { capabilities: &self.capabilities, role });
        for pass in &self.passes {
            if let Stage::Graph(run) = pass.stage {
                graph =
                    run(&graph, target).map_err(|error| Error::BrokenGraph(pass.name, error))?;
            }
        }
        let (buffers, steps, results) = lower::lower(&graph, target);
        let mut plan =
            Plan { graph: source, role, capacity, buffers, steps, results, handovers: Vec::new() };
        for pass in &self.passes {
            match pass.stage {
                Stage::Graph(_) => continue,
                Stage::Plan(run) => run(&mut plan, &self.capabilities),
                Stage::Rule(rule) => rewrite::apply(rule, &mut plan, &self.capabilities),
            }
            plan.verify().map_err(|error| Error::BrokenPlan(pass.name, error))?;
        }
        grid::fold(&mut plan);
        drop_unused_buffers(&mut plan);
        let limit = self.capabilities.buffer_bytes;
        match plan.buffers.iter().find(|buffer| buffer.bytes(capacity) > limit) {
            Some(big) => {
                Err(Error::TooLarge { buffer: big.to_string(), bytes: big.bytes(capacity), limit })
            }
            None => Ok(Arc::new(plan)),
        }
    }
}

/// Every buffer that a kernel names, an input that its prologue stands in for included.
fn mentions(kernel: &Kernel) -> BTreeSet<BufferId> {
    let input = if let Kernel::Matmul(matmul) = kernel { Some(matmul.input) } else { None };
    kernel.reads().into_iter().chain(kernel.writes()).chain(input).collect()
}

fn drop_unused_buffers(plan: &mut Plan) {
    let mentioned = plan.steps.iter().flat_map(|step| mentions(&step.kernel));
    let used = Vec::from_iter(mentioned.chain(plan.results.clone()).collect::<BTreeSet<_>>());
    let renumber = |id: BufferId| BufferId(used.partition_point(|&other| other < id));
    plan.steps.iter_mut().for_each(|step| step.kernel.rename(&renumber));
    plan.results.iter_mut().for_each(|id| *id = renumber(*id));
    plan.buffers = used.iter().map(|&id| plan[id].clone()).collect();
}
