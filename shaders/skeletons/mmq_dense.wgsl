// The rows of a matmul's tile, when all rows meet the same weights.

// Workgroups start in the order of the grid. They go down a band of tiles before they go across, so
// that those which run together share their weights in the cache.
fn kernel() {
    let first: u32 = group_id.y / BAND_TILES * BAND_TILES;
    let height: u32 = min(BAND_TILES, (row_count() + TILE_M - 1u) / TILE_M - first);
    let place: u32 = (group_id.y - first) * COLUMN_BLOCKS + group_id.x;
    group_id = vec3(place / height, first + place % height, 0u);
    run_segment();
}

fn has_row(i: u32) -> bool {
    return result_row(i) < row_count();
}

fn result_row(i: u32) -> u32 {
    return group_id.y * TILE_M + i;
}

// Past the batch, any row serves.
fn input_row(i: u32) -> u32 {
    return min(result_row(i), row_count() - 1u);
}

fn first_weight_row() -> u32 {
    return 0u;
}
