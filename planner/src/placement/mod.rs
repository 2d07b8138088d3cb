//! Running a plan with some of its weights in host memory.
//!
//! Placement comes after all fusion, and changes only where a step finds its weights. Kernels and
//! the order of their sums stay as they are, and so does every bit of the result.
//!
//! | A step that | Gets its weights |
//! |---|---|
//! | Looks up rows | Over the bus, as it needs them |
//! | Chooses no more experts than their cache has slots | In the cache, after an [`Admit`] and a [`Fetch`] of the misses |
//! | Has many rows | In staging memory, which is filled beside the steps before it |
//! | Is any other | In staging memory, filled just before it with the experts that it chose, or with all |
//!
//! A decode step's matvecs may also leave a share of their weights to the host: see `share.rs`.

mod share;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use whipcrack_core::expr::{BufferId, Expr, Prim, Type, Var};
use whipcrack_core::graph::{Dim, Element};
use whipcrack_core::packing::Packing;
use whipcrack_core::plan::{
    Admit, Allocation, Buffer, Choice, Error, Fetch, Home, Kernel, Matmul, Plan, Routing, Step,
    TRAFFIC,
};
use whipcrack_core::tensor::Tensor;

pub use self::share::is_shareable;

/// A step of more rows leaves few experts unchosen, and lasts long enough to hide a copy.
const MOST_ROWS_ON_DEMAND: usize = 128;
/// A prefetch is cut into so many equal slices, which overlap the steps before it in proportion to
/// their arithmetic.
const PREFETCH_SLICES: usize = 8;
/// The rows and width of [`TRAFFIC`]: three counts of two words each.
const TRAFFIC_SHAPE: (usize, usize) = (3, 2);

/// Which weights are in host memory, by their tensors' names.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Placement {
    /// All of them.
    pub pinned: BTreeSet<String>,
    /// Those of which the device keeps a part.
    pub caches: Vec<ExpertCache>,
    /// Those of which the host may compute a share. They must be [shareable](is_shareable), and with a
    /// stack must come all others that its matmul reads.
    pub shared: BTreeSet<String>,
}

/// Room on the device for some of the experts of one router.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ExpertCache {
    /// The stacks that hold a matrix of each expert. They must be [cacheable](is_cacheable).
    pub stacks: Vec<String>,
    /// How many experts it holds.
    pub slots: usize,
}

/// Whether a matmul's weights are all of a router's experts, each in tiles of its own, and
/// a row needs only some.
pub fn is_cacheable(routing: &Routing, weights: &Buffer) -> bool {
    !routing.is_shard()
        && routing.slots < routing.experts
        && routing.stride.is_multiple_of(weights.packing().tile_rows)
}

impl Placement {
    /// A finished plan, with all its weights in host memory.
    pub fn streamed(plan: &Plan) -> Result<Arc<Plan>, Error> {
        let weights = plan.buffers.iter().filter_map(|buffer| buffer.home.packed());
        Self { pinned: weights.map(|(tensor, _)| tensor.name.clone()).collect(), ..Self::default() }
            .apply(plan)
    }

    /// A finished plan, with its weights so placed.
    pub fn apply(&self, plan: &Plan) -> Result<Arc<Plan>, Error> {
        let mut buffers = plan.buffers.clone();
        let mut pinned = BTreeMap::new();
        for (id, buffer) in buffers.iter_mut().enumerate() {
            if let Home::Packed(tensor, packing) = &buffer.home
                && self.pinned.contains(&tensor.name)
            {
                pinned.insert(tensor.name.clone(), BufferId(id));
                buffer.home = Home::Pinned(tensor.clone(), packing.clone());
            }
        }
        let mut placer = Placer {
            placement: self,
            plan: Plan { buffers, steps: Vec::new(), ..plan.clone() },
            pinned,
            declared: BTreeMap::new(),
            admitted: None,
            staged_steps: 0,
            last_staged: 0,
        };
        plan.steps.iter().cloned().for_each(|step| placer.place(step));
        placer.plan.verify().map_err(Error::BrokenPlacement)?;
        Ok(Arc::new(placer.plan))
    }
}

struct Placer<'a> {
    placement: &'a Placement,
    /// With the steps so far.
    plan: Plan,
    pinned: BTreeMap<String, BufferId>,
    /// The caches, their tables and the other state that placement adds.
    declared: BTreeMap<Allocation, BufferId>,
    /// The last choice that a cache was filled for.
    admitted: Option<(&'a ExpertCache, Choice)>,
    /// The steps so far that read staging memory. It is double-buffered, so they alternate.
    staged_steps: usize,
    /// The index of the last of them. From there on, the other set of staging buffers is free.
    last_staged: usize,
}

impl<'a> Placer<'a> {
    fn place(&mut self, mut step: Step) {
        let Kernel::Matmul(matmul) = &mut step.kernel else { return self.plan.steps.push(step) };
        let mut weights = matmul.weights();
        weights.retain(|&id| matches!(self.plan[id].home, Home::Pinned(..)));
        if weights.is_empty() {
            return self.plan.steps.push(step);
        }
        let all_cacheable = |routing: &&Routing| {
            matmul.weights().iter().all(|&id| is_cacheable(routing, &self.plan[id]))
        };
        let routing = matmul.routing.as_ref().filter(all_cacheable);
        let choice = routing.map(|it| Choice { expert: it.expert.clone(), slots: it.slots });
        let (rows, cache) = (step.rows.len(self.plan.capacity), self.cache_of(weights[0]));
        step.barrier = true;
        match (cache, choice) {
            (Some(cache), Some(choice)) if rows * choice.slots <= cache.slots => {
                self.through_cache(step, cache, choice);
            }
            (_, choice) => self.through_staging(step, weights, choice),
        }
    }

    fn through_cache(&mut self, mut step: Step, cache: &'a ExpertCache, choice: Choice) {
        let (source, mut fetches) = (matmul_of(&mut step).weights()[0], None);
        if self.admitted.replace((cache, choice.clone())) != Some((cache, choice.clone())) {
            fetches = Some(self.admit(&step, cache, &choice));
        }
        let place = place_of(self.table(source, cache), choice.expert.clone());
        let fetches = fetches.filter(|_| self.host_shares(&step, source));
        if let Some(fetches) = fetches {
            let is_cached = place.binary(Prim::Less, cache.slots);
            self.share_experts(&mut step, fetches, &is_cached);
        }
        let Matmul { routing: Some(routing), segments, .. } = matmul_of(&mut step) else {
            unreachable!("only a routed matmul has a choice")
        };
        routing.expert =
            if fetches.is_some() { place.binary(Prim::Min, cache.slots - 1) } else { place };
        (routing.experts, routing.all_experts) = (cache.slots, cache.slots);
        for operand in &mut segments[0].operands {
            operand.weights = self.cached(operand.weights, cache);
        }
        self.plan.steps.push(step);
    }

    /// Adds the steps that bring a choice into a cache, and returns the index of their first fetch.
    fn admit(&mut self, step: &Step, cache: &ExpertCache, choice: &Choice) -> usize {
        let (mut tables, mut fetches) = (Vec::new(), Vec::new());
        let own =
            if let Kernel::Matmul(matmul) = &step.kernel { matmul.weights() } else { Vec::new() };
        for stack in &cache.stacks {
            let source = self.pinned[stack];
            let table = self.table(source, cache);
            if !tables.contains(&table) {
                let is_shared = own.contains(&source) && self.host_shares(step, source);
                let admitted = if is_shared { self.admitted_misses() } else { Var::Col.into() };
                let admit = Admit { choice: choice.clone(), admitted, slots: cache.slots, table };
                self.plan.steps.push(auxiliary(step, Kernel::Admit(admit), tables.is_empty()));
                tables.push(table);
            }
            let (experts, target) = (self.plan[table].width, self.cached(source, cache));
            let is_hit =
                Expr::load(table, Type::U32, Admit::MISSES, Var::Col).binary(Prim::Less, 1_u32);
            let fetch = Fetch {
                choice: Some(choice.clone()),
                place: is_hit.select(experts, place_of(table, Var::Col.into())),
                ..self.fetch_all(source, experts, target)
            };
            fetches.push(auxiliary(step, Kernel::Fetch(fetch), fetches.is_empty()));
        }
        let first = self.plan.steps.len();
        self.plan.steps.extend(fetches);
        first
    }

    fn through_staging(&mut self, mut step: Step, weights: Vec<BufferId>, choice: Option<Choice>) {
        let is_long = step.rows.len(self.plan.capacity) > MOST_ROWS_ON_DEMAND;
        let mut fetches: BTreeMap<Allocation, Fetch> = BTreeMap::new();
        for source in weights {
            let number = 2 * fetches.len() + self.staged_steps % 2;
            let fetch = fetches
                .entry(self.plan[source].allocation())
                .or_insert_with(|| self.staging_fetch(source, number, choice.clone(), is_long));
            step.kernel.rename(&|id| if id == source { fetch.target } else { id });
        }
        let mut fetches = Vec::from_iter(fetches.into_values());
        self.share_rows(&mut step, &mut fetches);
        if !(is_long && self.prefetch(&step, &fetches)) {
            let kernels = fetches.into_iter().map(Kernel::Fetch).enumerate();
            self.plan.steps.extend(kernels.map(|(n, kernel)| auxiliary(&step, kernel, n == 0)));
        }
        (self.staged_steps, self.last_staged) = (self.staged_steps + 1, self.plan.steps.len());
        self.plan.steps.push(step);
    }

    fn staging_fetch(
        &mut self,
        source: BufferId,
        number: usize,
        choice: Option<Choice>,
        takes_all: bool,
    ) -> Fetch {
        let (tensor, packing) = self.weights(source);
        let blocks = if choice.is_some() { tensor.shape[0] } else { 1 };
        let home = Home::Staged(tensor.clone(), packing.clone(), number);
        let target = self.push(Buffer { home, ..self.plan[source] });
        let cache = self.cache_of(source).filter(|_| choice.is_some());
        let cache = cache.map(|cache| {
            (self.cached(source, cache), place_of(self.table(source, cache), Var::Col.into()))
        });
        Fetch {
            choice: choice.filter(|_| !takes_all),
            cache,
            ..self.fetch_all(source, blocks, target)
        }
    }

    /// Overlaps a step's fetches with the matmuls before it. Returns false if there are none.
    fn prefetch(&mut self, step: &Step, fetches: &[Fetch]) -> bool {
        let costs = self.plan.steps[self.last_staged..].iter().map(|step| cost(&self.plan, step));
        let costs = Vec::from_iter(costs);
        let (total, mut done): (usize, usize) = (costs.iter().sum(), 0);
        if total == 0 {
            return false;
        }
        for (mut earlier, cost) in
            self.plan.steps.split_off(self.last_staged).into_iter().zip(costs)
        {
            let [first, end] =
                [done, done + cost].map(|done| (PREFETCH_SLICES * done + total / 2) / total);
            done += cost;
            for fetch in fetches {
                let part = slice_vectors(fetch.part.len(), first..end);
                if !part.is_empty() {
                    let kernel = Kernel::Fetch(Fetch { part, is_prefetch: true, ..fetch.clone() });
                    let barrier = std::mem::take(&mut earlier.barrier);
                    self.plan.steps.push(auxiliary(step, kernel, barrier));
                }
            }
            self.plan.steps.push(earlier);
        }
        true
    }

    /// A fetch of every block to the same place.
    fn fetch_all(&mut self, source: BufferId, blocks: usize, target: BufferId) -> Fetch {
        let traffic = self.state(TRAFFIC.into(), TRAFFIC_SHAPE.0, TRAFFIC_SHAPE.1);
        let (choice, cache, place, is_prefetch) = (None, None, Var::Col.into(), false);
        let fetch = Fetch {
            source,
            blocks,
            part: 0..0,
            choice,
            cache,
            target,
            place,
            traffic,
            is_prefetch,
        };
        Fetch { part: 0..fetch.block_vectors(&self.plan.buffers), ..fetch }
    }

    fn cache_of(&self, weights: BufferId) -> Option<&'a ExpertCache> {
        let (tensor, _) = self.weights(weights);
        self.placement.caches.iter().find(|cache| cache.stacks.contains(&tensor.name))
    }

    /// The slots of one stack. They start out with its first experts.
    fn cached(&mut self, stack: BufferId, cache: &ExpertCache) -> BufferId {
        let (tensor, packing) = self.weights(stack);
        let rows = cache.slots * tensor.shape[1];
        let home = Home::Packed(tensor.shard(0..rows), packing.clone());
        self.declare(Buffer { rows: Dim::Fixed(rows), home, ..self.plan[stack] })
    }

    /// A cache's table of places. The stacks that the host has a share of are not admitted at every
    /// miss, and so have a table of their own.
    fn table(&mut self, stack: BufferId, cache: &ExpertCache) -> BufferId {
        let is_shared = |name: &String| self.placement.shared.contains(name);
        let own = is_shared(&self.weights(stack).0.name);
        let first = cache.stacks.iter().find(|name| is_shared(name) == own);
        let (stack, _) = self.weights(self.pinned[first.expect("the stack is the cache's")]);
        self.state(format!("places of {}", stack.name), Admit::ROWS, stack.shape[0])
    }

    fn weights(&self, id: BufferId) -> (&Tensor, &Packing) {
        self.plan[id].home.packed().expect("a matmul's weights are packed")
    }

    fn state(&mut self, name: String, rows: usize, width: usize) -> BufferId {
        let (rows, home) = (Dim::Fixed(rows), Home::State(name));
        self.declare(Buffer { rows, width, element: Element::U32, home })
    }

    fn declare(&mut self, buffer: Buffer) -> BufferId {
        let allocation = buffer.allocation();
        let id = self.declared.get(&allocation).copied().unwrap_or_else(|| self.push(buffer));
        *self.declared.entry(allocation).or_insert(id)
    }

    fn push(&mut self, buffer: Buffer) -> BufferId {
        self.plan.buffers.push(buffer);
        BufferId(self.plan.buffers.len() - 1)
    }
}

fn matmul_of(step: &mut Step) -> &mut Matmul {
    let Kernel::Matmul(matmul) = &mut step.kernel else { unreachable!("only matmuls are placed") };
    matmul
}

/// A step that serves another, and is skipped whenever that is.
fn auxiliary(step: &Step, kernel: Kernel, barrier: bool) -> Step {
    Step { rows: step.rows, role: step.role, kernel, barrier, schedule: 0 }
}

fn place_of(table: BufferId, expert: Expr) -> Expr {
    Expr::load(table, Type::U32, Admit::OFFSETS, &expert) + expert
}

/// The multiply-adds of a matmul's full batch. No other step counts.
fn cost(plan: &Plan, step: &Step) -> usize {
    let Kernel::Matmul(Matmul { input, segments, routing, .. }) = &step.kernel else { return 0 };
    let columns: usize = segments.iter().map(|s| s.width * s.operands.len()).sum();
    let apart = routing.as_ref().map_or(1, |routing| routing.inputs().min(routing.results()));
    step.rows.len(plan.capacity) * plan[*input].width / apart * columns
}

/// The vectors of some of the [`PREFETCH_SLICES`] of a block.
fn slice_vectors(vectors: usize, range: Range<usize>) -> Range<usize> {
    let start = |slice: usize| {
        (vectors * slice / PREFETCH_SLICES).next_multiple_of(Fetch::LINE_VECTORS).min(vectors)
    };
    start(range.start)..start(range.end)
}
