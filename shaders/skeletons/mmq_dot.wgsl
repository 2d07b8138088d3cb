// Matmul on integer dot products (dp4a), for devices without cooperative matrices.
//
// It takes DEPTH units of the inner dimension at a time. Weights are decoded to int8 in shared
// memory, beside the quantized activations.

const_assert TILE_N * DEPTH == THREADS;

var<workgroup> weight_tile: array<vec4<u32>, DEPTH * PIECES * TILE_N>;
var<workgroup> input_tile: array<vec4<u32>, TILE_M * DEPTH * PIECES>;

fn store_tiles(segment: u32, words: Words, first_unit: u32) {
    let codes: Codes = decode_weight_row(segment, thread % TILE_N, words);
    let at: u32 = thread / TILE_N * PIECES * TILE_N + thread % TILE_N;
    weight_tile[at] = codes.low;
    weight_tile[at + TILE_N] = codes.high;
    weight_tile[at + 2u * TILE_N] = bitcast<vec4<u32>>(codes.factors);

    for (var i: u32 = 0u; i < (TILE_M * DEPTH * PIECES + THREADS - 1u) / THREADS; i++) {
        let item: u32 = i * THREADS + thread;
        let row: u32 = input_row(item / (DEPTH * PIECES));
        let piece: u32 = min(first_unit * PIECES + item % (DEPTH * PIECES), UNITS * PIECES - 1u);
        if item < TILE_M * DEPTH * PIECES { input_tile[item] = input[row * UNITS * PIECES + piece]; }
    }
}

fn run(segment: u32, block: u32) {
    var words: Words = fetch_weight_row(segment, block, thread % TILE_N, min(thread / TILE_N, UNITS - 1u));
    for (var first: u32 = 0u; first <= UNITS - 1u; first += DEPTH) {
        store_tiles(segment, words, first);
        workgroupBarrier();
        words = fetch_weight_row(segment, block, thread % TILE_N, min(first + DEPTH + thread / TILE_N, UNITS - 1u));
        let units: u32 = min(DEPTH, UNITS - first);
        for (var unit: u32 = 0u; unit < select(units, opaque(units), FEW_REGISTERS); unit++) {
            var weights: array<Codes, THREAD_N>;
            for (var j: u32 = 0u; j < THREAD_N; j++) {
                let at: u32 = unit * PIECES * TILE_N + own_weight_row(j);
                let factors: vec4<f32> = bitcast<vec4<f32>>(weight_tile[at + 2u * TILE_N]);
                weights[j] = Codes(weight_tile[at], weight_tile[at + TILE_N], factors);
            }
            for (var i: u32 = 0u; i < THREAD_M; i++) {
                let at: u32 = (own_row(i) * DEPTH + unit) * PIECES;
                let x: array<vec4<u32>, PIECES> = array(input_tile[at], input_tile[at + 1u], input_tile[at + 2u]);
                for (var j: u32 = 0u; j < THREAD_N; j++) {
                    sums[i][j] = dot_unit(2u * segment + u32(is_second(segment, j * 16u)), weights[j], x, sums[i][j]);
                }
            }
        }
        workgroupBarrier();
    }
    finish_sums(segment, block);
}
