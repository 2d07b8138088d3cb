//! The threaded SIMD backend: what it declares, its memory, and the running of plans.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use sysinfo::{CpuRefreshKind, RefreshKind, System};
use whipcrack_core::backend::{
    Arithmetic, Backend, Capabilities, Device, Error, Executor, Filled, Kind,
};
use whipcrack_core::expr::BufferId;
use whipcrack_core::graph::{Counts, Dim, Element};
use whipcrack_core::plan::{Allocation, Home, Memory, Plan};

use crate::kernels::{Context, Kernel, Workspace, partial_bytes};
use crate::memory::{self, Region, View};
use crate::pool::{self, Pool};
use crate::simd::{LANES, Portable, Simd};
use crate::weights::Weights;

/// Runs plans on the processor's cores, with int8 dot products for quantized weights.
///
/// Its results do not depend on the number of threads. A run is over when
/// [`submit`](Executor::submit) returns.
pub struct Cpu {
    device: Device,
    capabilities: Capabilities,
    pools: Arc<ThreadPools>,
    load: Box<Loader>,
}

/// The pools that no run is using. Many loaded plans need no more threads than run at once.
struct ThreadPools {
    threads: usize,
    idle: Mutex<Vec<Pool<Workspace>>>,
}

impl ThreadPools {
    fn with_pool(&self, work: impl FnOnce(&mut Pool<Workspace>)) {
        let idle = || self.idle.lock().expect("nothing panics while it holds the list");
        let found = idle().pop();
        let mut pool = found.unwrap_or_else(|| Pool::new(self.threads));
        work(&mut pool);
        idle().push(pool);
    }
}

/// [`Runner::load`] for one instruction set.
type Loader =
    dyn Fn(&[Arc<Plan>], &Arc<ThreadPools>, &Filled) -> Result<Runner, Error> + Send + Sync;

impl Cpu {
    /// Uses the best instructions that the processor has, and by default a thread for each of the
    /// physical cores that the process may use.
    pub fn new(threads: Option<usize>) -> Self {
        #[cfg(target_arch = "x86_64")]
        if let Some(avx2) = crate::simd::Avx2::detect() {
            return Self::with(avx2, threads);
        }
        Self::portable(threads)
    }

    /// Uses the kernels that run on any processor.
    pub fn portable(threads: Option<usize>) -> Self {
        Self::with(Portable, threads)
    }

    fn with<S: Simd>(simd: S, threads: Option<usize>) -> Self {
        let threads = pool::thread_count(threads);
        let arithmetic = Arithmetic {
            for_quantized: Element::Q8,
            for_floats: Element::F32,
            quantizing_epilogues: true,
        };
        Self {
            device: Device {
                backend: "cpu",
                index: 0,
                name: processor_name().unwrap_or_else(|| std::env::consts::ARCH.into()),
                uuid: None,
                driver: String::new(),
                kind: Kind::Processor,
                memory: None,
                path: format!(
                    "{}, {threads} thread{}",
                    S::NAME,
                    if threads == 1 { "" } else { "s" }
                ),
            },
            capabilities: Capabilities {
                buffer_bytes: usize::MAX,
                step_buffers: usize::MAX,
                tile_rows: LANES,
                // A short row loop runs on the calling thread with no barrier, so repeating it on
                // every thread would save nothing.
                prologue_width: 0,
                schedules: 1,
                prompt: arithmetic,
                decode: arithmetic,
            },
            pools: Arc::new(ThreadPools { threads, idle: Mutex::default() }),
            load: Box::new(move |plans, pools, filled| Runner::load(simd, plans, pools, filled)),
        }
    }
}

fn processor_name() -> Option<String> {
    let system =
        System::new_with_specifics(RefreshKind::nothing().with_cpu(CpuRefreshKind::nothing()));
    Some(system.ok()?.cpus().first()?.brand().trim().to_owned()).filter(|name| !name.is_empty())
}

impl Backend for Cpu {
    fn device(&self) -> &Device {
        &self.device
    }

    fn capabilities(&self) -> &Capabilities {
        &self.capabilities
    }

    fn footprint(&self, plans: &[Arc<Plan>]) -> usize {
        let buffers = Memory::of(plans).0.into_values().map(|(bytes, home)| match home {
            Home::Packed(tensor, _) => Weights::size_of(tensor),
            _ => bytes,
        });
        buffers.sum::<usize>() + largest_partials(plans)
    }

    fn load(&self, plans: &[Arc<Plan>], filled: &Filled) -> Result<Box<dyn Executor>, Error> {
        Ok(Box::new((self.load)(plans, &self.pools, filled)?))
    }
}

fn largest_partials(plans: &[Arc<Plan>]) -> usize {
    plans.iter().map(|plan| partial_bytes(plan)).max().unwrap_or(0)
}

struct Runner {
    pools: Arc<ThreadPools>,
    regions: HashMap<Allocation, Arc<Region>>,
    plans: Vec<Compiled>,
    results: VecDeque<Vec<u32>>,
}

struct Compiled {
    capacity: Counts,
    /// Each with its rows.
    steps: Vec<(Dim, Box<dyn Kernel>)>,
    results: Vec<View>,
}

impl Runner {
    fn load(
        simd: impl Simd,
        plans: &[Arc<Plan>],
        pools: &Arc<ThreadPools>,
        filled: &Filled,
    ) -> Result<Self, Error> {
        // Everything is mapped before anything is filled, so that neighbours can share huge pages.
        let (mut regions, mut packed) = (HashMap::new(), Vec::new());
        for (allocation, (bytes, home)) in Memory::of(plans).0 {
            if let Home::Packed(tensor, _) = home {
                packed.push((
                    allocation,
                    home,
                    tensor,
                    memory::allocate(Weights::size_of(tensor))?,
                ));
                continue;
            }
            let region = Region::new(bytes.next_multiple_of(4))?;
            if let Home::Constant(tensor) = home {
                region.put(0, &tensor.to_f32());
            }
            regions.insert(allocation, region);
            filled(home);
        }
        let partials = &Region::new(largest_partials(plans))?;
        let fill = |(allocation, home, tensor, tiles)| {
            let weights = Arc::new(Weights::new(tensor, tiles));
            tensor.data.release();
            filled(home);
            (allocation, weights)
        };
        let packed: HashMap<Allocation, Arc<Weights>> = packed.into_iter().map(fill).collect();

        let compile = |plan: &Arc<Plan>| {
            plan.verify().map_err(|invalid| Error::Compile(invalid.to_string()))?;
            let (mut views, mut weights) = (HashMap::new(), HashMap::new());
            for (id, buffer) in (0..).map(BufferId).zip(&plan.buffers) {
                if let Some(region) = regions.get(&buffer.allocation()).cloned() {
                    let (element, rows, width) = (buffer.element, buffer.rows, buffer.width);
                    if let Home::Tiles(_, packing) = &buffer.home {
                        weights.insert(id, Arc::new(Weights::computed(packing, region.clone())));
                    }
                    views.insert(id, View { region, element, rows, width });
                } else {
                    weights.insert(id, packed[&buffer.allocation()].clone());
                }
            }
            let context = Context { simd, threads: pools.threads, plan, views, weights, partials };
            let steps = plan.steps.iter().map(|step| Ok((step.rows, context.compile(step)?)));
            Ok(Compiled {
                capacity: plan.capacity,
                steps: steps.collect::<Result<_, Error>>()?,
                results: plan.results.iter().map(|id| context.views[id].clone()).collect(),
            })
        };
        let plans = plans.iter().map(compile).collect::<Result<_, Error>>()?;
        // The threads start at load, like all else.
        pools.with_pool(|_| ());
        Ok(Self { pools: pools.clone(), regions, plans, results: VecDeque::new() })
    }

    /// Runs a plan's steps, calling `done` after each.
    fn run(&mut self, plan: usize, counts: Counts, mut done: impl FnMut()) {
        let Compiled { capacity, steps, .. } = &self.plans[plan];
        assert!(counts.fits(*capacity), "{counts:?} exceed the plan's {capacity:?}");
        self.pools.with_pool(|pool| {
            for (rows, kernel) in steps {
                if let rows @ 1.. = rows.len(counts) {
                    kernel.run(pool, counts, rows);
                }
                done();
            }
        });
    }
}

impl Executor for Runner {
    fn write(&mut self, state: &str, offset: usize, words: &[u32]) -> Result<(), Error> {
        if let Some(region) = self.regions.get(&Allocation::State(state.into())) {
            region.put(offset, words).expect("the words fit the state");
        }
        Ok(())
    }

    fn read(&mut self, state: &str, offset: usize, words: &mut [u32]) -> Result<(), Error> {
        let missing = || Error::UnknownState(state.into());
        let region = self.regions.get(&Allocation::State(state.into())).ok_or_else(missing)?;
        words.copy_from_slice(region.get(offset, words.len()).expect("the state fills the words"));
        Ok(())
    }

    fn submit(&mut self, plan: usize, counts: Counts) -> Result<(), Error> {
        self.run(plan, counts, || {});
        let views = self.plans[plan].results.iter();
        let rows = views.filter_map(|view| view.region.get(0, view.rows.len(counts) * view.width));
        self.results.push_back(Vec::from_iter(rows).concat());
        Ok(())
    }

    fn wait(&mut self) -> Result<Vec<u32>, Error> {
        Ok(self.results.pop_front().expect("a run was submitted"))
    }

    fn profile(&mut self, plan: usize, counts: Counts) -> Result<Vec<Duration>, Error> {
        let mut times = vec![Instant::now()];
        self.run(plan, counts, || times.push(Instant::now()));
        Ok(times.windows(2).map(|pair| pair[1] - pair[0]).collect())
    }
}
