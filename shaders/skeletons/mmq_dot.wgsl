// Matrix times matrix on integer dot products, for devices without cooperative matrices.
//
// A workgroup computes TOKENS rows by LINES lines, DEPTH units of the inner dimension at a time.
// Weights are decoded to bytes in shared memory, beside the rounded activations. Threads form a
// grid 16 wide, and each keeps the sums of every 16th line for TOKENS_EACH rows. Units are always
// summed in order.

const LINES_EACH: u32 = LINES / 16u;
const TOKENS_EACH: u32 = TOKENS / (THREADS / 16u);
const_assert LINES * DEPTH == THREADS;

var<workgroup> weight_tile: array<vec4<u32>, DEPTH * PIECES * LINES>;
var<workgroup> input_tile: array<vec4<u32>, TOKENS * DEPTH * PIECES>;

fn store_tiles(segment: u32, words: Words, first_row: u32, first_unit: u32) {
    let codes: Codes = decode_line(segment, thread % LINES, words);
    let at: u32 = thread / LINES * PIECES * LINES + thread % LINES;
    weight_tile[at] = codes.low;
    weight_tile[at + LINES] = codes.high;
    weight_tile[at + 2u * LINES] = bitcast<vec4<u32>>(codes.factors);

    for (var i: u32 = 0u; i < (TOKENS * DEPTH * PIECES + THREADS - 1u) / THREADS; i++) {
        let item: u32 = i * THREADS + thread;
        let row: u32 = min(first_row + item / (DEPTH * PIECES), row_count() - 1u);
        let piece: u32 = min(first_unit * PIECES + item % (DEPTH * PIECES), UNITS * PIECES - 1u);
        if item < TOKENS * DEPTH * PIECES { input_tile[item] = input[row * UNITS * PIECES + piece]; }
    }
}

fn run(segment: u32, block: u32) {
    let first_row: u32 = group_id.y * TOKENS;
    let top: u32 = thread / 16u * TOKENS_EACH;

    var sums: array<array<f32, LINES_EACH>, TOKENS_EACH>;
    var words: Words = fetch_line(segment, block, thread % LINES, min(thread / LINES, UNITS - 1u));
    for (var first: u32 = 0u; first <= UNITS - 1u; first += DEPTH) {
        store_tiles(segment, words, first_row, first);
        workgroupBarrier();
        words = fetch_line(segment, block, thread % LINES, min(first + DEPTH + thread / LINES, UNITS - 1u));
        for (var unit: u32 = 0u; unit < min(DEPTH, UNITS - first); unit++) {
            var weights: array<Codes, LINES_EACH>;
            for (var j: u32 = 0u; j < LINES_EACH; j++) {
                let at: u32 = unit * PIECES * LINES + j * 16u + thread % 16u;
                let factors: vec4<f32> = bitcast<vec4<f32>>(weight_tile[at + 2u * LINES]);
                weights[j] = Codes(weight_tile[at], weight_tile[at + LINES], factors);
            }
            for (var i: u32 = 0u; i < TOKENS_EACH; i++) {
                let at: u32 = ((top + i) * DEPTH + unit) * PIECES;
                let x: array<vec4<u32>, PIECES> = array(input_tile[at], input_tile[at + 1u], input_tile[at + 2u]);
                for (var j: u32 = 0u; j < LINES_EACH; j++) {
                    sums[i][j] = dot_unit(2u * segment + u32(is_second(segment, j * 16u)), weights[j], x, sums[i][j]);
                }
            }
        }
        workgroupBarrier();
    }

    let columns: u32 = tile_columns(segment);
    for (var i: u32 = 0u; i < TOKENS_EACH; i++) {
        for (var j: u32 = 0u; j < LINES_EACH; j++) {
            let row: u32 = first_row + top + i;
            let col: u32 = block * columns + j * 16u + thread % 16u;
            if j * 16u < columns && row < row_count() && col < segment_width(segment) {
                let acc: EpilogueAcc = array(vec4(sums[i][j]), vec4(sums[i][(j + LINES_EACH / 2u) % LINES_EACH]));
                epilogue_stores(segment, row, col, acc, epilogue_inputs(segment, row, col));
            }
        }
    }
}
