// A matrix-vector product's input: one row, which each workgroup computes and rounds for itself.

var<workgroup> input: array<vec4<u32>, UNITS * PIECES>;

fn start_prologue() {
    start_row_loop(0u, 0u, UNITS * UNIT);
}

fn finish_prologue() {
    finish_row_loop(0u, 0u, UNITS * UNIT);
    workgroupBarrier();
}

fn accumulate(matrix: u32, words: Words, row: u32, unit: u32, sum: f32) -> f32 {
    let at: u32 = unit * PIECES;
    return dot_unit(matrix, decode(matrix, words), array(input[at], input[at + 1u], input[at + 2u]), sum);
}
