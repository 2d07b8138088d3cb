// The workspace of split attention. For each row and split it holds the weighted sums of all
// heads, then each head's highest score and total weight. A row's splits are numbered from the one
// in which its window starts.

const RECORD: u32 = WIDTH / 2u + HEADS;

fn record(row: u32, split: u32) -> u32 {
    return (row * SPLITS + split) * RECORD;
}

fn keep_pair(row: u32, split: u32, col: u32, pair: vec2<f32>) {
    workspace[record(row, split) + col / 2u] = pair;
}

fn keep_softmax(row: u32, split: u32, head: u32, softmax: vec2<f32>) {
    workspace[record(row, split) + WIDTH / 2u + head] = softmax;
}
