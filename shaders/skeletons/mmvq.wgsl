// Matvec for a few rows: bound by the speed at which weights can be read.
//
// A workgroup computes COLUMNS columns of one segment for BATCH rows. Thread t takes partial sum
// t / LANES, which is the units congruent to it modulo PARTIALS, of every LANES-th column from
// t % LANES on. Neighbouring threads thus read neighbouring records of the weights' tiles.
// A thread keeps DEPTH units of each column in flight, and asks for the first of them, and for all
// that its epilogue reads, before it starts on the prologue. mmvq_dense.wgsl or mmvq_routed.wgsl
// says which rows the workgroup has, and where their weights are.
//
// A batch's activations are STAGED: the lanes of a partial sum prefetch them along with the weights,
// a share each, and swap them in shared memory. Loaded as needed, they would queue behind the weights.
//
// The partial sums meet in shared memory, PASS rows at a time, and thread t finishes column
// t % COLUMNS of the pass's row t / COLUMNS. They follow lowering's `SumOrder` for
// `MatvecReduction::SharedVec4`, whatever the other constants are.
//
// The main loop is not unrolled. A decode step streams so many weights that each kernel starts with
// its code out of the caches, and a kilobyte of it then costs up to a fifth of a microsecond.

const LANES: u32 = THREADS / PARTIALS;
// A thread's dot products for one row: each operand of each of its columns.
const DOTS: u32 = COLUMNS / LANES * OPERANDS;
// The rounds of DEPTH units whose prefetches all lie within the row, and the units after them.
const ROUNDS: u32 = max(UNITS / PARTIALS / DEPTH, 1u) - 1u;
const LAST_UNITS: u32 = (UNITS + PARTIALS - 1u) / PARTIALS - ROUNDS * DEPTH;
// The vectors of one unit of activations in all rows, and a lane's share of them.
const BATCH_VECTORS: u32 = BATCH * UNIT_VECTORS;
const OWN_VECTORS: u32 = (BATCH_VECTORS + LANES - 1u) / LANES;
// An odd stride avoids bank conflicts.
const STAGED_STRIDE: u32 = BATCH_VECTORS | 1u;

var<workgroup> staged_input: array<InputVector, select(1u, PARTIALS * STAGED_STRIDE, STAGED)>;
var<workgroup> partial_sums: array<f32, PASS * OPERANDS * PARTIALS * COLUMNS>;

var<private> next_input: array<array<InputVector, OWN_VECTORS>, DEPTH>;
var<private> next_weights: array<array<Words, DOTS>, DEPTH>;
var<private> next_epilogue: EpilogueInputs;
var<private> sums: array<array<f32, DOTS>, BATCH>;

fn run(segment: u32, block: u32) {
    start_prologue();
    for (var d: u32 = 0u; d < DEPTH; d++) { prefetch(segment, block, d, d, true); }
    fetch_epilogue(segment, block, 0u);
    finish_prologue();

    for (var round: u32 = 0u; round != ROUNDS; round++) {
        for (var d: u32 = 0u; d < DEPTH; d++) { add_unit(segment, block, round * DEPTH + d, d, false); }
    }
    for (var n: u32 = 0u; n < LAST_UNITS; n++) { add_unit(segment, block, ROUNDS * DEPTH + n, n % DEPTH, true); }

    for (var p: u32 = 0u; p < BATCH / PASS; p++) {
        if p > 0u { workgroupBarrier(); }
        share_sums(segment, p * PASS);
        let inputs: EpilogueInputs = next_epilogue;
        fetch_epilogue(segment, block, p + 1u);
        workgroupBarrier();
        var unquantized: f32;
        if finishes(segment, block, p) {
            var acc: EpilogueAcc;
            for (var o: u32 = 0u; o < OPERANDS; o++) {
                if o < segment_operands(segment) { acc[o].x = sum_partials(thread / COLUMNS * OPERANDS + o); }
            }
            unquantized = epilogue_stores(segment, finished_row(p), finished_col(block), acc, inputs)[0];
        }
        if epilogue_quantizes(segment) { quantize_columns(segment, first_row() + p * PASS, block, unquantized); }
    }
}

fn clamped(index: u32, len: u32, may_exceed: bool) -> u32 {
    return select(index, min(index, len - 1u), may_exceed);
}

// Whether some threads have no n-th unit. `at_end` is a constant, and spares the rounds the question.
fn is_ragged(n: u32, at_end: bool) -> bool {
    return at_end && (n + 1u) * PARTIALS > UNITS;
}

fn own_unit(n: u32, at_end: bool) -> u32 {
    return clamped(n * PARTIALS + thread / LANES, UNITS, is_ragged(n, at_end));
}

fn own_vector(i: u32) -> u32 {
    return clamped(i * LANES + thread % LANES, BATCH_VECTORS, (i + 1u) * LANES > BATCH_VECTORS);
}

// Which of the workgroup's columns a thread's i-th dot product has.
fn own_column(i: u32) -> u32 {
    return i / OPERANDS * LANES + thread % LANES;
}

fn load_input(b: u32, unit: u32, vector: u32) -> InputVector {
    return input[(input_row(b) * UNITS + unit) * UNIT_VECTORS + vector];
}

fn wait_for_lanes() {
    if LANES <= SUBGROUP { subgroupBarrier(); } else { workgroupBarrier(); }
}

// Asks for the thread's n-th unit, which is to wait in place `d`.
fn prefetch(segment: u32, block: u32, n: u32, d: u32, at_end: bool) {
    if at_end && n * PARTIALS >= UNITS { return; }
    let unit: u32 = own_unit(n, at_end);
    if STAGED {
        for (var i: u32 = 0u; i < OWN_VECTORS; i++) {
            next_input[d][i] = load_input(own_vector(i) / UNIT_VECTORS, unit, own_vector(i) % UNIT_VECTORS);
        }
    }
    let width: u32 = segment_width(segment);
    for (var i: u32 = 0u; i < DOTS; i++) {
        let col: u32 = clamped(block * COLUMNS + own_column(i), width, width % COLUMNS != 0u);
        if i % OPERANDS < segment_operands(segment) { next_weights[d][i] = fetch_unit(2u * segment + i % OPERANDS, col, unit); }
    }
}

fn add_unit(segment: u32, block: u32, n: u32, d: u32, at_end: bool) {
    let staged: u32 = thread / LANES * STAGED_STRIDE;
    if STAGED {
        wait_for_lanes();
        for (var i: u32 = 0u; i < OWN_VECTORS; i++) { staged_input[staged + own_vector(i)] = next_input[d][i]; }
        wait_for_lanes();
    }
    var weights: array<Words, DOTS> = next_weights[d];
    prefetch(segment, block, n + DEPTH, d, at_end);
    let exists: bool = !is_ragged(n, at_end) || n * PARTIALS + thread / LANES < UNITS;
    for (var b: u32 = 0u; b < BATCH; b++) {
        // A branch keeps the rows' loads apart.
        if FEW_REGISTERS && BATCH > 4u && b >= opaque(BATCH) { continue; }
        var unit: array<InputVector, UNIT_VECTORS>;
        for (var i: u32 = 0u; i < UNIT_VECTORS; i++) {
            if STAGED { unit[i] = staged_input[staged + b * UNIT_VECTORS + i]; } else { unit[i] = load_input(b, own_unit(n, at_end), i); }
        }
        for (var i: u32 = 0u; i < DOTS; i++) {
            if i % OPERANDS < segment_operands(segment) {
                sums[b][i] = select(sums[b][i], accumulate(2u * segment + i % OPERANDS, weights[i], unit, sums[b][i]), exists);
            }
        }
    }
}

fn finished_row(p: u32) -> u32 {
    return first_row() + p * PASS + thread / COLUMNS;
}

fn finished_col(block: u32) -> u32 {
    return block * COLUMNS + thread % COLUMNS;
}

fn finishes(segment: u32, block: u32, p: u32) -> bool {
    return thread < PASS * COLUMNS && finished_row(p) < result_rows() && finished_col(block) < segment_width(segment);
}

fn fetch_epilogue(segment: u32, block: u32, p: u32) {
    if p < BATCH / PASS && finishes(segment, block, p) { next_epilogue = epilogue_inputs(segment, finished_row(p), finished_col(block)); }
}

fn share_sums(segment: u32, first: u32) {
    for (var b: u32 = 0u; b < PASS; b++) {
        for (var i: u32 = 0u; i < DOTS; i++) {
            let at: u32 = ((b * OPERANDS + i % OPERANDS) * PARTIALS + thread / LANES) * COLUMNS + own_column(i);
            if i % OPERANDS < segment_operands(segment) { partial_sums[at] = sums[first + b][i]; }
        }
    }
}

fn sum_partials(product: u32) -> f32 {
    var four: vec4<f32>;
    for (var i: u32 = 0u; i < PARTIALS / 4u; i++) {
        let at: vec4<u32> = (product * PARTIALS + 4u * i + vec4(0u, 1u, 2u, 3u)) * COLUMNS + thread % COLUMNS;
        four += vec4(partial_sums[at.x], partial_sums[at.y], partial_sums[at.z], partial_sums[at.w]);
    }
    return total(four);
}
