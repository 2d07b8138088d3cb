// Matrix times matrix on cooperative matrices: halves in, sums in single precision.
//
// A workgroup computes TOKENS rows by LINES lines, DEPTH units of the inner dimension at a time.
// Weights are decoded to halves in shared memory, beside the activations, while the next ones
// are already on their way to registers. Subgroups form a grid ACROSS wide, and each keeps
// FRAGMENTS_DOWN by FRAGMENTS_ACROSS accumulators. The inner dimension is always summed in order,
// so no choice of tile changes a bit of the result.
//
// A matrix's elements cannot be named, so each accumulator reaches the epilogue through a small
// staging tile. Two operands are interleaved, half a fragment each, to meet there.

const HALF: u32 = SIDE / 2u;
const SUBGROUPS: u32 = THREADS / SUBGROUP;
const FRAGMENTS_DOWN: u32 = TOKENS / SIDE / (SUBGROUPS / ACROSS);
const FRAGMENTS_ACROSS: u32 = LINES / SIDE / ACROSS;
// A line of a tile, in fours of halves, with padding that spreads lines over the banks.
const STRIDE: u32 = DEPTH * 8u + 2u;
const WEIGHT_LOADS: u32 = (LINES * DEPTH + THREADS - 1u) / THREADS;
const INPUT_LOADS: u32 = (TOKENS * DEPTH * 4u + THREADS - 1u) / THREADS;

var<workgroup> weight_tile: array<vec4<f16>, LINES * STRIDE>;
var<workgroup> input_tile: array<vec4<f16>, TOKENS * STRIDE>;
var<workgroup> staging: array<vec4<f32>, SUBGROUPS * SIDE * SIDE / 4u>;

// What a thread has on its way to the tiles.
alias Weights = array<Words, WEIGHT_LOADS>;
alias Input = array<vec4<u32>, INPUT_LOADS>;

fn fetch_weights(segment: u32, block: u32, first_unit: u32) -> Weights {
    var weights: Weights;
    for (var i: u32 = 0u; i < WEIGHT_LOADS; i++) {
        let item: u32 = i * THREADS + thread;
        if item < LINES * DEPTH { weights[i] = fetch_line(segment, block, item % LINES, min(first_unit, UNITS - DEPTH) + item / LINES); }
    }
    return weights;
}

fn fetch_input(first_row: u32, first_unit: u32) -> Input {
    var eights: Input;
    for (var i: u32 = 0u; i < INPUT_LOADS; i++) {
        let item: u32 = i * THREADS + thread;
        let row: u32 = min(first_row + item / (DEPTH * 4u), row_count() - 1u);
        eights[i] = input[(row * UNITS + min(first_unit, UNITS - DEPTH)) * 4u + item % (DEPTH * 4u)];
    }
    return eights;
}

fn store_weights(segment: u32, weights: Weights) {
    for (var i: u32 = 0u; i < WEIGHT_LOADS; i++) {
        let item: u32 = i * THREADS + thread;
        let line: u32 = item % LINES;
        if item >= LINES * DEPTH { continue; }
        var place: u32 = line;
        if segment_operands(segment) == 2u {
            place = line % (LINES / 2u) / HALF * SIDE + line / (LINES / 2u) * HALF + line % HALF;
        }
        let at: u32 = place * STRIDE + item / LINES * 8u;
        if is_second(segment, line) {
            store_unit(at, dequantize(2u * segment + 1u, weights[i]));
        } else {
            store_unit(at, dequantize(2u * segment, weights[i]));
        }
    }
}

fn store_input(eights: Input) {
    for (var i: u32 = 0u; i < INPUT_LOADS; i++) {
        let item: u32 = i * THREADS + thread;
        if item >= TOKENS * DEPTH * 4u { continue; }
        let at: u32 = item / (DEPTH * 4u) * STRIDE + item % (DEPTH * 4u) * 2u;
        input_tile[at] = four_halves(eights[i].xy);
        input_tile[at + 1u] = four_halves(eights[i].zw);
    }
}

fn store_unit(at: u32, weights: array<vec4<f16>, 8>) {
    for (var quad: u32 = 0u; quad < 8u; quad++) { weight_tile[at + quad] = weights[quad]; }
}

fn run(segment: u32, block: u32) {
    let first_row: u32 = group_id.y * TOKENS;
    let top: u32 = thread / SUBGROUP / ACROSS * FRAGMENTS_DOWN * SIDE;
    let left: u32 = thread / SUBGROUP % ACROSS * FRAGMENTS_ACROSS * SIDE;

    var sums: array<array<Sums, FRAGMENTS_ACROSS>, FRAGMENTS_DOWN>;
    var next_weights: Weights = fetch_weights(segment, block, 0u);
    var next_input: Input = fetch_input(first_row, 0u);
    for (var first: u32 = 0u; first != UNITS; first += DEPTH) {
        store_input(next_input);
        store_weights(segment, next_weights);
        workgroupBarrier();
        next_weights = fetch_weights(segment, block, first + DEPTH);
        next_input = fetch_input(first_row, first + DEPTH);
        for (var k: u32 = 0u; k < DEPTH * UNIT / SIDE; k++) {
            var weights: array<Right, FRAGMENTS_ACROSS>;
            for (var j: u32 = 0u; j < FRAGMENTS_ACROSS; j++) {
                weights[j] = coopLoad<Right>(&weight_tile[(left + j * SIDE) * STRIDE + k * SIDE / 4u], STRIDE);
            }
            for (var i: u32 = 0u; i < FRAGMENTS_DOWN; i++) {
                let x: Left = coopLoadT<Left>(&input_tile[(top + i * SIDE) * STRIDE + k * SIDE / 4u], STRIDE);
                for (var j: u32 = 0u; j < FRAGMENTS_ACROSS; j++) {
                    sums[i][j] = coopMultiplyAdd(x, weights[j], sums[i][j]);
                }
            }
        }
        workgroupBarrier();
    }

    for (var i: u32 = 0u; i < FRAGMENTS_DOWN; i++) {
        for (var j: u32 = 0u; j < FRAGMENTS_ACROSS; j++) {
            let col: u32 = (block * LINES + left + j * SIDE) / segment_operands(segment);
            finish_fragment(segment, first_row + top + i * SIDE, col, sums[i][j]);
        }
    }
}

fn finish_fragment(segment: u32, first_row: u32, first_col: u32, sums: Sums) {
    let tile: u32 = thread / SUBGROUP * (SIDE * SIDE / 4u);
    coopStoreT(sums, &staging[tile], SIDE / 4u);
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
