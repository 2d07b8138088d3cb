// What the matmuls without cooperative matrices share: which sums a thread keeps, and how they go out.
//
// A workgroup computes a tile of TILE_M by TILE_N. Threads form a grid 16 wide, and each keeps the
// sums of every 16th column for THREAD_M rows. The inner dimension is always summed in order, so no
// choice of tile changes a bit of the result.

const THREAD_N: u32 = TILE_N / 16u;
const THREAD_M: u32 = TILE_M / (THREADS / 16u);

var<private> sums: array<array<f32, THREAD_N>, THREAD_M>;

fn own_row(i: u32) -> u32 {
    return thread / 16u * THREAD_M + i;
}

fn own_weight_row(j: u32) -> u32 {
    return j * 16u + thread % 16u;
}

fn finish_sums(segment: u32, block: u32) {
    let columns: u32 = tile_columns(segment);
    for (var i: u32 = 0u; i < THREAD_M; i++) {
        for (var j: u32 = 0u; j < THREAD_N; j++) {
            let row: u32 = result_row(own_row(i));
            let col: u32 = block * columns + own_weight_row(j);
            if j * 16u < columns && has_row(own_row(i)) && col < segment_width(segment) {
                let acc: EpilogueAcc = array(vec4(sums[i][j]), vec4(sums[i][(j + THREAD_N / 2u) % THREAD_N]));
                epilogue_stores(segment, row, col, acc, epilogue_inputs(segment, row, col));
            }
        }
    }
}
