// Matmul of float weights on f32 FMAs, for devices without cooperative matrices.
//
// It takes one unit of the inner dimension at a time, as QUADS vectors. The first TILE_N threads
// widen a row of weights each into shared memory, and all bring in the activations. The next unit is
// on its way to registers while this one is multiplied, if there are registers to spare.

const QUADS: u32 = UNIT / 4u;
const INPUT_LOADS: u32 = (TILE_M * QUADS + THREADS - 1u) / THREADS;

// Neighbouring threads read neighbouring vectors of weights, and the same one of activations.
var<workgroup> weight_tile: array<vec4<f32>, QUADS * TILE_N>;
var<workgroup> input_tile: array<vec4<f32>, TILE_M * QUADS>;

var<private> next_weights: Words;
var<private> next_input: array<vec4<f32>, INPUT_LOADS>;

fn fetch_tiles(segment: u32, block: u32, unit: u32) {
    if thread < TILE_N { next_weights = fetch_weight_row(segment, block, thread, unit); }
    for (var i: u32 = 0u; i < INPUT_LOADS; i++) {
        let item: u32 = i * THREADS + thread;
        next_input[i] = input[(input_row(item / QUADS) * UNITS + unit) * QUADS + item % QUADS];
    }
}

fn store_tiles(segment: u32) {
    if thread < TILE_N {
        var weights: array<vec4<f32>, QUADS> = dequantize(2u * segment + u32(is_second(segment, thread)), next_weights);
        for (var quad: u32 = 0u; quad < QUADS; quad++) { weight_tile[quad * TILE_N + thread] = weights[quad]; }
    }
    for (var i: u32 = 0u; i < INPUT_LOADS; i++) {
        let item: u32 = i * THREADS + thread;
        if item < TILE_M * QUADS { input_tile[item] = next_input[i]; }
    }
}

fn multiply(quad: u32) {
    var weights: array<vec4<f32>, THREAD_N>;
    for (var j: u32 = 0u; j < THREAD_N; j++) { weights[j] = weight_tile[quad * TILE_N + own_weight_row(j)]; }
    for (var i: u32 = 0u; i < THREAD_M; i++) {
        let x: vec4<f32> = input_tile[own_row(i) * QUADS + quad];
        for (var k: u32 = 0u; k < 4u; k++) {
            for (var j: u32 = 0u; j < THREAD_N; j++) { sums[i][j] = fma(weights[j][k], x[k], sums[i][j]); }
        }
    }
}

fn run(segment: u32, block: u32) {
    if !FEW_REGISTERS { fetch_tiles(segment, block, 0u); }
    for (var unit: u32 = 0u; unit != UNITS; unit++) {
        if FEW_REGISTERS { fetch_tiles(segment, block, unit); }
        store_tiles(segment);
        workgroupBarrier();
        if !FEW_REGISTERS { fetch_tiles(segment, block, min(unit + 1u, UNITS - 1u)); }
        for (var quad: u32 = 0u; quad < opaque(QUADS); quad++) { multiply(quad); }
        workgroupBarrier();
    }
    finish_sums(segment, block);
}
