// A router's choice: the columns of a row's COUNT largest values, and the sums for their softmax.
//
// One subgroup keeps the row in registers, as keys that order as their floats do. Each round takes
// the highest key, at the lowest column that has it.

const EACH: u32 = (WIDTH + THREADS - 1u) / THREADS;
const OWN_RANKS: u32 = (COUNT + THREADS - 1u) / THREADS;
// The key of zero, of either sign. NaN is above all others, and TAKEN below.
const ZERO: u32 = 0x80000000u;
const TAKEN: u32 = 0u;
const INFINITE: u32 = ZERO + 0x7f800000u;

fn key_of(x: f32) -> u32 {
    let magnitude: u32 = bitcast<u32>(x) & 0x7fffffffu;
    let key: u32 = select(ZERO + magnitude, ZERO - magnitude, bitcast<i32>(x) < 0);
    return select(key, 0xffffffffu, magnitude > 0x7f800000u);
}

fn value_of(key: u32) -> f32 {
    return bitcast<f32>(select(ZERO | (ZERO - key), key - ZERO, key >= ZERO));
}

fn kernel() {
    let row: u32 = group_id.y;
    var keys: array<u32, EACH>;
    for (var i: u32 = 0u; i < EACH; i++) {
        let col: u32 = i * THREADS + thread;
        keys[i] = select(TAKEN, key_of(value(row, min(col, WIDTH - 1u))), col < WIDTH);
    }

    var picks: array<u32, OWN_RANKS>;
    var highest: f32;
    var sum: f32;
    for (var rank: u32 = 0u; rank != COUNT; rank++) {
        var best: vec2<u32> = vec2(keys[0], thread);
        for (var i: u32 = 1u; i < EACH; i++) { best = select(best, vec2(keys[i], i * THREADS + thread), keys[i] > best.x); }
        let key: u32 = subgroupMax(best.x);
        let pick: u32 = subgroupMin(select(WIDTH, best.y, best.x == key));
        for (var i: u32 = 0u; i < EACH; i++) { keys[i] = select(keys[i], TAKEN, i * THREADS + thread == pick); }
        for (var i: u32 = 0u; i < OWN_RANKS; i++) { picks[i] = select(picks[i], pick, i * THREADS + thread == rank); }
        highest = select(highest, value_of(key), rank == 0u);
        // Infinity less itself is NaN, which a driver may take for zero.
        sum += select(exp(value_of(key) - highest), value_of(key + 1u), key == INFINITE);
    }

    for (var i: u32 = 0u; i < OWN_RANKS; i++) {
        let rank: u32 = i * THREADS + thread;
        if rank < COUNT { epilogue_stores(0u, row, rank, picks[i], vec2(highest, sum), epilogue_inputs(0u, row, rank)); }
    }
}
