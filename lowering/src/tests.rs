//! The geometry of steps with the shapes of real models.

use std::sync::Arc;

use whipcrack_core::expr::{BufferId, Expr, Type, Var};
use whipcrack_core::graph::{Builder, Counts, Dim, Element, PAGE, Reduction};
use whipcrack_core::plan::{
    Buffer, Fan, Home, Kernel, Operand, Role, Routing, RowLoop, Segment, Store,
};

use super::*;

/// An H100, as each backend describes it.
const VULKAN: Device = Device {
    processors: 132,
    subgroup: 32,
    max_threads: 1024,
    shared_bytes: 48 << 10,
    wide_matvec_below: 3.0,
    matvec_reduction: MatvecReduction::SharedVec4,
    row_reduction: RowReduction::Serial,
};
const CUDA: Device = Device {
    shared_bytes: 227 << 10,
    wide_matvec_below: 1.5,
    matvec_reduction: MatvecReduction::Shuffle,
    row_reduction: RowReduction::Tree,
    ..VULKAN
};
const INPUT: BufferId = BufferId(0);
const OUTPUT: BufferId = BufferId(1);

/// A plan of one step over `rows` rows, with an input and an output of these elements and widths.
fn plan(rows: usize, buffers: [(Element, usize); 2], kernel: Kernel) -> Plan {
    let buffer =
        |(element, width)| Buffer { rows: Dim::TOKENS, width, element, home: Home::Scratch(0) };
    let role = Role::Decode;
    Plan {
        handovers: Vec::new(),
        graph: Arc::new(Builder::default().finish(None).unwrap()),
        role,
        capacity: Counts::all(rows),
        buffers: buffers.map(buffer).into(),
        steps: vec![Step { rows: Dim::TOKENS, role, kernel, barrier: true, schedule: 0 }],
        results: Vec::new(),
    }
}

fn segment(width: usize, operands: usize) -> Segment {
    let operands = vec![Operand { weights: INPUT, row: Var::Col.into() }; operands];
    Segment { width, other_columns: 0, operands, stores: vec![Store::here(OUTPUT, Var::Acc(0))] }
}

fn matvec(device: Device, rows: usize, [inner, width]: [usize; 2], output: Element) -> Matvec {
    let matmul = Matmul::new(INPUT, vec![segment(width, 1)], None);
    let plan = plan(rows, [(Element::Q8, inner), (output, width)], Kernel::Matmul(matmul.clone()));
    Lowering { plan: &plan, step: &plan.steps[0], device }.matvec(&matmul)
}

/// Lowers something that needs only the step's rows and its schedule.
fn lower<T>(device: Device, rows: usize, lower: impl Fn(Lowering) -> T) -> T {
    let plan = plan(rows, [(Element::F32, 1); 2], Kernel::Rows(RowLoop::elementwise(1, vec![])));
    lower(Lowering { plan: &plan, step: &plan.steps[0], device })
}

#[test]
fn a_matvec_takes_the_most_columns_that_fill_the_device() {
    let shape = |device, width, output| {
        let matvec = matvec(device, 1, [4096, width], output);
        (matvec.columns, matvec.order.partials, matvec.threads())
    };
    for device in [VULKAN, CUDA] {
        assert_eq!(shape(device, 14336, Element::F32), (32, 8, 256));
        assert_eq!(shape(device, 8192, Element::F32), (16, 16, 256));
        assert_eq!(shape(device, 1024, Element::F32), (8, 64, 512));
        assert_eq!(shape(device, 1024, Element::Q8), (32, 16, 512));
    }
    // Between the two backends' thresholds for wide workgroups.
    assert_eq!([VULKAN, CUDA].map(|device| shape(device, 2048, Element::F32).2), [512, 256]);
    assert_eq!(shape(Device { max_threads: 256, ..VULKAN }, 1024, Element::F32).2, 256);
}

#[test]
fn a_matvec_sums_in_one_order_for_every_batch() {
    for (device, groups) in [(VULKAN, 4), (CUDA, 8)] {
        let all = [1, 3, 64].map(|rows| matvec(device, rows, [896, 896], Element::F32));
        assert_eq!(all.each_ref().map(|matvec| matvec.rows), [1, 3, 8]);
        assert!(all.iter().all(|matvec| matvec.order == all[0].order));
        assert_eq!((all[0].order.groups(), all[0].prefetch_depth(4)), (groups, 1));
    }
}

#[test]
fn a_shard_sums_as_its_whole_matrix() {
    for (device, inner) in [(VULKAN, 576), (VULKAN, 4096), (CUDA, 4096)] {
        let [whole, alone] = [150_000, 1024].map(|n| matvec(device, 1, [inner, n], Element::F32));
        let shard = Segment { other_columns: 150_000 - 1024, ..segment(1024, 1) };
        let matmul = Matmul::new(INPUT, vec![shard], None);
        let buffers = [(Element::Q8, inner), (Element::F32, 150_000)];
        let plan = plan(1, buffers, Kernel::Matmul(matmul.clone()));
        let shard = Lowering { plan: &plan, step: &plan.steps[0], device }.matvec(&matmul);
        assert!(shard.order == whole.order && alone.order != whole.order);
        assert_eq!(shard.workgroups, [1024 / shard.columns]);
    }
}

#[test]
fn matrices_are_numbered_by_segment_and_operand() {
    let segments = vec![segment(100, 1), segment(64, 2), segment(8, 1)];
    let matmul = Matmul::new(INPUT, segments, None);
    let numbers = Vec::from_iter(Matrix::of_matmul(&matmul).iter().map(|matrix| matrix.number));
    assert_eq!(numbers, [0, 2, 3, 4]);
    assert_eq!(segment_workgroups(&matmul, |segment| 32 / segment.operands.len()), [4, 4, 1]);
}

/// Eight slots among 128 experts of 768 columns, each of whose results is weighted.
fn routed(rows: usize) -> (Plan, Step) {
    let expert = Expr::load(INPUT, Type::U32, Var::Row, Var::Col);
    let routing =
        Routing { expert, slots: 8, experts: 128, stride: 768, all_experts: 128, fan: Fan::Out };
    let mut segment = segment(8 * 768, 1);
    segment.stores[0].value =
        Var::Acc(0) * Expr::load(INPUT, Type::F32, Var::Row, Var::Col / 768_u32);
    let matmul = Matmul::new(INPUT, vec![segment], Some(routing));
    let plan = plan(rows, [(Element::Q8, 2048), (Element::F32, 8 * 768)], Kernel::Matmul(matmul));
    let step = by_pair(&plan.steps[0]);
    (plan, step)
}

#[test]
fn kernels_see_a_row_for_each_pair() {
    let (plan, step) = routed(3);
    let Kernel::Matmul(matmul) = &step.kernel else { panic!("{step:?}") };
    let (store, pair) = (&matmul.segments[0].stores[0], [Var::Row / 8_u32, Var::Row % 8_u32]);
    assert_eq!(store.value, Var::Acc(0) * Expr::load(INPUT, Type::F32, &pair[0], &pair[1]));
    assert_eq!([&store.row, &store.col], [&pair[0], &(&pair[1] * 768_u32 + Var::Col)]);
    let matvec = Lowering { plan: &plan, step: &step, device: CUDA }.matvec(matmul);
    assert_eq!((matvec.rows, matvec.columns, matvec.grid().groups(3)), (1, 8, [96, 24, 1]));
}

#[test]
fn the_grid_has_tiles_for_any_routing() {
    let (plan, step) = routed(512);
    let Kernel::Matmul(matmul) = &step.kernel else { panic!("{step:?}") };
    let lowering = Lowering { plan: &plan, step: &step, device: CUDA };
    assert_eq!(lowering.rows_per_matrix(matmul), 48);
    let tiles = |rows: usize| lowering.tile_grid(matmul, 1, 64).groups(rows)[1];
    // At worst every pair is alone, or 127 experts have one pair each and the last has the rest.
    assert_eq!([tiles(2), tiles(512)], [16, 127 + (4096_usize - 127).div_ceil(64) + 1]);
}

#[test]
fn a_row_loop_has_a_thread_for_each_partial_sum() {
    let shape = |device, width, reduces: bool| {
        let reductions = Vec::from_iter(reduces.then(|| (Reduction::Sum, Expr::from(1.0))));
        let rows = RowLoop { reductions, ..RowLoop::elementwise(width, vec![]) };
        let layout = lower(device, 1, |step| step.row_loop(&rows));
        (layout.order.run, layout.threads, layout.grid.x)
    };
    assert_eq!([VULKAN, CUDA].map(|device| shape(device, 2560, true)), [(8, 256, 1), (8, 320, 1)]);
    assert_eq!([VULKAN, CUDA].map(|device| shape(device, 2560, false)), [(8, 256, 2); 2]);
    assert_eq!([VULKAN, CUDA].map(|device| shape(device, 70, true)), [(1, 128, 1), (1, 96, 1)]);
}

#[test]
fn splits_cover_the_window_and_queries_share_them_unless_processors_are_spare() {
    let heads = Heads {
        size: 256,
        kv_heads: 2,
        group: 4,
        pages: 4096 / PAGE,
        window: Some(512),
        log2_scale: 1.0,
        log2_cap: 0.0,
        has_starts: false,
        has_sinks: false,
        keys: Element::F16,
        values: Element::F16,
    };
    let kernel = SplitKernel {
        positions: 128,
        row_strands: Some(256),
        order: SumOrder::serial(8, 16),
        threads_per_partial: 32,
        max_queries: 8,
        pays_per_query: true,
    };
    let shape = |rows, heads: Heads| {
        let split = lower(VULKAN, rows, |step| step.split_attention(&heads, &kernel));
        (split.strands, split.queries, split.grid.groups(rows))
    };
    assert_eq!(shape(1, heads), (5, 1, [5, 1, 16]));
    // There are processors for four splits of each query, so shallow rows are spread.
    assert_eq!(shape(2, heads), (5, 4, [16, 2, 4]));
    assert_eq!(shape(8, Heads { window: None, ..heads }), (32, 4, [16, 8, 4]));
    // However long the context, a row has no more strands, and workgroups take equally many.
    let long = Heads { window: None, pages: 1 << 12, ..heads };
    assert_eq!([1, 3].map(|rows| shape(rows, long)), [(64, 4, [64, 1, 4]), (64, 4, [32, 3, 4])]);
    assert_eq!([80, 160, 512].map(|size| Heads { size, ..heads }.slice()), [80, 32, 128]);
}

#[test]
fn a_load_is_early_unless_it_needs_a_result_or_an_unreadable_buffer() {
    let index = Expr::load(INPUT, Type::U32, Var::Row, 0_u32);
    let indirect = Expr::load(OUTPUT, Type::F32, &index, Var::Col);
    let sum = &indirect + Expr::load(OUTPUT, Type::F32, Var::Row, Var::Pick);
    assert_eq!(early_loads([&sum], |_| true), [&index, &indirect]);
    assert_eq!(early_loads([&sum], |id| id == INPUT), [&index]);
    assert!(early_loads([&sum], |id| id == OUTPUT).is_empty());
}

#[test]
fn a_slice_moves_into_the_binding_if_it_is_aligned_and_alone() {
    let rebased = |slices: &[u32]| {
        let load = |&first: &u32| Expr::load(INPUT, Type::F32, Var::Row, Var::Col + first);
        let sum = slices.iter().map(load).reduce(|a, b| a + b).unwrap();
        let kernel = Kernel::Rows(RowLoop::elementwise(32, vec![Store::here(OUTPUT, sum)]));
        let plan = plan(1, [(Element::F32, 256), (Element::F32, 32)], kernel);
        let (step, offsets) = BindingOffsets::extract(&plan, &plan.steps[0]);
        (offsets.of(INPUT), step)
    };
    let (first, later) = (rebased(&[0]), rebased(&[128]));
    assert!((first.0, later.0) == (0, 512) && first.1 == later.1);
    assert_eq!([rebased(&[32]).0, rebased(&[64, 128]).0, rebased(&[0, 64]).0], [0; 3]);
}
