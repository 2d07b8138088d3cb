//! What the threaded backend promises beyond each op: equal bits however the work is divided, and
//! no harm from what memory or indices hold.

use bytemuck::cast_slice_mut;
use whipcrack_backend_cpu::{Cpu, Reference};
use whipcrack_core::backend::{Backend, Executor};
use whipcrack_core::formats::{self, Format};
use whipcrack_core::graph::{
    Attention, Builder, Counts, Dim, Element, Graph, NO_PICK, Op, PAGE, Pairing, Shape,
};
use whipcrack_core::plan::Role;
use whipcrack_core::tensor::{Bytes, Tensor};
use whipcrack_planner::Planner;

// Heads straddle units, attention's output is wider than a run of units, and the last tile of the
// vocabulary is short.
const WIDTH: usize = 256;
const HEADS: usize = 16;
const KV_HEADS: usize = 2;
const SIZE: usize = 80;
const VOCABULARY: usize = 301;
const PAGES: [u32; 3] = [2, 0, 1];
const CELLS: usize = PAGES.len() * PAGE;
const TOKENS: usize = 150;

fn noise(name: &str, format: &'static Format, shape: [usize; 2], amplitude: f32) -> Tensor {
    let mut state: u64 = name.bytes().map(u64::from).product();
    let mut next = || {
        state = state.wrapping_mul(0x5851_f42d_4c95_7f2d).wrapping_add(1);
        (state >> 32) as i32 as f32 / i32::MAX as f32 * amplitude
    };
    let values: Vec<f32> = (0..shape[0] * shape[1]).map(|_| next()).collect();
    let mut data = vec![0; format.size_of(values.len())];
    if format.has_encoder() {
        format.encode(&values, &mut data);
    } else {
        data.fill_with(|| (next() / amplitude * 128.0) as i8 as u8);
        format.scale_noise(&mut data, amplitude / 3_f32.sqrt());
    }
    Tensor { name: name.into(), format, shape: shape.to_vec(), data: Bytes::new(data) }
}

/// One transformer layer and a head.
fn model(format: &'static Format) -> Graph {
    let g = Builder::default();
    let weights = |name, rows, width| g.constant(&noise(name, format, [rows, width], 0.1));
    let [tokens, cells, sequences, positions] = ["tokens", "cells", "sequences", "positions"]
        .map(|name| g.state(name, Element::U32, Shape::new(Dim::TOKENS, &[])));
    let cache = |name| g.state(name, Element::F16, Shape::fixed(&[CELLS, KV_HEADS, SIZE]));
    let rope_table =
        g.constant(&noise("rope_table", &formats::F32, [CELLS, SIZE], 1.0)).gather(positions);

    let embedding = weights("embedding", VOCABULARY, WIDTH);
    let x = embedding.gather(tokens);
    let normed = x.rms_norm(1e-6);
    let heads = |name, n| normed.linear(weights(name, n * SIZE, WIDTH)).reshape_rows(&[n, SIZE]);
    let attended = g.push(Op::Attention(Attention {
        queries: heads("q", HEADS).rope(rope_table, Pairing::Neox).id,
        keys: cache("keys")
            .scatter(cells, heads("k", KV_HEADS).rope(rope_table, Pairing::Adjacent))
            .id,
        values: cache("values").scatter(cells, heads("v", KV_HEADS)).id,
        pages: g.state("pages", Element::U32, Shape::fixed(&[1, PAGES.len()])).id,
        sequences: sequences.id,
        positions: positions.id,
        scale: 0.2,
        window: None,
        starts: None,
        sinks: None,
        cap: None,
    }));
    let x = x + attended.reshape_rows(&[HEADS * SIZE]).linear(weights("o", WIDTH, HEADS * SIZE));
    let [gate, up] = ["gate", "up"].map(|name| x.linear(weights(name, WIDTH, WIDTH)));
    let logits = (x + gate.silu() * up).rms_norm(1e-6).linear(embedding);
    let logits = g.state("logits", Element::F32, logits.shape()).assign(logits);
    let picks = g.state("picks", Element::U32, tokens.shape()).assign(logits.argmax());
    g.finish(Some(picks)).unwrap()
}

/// Loads a model, with a cache full of NaN.
fn load(
    backend: &dyn Backend,
    graph: &Graph,
    role: Role,
    disabled: &[String],
) -> Box<dyn Executor> {
    let capacity = Counts::greedy(TOKENS, 0);
    let plan =
        Planner::new(backend.capabilities().clone(), disabled).plan(graph.clone(), role, capacity);
    let mut executor = backend.load(&[plan.unwrap()], &|_| ()).unwrap();
    executor.write("pages", 0, &PAGES).unwrap();
    for cache in ["keys", "values"] {
        executor.write(cache, 0, &[u32::MAX; CELLS * KV_HEADS * SIZE / 2]).unwrap();
    }
    executor
}

/// The logits of a sequence that is run `chunk` rows at a time.
fn logits(mut executor: Box<dyn Executor>, chunk: usize) -> Vec<f32> {
    let (positions, page) = (Vec::from_iter(0..TOKENS as u32), PAGE as u32);
    let mut logits = vec![0.0; TOKENS * VOCABULARY];
    for (positions, logits) in positions.chunks(chunk).zip(logits.chunks_mut(chunk * VOCABULARY)) {
        let mut write = |name, value: &dyn Fn(u32) -> u32| {
            executor.write(name, 0, &Vec::from_iter(positions.iter().map(|&p| value(p)))).unwrap();
        };
        write("positions", &|p| p);
        write("tokens", &|p| p * 30 % VOCABULARY as u32);
        write("cells", &|p| PAGES[(p / page) as usize] * page + p % page);
        executor.submit(0, Counts::greedy(positions.len(), 0)).unwrap();
        assert!(!executor.wait().unwrap().contains(&NO_PICK));
        executor.read("logits", 0, cast_slice_mut(logits)).unwrap();
    }
    logits
}

#[test]
fn both_paths_follow_the_reference_in_every_format() {
    for &format in formats::ALL {
        let graph = model(format);
        let expected = logits(load(&Reference::new(), &graph, Role::Prompt, &[]), TOKENS);
        for (cpu, role) in [(Cpu::new(None), Role::Decode), (Cpu::portable(None), Role::Prompt)] {
            let got = logits(load(&cpu, &graph, role, &[]), TOKENS);
            let error: f32 = got.iter().zip(&expected).map(|(a, b)| (a - b).powi(2)).sum();
            let relative = (error / expected.iter().map(|x| x * x).sum::<f32>()).sqrt();
            let bound = if format.quantized().is_some() { 0.03 } else { 1e-3 };
            assert!(relative < bound, "{format:?} on {} is off by {relative}", cpu.device());
        }
    }
}

#[test]
fn bits_depend_on_neither_threads_nor_batches_nor_passes() {
    let passes = Vec::from_iter(whipcrack_planner::PASSES.iter().map(|pass| pass.name.into()));
    for graph in [&formats::Q8_0, &formats::Q6_K, &formats::F16].map(model) {
        for role in [Role::Prompt, Role::Decode] {
            let run = |threads, chunk, disabled| {
                logits(load(&Cpu::new(Some(threads)), &graph, role, disabled), chunk)
            };
            let expected = run(1, TOKENS, &[]);
            assert!(run(2, 1, &[]) == expected && run(7, 37, &[]) == expected);
            assert!(run(3, 7, &passes) == expected);
        }
    }
}

#[test]
fn wild_indices_stay_inside_their_buffers() {
    let graph = model(&formats::Q4_0);
    for state in ["tokens", "cells", "sequences", "positions", "pages"] {
        let mut executor = load(&Cpu::new(Some(2)), &graph, Role::Decode, &[]);
        for index in [1 << 20, u32::MAX] {
            executor.write(state, 0, &[index]).unwrap();
            executor.submit(0, Counts::greedy(1, 0)).unwrap();
            assert_eq!(executor.wait().unwrap().len(), 1);
        }
    }
}

#[test]
fn finite_values_saturate_as_f16() {
    let g = Builder::default();
    let values = Tensor::from_f32("values", &[3], &[1e9, -7e4, f32::INFINITY]);
    let narrow = g.state("narrow", Element::F16, Shape::fixed(&[3])).assign(g.constant(&values));
    g.state("out", Element::F32, narrow.shape()).assign(narrow);
    let graph = g.finish(None).unwrap();
    for cpu in [Cpu::new(Some(1)), Cpu::portable(Some(1))] {
        let (mut executor, mut out) = (load(&cpu, &graph, Role::Decode, &[]), [0.0_f32; 3]);
        executor.submit(0, Counts::greedy(1, 0)).unwrap();
        executor.read("out", 0, cast_slice_mut(&mut out)).unwrap();
        assert_eq!(out, [65504.0, -65504.0, f32::INFINITY]);
    }
}
