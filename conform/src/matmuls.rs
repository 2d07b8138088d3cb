//! Cases for every weight format, and for what is fused into matmuls.

use whipcrack_core::formats::{
    self, BF16, F16, F32, Format, IQ3_S, NVFP4, Q4_0, Q4_K, Q5_0, Q6_K, Q8_0,
};
use whipcrack_core::graph::{Dim, Pairing, Shape};
use whipcrack_runtime::probes::{
    Batch, F16_ERROR, F32_ERROR, Harness, INT8_ERROR, feed_forward, narrow,
};

use super::Case;
use super::case::Cases;

pub(super) fn cases() -> Vec<Case> {
    let batches = [Batch::decode(1), Batch::decode(3), Batch::prompt(33)];
    let mut cases = vec![Batch::prompt(33).case("matmul/33x256 by 256x17", INT8_ERROR, narrow)];
    for &format in formats::ALL {
        let name = |what: &str| format!("format/{} {what}", format.name);
        // A real width that is no multiple of 256, where the format allows one.
        let width = if format.block > 32 { 768 } else { 608 };
        let gather = Batch::prompt(5).case(&name("gather"), F32_ERROR, move |b| {
            b.output(b.weights(format, &[21, width]).gather(b.ids(|row| 7 * row)));
        });
        cases.push(if format == &Q4_K { gather } else { gather.lengthy() });
        // These two stand for the formats that have no encoder.
        let on_every_path = format.has_encoder() || [&IQ3_S, &NVFP4].contains(&format);
        let limit = if format.quantized().is_some() { INT8_ERROR } else { F16_ERROR };
        cases.extend(batches.map(|batch| {
            let case = batch.case(&name("matmul"), limit, move |b| {
                b.output(b.input(&[width]).linear(b.weights(format, &[77, width])))
            });
            if on_every_path { case } else { case.lengthy() }
        }));
    }
    // Enough columns for the largest tiles, and no whole number of any.
    cases.push(Batch::prompt(150).case("fusion/glu of two float formats", F16_ERROR, |b| {
        let x = b.input(&[96]);
        let [gate, up] = [&BF16, &F32].map(|format| x.linear(b.weights(format, &[4300, 96])));
        b.output(gate.silu() * up);
    }));
    // Only prefill narrows activations to f16.
    cases.push(Batch::prompt(40).case(
        "matmul/activations past the range of f16",
        INT8_ERROR,
        |b| {
            let x = b.input(&[256]) * b.filled(&[1], |row| [1e6, 1.0, 3e4, 1e12][row % 4]);
            for format in [&F16, &Q4_K] {
                b.output(x.linear(b.weights(format, &[64, 256])).rms_norm(1e-6));
            }
            let (x, ids) = (x.reshape_rows(&[2, 128]), b.g.iota(Dim::Fixed(2)));
            let ids = ids.expand(Shape::new(x.rows(), &[2]));
            b.output(x.summed_linear(b.weights(&Q8_0, &[2, 64, 128]), ids).rms_norm(1e-6));
        },
    ));
    for batch in [Batch::decode(1), Batch::decode(11), Batch::prompt(150)] {
        cases.extend([
            batch.case("matmul/sums past the range of f16", F16_ERROR, |b| {
                for format in [&F16, &Q8_0] {
                    b.output(b.filled(&[4096], |_| 20.0).linear(b.uniform(
                        format,
                        &[8, 4096],
                        1.0,
                    )));
                }
            }),
            batch.case("matmul/long rows", INT8_ERROR, |b| {
                b.output(b.input(&[14336]).rms_norm(1e-6).linear(b.weights(&Q4_0, &[24, 14336])));
            }),
            batch.case("matmul/many columns", INT8_ERROR, |b| {
                b.output(b.input(&[64]).linear(b.weights(&Q5_0, &[13000, 64])))
            }),
            batch.case("fusion/siblings, bias and rope", INT8_ERROR, projections),
            batch.case("fusion/norms around a residual, into int8", INT8_ERROR, |b| {
                sandwich(b, &Q4_0)
            }),
            batch.case("fusion/norms around a residual, into floats", F16_ERROR, |b| {
                sandwich(b, &F32)
            }),
            batch.case("fusion/glu of floats and int8", 1.5 * INT8_ERROR, |b| {
                feed_forward(b, &F16, &Q8_0)
            }),
        ]);
        let small = Batch { buffer_bytes: Some(batch.rows.max(64) * 2100), ..batch };
        cases.push(small.case("fusion/shards", INT8_ERROR, |b| {
            let table = b.weights(&Q8_0, &[500, 512]);
            b.output(table.gather(b.ids(|row| (499 + 131 * row) % 500)).linear(table));
            b.output(b.input(&[512]).linear(b.weights(&F32, &[500, 512])));
        }));
    }
    cases
}

fn projections(b: &Harness) {
    let (x, table) = (b.input(&[256]).rms_norm(1e-6) * b.weights(&F32, &[256]), b.input(&[48]));
    let project = |format: &'static Format, heads: usize| {
        (x.linear(b.weights(format, &[heads * 48, 256])) + b.weights(&F32, &[heads * 48]))
            .reshape_rows(&[heads, 48])
    };
    b.output(project(&Q4_K, 3).rope(table, Pairing::Neox));
    b.output(project(&Q5_0, 1).rope(table, Pairing::Adjacent));
    b.output(project(&Q6_K, 1));
}

/// A sum that is both normalized for a matmul and needed after it.
fn sandwich(b: &Harness, format: &'static Format) {
    let x = b.input(&[2560]) + b.input(&[2560]).rms_norm(1e-6) * b.weights(&F32, &[2560]);
    b.output(x.rms_norm(1e-6).linear(b.weights(format, &[96, 2560])));
    let y = x + b.input(&[2560]).rms_norm(1e-6);
    b.output(y.linear(b.weights(format, &[96, 2560])));
    b.output(y * 2.0);
}
