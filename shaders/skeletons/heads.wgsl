// What attention's kernels share.
//
// The queries of one KV head are numbered through the batch: GROUP of them for each row. Workgroups
// take runs of these, so that the keys and values they read serve a whole group. Tiles of keys
// lie on absolute positions. A position past the last that a workgroup needs reads that last one
// again and is masked, so no stale cell is ever touched.

const HEADS: u32 = KV_HEADS * GROUP;
const WIDTH: u32 = HEADS * HEAD;

// The first column of a query's head.
fn head_start(kv_head: u32, query: u32) -> u32 {
    return (kv_head * GROUP + query % GROUP) * HEAD;
}

// Where a KV head starts in a position's cell, in eights of halves.
fn cell_start(page: u32, position: u32, kv_head: u32) -> u32 {
    return ((page * PAGE + position % PAGE) * KV_HEADS + kv_head) * (HEAD / 8u);
}
