//! The reference's definitions, on values that can be worked out by hand.

use std::sync::Arc;

use bytemuck::{cast_slice, cast_slice_mut};
use whipcrack_backend_cpu::Reference;
use whipcrack_core::backend::{Backend, Executor};
use whipcrack_core::expr::Prim;
use whipcrack_core::graph::{
    Attention, Builder, Counts, Dim, Element, Graph, NO_PICK, Op, PAGE, Pairing, Reduction, Shape,
    Value,
};
use whipcrack_core::plan::{Plan, Role};
use whipcrack_core::tensor::Tensor;

const ONE: Counts = Counts::all(1);

fn load(graph: Graph) -> Box<dyn Executor> {
    let (buffers, steps) = (Vec::new(), Vec::new());
    let graph = Arc::new(graph);
    let plan = Plan {
        graph,
        role: Role::Decode,
        capacity: ONE,
        buffers,
        steps,
        results: Vec::new(),
        handovers: Vec::new(),
    };
    Reference::new().load(&[Arc::new(plan)], &|_| ()).unwrap()
}

fn floats<'g>(g: &'g Builder, shape: &[usize], values: &[f32]) -> Value<'g> {
    g.constant(&Tensor::from_f32("constant", shape, values))
}

fn ids<'g>(g: &'g Builder, values: &[f32]) -> Value<'g> {
    floats(g, &[values.len()], values).map(Prim::Cast(Element::U32.ty()))
}

#[track_caller]
fn check(build: impl Fn(&Builder) -> Value, expected: &[f32]) {
    let g = Builder::default();
    let value = build(&g);
    g.state("out", Element::F32, value.shape()).assign(value);
    let mut executor = load(g.finish(None).unwrap());
    executor.submit(0, ONE).unwrap();
    let mut out = vec![0.0_f32; expected.len()];
    executor.read("out", 0, cast_slice_mut(&mut out)).unwrap();
    assert_eq!(out, expected);
}

/// `[[1, 2, 3], [4, 5, 6]]`.
fn six(g: &Builder) -> Value<'_> {
    floats(g, &[2, 3], &[1., 2., 3., 4., 5., 6.])
}

#[test]
fn views_and_broadcasting() {
    check(|g| six(g).permute(&[1, 0]), &[1., 4., 2., 5., 3., 6.]);
    check(|g| six(g).slice(1, 1..3), &[2., 3., 5., 6.]);
    check(|g| six(g).slice(1, 2..3).concat(six(g), 1), &[3., 1., 2., 3., 6., 4., 5., 6.]);
    check(|g| six(g) - six(g).reduce(Reduction::Max), &[-2., -1., 0., -2., -1., 0.]);
    check(|g| six(g) * floats(g, &[3], &[1., 0., 2.]), &[1., 0., 6., 4., 0., 12.]);
}

#[test]
fn gather_stops_at_the_last_entry() {
    check(|g| six(g).gather(ids(g, &[9., 0.])), &[4., 5., 6., 1., 2., 3.]);
    check(|g| (six(g) + 1.0).gather(ids(g, &[9.])), &[5., 6., 7.]);
}

#[test]
fn sums_are_wider_than_floats() {
    check(|g| floats(g, &[3], &[1e9, 1., -1e9]).reduce(Reduction::Sum), &[1.]);
}

#[test]
fn matmuls() {
    check(|g| six(g).matmul(six(g).permute(&[1, 0])), &[14., 32., 32., 77.]);
    let ramp: Vec<f32> = (0..64_u8).map(f32::from).collect();
    let x = [[1.; 32], [2.; 32]].concat();
    check(
        |g| floats(g, &[2, 32], &x).linear(floats(g, &[2, 32], &ramp)),
        &[496., 1520., 992., 3040.],
    );
}

#[test]
fn rope_rotates_the_first_pair_by_a_right_angle() {
    fn turn(g: &Builder, pairing: Pairing) -> Value<'_> {
        floats(g, &[1, 1, 4], &[1., 2., 3., 4.])
            .rope(floats(g, &[1, 4], &[0., 1., 1., 0.]), pairing)
    }
    check(|g| turn(g, Pairing::Adjacent), &[-2., 1., 3., 4.]);
    check(|g| turn(g, Pairing::Neox), &[-3., 2., 1., 4.]);
}

#[test]
fn attention_averages_its_own_cells_when_scores_are_equal() {
    fn attend(g: &Builder, window: Option<usize>) -> Value<'_> {
        let cells = ids(g, &[64., 65., 66.]);
        let cache = |name: &str, values: [f32; 3]| {
            let values = floats(g, &[3, 1, 16], values.map(|x| [x; 16]).as_flattened());
            g.state(name, Element::F16, Shape::fixed(&[2 * PAGE, 1, 16])).scatter(cells, values).id
        };
        let table = ids(g, &[0., 1.]).reshape(Shape::fixed(&[2, 1]));
        g.push(Op::Attention(Attention {
            queries: floats(g, &[1, 2, 16], &[1.; 32]).id,
            keys: cache("keys", [2., 2., f32::NAN]),
            values: cache("values", [1., 4., f32::NAN]),
            pages: g.state("pages", Element::U32, table.shape()).assign(table).id,
            sequences: ids(g, &[1.]).id,
            positions: ids(g, &[1.]).id,
            scale: 0.25,
            window,
            starts: None,
            sinks: None,
            cap: None,
        }))
    }
    check(|g| attend(g, None), &[2.5; 32]);
    check(|g| attend(g, Some(1)), &[4.; 32]);
}

#[test]
fn the_largest_values_come_in_order() {
    check(
        |g| floats(g, &[2, 4], &[1., 7., 7., 3., -1., -4., 0., -2.]).largest(3),
        &[7., 7., 3., 0., -1., -2.],
    );
}

#[test]
fn argmax_picks_the_first_of_a_finite_row() {
    let g = Builder::default();
    let picks = g.state("x", Element::F32, Shape::new(Dim::OUTPUTS, &[3])).argmax();
    let result = g.state("picks", Element::U32, picks.shape()).assign(picks);
    let mut executor = load(g.finish(Some(result)).unwrap());
    for (row, pick) in [([1., 2., 2.], 1), ([1., f32::NEG_INFINITY, 2.], NO_PICK)] {
        executor.write("x", 0, cast_slice(&row)).unwrap();
        executor.submit(0, ONE).unwrap();
        assert_eq!(executor.wait().unwrap(), [pick]);
    }
    executor.submit(0, Counts::greedy(1, 0)).unwrap();
    assert!(executor.wait().unwrap().is_empty());
}

#[test]
fn f16_is_written_in_pairs() {
    let g = Builder::default();
    let narrow = g.state("narrow", Element::F16, Shape::fixed(&[4]));
    g.state("out", Element::F32, narrow.shape()).assign(narrow);
    let (mut executor, mut out) = (load(g.finish(None).unwrap()), [0.0_f32; 4]);
    executor.write("narrow", 1, &[0xc000_3c00]).unwrap();
    executor.submit(0, ONE).unwrap();
    executor.read("out", 0, cast_slice_mut(&mut out)).unwrap();
    assert_eq!(out, [0., 0., 1., -2.]);
}
