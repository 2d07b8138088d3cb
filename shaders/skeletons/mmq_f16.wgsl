// Matmul on cooperative matrices: f16 inputs, f32 accumulators.
//
// Weights are dequantized to f16 in shared memory, after the activations.

// A row of a tile, in vectors of four f16, padded to avoid bank conflicts.
const STRIDE: u32 = DEPTH * 8u + 2u;
const F16_QUADS: u32 = (TILE_M + TILE_N) * STRIDE;
const INPUT_LOADS: u32 = (TILE_M * DEPTH * 4u + THREADS - 1u) / THREADS;
const A_FRAGMENTS: u32 = 1u;
const B_FRAGMENTS: u32 = FRAGMENTS_N;

alias Input = array<vec4<u32>, INPUT_LOADS>;

fn fetch_input(first_unit: u32) -> Input {
    var eights: Input;
    for (var i: u32 = 0u; i < INPUT_LOADS; i++) {
        let item: u32 = i * THREADS + thread;
        let row: u32 = input_row(item / (DEPTH * 4u));
        let eight: u32 = first_unit * 4u + item % (DEPTH * 4u);
        if IS_GATHERED == 0u {
            eights[i] = input[row * UNITS * 4u + eight];
        } else {
            eights[i] = input[gathered_row(row, eight / 4u * UNIT) * INPUT_UNITS * 4u + eight % (INPUT_UNITS * 4u)];
        }
    }
    return eights;
}

fn store_input(eights: Input) {
    for (var i: u32 = 0u; i < INPUT_LOADS; i++) {
        let item: u32 = i * THREADS + thread;
        if item >= TILE_M * DEPTH * 4u { continue; }
        let at: u32 = item / (DEPTH * 4u) * STRIDE + item % (DEPTH * 4u) * 2u;
        f16_tile[at] = as_f16x4(eights[i].xy);
        f16_tile[at + 1u] = as_f16x4(eights[i].zw);
    }
}

fn store_weights(segment: u32, weight_row: u32, unit: u32, words: Words) {
    let at: u32 = (TILE_M + place_of(segment, weight_row)) * STRIDE + unit * 8u;
    // Where the operands have one format, the hook has no branch.
    var weights: array<vec4<f16>, 8> = dequantize(select(2u * segment, 2u * segment + 1u, is_second(segment, weight_row)), words);
    for (var quad: u32 = 0u; quad < 8u; quad++) { f16_tile[at + quad] = weights[quad]; }
}

fn multiply(segment: u32) {
    const DEEP: u32 = DEPTH * UNIT / SIDE;
    if FEW_REGISTERS {
        for (var k: u32 = 0u; k < opaque(DEEP); k++) { multiply_fragments(k); }
    } else {
        for (var k: u32 = 0u; k < DEEP; k++) { multiply_fragments(k); }
    }
}

fn multiply_fragments(k: u32) {
    for (var j: u32 = 0u; j < FRAGMENTS_N; j++) {
        load_b_column_major(j, (TILE_M + left() + j * SIDE) * STRIDE + k * SIDE / 4u, STRIDE);
    }
    for (var i: u32 = 0u; i < FRAGMENTS_M; i++) {
        load_a(0u, (top() + i * SIDE) * STRIDE + k * SIDE / 4u, STRIDE);
        for (var j: u32 = 0u; j < FRAGMENTS_N; j++) { multiply_add(0u, j, i * FRAGMENTS_N + j); }
    }
}
