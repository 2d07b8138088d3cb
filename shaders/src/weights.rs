//! The hooks that read packed weights, generated from their packing and their format's decoder.
//!
//! `fetch` only loads and the others only compute, so that a skeleton can keep loads in flight.

use whipcrack_core::expr::{Expr, Node, Prim};
use whipcrack_core::formats::Quantized;
use whipcrack_core::packing::{Decoder, Packing, Stream, UNIT};
use whipcrack_lowering::{Matrix, factor_of, has_minimum, has_sub_blocks};

use crate::body::Body;
use crate::source::{Source, skeleton};

/// Adds `fetch`, and `dequantize`, which gives f32.
pub(crate) fn as_f32(source: &mut Source, matrices: &[Matrix]) {
    fetch(source, matrices);
    for_each(
        source,
        matrices,
        "dequantize(which: u32, words: Words) -> array<vec4<f32>, 8>",
        |body, packing, _| dequantize(body, packing, "f32", "scale_codes"),
    );
}

/// The same, but `dequantize` gives f16.
pub(crate) fn as_f16(source: &mut Source, matrices: &[Matrix]) {
    fetch(source, matrices);
    source.f16_levels = true;
    let signature = "dequantize(which: u32, words: Words) -> array<vec4<f16>, 8>";
    for_each(source, matrices, signature, |body, packing, _| {
        dequantize(body, packing, "f16", "scale_to_f16")
    });
}

/// Adds `fetch`, and `decode`, which gives int8 codes for `dot_unit`.
pub(crate) fn as_int8(source: &mut Source, matrices: &[Matrix]) {
    fetch(source, matrices);
    for_each(source, matrices, "decode(which: u32, words: Words) -> Codes", decode);
    let plan = source.plan;
    let fact = |holds: fn(&Decoder) -> bool| {
        matrices.iter().map(move |matrix| {
            (matrix.number, holds(&Decoder::of(plan[matrix.buffer].packing().format)))
        })
    };
    source.table("has_sub_blocks", "bool", fact(has_sub_blocks));
    source.table("has_minimum", "bool", fact(has_minimum));
    source.include(skeleton!("quantize"));
    source.include(skeleton!("integer_dot"));
}

fn for_each(
    source: &mut Source,
    matrices: &[Matrix],
    signature: &str,
    hook: impl Fn(Body, &Packing, &Matrix) -> String,
) {
    let plan = source.plan;
    let case = |matrix: &Matrix| {
        (matrix.number, hook(Body::new(source), plan[matrix.buffer].packing(), matrix))
    };
    let cases: Vec<(usize, String)> = matrices.iter().map(case).collect();
    source.cases(signature, cases);
}

fn fetch(source: &mut Source, matrices: &[Matrix]) {
    let words = |matrix: &Matrix| {
        source.plan[matrix.buffer].packing().streams.iter().map(Stream::words).sum()
    };
    let most: usize = matrices.iter().map(words).max().expect("a step reads some weights");
    source.alias("Words", format!("array<u32, {most}>"));
    source.include(skeleton!("codes"));
    for_each(
        source,
        matrices,
        "fetch(which: u32, col: u32, unit: u32) -> Words",
        |mut body, packing, matrix| {
            let (tile, line) = (&matrix.row / packing.tile_rows, &matrix.row % packing.tile_rows);
            let (tile, line) = (body.value(&tile, 0), body.value(&line, 0));
            let mut words: Vec<String> = Vec::new();
            for (n, stream) in packing.streams.iter().enumerate() {
                let &Stream { bytes, units, offset } = stream;
                let (stride, first, rows) =
                    (packing.tile_bytes / bytes, offset / bytes, packing.tile_rows);
                body.line(&format!("let at{n}: u32 = {tile} * {stride}u + {line} + unit / {units}u * {rows}u + {first}u;"));
                let ty =
                    if bytes <= 4 { "u32".into() } else { format!("vec{}<u32>", stream.words()) };
                let view = body.source.view(matrix.buffer, &ty);
                let record = match bytes {
                    1 | 2 => {
                        let (each, bits) = (4 / bytes, 8 * bytes);
                        format!("{view}[at{n} / {each}u] >> (at{n} % {each}u * {bits}u)")
                    }
                    _ => format!("{view}[at{n}]"),
                };
                body.line(&format!("let record{n}: {ty} = {record};"));
                match stream.words() {
                    1 => words.push(format!("record{n}")),
                    len => words.extend((0..len).map(|word| format!("record{n}[{word}]"))),
                }
            }
            words.resize(most, "0u".into());
            body.returning(&format!("Words({})", words.join(", ")))
        },
    );
}

fn decode(mut body: Body, packing: &Packing, _: &Matrix) -> String {
    let Decoder::Codes { codes, scales, mins } = Decoder::of(packing.format) else {
        unreachable!("float weights take float activations")
    };
    let factors: Vec<Expr> = [&scales, &mins]
        .into_iter()
        .flat_map(|values| [0, UNIT - 1].map(|weight| factor_of(values, weight)))
        .collect();
    let vectors = [&codes[..4], &codes[4..], &factors].map(|values| vector(&mut body, values));
    body.returning(&format!("Codes({})", vectors.join(", ")))
}

/// `scale` is the function that turns a word of codes into four weights of type `ty`.
fn dequantize(mut body: Body, packing: &Packing, ty: &str, scale: &str) -> String {
    let quads: Vec<String> = match Decoder::of(packing.format) {
        Decoder::Floats(values) => values
            .chunks(4)
            .map(|quad| format!("vec4<{ty}>({})", vector(&mut body, quad)))
            .collect(),
        Decoder::Codes { codes, scales, mins } => {
            let signed = packing.format.quantized().is_some_and(Quantized::signed);
            let quad = |(quad, code): (usize, &Expr)| {
                let (function, word, last) = match code.node() {
                    Node::Apply(Prim::LookUp(table), indices) if body.source.f16_levels => {
                        ("scale_levels", &indices[0], format!("{}u", body.source.levels(table)))
                    }
                    _ => (scale, code, signed.to_string()),
                };
                let args = [word.clone(), factor_of(&scales, 4 * quad), factor_of(&mins, 4 * quad)]
                    .map(|arg| body.value(&arg, 0));
                format!("{function}({}, {last})", args.join(", "))
            };
            codes.iter().enumerate().map(quad).collect()
        }
    };
    body.returning(&format!("array(\n    {}\n)", quads.join(",\n    ")))
}

fn vector(body: &mut Body, values: &[Expr]) -> String {
    let values: Vec<String> = values.iter().map(|value| body.value(value, 0)).collect();
    format!("vec4({})", values.join(", "))
}
