// Matmul on int8 cooperative matrices, whose exact sums are scaled unit by unit.
//
// A stage holds the codes of the activations and then of the weights, as the bits of f16, and apart
// from them four factors for each unit of each of their rows. Which element of a matrix a lane holds
// is opaque. So a factor for each row, or for each column, is loaded as a whole matrix with a stride
// of zero, and scales the sums element by element.

// Strides count vectors of eight codes. A unit of weights takes WEIGHT_UNIT: with room for it, a
// gap of zeros lies between two sub-blocks that have scales of their own.
const INPUT_STRIDE: u32 = DEPTH * 4u + 2u;
const WEIGHT_STRIDE: u32 = DEPTH * WEIGHT_UNIT + 2u;
const WEIGHTS: u32 = TILE_M * INPUT_STRIDE;
const F16_QUADS: u32 = WEIGHTS + TILE_N * WEIGHT_STRIDE;
const FACTOR_QUADS: u32 = DEPTH * (TILE_M + TILE_N);
// A subgroup's matrices down its tile, and along a unit.
const ROW_MATRICES: u32 = FRAGMENTS_M * DOWN;
const STEPS: u32 = UNIT / K;
// 1.5 * 2^23. An integer added to its bits is added to its value, which spares a conversion.
const BIAS: f32 = 12582912.0;
const BIAS_BITS: u32 = 0x4b400000u;
const INPUT_LOADS: u32 = (TILE_M * DEPTH + THREADS - 1u) / THREADS;

var<workgroup> factors: array<vec4<f32>, FACTOR_QUADS>;

alias Input = array<array<vec4<u32>, PIECES>, INPUT_LOADS>;
// Sums of int8, as i32.
alias Integers = coop_mat8x8<f16, C>;

// Two more that stand for instructions, as in elements.wgsl.
fn matrix_filled(bits: u32) -> Integers { return Integers(); }
fn matrix_from_bits(integers: Integers) -> Accumulator { return Accumulator(); }

// Two operands share their matrices, so each is treated as the more demanding of them.
fn parts(segment: u32) -> u32 {
    return 1u + u32(has_sub_blocks(2u * segment) || has_sub_blocks(last_operand(segment)));
}

fn last_operand(segment: u32) -> u32 {
    return 2u * segment + segment_operands(segment) - 1u;
}

fn fetch_input(first_unit: u32) -> Input {
    var units: Input;
    for (var i: u32 = 0u; i < INPUT_LOADS; i++) {
        let item: u32 = i * THREADS + thread;
        let at: u32 = (input_row(item / DEPTH) * UNITS + first_unit + item % DEPTH) * PIECES;
        units[i] = array(input[at], input[at + 1u], input[at + 2u]);
    }
    return units;
}

fn store_input(units: Input) {
    for (var i: u32 = 0u; i < INPUT_LOADS; i++) {
        let item: u32 = i * THREADS + thread;
        if item >= TILE_M * DEPTH { continue; }
        let at: u32 = item / DEPTH * INPUT_STRIDE + item % DEPTH * 4u;
        store_codes(at, units[i][0]);
        store_codes(at + 2u, units[i][1]);
        store_factors(item / DEPTH, item % DEPTH, bitcast<vec4<f32>>(units[i][2]));
    }
}

fn store_weights(segment: u32, weight_row: u32, unit: u32, words: Words) {
    let codes: Codes = decode_weight_row(segment, weight_row, words);
    let at: u32 = WEIGHTS + place_of(segment, weight_row) * WEIGHT_STRIDE + unit * WEIGHT_UNIT;
    let gap: bool = WEIGHT_UNIT > 4u && parts(segment) == 2u;
    store_codes(at, codes.low);
    store_codes(at + 2u, select(codes.high, vec4(0u), gap));
    if gap { store_codes(at + 4u, codes.high); }
    store_factors(TILE_M + place_of(segment, weight_row), unit, vec4(codes.factors.xy, -codes.factors.zw));
}

fn store_codes(at: u32, codes: vec4<u32>) {
    f16_tile[at] = as_f16x4(codes.xy);
    f16_tile[at + 1u] = as_f16x4(codes.zw);
}

fn factors_at(place: u32, unit: u32, which: u32) -> u32 {
    return ((4u * unit + which) * (TILE_M + TILE_N) + place) / 4u;
}

fn store_factors(place: u32, unit: u32, four: vec4<f32>) {
    for (var which: u32 = 0u; which < 4u; which++) { factors[factors_at(place, unit, which)][place % 4u] = four[which]; }
}

fn multiply(segment: u32) {
    for (var unit: u32 = 0u; unit < DEPTH; unit++) {
        for (var part: u32 = 0u; part < 2u; part++) {
            if part < parts(segment) { multiply_part(segment, unit, part); }
        }
    }
}

// A matrix that spans the unit finds zeros among the weights in place of the other part.
fn multiply_part(segment: u32, unit: u32, part: u32) {
    let minimums: bool = has_minimum(2u * segment) || has_minimum(last_operand(segment));
    let steps: u32 = max(STEPS / parts(segment), 1u);
    var x: array<MatrixA, ROW_MATRICES * STEPS>;
    var w: array<MatrixB, STEPS>;
    var x_scales: array<Accumulator, ROW_MATRICES>;
    var x_sums: array<Accumulator, ROW_MATRICES>;
    for (var i: u32 = 0u; i < ROW_MATRICES; i++) {
        let at: u32 = (top() + i * M) * INPUT_STRIDE + 4u * unit + part * (STEPS / 2u) * K / 8u;
        for (var k: u32 = 0u; k < STEPS; k++) {
            if k < steps { x[i * STEPS + k] = coopLoadT<MatrixA>(&f16_tile[at + k * K / 8u], INPUT_STRIDE); }
        }
        x_scales[i] = coopLoad<Accumulator>(&factors[factors_at(top() + i * M, unit, 0u)], 0u);
        if minimums {
            x_sums[i] = coopLoad<Accumulator>(&factors[factors_at(top() + i * M, unit, select(1u + part, 3u, parts(segment) == 1u))], 0u);
        }
    }

    for (var j: u32 = 0u; j < FRAGMENTS_N * ACROSS; j++) {
        let at: u32 = WEIGHTS + (left() + j * N) * WEIGHT_STRIDE + WEIGHT_UNIT * unit + 2u * part;
        for (var k: u32 = 0u; k < STEPS; k++) {
            if k < steps { w[k] = coopLoad<MatrixB>(&f16_tile[at + k * K / 8u], WEIGHT_STRIDE); }
        }
        let scales: Accumulator = coopLoadT<Accumulator>(&factors[factors_at(TILE_M + left() + j * N, unit, part)], 0u);
        // A scale is an f16 times a few bits, so its product with the bias is exact.
        let biases: Accumulator = scales * -BIAS;
        var offsets: Accumulator;
        if minimums { offsets = coopLoadT<Accumulator>(&factors[factors_at(TILE_M + left() + j * N, unit, 2u + part)], 0u); }
        for (var i: u32 = 0u; i < ROW_MATRICES; i++) {
            var biased: Integers = matrix_filled(BIAS_BITS);
            for (var k: u32 = 0u; k < STEPS; k++) {
                if k < steps { biased = coopMultiplyAdd(x[i * STEPS + k], w[k], biased); }
            }
            let n: u32 = sum_at(i / DOWN * FRAGMENTS_N + j / ACROSS, i % DOWN, j % ACROSS);
            sums[n] = fma_elements(fma_elements(matrix_from_bits(biased), scales, biases), x_scales[i], sums[n]);
            if minimums { sums[n] = fma_elements(offsets, x_sums[i], sums[n]); }
        }
    }
}
