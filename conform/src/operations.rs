//! Cases for the operations that become generated row kernels, and for selection.

use whipcrack_core::expr::{Prim, Type};
use whipcrack_core::formats::{BF16, F32};
use whipcrack_core::graph::{Dim, Element, Op, Pairing, Reduction, Shape};
use whipcrack_runtime::probes::{Batch, F32_ERROR, Harness};

use super::Case;
use super::case::Cases;

pub(super) fn cases() -> Vec<Case> {
    let batch = Batch::prompt(5);
    vec![
        batch.case("op/float arithmetic", F32_ERROR, floats),
        batch.case("op/integer arithmetic", 0.0, integers),
        batch.case("op/activations of large values", F32_ERROR, |b| {
            let x = b.filled(&[6], |i| [30.0, -30.0, 100.0, -100.0, 0.0, 1.5][i % 6]);
            b.output(x.gelu());
            b.output(x.silu());
            b.output(x.sigmoid() + x.softplus());
        }),
        batch.case("op/views", 0.0, views),
        batch.case("op/a row for each part of a token", F32_ERROR, |b| {
            let parts = b.input(&[4, 24]).reshape(Shape::new(Dim::TOKENS.times(4), &[24]));
            let numbers = b.g.iota(parts.rows()).cast(Type::F32).reshape_rows(&[1]);
            b.output((parts.rms_norm(1e-6) + numbers).reshape(Shape::new(Dim::TOKENS, &[96])));
        }),
        batch.case("op/reductions", F32_ERROR, |b| {
            b.output(b.input(&[3, 37]).reduce(Reduction::Max));
            b.output(b.input(&[9000]).map(Prim::Abs).reduce(Reduction::Sum));
            b.output(b.input(&[1001]).softmax());
        }),
        batch.case("op/norms", F32_ERROR, |b| {
            b.output(b.input(&[576]).rms_norm(1e-5) * b.weights(&F32, &[576]));
            b.output(b.input(&[3, 80]).rms_norm(1e-6) * b.weights(&BF16, &[80]));
            b.output(b.input(&[19, 128]).rms_norm(1e-6));
        }),
        batch.case("op/batched matmul", F32_ERROR, |b| {
            b.output(b.input(&[3, 7]).matmul(b.input(&[7, 2])));
            b.output(b.input(&[33]).matmul(b.weights(&F32, &[33, 17])));
        }),
        batch.case("op/rope", F32_ERROR, |b| {
            for pairing in [Pairing::Adjacent, Pairing::Neox] {
                // A whole head, a part that divides it, and one that does not.
                for rotated in [48, 16, 36] {
                    b.output(b.input(&[3, 48]).rope(b.input(&[rotated]), pairing));
                }
            }
        }),
        batch.case("op/hadamard", F32_ERROR, |b| {
            b.output(b.input(&[3, 128]).hadamard(64));
            b.output(b.input(&[12]).hadamard(4));
        }),
        batch.case("op/gather and scatter", 0.0, |b| {
            let table = b.state(Element::F32, Shape::fixed(&[9, 7]), vec![0; 63]);
            let table = table.scatter(b.ids(|row| 8 - 2 * row), b.input(&[7]));
            b.output(table.gather(b.ids(|row| 3 * row)));
            b.output(b.input(&[7]).gather(b.ids(|row| row / 2)));
        }),
        batch.case("op/argmax", 0.0, |b| {
            b.output(b.input(&[150_001]).argmax());
            b.output(b.filled(&[700], |i| -f32::from(i % 700 % 300 != 299)).argmax());
            let spoilers = [f32::NAN, f32::INFINITY, f32::NEG_INFINITY, 1.0, -0.0];
            let picks = b.filled(&[3], |i| if i % 3 == 1 { spoilers[i / 3] } else { 0.0 }).argmax();
            b.output(picks + 2_u32);
        }),
        batch.case("op/largest", 0.0, |b| {
            b.output(b.input(&[262_208]).largest(64));
            b.output((b.input(&[70]) - 1.0).largest(64));
            // Ties, and the largest values all in a few of a workgroup's threads.
            b.output(b.filled(&[5000], |i| (i % 1000 / 990) as f32).largest(60));
            b.output(b.filled(&[40_000], |i| (i % 256 * 1000 + i / 256) as f32).largest(33));
        }),
        Batch::decode(3).case("fusion/norms and rope of heads", F32_ERROR, heads),
        batch.case("fusion/norms and rope of heads", F32_ERROR, heads),
    ]
}

fn heads(b: &Harness) {
    let table = b.input(&[96]);
    let [q, k, v] = [5, 2, 2].map(|heads| b.input(&[heads, 96]).rms_norm(1e-6));
    let q = (q * b.weights(&F32, &[96])).rope(table, Pairing::Neox);
    [q, k.rope(table, Pairing::Adjacent), v].into_iter().for_each(|heads| b.output(heads));
}

fn floats(b: &Harness) {
    let (x, y) = (b.input(&[3, 7]), b.input(&[3, 1]));
    let positive = x.map(Prim::Abs) + 0.5;
    b.output((x - y) * x / positive + x.map(Prim::Neg).map(Prim::Exp));
    let literal = |value: f32| b.g.push(Op::Scalar(value.into()));
    b.output(x * literal(0.5).map(Prim::Tanh) + literal(100.0).map(Prim::Exp).zip(Prim::Min, 1.0));
    b.output(positive.map(Prim::Log) + positive.map(Prim::Rsqrt) + x.map(Prim::Tanh));
    b.output(x.zip(Prim::Less, y).select(x.zip(Prim::Max, -0.25), y.zip(Prim::Min, 0.25)));
}

fn integers(b: &Harness) {
    let x = b.ids(|row| 1000 * row + 7).reshape_rows(&[1]) + b.g.iota(Dim::Fixed(12));
    let mixed = (x * 0x9e37_79b1_u32) ^ x.zip(Prim::Shl, 3_u32).zip(Prim::Or, 5_u32);
    b.output((mixed >> 20_u32) + (x - 9_u32) % 11_u32 + x / 3_u32 + x.zip(Prim::And, 6_u32));
    let (even, small) = ((x % 2_u32).zip(Prim::Equal, 0_u32), x.zip(Prim::Less, 2010_u32));
    b.output(even.zip(Prim::And, small));
    b.output(
        even.zip(Prim::Or, small).select(x.zip(Prim::Min, 1012_u32), x.zip(Prim::Max, 3012_u32)),
    );
    b.output((b.input(&[12]).map(Prim::Abs) * 64.0).map(Prim::Cast(Type::U32)));
}

fn views(b: &Harness) {
    let x = b.input(&[4, 6]);
    b.output(x.permute(&[0, 2, 1]).reshape_rows(&[3, 8]).slice(2, 1..6));
    b.output(x.concat(b.input(&[4, 3]), 2).concat(b.input(&[1, 9]), 1));
    let fixed = b.weights(&F32, &[6, 10]);
    b.output(fixed.permute(&[1, 0]).reshape(Shape::fixed(&[4, 15])).slice(0, 1..3));
}
