// Matrix times a few vectors: bound by the speed at which weights can be read.
//
// A workgroup computes COLUMNS columns of one segment for BATCH rows. Thread t takes column
// t % COLUMNS and stripe t / COLUMNS: the units congruent to it modulo STRIPES. Neighbouring
// threads thus read neighbouring records of the weights' tiles, and share their activations.
// A thread keeps DEPTH units of each operand in flight, and asks for the first of them, and for
// all that its epilogue reads, before it starts on the prologue.
//
// Each stripe is summed in order, and the stripes in a fixed tree, whatever BATCH is.

const STRIPES: u32 = THREADS / COLUMNS;
const ROUNDS: u32 = (UNITS + STRIPES * DEPTH - 1u) / (STRIPES * DEPTH);

var<workgroup> stripe_sums: array<f32, BATCH * OPERANDS * THREADS>;

fn run(segment: u32, block: u32) {
    let first_row: u32 = group_id.y * BATCH;
    let last_row: u32 = row_count() - 1u;
    let stripe: u32 = thread / COLUMNS;
    let own_col: u32 = block * COLUMNS + thread % COLUMNS;
    let col: u32 = min(own_col, segment_width(segment) - 1u);
    let operands: u32 = segment_operands(segment);

    start_prologue();
    var words: array<array<Words, OPERANDS>, DEPTH>;
    for (var d: u32 = 0u; d < DEPTH; d++) {
        for (var o: u32 = 0u; o < OPERANDS; o++) {
            if o < operands { words[d][o] = fetch(2u * segment + o, col, min(d * STRIPES + stripe, UNITS - 1u)); }
        }
    }
    // At the end, the thread in stripe b finishes row b.
    let row: u32 = first_row + stripe;
    let finishes: bool = stripe < BATCH && row <= last_row && own_col == col;
    var inputs: EpilogueInputs;
    if finishes { inputs = epilogue_inputs(segment, row, col); }
    finish_prologue();

    var sums: array<array<f32, OPERANDS>, BATCH>;
    for (var round: u32 = 0u; round < ROUNDS; round++) {
        for (var d: u32 = 0u; d < DEPTH; d++) {
            let base: u32 = (round * DEPTH + d) * STRIPES;
            let unit: u32 = min(base + stripe, UNITS - 1u);
            for (var o: u32 = 0u; o < OPERANDS; o++) {
                if o < operands && base < UNITS {
                    let matrix: u32 = 2u * segment + o;
                    let current: Words = words[d][o];
                    let ahead: u32 = base + DEPTH * STRIPES;
                    if ahead < UNITS { words[d][o] = fetch(matrix, col, min(ahead + stripe, UNITS - 1u)); }
                    for (var b: u32 = 0u; b < BATCH; b++) {
                        let sum: f32 = accumulate(matrix, current, min(first_row + b, last_row), unit, sums[b][o]);
                        sums[b][o] = select(sums[b][o], sum, base + STRIPES <= UNITS || base + stripe < UNITS);
                    }
                }
            }
        }
    }

    for (var b: u32 = 0u; b < BATCH; b++) {
        for (var o: u32 = 0u; o < OPERANDS; o++) {
            if o < operands { stripe_sums[(b * OPERANDS + o) * THREADS + thread] = sums[b][o]; }
        }
    }
    workgroupBarrier();
    var unrounded: f32;
    if finishes {
        var acc: EpilogueAcc;
        for (var o: u32 = 0u; o < OPERANDS; o++) {
            if o < operands { acc[o].x = sum_stripes((stripe * OPERANDS + o) * THREADS + thread % COLUMNS); }
        }
        unrounded = epilogue_stores(segment, row, col, acc, inputs)[0];
    }
    if epilogue_quantizes(segment) { quantize_columns(segment, first_row, block, unrounded); }
}

fn sum_stripes(first: u32) -> f32 {
    var sums: vec4<f32>;
    for (var i: u32 = 0u; i < STRIPES / 4u; i++) {
        let at: vec4<u32> = first + (4u * i + vec4(0u, 1u, 2u, 3u)) * COLUMNS;
        sums += vec4(stripe_sums[at.x], stripe_sums[at.y], stripe_sums[at.z], stripe_sums[at.w]);
    }
    return total(sums);
}
