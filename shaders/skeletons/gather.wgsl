// Looks up a row of a packed table for each row of the step. A thread decodes one unit.

fn kernel() {
    let row: u32 = group_id.y;
    let unit: u32 = group_id.x * THREADS + thread;
    if unit >= UNITS { return; }
    var weights: array<vec4<f32>, 8> = dequantize(0u, fetch(0u, table_row(row), unit));
    for (var quad: u32 = 0u; quad < 8u; quad++) {
        finish(0u, row, unit * UNIT + quad * 4u, weights[quad], vec4(0.0));
    }
}
