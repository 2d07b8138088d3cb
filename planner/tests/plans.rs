//! What the passes make of a small transformer, as text.

use std::sync::Arc;

use whipcrack_core::backend::{Arithmetic, Capabilities};
use whipcrack_core::formats::{F32, Format, Q4_K, Q6_K};
use whipcrack_core::graph::{
    Attention, Builder, Counts, DeltaRule, Dim, Element, Graph, Op, Pairing, Recurrence, Shape,
    Value, log_width,
};
use whipcrack_core::plan::{Allocation, Memory, Plan, Role};
use whipcrack_core::tensor::{Bytes, Tensor};
use whipcrack_planner::{Error, PASSES, Planner};

const WIDTH: usize = 256;
const ONE: Counts = Counts::all(1);
const CHUNK: Counts = Counts::greedy(16, 1);

fn capabilities() -> Capabilities {
    Capabilities {
        buffer_bytes: 1 << 27,
        step_buffers: 16,
        tile_rows: 8,
        prologue_width: 4096,
        schedules: 1,
        prompt: Arithmetic {
            for_quantized: Element::F16,
            for_floats: Element::F16,
            quantizing_epilogues: false,
        },
        decode: Arithmetic {
            for_quantized: Element::Q8,
            for_floats: Element::F32,
            quantizing_epilogues: true,
        },
    }
}

/// Where a layer has its norms.
#[derive(Clone, Copy, PartialEq)]
enum Norms {
    /// Before each block.
    Few,
    /// After each block too, and on every head.
    Many,
}

fn transformer(role: Role, layers: usize, norms: Norms) -> Graph {
    let g = &Builder::default();
    let matrix = |name: &str, format: &'static Format, rows: usize| {
        let data = Bytes::new(vec![0; rows * format.size_of(WIDTH)]);
        g.constant(&Tensor { name: name.into(), format, shape: vec![rows, WIDTH], data })
    };
    let vector = |name: &str| g.constant(&Tensor::from_f32(name, &[WIDTH], &[1.0; WIDTH]));
    let ids = |name: &str, rows: Dim| g.state(name, Element::U32, Shape::new(rows, &[]));
    let [tokens, cells, sequences, positions] =
        ["tokens", "cells", "sequences", "positions"].map(|name| ids(name, Dim::TOKENS));
    let rope_table = g.state("rope_table", Element::F32, Shape::new(Dim::TOKENS, &[64]));
    let pages = g.state("pages", Element::U32, Shape::fixed(&[1, 2]));

    let extra = |x| if norms == Norms::Many { Value::rms_norm(x, 1e-6) } else { x };

    let mut x = matrix("embedding", &Q4_K, 4096).gather(tokens);
    for layer in 0..layers {
        let weights =
            |name: &str, format: &'static Format| matrix(&format!("{name}{layer}"), format, WIDTH);
        let cache = |name: &str| {
            g.state(format!("{name}{layer}"), Element::F16, Shape::fixed(&[128, 4, 64]))
        };
        let h = x.rms_norm(1e-6) * vector("gain");
        let q = (h.linear(weights("q", &Q4_K)) + vector("bias")).reshape_rows(&[4, 64]);
        let k = h.linear(weights("k", &Q4_K)).reshape_rows(&[4, 64]);
        let v = h.linear(weights("v", &Q6_K)).reshape_rows(&[4, 64]);
        let attention = Attention {
            queries: extra(q).rope(rope_table, Pairing::Neox).id,
            keys: cache("keys").scatter(cells, extra(k).rope(rope_table, Pairing::Neox)).id,
            values: cache("values").scatter(cells, extra(v)).id,
            pages: pages.id,
            sequences: sequences.id,
            positions: positions.id,
            scale: 0.125,
            window: None,
            starts: None,
            sinks: None,
            cap: None,
        };
        let mixed = g.push(Op::Attention(attention)).reshape_rows(&[WIDTH]);
        x = x + extra(mixed.linear(weights("o", &Q4_K)));
        let h = x.rms_norm(1e-6) * vector("gain");
        let gated = h.linear(weights("gate", &Q4_K)).silu() * h.linear(weights("up", &Q6_K));
        x = x + extra(gated.linear(weights("down", &Q6_K)));
    }
    x.softmax();
    let x: Value = if role == Role::Prompt { x.gather(ids("selected", Dim::OUTPUTS)) } else { x };
    let logits = g.state("logits", Element::F32, Shape::new(x.rows(), &[4096]));
    let logits = logits.assign(x.rms_norm(1e-6).linear(matrix("embedding", &Q4_K, 4096)));
    g.finish(Some(ids("picks", x.rows()).assign(logits.argmax()))).unwrap()
}

/// A recurrent layer's heads with their norm, and then a mixture of two among four experts.
fn hybrid() -> Graph {
    let g = &Builder::default();
    let zeros = |name: &str, format: &'static Format, shape: &[usize]| {
        let data = Bytes::new(vec![0; format.size_of(shape.iter().product())]);
        g.constant(&Tensor { name: name.into(), format, shape: shape.to_vec(), data })
    };
    let input =
        |name: &str, inner: &[usize]| g.state(name, Element::F32, Shape::new(Dim::TOKENS, inner));
    let memory = |name: &str, shape: &[usize]| g.state(name, Element::F32, Shape::fixed(shape)).id;
    let word = |n| g.state(format!("word {n}"), Element::U32, Shape::new(Dim::TOKENS, &[])).id;
    let (heads, rates) = (input("heads", &[4, 64]).id, input("rates", &[4]).id);
    let rule = DeltaRule {
        queries: heads,
        keys: heads,
        values: heads,
        decays: rates,
        betas: rates,
        epsilon: 1e-6,
        states: memory("states", &[1, 4, 64 * 64]),
        recurrence: Recurrence::from_fn(Some(memory("log", &[1, 16, 4, log_width(64)])), word),
    };
    let x = g.push(Op::DeltaRule(rule)).rms_norm(1e-6).reshape_rows(&[WIDTH]);

    let h = x.linear(zeros("out", &Q4_K, &[WIDTH, WIDTH])).rms_norm(1e-6);
    let scores = h.linear(zeros("router", &F32, &[4, WIDTH]));
    let ids = scores.top_k(2);
    let weights = scores.take_along(ids).softmax().reshape_rows(&[2, 1]);
    let stack = |name: &str| zeros(name, &Q4_K, &[4, WIDTH, WIDTH]);
    let [gate, up] = ["gate", "up"].map(|name| h.indexed_linear(stack(name), ids, 0..WIDTH));
    input("output", &[WIDTH])
        .assign((gate.silu() * up * weights).summed_linear(stack("down"), ids));
    g.finish(None).unwrap()
}

fn plan(
    capabilities: Capabilities,
    role: Role,
    layers: usize,
    norms: Norms,
    disabled: &[String],
) -> Result<Arc<Plan>, Error> {
    let capacity = if role == Role::Prompt { CHUNK } else { ONE };
    Planner::new(capabilities, disabled).plan(transformer(role, layers, norms), role, capacity)
}

#[test]
fn graph() {
    insta::assert_snapshot!(transformer(Role::Prompt, 1, Norms::Few));
}

#[test]
fn decode_plan() {
    insta::assert_snapshot!(plan(capabilities(), Role::Decode, 1, Norms::Few, &[]).unwrap());
}

#[test]
fn prompt_plan() {
    insta::assert_snapshot!(plan(capabilities(), Role::Prompt, 2, Norms::Few, &[]).unwrap());
}

#[test]
fn decode_plan_with_many_norms() {
    insta::assert_snapshot!(plan(capabilities(), Role::Decode, 1, Norms::Many, &[]).unwrap());
}

#[test]
fn decode_plan_with_experts() {
    let planner = Planner::new(capabilities(), &[]);
    insta::assert_snapshot!(planner.plan(hybrid(), Role::Decode, ONE).unwrap());
}

#[test]
fn a_layer_decodes_in_five_steps_or_with_many_norms_six() {
    let steps = |layers: usize, norms: Norms| {
        plan(capabilities(), Role::Decode, layers, norms, &[]).unwrap().steps.len()
    };
    assert_eq!([Norms::Few, Norms::Many].map(|norms| steps(4, norms) - steps(3, norms)), [5, 6]);
}

#[test]
fn keeping_a_row_within_f16_takes_one_step() {
    let per_layer = |disabled: &[String]| {
        let plan =
            |layers: usize| plan(capabilities(), Role::Prompt, layers, Norms::Many, disabled);
        plan(4).unwrap().steps.len() - plan(3).unwrap().steps.len()
    };
    assert_eq!(per_layer(&[]), per_layer(&["scale-rows".into()]) + 1);
}

/// A matmul of each pixel's eight neighbours.
fn convolution() -> Graph {
    let g = &Builder::default();
    let pixels = g.state("pixels", Element::F16, Shape::fixed(&[100, WIDTH / 8]));
    let places = g.state("places", Element::U32, Shape::new(Dim::TOKENS, &[8]));
    let filters = g.constant(&Tensor::from_f32("filters", &[8, WIDTH], &[0.0; 8 * WIDTH]));
    let y = pixels.gather(places).reshape_rows(&[WIDTH]).linear(filters);
    g.state("y", Element::F32, y.shape()).assign(y);
    g.finish(None).unwrap()
}

#[test]
fn each_pass_changes_what_those_before_it_leave() {
    let names: Vec<String> = PASSES.iter().map(|pass| pass.name.into()).collect();
    let text = |enabled: usize| {
        let capabilities = || Capabilities { buffer_bytes: 300_000, ..capabilities() };
        let plans =
            [(Role::Prompt, Norms::Few), (Role::Decode, Norms::Few), (Role::Decode, Norms::Many)]
                .map(|(role, norms)| plan(capabilities(), role, 2, norms, &names[enabled..]));
        let planner = Planner::new(capabilities(), &names[enabled..]);
        let others = [
            planner.plan(hybrid(), Role::Decode, ONE),
            planner.plan(convolution(), Role::Prompt, CHUNK),
        ];
        Vec::from_iter(plans.into_iter().chain(others).map(|plan| Some(plan.ok()?.to_string())))
    };
    let first_to_fit = names.iter().position(|name| name == "shard").unwrap();
    for (index, name) in names.iter().enumerate().skip(first_to_fit) {
        assert!(text(index) != text(index + 1), "{name} did nothing");
    }
}

#[test]
fn a_buffer_that_cannot_be_split_is_named() {
    let tiny = Capabilities { buffer_bytes: 60_000, ..capabilities() };
    let message = plan(tiny, Role::Decode, 1, Norms::Few, &[]).unwrap_err().to_string();
    assert!(message.starts_with("f16[128, 256] state keys0 needs 65536 bytes"), "{message}");
}

#[test]
fn scratch_memory_does_not_grow_with_depth() {
    let scratch = |layers: usize| {
        let plans = [plan(capabilities(), Role::Prompt, layers, Norms::Few, &[]).unwrap()];
        Memory::of(&plans).bytes(|allocation| matches!(allocation, Allocation::Scratch(_)))
    };
    assert_eq!(scratch(4), scratch(12));
}

#[test]
fn a_step_has_a_row_for_each_part_of_a_token_and_states_its_role() {
    let g = &Builder::default();
    let parts = |x: Value| {
        let y = x.reshape(Shape::new(x.rows().times(4), &[WIDTH / 4])).rms_norm(1e-6);
        g.state(x.rows().to_string(), Element::F32, y.shape()).assign(y);
    };
    let x = g.state("x", Element::F32, Shape::new(Dim::TOKENS, &[WIDTH]));
    parts(x);
    parts(x.gather(g.state("selected", Element::U32, Shape::new(Dim::OUTPUTS, &[]))));
    let planner = Planner::new(capabilities(), &[]);
    let plan = planner.plan(g.finish(None).unwrap(), Role::Prompt, CHUNK).unwrap();
    let mut steps = Vec::from_iter(plan.steps.iter().map(|step| (step.rows.len(CHUNK), step.role)));
    steps.retain(|&(rows, _)| rows > 1);
    steps.dedup();
    assert_eq!(steps, [(64, Role::Prompt), (4, Role::Decode)]);
}
