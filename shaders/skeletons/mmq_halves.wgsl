// Matrix times matrix on cooperative matrices: halves in, sums in single precision.
//
// Weights are decoded to halves in shared memory, after the activations.

// A line of a tile, in fours of halves, with padding that spreads lines over the banks.
const STRIDE: u32 = DEPTH * 8u + 2u;
const HALF_QUADS: u32 = (TOKENS + LINES) * STRIDE;
const INPUT_LOADS: u32 = (TOKENS * DEPTH * 4u + THREADS - 1u) / THREADS;
const LEFTS: u32 = 1u;
const RIGHTS: u32 = FRAGMENTS_ACROSS;

alias Input = array<vec4<u32>, INPUT_LOADS>;

fn fetch_input(first_row: u32, first_unit: u32) -> Input {
    var eights: Input;
    for (var i: u32 = 0u; i < INPUT_LOADS; i++) {
        let item: u32 = i * THREADS + thread;
        let row: u32 = min(first_row + item / (DEPTH * 4u), row_count() - 1u);
        eights[i] = input[(row * UNITS + first_unit) * 4u + item % (DEPTH * 4u)];
    }
    return eights;
}

fn store_input(eights: Input) {
    for (var i: u32 = 0u; i < INPUT_LOADS; i++) {
        let item: u32 = i * THREADS + thread;
        if item >= TOKENS * DEPTH * 4u { continue; }
        let at: u32 = item / (DEPTH * 4u) * STRIDE + item % (DEPTH * 4u) * 2u;
        halves[at] = four_halves(eights[i].xy);
        halves[at + 1u] = four_halves(eights[i].zw);
    }
}

fn store_weights(segment: u32, line: u32, unit: u32, words: Words) {
    let at: u32 = (TOKENS + place_of(segment, line)) * STRIDE + unit * 8u;
    if is_second(segment, line) {
        store_unit(at, dequantize(2u * segment + 1u, words));
    } else {
        store_unit(at, dequantize(2u * segment, words));
    }
}

fn store_unit(at: u32, weights: array<vec4<f16>, 8>) {
    for (var quad: u32 = 0u; quad < 8u; quad++) { halves[at + quad] = weights[quad]; }
}

fn multiply(segment: u32) {
    for (var k: u32 = 0u; k < DEPTH * UNIT / SIDE; k++) {
        for (var j: u32 = 0u; j < FRAGMENTS_ACROSS; j++) {
            load_right_columns(j, (TOKENS + left() + j * SIDE) * STRIDE + k * SIDE / 4u, STRIDE);
        }
        for (var i: u32 = 0u; i < FRAGMENTS_DOWN; i++) {
            load_left(0u, (top() + i * SIDE) * STRIDE + k * SIDE / 4u, STRIDE);
            for (var j: u32 = 0u; j < FRAGMENTS_ACROSS; j++) { multiply_add(0u, j, i * FRAGMENTS_ACROSS + j); }
        }
    }
}
