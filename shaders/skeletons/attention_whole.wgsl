// Where a prompt's attention goes: straight to the epilogue.

fn keep_softmax(row: u32, split: u32, head: u32, softmax: vec2<f32>) {}

fn keep_pair(row: u32, split: u32, col: u32, pair: vec2<f32>) {
    epilogue_stores(0u, row, col, array(pair.xyxy, vec4(0.0)), epilogue_inputs(0u, row, col));
}
