// What attention's kernels share.
//
// The queries of one KV head are numbered through the batch: GROUP of them for each row. Workgroups
// take runs of these, so that the keys and values they read serve a whole group. Tiles of keys
// lie on absolute positions. A position outside those that a workgroup needs reads the nearest one
// inside and is masked, so no stale cell is ever touched.

const HEADS: u32 = KV_HEADS * GROUP;
const WIDTH: u32 = HEADS * HEAD;
// A running maximum before any score: so far above a masked score that this gets no weight.
const UNSEEN: f32 = LOWEST / 2.0;

// The first position that a row sees, given its last.
fn first_seen(row: u32, last: u32) -> u32 {
    let in_window: u32 = select(0u, max(last + 1u, WINDOW) - WINDOW, WINDOW != 0u);
    if HAS_STARTS == 0u { return in_window; }
    return max(text_start(row), in_window);
}

// The first column of a query's head.
fn head_start(kv_head: u32, query: u32) -> u32 {
    return (kv_head * GROUP + query % GROUP) * HEAD;
}

// Scaled scores, under their soft cap if they have one. Some drivers' tanh overflows.
fn capped(scores: vec4<f32>) -> vec4<f32> {
    if CAP == 0.0 { return scores; }
    return CAP * tanh(clamp(scores * (1.0 / max(CAP, 1e-30)), vec4(-15.0), vec4(15.0)));
}

// A softmax's sum of weights, which are relative to the score `top`, with that of the head's sink.
fn with_sink(weight: f32, top: f32, own_sink: f32) -> f32 {
    if HAS_SINKS == 0u { return weight; }
    return weight + exp2(own_sink * 1.442695041 - top);
}
