//! The driver for fusion rules.
//!
//! A rule looks at one step and proposes to replace it, and some earlier steps, with one kernel.
//! It need not think about order or limits: the driver takes the proposal only if the steps can
//! be brought together without crossing a dependency, and if the backend can run the result.

use std::collections::BTreeSet;

use whipcrack_core::backend::Capabilities;
use whipcrack_core::expr::{BufferId, Expr, Var};
use whipcrack_core::graph::Element;
use whipcrack_core::plan::{Buffer, Home, Kernel, Plan, RowLoop, Step};

/// The most distinct subexpressions in a fused step. A model's steps stay far below; an unrolled
/// loop of shifted reads would double with each turn.
const MAX_TERMS: usize = 512;

/// Proposals for fusing into the step at an index, best first.
pub(crate) type Rule = fn(&Fusion, usize) -> Vec<Patch>;

/// Replaces the step that the rule was asked about, and the `absorbed` ones, with `kernel`.
pub(crate) struct Patch {
    pub absorbed: Vec<usize>,
    pub kernel: Kernel,
}

/// The buffers that a step touches.
#[derive(Default)]
pub(crate) struct Access {
    pub reads: BTreeSet<BufferId>,
    pub writes: BTreeSet<BufferId>,
}

impl Access {
    pub fn of(kernel: &Kernel) -> Self {
        Self { reads: kernel.reads(), writes: kernel.writes() }
    }

    /// Whether the order of the two matters.
    pub fn conflicts(&self, other: &Self) -> bool {
        !(self.writes.is_disjoint(&other.reads)
            && self.writes.is_disjoint(&other.writes)
            && self.reads.is_disjoint(&other.writes))
    }
}

/// A plan whose steps are being fused, with an index of who touches what.
pub(crate) struct Fusion<'a> {
    /// The plan without its steps.
    pub plan: &'a Plan,
    pub capabilities: &'a Capabilities,
    /// A fused step leaves a hole, so that indices last.
    steps: Vec<Option<(Step, Access)>>,
    readers: Vec<BTreeSet<usize>>,
    writers: Vec<BTreeSet<usize>>,
}

/// Applies a rule wherever it fits.
pub(crate) fn apply(rule: Rule, plan: &mut Plan, capabilities: &Capabilities) {
    let steps = std::mem::take(&mut plan.steps);
    let index = vec![BTreeSet::new(); plan.buffers.len()];
    let holes = steps.iter().map(|_| None).collect();
    let mut fusion =
        Fusion { plan, capabilities, steps: holes, readers: index.clone(), writers: index };
    steps.into_iter().enumerate().for_each(|(at, step)| fusion.insert(at, step));
    for start in 0..fusion.steps.len() {
        let mut next = fusion.steps[start].is_some().then_some(start);
        while let Some(at) = next {
            next = rule(&fusion, at).into_iter().find_map(|patch| fusion.try_patch(at, patch));
        }
    }
    plan.steps = fusion.steps.into_iter().flatten().map(|(step, _)| step).collect();
}

impl Fusion<'_> {
    pub fn step(&self, at: usize) -> &Step {
        &self.entry(at).0
    }

    /// The steps before one, the nearest first.
    pub fn before(&self, at: usize) -> impl Iterator<Item = usize> {
        (0..at).rev().filter(|&at| self.steps[at].is_some())
    }

    /// The steps after one, the nearest first.
    pub fn after(&self, at: usize) -> impl Iterator<Item = usize> {
        (at + 1..self.steps.len()).filter(|&at| self.steps[at].is_some())
    }

    /// Whether the order of two steps matters.
    pub fn conflict(&self, a: usize, b: usize) -> bool {
        self.entry(a).1.conflicts(&self.entry(b).1)
    }

    pub fn reads(&self, at: usize) -> impl DoubleEndedIterator<Item = BufferId> {
        self.entry(at).1.reads.iter().copied()
    }

    pub fn readers(&self, buffer: BufferId) -> &BTreeSet<usize> {
        &self.readers[buffer.0]
    }

    /// The step as a row loop without reductions, if it is one.
    pub fn elementwise(&self, at: usize) -> Option<&RowLoop> {
        match &self.step(at).kernel {
            Kernel::Rows(rows) if rows.reductions.is_empty() => Some(rows),
            _ => None,
        }
    }

    /// The step as a row loop with reductions, if it is one.
    pub fn reducing(&self, at: usize) -> Option<&RowLoop> {
        match &self.step(at).kernel {
            Kernel::Rows(rows) if !rows.reductions.is_empty() => Some(rows),
            _ => None,
        }
    }

    /// Whether a step loads from a buffer only at its own row and column.
    pub fn loads_in_place(&self, at: usize, buffer: BufferId) -> bool {
        let here = |[row, col]: &[Expr; 2]| row.is(Var::Row) && col.is(Var::Col);
        self.step(at).kernel.loads().iter().all(|(read, index)| *read != buffer || here(index))
    }

    /// The one step that writes all of a temporary.
    pub fn producer(&self, buffer: BufferId) -> Option<usize> {
        let writers = &self.writers[buffer.0];
        let temporary = matches!(self.plan[buffer].home, Home::Scratch(_));
        writers.first().copied().filter(|_| temporary && writers.len() == 1)
    }

    /// The producer of a temporary that only one step reads.
    pub fn private_producer(&self, buffer: BufferId) -> Option<usize> {
        self.producer(buffer).filter(|_| self.readers(buffer).len() == 1)
    }

    /// Whether a buffer is a temporary that holds a matmul's activations, as int8 or f16.
    pub fn is_quantized_input(&self, buffer: BufferId) -> bool {
        matches!(
            self.plan[buffer],
            Buffer { home: Home::Scratch(_), element: Element::F16 | Element::Q8, .. }
        )
    }

    fn entry(&self, at: usize) -> &(Step, Access) {
        self.steps[at].as_ref().expect("the index holds no fused steps")
    }

    fn insert(&mut self, at: usize, step: Step) {
        let access = Access::of(&step.kernel);
        access.reads.iter().for_each(|buffer| _ = self.readers[buffer.0].insert(at));
        access.writes.iter().for_each(|buffer| _ = self.writers[buffer.0].insert(at));
        self.steps[at] = Some((step, access));
    }

    fn remove(&mut self, at: usize) {
        let (_, access) = self.steps[at].take().expect("a patch names each step once");
        access.reads.iter().for_each(|buffer| _ = self.readers[buffer.0].remove(&at));
        access.writes.iter().for_each(|buffer| _ = self.writers[buffer.0].remove(&at));
    }

    /// Applies the patch if it is allowed, and returns where the fused step is.
    fn try_patch(&mut self, at: usize, Patch { mut absorbed, kernel }: Patch) -> Option<usize> {
        let &Step { rows, role, .. } = self.step(at);
        let step = Step { rows, role, kernel, barrier: true, schedule: 0 };
        absorbed.push(at);
        let reachable =
            |&place: &usize| absorbed.iter().all(|&from| self.can_move(from, place, &absorbed));
        let place =
            absorbed.iter().rev().copied().find(reachable).filter(|_| self.can_run(&step))?;
        absorbed.into_iter().for_each(|at| self.remove(at));
        self.insert(place, step);
        Some(place)
    }

    fn can_move(&self, from: usize, to: usize, together: &[usize]) -> bool {
        let between = (from.min(to)..from.max(to)).filter(|at| !together.contains(at));
        let mut crossed = between.filter_map(|at| self.steps[at].as_ref());
        !crossed.any(|(_, access)| access.conflicts(&self.entry(from).1))
    }

    fn can_run(&self, step: &Step) -> bool {
        let Access { reads, writes } = Access::of(&step.kernel);
        let quantizes = writes.iter().any(|&buffer| self.plan[buffer].element == Element::Q8);
        let may_quantize = matches!(step.kernel, Kernel::Rows(_))
            || self.capabilities.arithmetic(step.role).quantizing_epilogues;
        let mut kernel = step.kernel.clone();
        let terms = Expr::schedule(kernel.exprs_mut().into_iter().map(|expr| &*expr)).len();
        terms <= MAX_TERMS
            && reads.union(&writes).count() <= self.capabilities.step_buffers
            && (may_quantize || !quantizes)
            && step.verify(&self.plan.buffers).is_ok()
    }
}
