//! What each op means.

use bytemuck::{cast_slice, cast_slice_mut};
use rayon::prelude::*;
use whipcrack_core::expr::{Prim, Scalar};
use whipcrack_core::graph::{
    Attention, Graph, IndexedLinear, NO_PICK, NodeId, Op, PAGE, Pairing, Reduction,
};
use whipcrack_core::tensor::Tensor;

use super::Array;

/// Finds the value of an earlier node.
type Values<'a> = &'a dyn Fn(NodeId) -> Array;

/// What an op writes to its state: runs of words, each with its place.
pub fn changes(op: &Op, value: Values) -> Vec<(usize, Vec<u32>)> {
    match *op {
        Op::Assign([_, new]) => vec![(0, value(new).words().to_vec())],
        Op::Scatter([_, ids, new]) => {
            let (ids, new) = (value(ids), value(new));
            let entries = ids.words().iter().zip(new.words().chunks(new.stride(0)));
            entries.map(|(&id, entry)| (id as usize * entry.len(), entry.to_vec())).collect()
        }
        _ => Vec::new(),
    }
}

/// The elements of an op's result, whose dimensions are `lens`.
pub fn compute(graph: &Graph, op: &Op, lens: &[usize], value: Values) -> Vec<u32> {
    let constant = |id: NodeId| if let Op::Constant(t) = &graph[id].op { Some(t) } else { None };
    let tensor = |id: NodeId| {
        let computed = |array: Array| Tensor::from_f32("", &array.lens, array.floats());
        constant(id).cloned().unwrap_or_else(|| computed(value(id)))
    };
    match *op {
        _ if lens.contains(&0) => Vec::new(),
        Op::Scalar(scalar) => vec![scalar.bits()],
        Op::Iota(_) => (0..lens[0] as u32).collect(),
        Op::Map(prim, ref args) => map(prim, args.iter().map(|&x| value(x)), lens),
        Op::Reshape(x, _) => value(x).words().to_vec(),
        Op::Expand(x, _) => value(x).broadcast(lens),
        Op::Permute(x, ref axes) => {
            let x = value(x);
            x.walk(0, axes.iter().map(|&axis| (x.lens[axis], x.stride(axis))))
        }
        Op::Slice(x, axis, ref range) => {
            let x = value(x);
            x.walk(range.start * x.stride(axis), (0..lens.len()).map(|a| (lens[a], x.stride(a))))
        }
        Op::Concat([a, b], axis) => {
            let (a, b) = (value(a), value(b));
            let [a, b] = [&a, &b].map(|x| x.words().chunks(x.lens[axis] * x.stride(axis)));
            a.zip(b).flat_map(|(a, b)| [a, b].concat()).collect()
        }
        Op::Reduce(reduction, x) => each_row(&value(x), |row| reduce(reduction, row).to_bits()),
        Op::Gather([table, ids]) => match constant(table) {
            Some(table) if table.shape.len() == 2 => {
                gather(&value(ids), table.rows(), |id| cast_slice(&decode(table, id)).to_vec())
            }
            _ => {
                let table = value(table);
                let size = table.stride(0);
                gather(&value(ids), table.lens[0], |id| table.words()[id * size..][..size].to_vec())
            }
        },
        Op::Linear([x, weights]) => linear(&value(x), &tensor(weights)),
        Op::IndexedLinear(ref op) => indexed_linear(op, &tensor(op.weights), value),
        Op::TakeAlong([x, ids]) => {
            let (x, ids) = (value(x), value(ids));
            let rows = x.words().chunks(x.width()).zip(ids.words().chunks(ids.width()));
            let take = |row: &[u32], id: u32| row[(id as usize).min(row.len() - 1)];
            rows.flat_map(|(row, ids)| ids.iter().map(move |&id| take(row, id))).collect()
        }
        Op::TopK(x, count) => {
            let x = value(x);
            x.floats().chunks(x.width()).flat_map(|row| top_k(row, count)).collect()
        }
        Op::MatMul([a, b]) => matmul(&value(a), &value(b), lens),
        Op::Hadamard(x, size) => hadamard(&value(x), size),
        Op::Rope([x, table], pairing) => rope(&value(x), &value(table), pairing),
        Op::Attention(ref attention) => attend(attention, value),
        Op::ArgMax(x) => each_row(&value(x), argmax),
        Op::Largest(x, count) => {
            let x = value(x);
            x.floats().chunks(x.width()).flat_map(|row| largest(row, count)).collect()
        }
        Op::Cutoff(operands) => {
            let [x, weights, goals] = operands.map(value);
            let rows = x.floats().chunks(x.width()).zip(weights.words().chunks(x.width()));
            rows.zip(goals.words()).map(|(row, &goal)| cutoff(row, goal).to_bits()).collect()
        }
        Op::State(..) | Op::Constant(_) | Op::Assign(_) | Op::Scatter(_) | Op::DeltaRule(_) => {
            unreachable!("memory is not computed")
        }
    }
}

fn map(prim: Prim, args: impl Iterator<Item = Array>, lens: &[usize]) -> Vec<u32> {
    let args: Vec<_> = args.map(|arg| (arg.ty, arg.broadcast(lens))).collect();
    let mut scalars = Vec::new();
    let element = |i: usize| {
        scalars.clear();
        scalars.extend(args.iter().map(|(ty, words)| Scalar::from_bits(*ty, words[i])));
        prim.eval(&scalars).bits()
    };
    (0..lens.iter().product()).map(element).collect()
}

fn each_row(x: &Array, summary: impl Fn(&[f32]) -> u32) -> Vec<u32> {
    x.floats().chunks(x.width()).map(summary).collect()
}

fn reduce(reduction: Reduction, row: &[f32]) -> f32 {
    match reduction {
        Reduction::Sum => row.iter().copied().map(f64::from).sum::<f64>() as f32,
        Reduction::Max => row.iter().copied().fold(f32::NEG_INFINITY, f32::max),
    }
}

fn argmax(row: &[f32]) -> u32 {
    let largest = reduce(Reduction::Max, row);
    let first = row.iter().position(|&x| x == largest);
    first.filter(|_| row.iter().all(|x| x.is_finite())).map_or(NO_PICK, |col| col as u32)
}

fn largest(row: &[f32], count: usize) -> Vec<u32> {
    let mut sorted = row.to_vec();
    sorted.sort_by(|a, b| b.total_cmp(a));
    cast_slice(&sorted[..count]).to_vec()
}

fn cutoff((values, weights): (&[f32], &[u32]), goal: u32) -> f32 {
    let (mut sorted, mut sum) = (Vec::from_iter(values.iter().zip(weights)), 0);
    sorted.sort_by(|a, b| b.0.total_cmp(a.0));
    let last = sorted.into_iter().find(|&(_, weight)| {
        sum += weight;
        goal > 0 && sum >= goal
    });
    last.map_or(f32::MIN, |(&value, _)| value)
}

fn top_k(row: &[f32], count: usize) -> Vec<u32> {
    let mut cols = Vec::from_iter(0..row.len() as u32);
    cols.sort_by(|&a, &b| {
        let (a, b) = (row[a as usize], row[b as usize]);
        b.partial_cmp(&a).unwrap_or(b.is_nan().cmp(&a.is_nan()))
    });
    cols[..count].to_vec()
}

fn gather(ids: &Array, entries: usize, entry: impl Fn(usize) -> Vec<u32>) -> Vec<u32> {
    ids.words().iter().flat_map(|&id| entry((id as usize).min(entries - 1))).collect()
}

fn decode(matrix: &Tensor, row: usize) -> Vec<f32> {
    let mut values = vec![0.0; matrix.width()];
    matrix.format.decode(matrix.row(row), &mut values);
    values
}

/// Summed in eight interleaved parts, which the processor can work on at once.
fn dot(a: &[f32], b: &[f32]) -> f64 {
    let mut sums = [0.0; 8];
    for (a, b) in a.as_chunks::<8>().0.iter().zip(b.as_chunks::<8>().0) {
        (0..8).for_each(|i| sums[i] += f64::from(a[i]) * f64::from(b[i]));
    }
    sums.iter().sum()
}

fn linear(x: &Array, weights: &Tensor) -> Vec<u32> {
    let column = |n: usize| {
        let weights = decode(weights, n);
        each_row(x, |row| (dot(row, &weights) as f32).to_bits())
    };
    let columns: Vec<Vec<u32>> = (0..weights.rows()).into_par_iter().map(column).collect();
    (0..x.lens[0]).flat_map(|row| columns.iter().map(move |column| column[row])).collect()
}

fn indexed_linear(op: &IndexedLinear, weights: &Tensor, value: Values) -> Vec<u32> {
    let (x, ids) = (value(op.x), value(op.ids));
    let (slots, experts, stride) = (ids.width(), weights.shape[0], weights.shape[1]);
    let expert_of = |pair: usize| (ids.words()[pair] as usize).min(experts - 1);
    let input = |pair: usize| {
        let row = if x.lens.len() == 2 { pair / slots } else { pair };
        &x.floats()[row * x.width()..][..x.width()]
    };
    // A column's sums, with each expert's row decoded once.
    let column = |col: usize| {
        let mut decoded: Vec<Option<Vec<f32>>> = vec![None; experts];
        let of_pair = |pair: usize| {
            let row = || decode(weights, expert_of(pair) * stride + col);
            dot(input(pair), decoded[expert_of(pair)].get_or_insert_with(row))
        };
        let sums = Vec::from_iter((0..ids.words().len()).map(of_pair));
        let terms = sums.chunks(if op.summed { slots } else { 1 });
        Vec::from_iter(terms.map(|terms| (terms.iter().sum::<f64>() as f32).to_bits()))
    };
    let columns: Vec<Vec<u32>> = op.columns.clone().into_par_iter().map(column).collect();
    (0..columns[0].len()).flat_map(|row| columns.iter().map(move |column| column[row])).collect()
}

fn matmul(a: &Array, b: &Array, lens: &[usize]) -> Vec<u32> {
    let (batch, k, n) = (&lens[..lens.len() - 2], a.width(), b.width());
    let m = lens[batch.len()];
    let (a, b) = (a.broadcast(&[batch, &[m, k]].concat()), b.broadcast(&[batch, &[k, n]].concat()));
    let mut out = Vec::new();
    for (a, b) in cast_slice::<_, f32>(&a).chunks(m * k).zip(cast_slice::<_, f32>(&b).chunks(k * n))
    {
        for (row, col) in a.chunks(k).flat_map(|row| (0..n).map(move |col| (row, col))) {
            let sum: f64 = (0..k).map(|i| f64::from(row[i]) * f64::from(b[i * n + col])).sum();
            out.push((sum as f32).to_bits());
        }
    }
    out
}

fn rope(x: &Array, table: &Array, pairing: Pairing) -> Vec<u32> {
    let (mut out, size) = (x.words().to_vec(), x.width());
    for (n, head) in cast_slice_mut::<_, f32>(&mut out).chunks_mut(size).enumerate() {
        let table = &table.floats()[n / x.lens[1] * table.width()..][..table.width()];
        for (pair, &[cos, sin]) in table.as_chunks().0.iter().enumerate() {
            let (i, j) = match pairing {
                Pairing::Adjacent => (2 * pair, 2 * pair + 1),
                Pairing::Neox => (pair, pair + table.len() / 2),
            };
            (head[i], head[j]) = (head[i] * cos - head[j] * sin, head[i] * sin + head[j] * cos);
        }
    }
    out
}

/// By Sylvester's matrix.
fn hadamard(x: &Array, size: usize) -> Vec<u32> {
    let element = |run: &[f32], i: usize| {
        let sign = |j: usize| if (i & j).count_ones() % 2 == 1 { -1.0 } else { 1.0 };
        let sum: f64 = run.iter().enumerate().map(|(j, &x)| sign(j) * f64::from(x)).sum();
        ((sum / (size as f64).sqrt()) as f32).to_bits()
    };
    x.floats().chunks(size).flat_map(|run| (0..size).map(move |i| element(run, i))).collect()
}

fn attend(attention: &Attention, value: Values) -> Vec<u32> {
    let &Attention { queries, keys, values, pages, sequences, positions, scale, window, .. } =
        attention;
    let (sinks, cap) = (attention.sinks.map(value), attention.cap.map(f64::from));
    let starts = attention.starts.map(value);
    let capped = |score: f64| cap.map_or(score, |cap| cap * (score / cap).tanh());
    let [queries, keys, values, pages, sequences, positions] =
        [queries, keys, values, pages, sequences, positions].map(value);
    let (heads, kv_heads, size) = (queries.lens[1], keys.lens[1], queries.width());
    let head = |(n, query): (usize, &[f32])| {
        let (row, kv_head) = (n / heads, n % heads / (heads / kv_heads));
        let pages = &pages.words()[sequences.words()[row] as usize * pages.width()..];
        let place = |p: usize| {
            let cell = pages[p / PAGE] as usize * PAGE + p % PAGE;
            (cell * kv_heads + kv_head) * size
        };
        let end = positions.words()[row] as usize + 1;
        let start = starts.as_ref().map_or(0, |starts| starts.words()[row] as usize);
        let start = start.max(end.saturating_sub(window.unwrap_or(end)));
        let places: Vec<usize> = (start..end).map(place).collect();
        let (keys, values) = (keys.floats(), values.floats());
        let score = |&at: &usize| capped(dot(query, &keys[at..][..size]) * f64::from(scale));
        let scores: Vec<f64> = places.iter().map(score).collect();
        let sink = sinks.as_ref().map_or(f64::NEG_INFINITY, |all| all.floats()[n % heads].into());
        let largest = scores.iter().copied().fold(sink, f64::max);
        let weights: Vec<f64> = scores.iter().map(|score| (score - largest).exp()).collect();
        let total = weights.iter().sum::<f64>() + (sink - largest).exp();
        (0..size).map(move |i| {
            let terms = places.iter().zip(&weights).map(|(at, w)| w * f64::from(values[at + i]));
            ((terms.sum::<f64>() / total) as f32).to_bits()
        })
    };
    queries.floats().par_chunks(size).enumerate().flat_map_iter(head).collect()
}
