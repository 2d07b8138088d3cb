// What the products on cooperative matrices share: how weights come in, and how sums go out.
//
// A workgroup computes TOKENS rows by LINES lines, DEPTH units of the inner dimension at a time.
// Subgroups form a grid ACROSS wide, and each keeps FRAGMENTS_DOWN by FRAGMENTS_ACROSS fragments of
// sums. The inner dimension is always summed in order, so no choice of tile changes a bit of the result.
//
// A matrix's elements cannot be named, so each fragment reaches the epilogue through a small
// staging tile. Two operands are interleaved, half a fragment each, to meet there.

const SUBGROUPS: u32 = THREADS / SUBGROUP;
const FRAGMENTS_DOWN: u32 = TOKENS / SIDE / (SUBGROUPS / ACROSS);
const FRAGMENTS_ACROSS: u32 = LINES / SIDE / ACROSS;
const SUMS: u32 = FRAGMENTS_DOWN * FRAGMENTS_ACROSS;
const STAGED_QUADS: u32 = SUBGROUPS * SIDE * SIDE / 4u;
const WEIGHT_LOADS: u32 = (LINES * DEPTH + THREADS - 1u) / THREADS;

var<workgroup> staging: array<vec4<f32>, STAGED_QUADS>;

alias Weights = array<Words, WEIGHT_LOADS>;

// The subgroup's first row and first line.
fn top() -> u32 {
    return thread / SUBGROUP / ACROSS * FRAGMENTS_DOWN * SIDE;
}

fn left() -> u32 {
    return thread / SUBGROUP % ACROSS * FRAGMENTS_ACROSS * SIDE;
}

fn place_of(segment: u32, line: u32) -> u32 {
    const HALF: u32 = SIDE / 2u;
    if segment_operands(segment) == 1u { return line; }
    return line % (LINES / 2u) / HALF * SIDE + line / (LINES / 2u) * HALF + line % HALF;
}

fn fetch_weights(segment: u32, block: u32, first_unit: u32) -> Weights {
    var weights: Weights;
    for (var i: u32 = 0u; i < WEIGHT_LOADS; i++) {
        let item: u32 = i * THREADS + thread;
        if item < LINES * DEPTH { weights[i] = fetch_line(segment, block, item % LINES, first_unit + item / LINES); }
    }
    return weights;
}

// The next turn's weights and activations are on their way to registers while this one's are multiplied.
fn run(segment: u32, block: u32) {
    let first_row: u32 = group_id.y * TOKENS;
    for (var n: u32 = 0u; n < SUMS; n++) { clear_sums(n); }
    var next_weights: Weights = fetch_weights(segment, block, 0u);
    var next_input: Input = fetch_input(first_row, 0u);
    for (var first: u32 = 0u; first != UNITS; first += DEPTH) {
        store_input(next_input);
        for (var i: u32 = 0u; i < WEIGHT_LOADS; i++) {
            let item: u32 = i * THREADS + thread;
            if item < LINES * DEPTH { store_weights(segment, item % LINES, item / LINES, next_weights[i]); }
        }
        workgroupBarrier();
        let next: u32 = min(first + DEPTH, UNITS - DEPTH);
        next_weights = fetch_weights(segment, block, next);
        next_input = fetch_input(first_row, next);
        multiply(segment);
        workgroupBarrier();
    }

    for (var n: u32 = 0u; n < SUMS; n++) {
        let col: u32 = (block * LINES + left() + n % FRAGMENTS_ACROSS * SIDE) / segment_operands(segment);
        finish_fragment(segment, first_row + top() + n / FRAGMENTS_ACROSS * SIDE, col, n);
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
        if item < SIDE * quads && row < row_count() {
            let at: u32 = tile + item / quads * (SIDE / 4u) + item % quads;
            let second: u32 = at + quads % (SIDE / 4u);
            finish(segment, row, first_col + item % quads * 4u, staging[at], staging[second]);
        }
    }
    subgroupBarrier();
}
