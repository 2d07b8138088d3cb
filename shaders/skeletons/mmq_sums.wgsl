// What the matmuls on cooperative matrices share: how weights come in, and how sums go out.
//
// A workgroup computes a tile of TILE_M by TILE_N, DEPTH units of the inner dimension at a time.
// Subgroups form a grid SUBGROUPS_N wide, and each keeps FRAGMENTS_M by FRAGMENTS_N accumulator
// fragments. The inner dimension is always summed in order, so no choice of tile changes a bit of
// the result.
//
// A matrix's elements cannot be named, so each fragment reaches the epilogue through a small
// staging tile. Two operands are interleaved, half a fragment each, to arrive there together.

const SUBGROUPS: u32 = THREADS / SUBGROUP;
const FRAGMENTS_M: u32 = TILE_M / SIDE / (SUBGROUPS / SUBGROUPS_N);
const FRAGMENTS_N: u32 = TILE_N / SIDE / SUBGROUPS_N;
const SUMS: u32 = FRAGMENTS_M * FRAGMENTS_N;
const STAGED_QUADS: u32 = SUBGROUPS * SIDE * SIDE / 4u;
const WEIGHT_LOADS: u32 = (TILE_N * DEPTH + THREADS - 1u) / THREADS;

var<workgroup> staging: array<vec4<f32>, STAGED_QUADS>;

// With FETCH_BOTH, a thread asks for its unit of both operands, and drops one as it stores the other.
// That costs less than a branch between two fetches, after which NVIDIA's code waits for the loads.
alias Weights = array<array<Words, 2>, WEIGHT_LOADS>;

// The subgroup's first row of activations, and its first of weights.
fn top() -> u32 {
    return thread / SUBGROUP / SUBGROUPS_N * FRAGMENTS_M * SIDE;
}

fn left() -> u32 {
    return thread / SUBGROUP % SUBGROUPS_N * FRAGMENTS_N * SIDE;
}

fn place_of(segment: u32, weight_row: u32) -> u32 {
    const HALF: u32 = SIDE / 2u;
    if segment_operands(segment) == 1u { return weight_row; }
    return weight_row % (TILE_N / 2u) / HALF * SIDE + weight_row / (TILE_N / 2u) * HALF + weight_row % HALF;
}

fn fetch_weights(segment: u32, block: u32, first_unit: u32) -> Weights {
    var weights: Weights;
    for (var i: u32 = 0u; i < WEIGHT_LOADS; i++) {
        let item: u32 = i * THREADS + thread;
        let unit: u32 = first_unit + item / TILE_N;
        if item >= TILE_N * DEPTH { continue; }
        if FETCH_BOTH && segment_operands(segment) == 2u {
            let col: u32 = weight_column(segment, block, item % TILE_N);
            weights[i] = array<Words, 2>(fetch(2u * segment, col, unit), fetch(2u * segment + 1u, col, unit));
        } else {
            weights[i][0] = fetch_weight_row(segment, block, item % TILE_N, unit);
        }
    }
    return weights;
}

// The next stage's weights and activations are on their way to registers while this one's are
// multiplied, if there are registers to spare.
fn run(segment: u32, block: u32) {
    for (var n: u32 = 0u; n < SUMS; n++) { clear_sums(n); }
    var next_weights: Weights = fetch_weights(segment, block, 0u);
    var next_input: Input = fetch_input(0u);
    for (var first: u32 = 0u; first != UNITS; first += DEPTH) {
        if FEW_REGISTERS {
            next_weights = fetch_weights(segment, block, first);
            next_input = fetch_input(first);
        }
        store_input(next_input);
        for (var i: u32 = 0u; i < WEIGHT_LOADS; i++) {
            let item: u32 = i * THREADS + thread;
            var words: Words = next_weights[i][0];
            if FETCH_BOTH && is_second(segment, item % TILE_N) { words = next_weights[i][1]; }
            if item < TILE_N * DEPTH { store_weights(segment, item % TILE_N, item / TILE_N, words); }
        }
        workgroupBarrier();
        let next: u32 = min(first + DEPTH, UNITS - DEPTH);
        next_weights = fetch_weights(segment, block, next);
        next_input = fetch_input(next);
        multiply(segment);
        workgroupBarrier();
    }

    for (var n: u32 = 0u; n < SUMS; n++) {
        let col: u32 = (block * TILE_N + left() + n % FRAGMENTS_N * SIDE) / segment_operands(segment);
        finish_fragment(segment, top() + n / FRAGMENTS_N * SIDE, col, n);
    }
}

fn finish_fragment(segment: u32, first_row: u32, first_col: u32, n: u32) {
    let tile: u32 = thread / SUBGROUP * (SIDE * SIDE / 4u);
    store_sums(n, tile, SIDE / 4u);
    subgroupBarrier();
    let quads: u32 = SIDE / 4u / segment_operands(segment);
    for (var i: u32 = 0u; i < (SIDE * SIDE / 4u + SUBGROUP - 1u) / SUBGROUP; i++) {
        let item: u32 = i * SUBGROUP + thread % SUBGROUP;
        let row: u32 = first_row + item / quads;
        if item < SIDE * quads && has_row(row) {
            let at: u32 = tile + item / quads * (SIDE / 4u) + item % quads;
            let second: u32 = at + quads % (SIDE / 4u);
            finish(segment, result_row(row), first_col + item % quads * 4u, staging[at], staging[second]);
        }
    }
    subgroupBarrier();
}
