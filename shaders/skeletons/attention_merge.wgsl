// Merges the splits of decode attention, and runs its epilogue.
//
// A workgroup takes one unit of columns of one row. Each of MERGE_LANES lanes folds every
// MERGE_LANES-th split, in order; then one thread for each column folds the lanes, in order.

const MERGE_LANES: u32 = THREADS / (UNIT / 2u);

var<workgroup> lane_sums: array<vec4<f32>, THREADS>;

// A part of a softmax: a pair of weighted sums, the total weight, and the highest score.
fn merged(a: vec4<f32>, b: vec4<f32>) -> vec4<f32> {
    let top: f32 = max(a.w, b.w);
    return vec4(fma(a.xyz, vec3(exp2(a.w - top)), b.xyz * exp2(b.w - top)), top);
}

fn load_split(row: u32, split: u32, col: u32) -> vec4<f32> {
    let start: u32 = record(row, min(split, SPLITS - 1u));
    return vec4(workspace[start + col / 2u], workspace[start + WIDTH / 2u + col / HEAD].yx);
}

fn kernel() {
    let row: u32 = group_id.y;
    let lane: u32 = thread / (UNIT / 2u);
    let pair: u32 = min(group_id.x * UNIT + thread % (UNIT / 2u) * 2u, WIDTH - 2u);
    // The first load does not wait to learn whether its split exists.
    var part: vec4<f32> = load_split(row, lane, pair);
    let splits: u32 = position(row) / SPLIT - window_start(position(row)) / SPLIT + 1u;
    for (var first: u32 = lane + MERGE_LANES; first < splits; first += 4u * MERGE_LANES) {
        var parts: array<vec4<f32>, 4>;
        for (var i: u32 = 0u; i < 4u; i++) { parts[i] = load_split(row, first + i * MERGE_LANES, pair); }
        for (var i: u32 = 0u; i < 4u; i++) {
            if first + i * MERGE_LANES < splits { part = merged(part, parts[i]); }
        }
    }
    lane_sums[thread] = part;
    workgroupBarrier();

    let col: u32 = group_id.x * UNIT + thread;
    var unrounded: f32;
    if thread < UNIT && col < WIDTH {
        part = lane_sums[thread / 2u];
        for (var i: u32 = 1u; i < min(splits, MERGE_LANES); i++) {
            part = merged(part, lane_sums[i * (UNIT / 2u) + thread / 2u]);
        }
        let output: f32 = select(part.x, part.y, thread % 2u == 1u) / part.z;
        unrounded = epilogue_stores(0u, row, col, array(vec4(output), vec4(0.0)), epilogue_inputs(0u, row, col))[0];
    }
    if epilogue_quantizes(0u) { quantize_columns(0u, row, group_id.x, unrounded); }
}
