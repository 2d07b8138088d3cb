//! Cases for a router's top-k, and for matmuls whose rows choose their weights.

use whipcrack_core::expr::Prim;
use whipcrack_core::formats::{self, F16, Format, MXFP4, Q4_0, Q6_K, Q8_0};
use whipcrack_core::graph::{Dim, Element, MAX_EXPERTS, MAX_SLOTS, Shape, Value};
use whipcrack_runtime::probes::{Batch, F16_ERROR, F32_ERROR, Harness, INT8_ERROR};

use super::Case;
use super::case::Cases;

pub(super) fn cases() -> Vec<Case> {
    let mut cases = vec![
        Batch::prompt(5).case("experts/top-k", 0.0, |b| {
            for (width, count) in [(128, 8), (33, MAX_SLOTS), (MAX_EXPERTS, 5), (1, 1)] {
                b.output(b.input(&[width]).top_k(count));
            }
        }),
        Batch::decode(3).case("experts/tied scores", 0.0, |b| {
            b.output(b.filled(&[100], |i| (i * 7 % 5) as f32 - 3.0).top_k(24));
            b.output(b.filled(&[40], |i| [0.0, -0.0, -1.0][i % 3]).top_k(30));
        }),
        Batch::decode(3).case("experts/scores that are not finite", F32_ERROR, not_finite),
    ];
    for batch in [Batch::decode(1), Batch::decode(5), Batch::prompt(70)] {
        cases.extend([
            batch.case("experts/all rows on one expert", INT8_ERROR, |b| {
                both_ways(b, &Q4_0, [5, 40, 96], ids(b, 3, |_, _| 2));
            }),
            batch.case("experts/experts that no row chooses", INT8_ERROR, |b| {
                both_ways(
                    b,
                    &Q8_0,
                    [300, 45, 32],
                    ids(b, 2, |row, slot| [17, 298, 150][(row + slot) % 3]),
                );
            }),
        ]);
        let small = Batch { buffer_bytes: Some(120_000), ..batch };
        cases.push(small.case("experts/shards", INT8_ERROR, |b| {
            both_ways(
                b,
                &Q8_0,
                [11, 128, 192],
                ids(b, 2, |row, slot| (10 + 3 * row + 5 * slot) % 11),
            );
        }));
    }
    for &format in formats::ALL {
        let limit = if format.quantized().is_some() { INT8_ERROR } else { F16_ERROR };
        let width = 96_usize.next_multiple_of(format.block);
        cases.extend([Batch::decode(2), Batch::prompt(20)].map(|batch| {
            let case = batch.case(&format!("format/{} experts", format.name), limit, move |b| {
                // The last of these ids is past the end.
                let (ids, weights) = (
                    ids(b, 3, |row, slot| (row + 2 * slot) % 5),
                    b.weights(format, &[4, 21, width]),
                );
                b.output(b.input(&[3, width]).summed_linear(weights, ids));
            });
            if [&F16, &Q6_K, &MXFP4].contains(&format) { case } else { case.lengthy() }
        }));
    }
    cases
}

fn ids(b: &Harness, slots: usize, id: impl Fn(usize, usize) -> usize) -> Value<'_> {
    let ids = (0..b.batch.rows * slots).map(|n| id(n / slots, n % slots) as u32);
    b.state(Element::U32, Shape::new(Dim::TOKENS, &[slots]), ids.collect())
}

/// With an input that the slots share, and with one for each whose results are summed.
fn both_ways<'g>(b: &'g Harness, format: &'static Format, shape: [usize; 3], ids: Value<'g>) {
    let ([_, rows, width], weights) = (shape, b.weights(format, &shape));
    b.output(b.input(&[width]).indexed_linear(weights, ids, 1..rows));
    b.output(b.input(&[ids.width(), width]).summed_linear(weights, ids));
}

/// A masked expert has no weight. Any other score that is not finite spoils its own row, which
/// still picks real experts.
fn not_finite(b: &Harness) {
    const LOW: f32 = f32::NEG_INFINITY;
    let rows = [
        [LOW, 1.0, LOW, 2.0, LOW],
        [0.5, f32::INFINITY, 2.0, LOW, 1.0],
        [1.0, 3.0, -f32::NAN, f32::INFINITY, f32::NAN],
    ];
    let scores = b.filled(&[5], |i| rows.as_flattened()[i]);
    let ids = scores.top_k(3);
    let weights = scores.take_along(ids).softmax();
    b.output(ids);
    b.output(weights.zip(Prim::Less, 2.0).select(weights, -1.0));
}
