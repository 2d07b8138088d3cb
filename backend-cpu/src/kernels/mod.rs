//! The skeletons: each compiles its hooks at load, and cuts a run of its step into tasks.

mod attention;
mod delta;
mod experts;
mod matmul;
mod rows;
mod selection;
mod top_k;

use std::collections::HashMap;
use std::sync::Arc;

use whipcrack_core::backend::Error;
use whipcrack_core::expr::{BufferId, Expr, Var};
use whipcrack_core::graph::Counts;
use whipcrack_core::plan::{self, Plan, Step};

use crate::memory::{Region, Scratch};
use crate::pool::Pool;
use crate::program::Views;
use crate::simd::Simd;
use crate::weights::Weights;

pub use attention::partial_bytes;

/// A compiled step.
pub trait Kernel: Send {
    /// Runs it over `rows` rows, at least one.
    fn run(&self, pool: &mut Pool<Workspace>, counts: Counts, rows: usize);
}

/// What a thread works in.
#[derive(Default)]
pub struct Workspace {
    /// For the values of hooks.
    hooks: Scratch,
    /// For the skeleton's own.
    skeleton: Scratch,
    /// For the inputs of the rows that chose one expert.
    gathered: Scratch,
}

/// What the steps of a plan are compiled against.
pub struct Context<'a, S> {
    pub simd: S,
    pub threads: usize,
    pub plan: &'a Plan,
    pub views: Views,
    pub weights: HashMap<BufferId, Arc<Weights>>,
    /// At least [`partial_bytes`] long.
    pub partials: &'a Arc<Region>,
}

impl<S: Simd> Context<'_, S> {
    pub fn compile(&self, step: &Step) -> Result<Box<dyn Kernel>, Error> {
        let foreign = || Error::Compile("the step was planned for another backend".into());
        Ok(match &step.kernel {
            plan::Kernel::Rows(rows) => {
                match rows.stores.iter().find(|it| self.weights.contains_key(&it.buffer)) {
                    Some(store) => Box::new(matmul::ComputedWeights::new(self, rows, store.buffer)),
                    None => Box::new(rows::RowLoop::new(self, rows)),
                }
            }
            plan::Kernel::Gather(gather) => Box::new(rows::Gather::new(self, gather)),
            plan::Kernel::DeltaRule(rule) => Box::new(delta::DeltaRule::new(self, rule)),
            plan::Kernel::ArgMax(argmax) => Box::new(selection::ArgMax::new(self, argmax)),
            plan::Kernel::Largest(largest) => Box::new(selection::Largest::new(self, largest)),
            plan::Kernel::Cutoff(cutoff) => Box::new(selection::Cutoff::new(self, cutoff)),
            plan::Kernel::TopK(top) => Box::new(top_k::TopK::new(self, top)),
            plan::Kernel::Fetch(_) | plan::Kernel::Admit(_) => return Err(foreign()),
            plan::Kernel::Matmul(matmul) if !matmul::is_native(self.plan, matmul) => {
                return Err(foreign());
            }
            plan::Kernel::Matmul(matmul) => match &matmul.routing {
                Some(routing) => Box::new(experts::Experts::new(self, matmul, routing)),
                None => Box::new(matmul::Matmul::new(self, matmul)),
            },
            plan::Kernel::Attention(a) => Box::new(attention::Attention::new(self, a, step.role)),
        })
    }
}

/// The first few of a skeleton's results.
fn accumulators(count: usize) -> Vec<Expr> {
    (0..count).map(|n| Var::Acc(n).into()).collect()
}
