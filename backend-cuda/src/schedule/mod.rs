//! Which skeleton runs a step, and with what sizes. Nothing here needs MLIR or a device.

mod attention;
mod delta;
mod matmul;
mod matvec;

use std::cell::RefCell;
use std::collections::BTreeSet;

use whipcrack_core::expr::BufferId;
use whipcrack_core::graph::{Element, NO_PICK};
use whipcrack_core::packing::{Packing, UNIT};
use whipcrack_core::plan::{
    Allocation, ArgMax, Kernel, Largest, Matmul, Plan, Role, RowLoop, Step, SumOrder, TopK,
};
use whipcrack_lowering::{
    BindingOffsets, CutoffPass, Grid, Lowering, RowLayout, Selection, THREADS, Workspace, by_pair,
    intern, vector_width,
};

use crate::arch::{Arch, MAX_THREADS, WARP};

/// The rows of an `mma.sync` instruction.
const MMA_M: usize = 16;
/// A warpgroup is four warps, which multiply 64 rows.
const WARPGROUP_WARPS: usize = 4;
const WARPGROUP_M: usize = 64;
/// Each row of a tile in shared memory is padded by this many bytes, to avoid bank conflicts.
const ROW_PADDING: usize = 16;
/// The columns that a lane of a tensor core's epilogue has side by side.
const EPILOGUE_RUN: usize = 8;
/// A block of `largest`, whose lanes work in teams of four.
const LARGEST_THREADS: usize = 512;
const LARGEST_TEAM: usize = 4;

/// A kernel, and how one step launches it.
#[derive(Clone)]
pub(crate) struct Launch {
    /// The number of the step. Most have one launch.
    pub step: usize,
    pub signature: Signature,
    /// The buffer in each of the signature's slots, and the bytes of it that are skipped.
    pub buffers: Vec<(BufferId, usize)>,
    pub grid: Grid,
}

/// All that a kernel is compiled from. Steps that differ only in their buffers have equal ones.
#[derive(Clone, PartialEq)]
pub(crate) struct Signature {
    pub capability: u32,
    /// The step's kernel, with the numbers of slots for buffers.
    pub kernel: Kernel,
    pub slots: Vec<Slot>,
    pub one_row: bool,
    pub schedule: Schedule,
}

/// What a kernel knows of a buffer.
#[derive(Clone, PartialEq)]
pub(crate) struct Slot {
    pub width: usize,
    pub element: Element,
    pub packing: Option<Packing>,
    /// Whether no earlier step of the plan writes it, so that it can be read before they end.
    pub settled: bool,
}

/// A skeleton and its sizes.
#[derive(Clone, PartialEq)]
pub(crate) struct Schedule {
    pub skeleton: &'static str,
    pub threads: usize,
    /// Whether it has wgmma, which only sm_90 itself runs.
    pub uses_warpgroups: bool,
    /// The second number of `__launch_bounds__`, which bounds a block's registers.
    pub min_resident_blocks: Option<usize>,
    pub shared_bytes: usize,
    /// The columns that one call of an epilogue's hook covers.
    pub epilogue_run: usize,
    /// The other constants that the skeleton declares.
    pub constants: Vec<(&'static str, usize)>,
    /// For a matmul, the blocks along the grid's first axis that each segment takes. Grouping its
    /// pairs takes none.
    pub segments: Vec<usize>,
    /// For a row loop, or a matvec's prologue.
    pub row_loop: Option<RowLayout>,
    pub workspace: Workspace,
}

impl Schedule {
    fn new(skeleton: &'static str, threads: usize) -> Self {
        Self {
            skeleton,
            threads,
            uses_warpgroups: false,
            min_resident_blocks: None,
            shared_bytes: 0,
            epilogue_run: 1,
            constants: Vec::new(),
            segments: Vec::new(),
            row_loop: None,
            workspace: Workspace::default(),
        }
    }
}

/// The launches of a plan's steps, in order.
pub(crate) fn launches(plan: &Plan, arch: Arch) -> Vec<Launch> {
    let (mut written, mut launches) = (BTreeSet::new(), Vec::new());
    for (number, step) in plan.steps.iter().enumerate() {
        let step = &by_pair(step);
        let lowering = Lowering { plan, step, device: arch.device() };
        let job = Job { plan, step, arch, lowering, written: &written };
        launches.extend(job.kernels().into_iter().map(|kernel| job.launch(number, kernel)));
        written.extend(step.kernel.writes().into_iter().map(|id| plan[id].allocation()));
    }
    launches
}

/// See [`Backend::matvec_order`](whipcrack_core::backend::Backend::matvec_order).
pub(crate) fn matvec_order(plan: &Plan, step: &Step, arch: Arch) -> Option<SumOrder> {
    let (step, written) = (&by_pair(step), &BTreeSet::new());
    let Kernel::Matmul(matmul) = &step.kernel else { return None };
    let lowering = Lowering { plan, step, device: arch.device() };
    Some(Job { plan, step, arch, lowering, written }.matvec_geometry(matmul).order)
}

/// The distinct signatures among some launches, and the place of each launch's among them.
pub(crate) fn distinct<'a>(
    launches: impl IntoIterator<Item = &'a Launch>,
) -> (Vec<&'a Signature>, Vec<usize>) {
    let mut signatures: Vec<&Signature> = Vec::new();
    let places = launches.into_iter().map(|launch| intern(&mut signatures, &launch.signature));
    let places = places.collect();
    (signatures, places)
}

/// The run that suits all of a matmul's segments.
fn epilogue_run(matmul: &Matmul) -> usize {
    vector_width(EPILOGUE_RUN, matmul.segments.iter().map(|segment| segment.width))
}

/// The shared memory that a row loop's reductions take: a float from each warp.
fn reduction_bytes(rows: &RowLoop) -> usize {
    rows.reductions.len() * MAX_THREADS / WARP * size_of::<f32>()
}

fn cutoff(CutoffPass { constants, grid, workspace }: CutoffPass) -> (Schedule, Grid) {
    let (schedule, grid) = plain("cutoff", (constants, grid), CutoffPass::SHARED_BYTES);
    (Schedule { workspace, ..schedule }, grid)
}

fn top_k(top: &TopK) -> (Schedule, Grid) {
    let constants = vec![("WIDTH", top.width), ("COUNT", top.count)];
    (Schedule { constants, ..Schedule::new("top_k", WARP) }, Grid::by_rows(1, 1))
}

/// A skeleton whose geometry is all the lowering's.
fn plain<const N: usize>(
    skeleton: &'static str,
    (constants, grid): ([(&'static str, usize); N], Grid),
    shared_bytes: usize,
) -> (Schedule, Grid) {
    let constants = constants.to_vec();
    (Schedule { constants, shared_bytes, ..Schedule::new(skeleton, THREADS) }, grid)
}

/// A step that is being scheduled.
struct Job<'p> {
    plan: &'p Plan,
    step: &'p Step,
    arch: Arch,
    lowering: Lowering<'p>,
    /// What the steps before this one write.
    written: &'p BTreeSet<Allocation>,
}

impl Job<'_> {
    /// The kernels that run the step, in order.
    fn kernels(&self) -> Vec<(Schedule, Grid)> {
        let only = match &self.step.kernel {
            Kernel::Rows(rows) => self.rows(rows),
            Kernel::Matmul(matmul) => match self.step.role {
                Role::Prompt => return self.matmul(matmul),
                Role::Decode => self.matvec(matmul),
            },
            Kernel::Gather(gather) => self.gather(self.plan[gather.table].width),
            Kernel::Attention(attention) => self.attention(attention),
            Kernel::DeltaRule(rule) => return self.delta_rule(rule),
            Kernel::ArgMax(argmax) => self.argmax(argmax),
            Kernel::Largest(largest) => self.largest(largest),
            Kernel::Cutoff(it) => return CutoffPass::all(it).map(cutoff).collect(),
            Kernel::TopK(top) => top_k(top),
            Kernel::Fetch(fetch) => {
                // Two pointers and a flag for each block, and three counts.
                let shared_bytes =
                    fetch.blocks * (2 * size_of::<u64>() + size_of::<u32>()) + 3 * size_of::<u32>();
                plain("fetch_blocks", self.lowering.fetch(fetch), shared_bytes)
            }
            Kernel::Admit(admit) => {
                // A key and a place for each expert, and a count.
                let words = 2 * self.plan[admit.table].width + 1;
                plain("admit", self.lowering.admit(admit), words * size_of::<u32>())
            }
        };
        vec![only]
    }

    fn launch(&self, step: usize, (schedule, grid): (Schedule, Grid)) -> Launch {
        let (Step { mut kernel, .. }, offsets) = BindingOffsets::extract(self.plan, self.step);
        let buffers = RefCell::new(Vec::new());
        kernel.rename(&|id| BufferId(intern(&mut buffers.borrow_mut(), id)));
        let buffers: Vec<BufferId> = buffers.into_inner();
        let signature = Signature {
            capability: self.arch.capability,
            kernel,
            slots: buffers.iter().map(|&id| self.slot(id)).collect(),
            one_row: self.lowering.capacity() == 1,
            schedule,
        };
        let buffers = buffers.into_iter().map(|id| (id, offsets.of(id))).collect();
        Launch { step, signature, buffers, grid }
    }

    fn slot(&self, id: BufferId) -> Slot {
        let buffer = &self.plan[id];
        Slot {
            width: buffer.width,
            element: buffer.element,
            packing: buffer.home.packing().cloned(),
            settled: self.is_settled(id),
        }
    }

    fn is_settled(&self, id: BufferId) -> bool {
        let buffer = &self.plan[id];
        !buffer.home.is_temporary() && !self.written.contains(&buffer.allocation())
    }

    fn rows(&self, rows: &RowLoop) -> (Schedule, Grid) {
        let layout = self.lowering.row_loop(rows);
        let schedule = Schedule {
            shared_bytes: reduction_bytes(rows),
            row_loop: Some(layout),
            ..Schedule::new("rows", layout.threads)
        };
        (schedule, layout.grid)
    }

    fn gather(&self, width: usize) -> (Schedule, Grid) {
        // Blocks of one warp would take longer to start than to run.
        let rows = self.lowering.capacity().min(8);
        let schedule = Schedule {
            epilogue_run: vector_width(EPILOGUE_RUN, [width]),
            constants: vec![("UNITS", width / UNIT)],
            ..Schedule::new("gather", rows * WARP)
        };
        (schedule, Grid::by_rows((width / UNIT).div_ceil(WARP), rows))
    }

    fn largest(&self, largest: &Largest) -> (Schedule, Grid) {
        let selection = Selection::largest(largest, LARGEST_THREADS);
        let per_thread = selection.scanned_per_thread.max(selection.merged_per_thread);
        // Each team's maximum, a header of four words, and all the values of `count` teams.
        let words =
            selection.threads / LARGEST_TEAM + 4 + largest.count * LARGEST_TEAM * per_thread;
        let schedule = Schedule {
            shared_bytes: words * size_of::<u32>(),
            constants: vec![
                ("WIDTH", largest.width),
                ("PARTS", selection.parts),
                ("COUNT", largest.count),
            ],
            workspace: selection.workspace,
            ..Schedule::new("largest", selection.threads)
        };
        (schedule, Grid::by_rows(selection.parts, 1))
    }

    fn argmax(&self, argmax: &ArgMax) -> (Schedule, Grid) {
        let selection = Selection::argmax(argmax);
        let schedule = Schedule {
            // Each warp's best candidate.
            shared_bytes: selection.threads / WARP * size_of::<u64>(),
            constants: vec![
                ("WIDTH", argmax.width),
                ("PARTS", selection.parts),
                ("NO_PICK", NO_PICK as usize),
            ],
            workspace: selection.workspace,
            ..Schedule::new("argmax", selection.threads)
        };
        (schedule, Grid::by_rows(selection.parts, 1))
    }
}
