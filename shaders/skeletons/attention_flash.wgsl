// Flash attention for prefill, on cooperative matrices.
//
// Each subgroup keeps SIDE queries, and their sums for one SLICE of the head, in matrices. Wide
// heads take a workgroup for each slice. Keys and values pass through shared memory KEYS at a time,
// while the next ones are on their way to registers. Queries stay in matrices for the first KEPT
// slices, and in shared memory for any others. Keys run a tile ahead of values, so that the matrix
// units can score one tile during the softmax of the one before.
//
// A matrix's elements cannot be named, so scores reach the softmax through a staging tile, where a
// few lanes own each query. The factors that rescale the sums go back that way, so this is put off:
// weights are relative to a score that may lag behind the highest by up to LAG.

const LAG: f32 = 8.0;
const QUERIES: u32 = THREADS / SUBGROUP * SIDE;
const SLICES: u32 = HEAD / SLICE;
const FRAGMENTS: u32 = SLICE / SIDE;
const QUERY_LANES: u32 = SUBGROUP / SIDE;
// The vectors of a fragment, and of a tile of scores, that are one lane's.
const OWN_QUADS: u32 = SIDE / 4u / QUERY_LANES;
const QUADS: u32 = KEYS / SIDE * OWN_QUADS;
// Strides, in vectors of four, padded to avoid bank conflicts.
const STRIDE: u32 = SLICE / 4u + 2u;
const SCORE_STRIDE: u32 = SIDE / 4u + 1u;
const WEIGHT_STRIDE: u32 = KEYS / 4u + 2u;
const LOADS: u32 = (KEYS * SLICE / 8u + THREADS - 1u) / THREADS;
const_assert PAGE % KEYS == 0u;

// Eight elements each, on their way from a cache: f16, or else codes and their scale.
alias Eights = array<vec4<u32>, LOADS>;
alias Scores = array<vec4<f32>, QUADS>;

struct Tile {
    first: u32,
    page: u32,
}

// `f16_tile` holds keys, values, the softmax's weights, and from SPILLED on the other slices of
// queries. The kept ones pass through the place of the first three.
const WEIGHTS: u32 = 2u * KEYS * STRIDE;
const SPILLED: u32 = max(WEIGHTS + QUERIES * WEIGHT_STRIDE, QUERIES * STRIDE);
const F16_QUADS: u32 = SPILLED + (SLICES - KEPT) * QUERIES * STRIDE;
const STAGED_QUADS: u32 = QUERIES * SCORE_STRIDE;
// The A fragments are the kept queries and then a SPARE; those of sums, the values' and then SCORES.
const SPARE: u32 = KEPT * FRAGMENTS;
const SCORES: u32 = FRAGMENTS;
const A_FRAGMENTS: u32 = SPARE + 1u;
const B_FRAGMENTS: u32 = 1u;
const SUMS: u32 = SCORES + KEYS / SIDE;

var<workgroup> staging: array<vec4<f32>, STAGED_QUADS>;

// The first and the last position that any of the workgroup's queries sees.
var<private> needed: vec2<u32>;
var<private> next_keys: Eights;
var<private> next_values: Eights;
var<private> reference: f32;
var<private> weight: f32;

// Late queries have the most keys, so their workgroups start first.
fn unclamped_query(index: u32) -> u32 {
    return ((row_count() * GROUP - 1u) / QUERIES - group_id.y) * QUERIES + index;
}

fn query_at(index: u32) -> u32 {
    return min(unclamped_query(index), row_count() * GROUP - 1u);
}

fn first_of_subgroup() -> u32 {
    return thread / SUBGROUP * SIDE;
}

fn own_index() -> u32 {
    return thread / QUERY_LANES;
}

// The last tile stands in for those after it.
fn tile_at(position: u32) -> Tile {
    let first: u32 = min(position, needed.y) / KEYS * KEYS;
    return Tile(first, pages[sequence(0u) * TABLE + first / PAGE]);
}

fn kernel() {
    let least: u32 = position(query_at(0u) / GROUP);
    let own_last: u32 = position(query_at(own_index()) / GROUP);
    needed = vec2(first_seen(query_at(0u) / GROUP, least), position(query_at(QUERIES - 1u) / GROUP));
    let start: Tile = tile_at(needed.x);
    var next: Tile = tile_at(start.first + KEYS);
    var later: Tile = tile_at(start.first + 2u * KEYS);
    next_keys = fetch_tile(false, start, 0u);
    next_values = fetch_tile(true, start, group_id.z);
    load_queries();
    for (var i: u32 = 0u; i < FRAGMENTS; i++) { clear_sums(i); }
    for (var slice: u32 = 0u; slice < SLICES; slice++) {
        stage_keys(slice, start, next);
        score(slice);
    }

    for (var first: u32 = start.first; first <= needed.y; first += KEYS) {
        workgroupBarrier();
        store_tile(false, next_keys);
        store_tile(true, next_values);
        var scores: Scores = take_scores();
        workgroupBarrier();
        fetch_keys_after(0u, next, later);
        next_values = fetch_tile(true, next, group_id.z);
        let own_start: u32 = first_seen(query_at(own_index()) / GROUP, own_last);
        if first + KEYS - 1u > least || first < first_seen(query_at(QUERIES - 1u) / GROUP, needed.y) {
            scores = masked(scores, first, own_start, own_last);
        }
        for (var slice: u32 = 0u; slice < SLICES; slice++) {
            if slice > 0u { stage_keys(slice, next, later); }
            score(slice);
        }
        add_values(softmax(scores, first <= own_start));
        next = later;
        later = tile_at(first + 3u * KEYS);
    }
    let own_sink: f32 = sink(head_start(group_id.x, query_at(own_index())) / HEAD);
    let factor: f32 = 1.0 / with_sink(sum_lanes(weight, QUERY_LANES), reference, own_sink);
    for (var i: u32 = 0u; i < FRAGMENTS; i++) { finish_fragment(i, factor); }
}

// Asks for a tile's next slice of keys, or for the first of the tile after it.
fn fetch_keys_after(slice: u32, tile: Tile, after: Tile) {
    if slice + 1u < SLICES { next_keys = fetch_tile(false, tile, slice + 1u); } else { next_keys = fetch_tile(false, after, 0u); }
}

fn stage_keys(slice: u32, tile: Tile, after: Tile) {
    workgroupBarrier();
    store_tile(false, next_keys);
    workgroupBarrier();
    fetch_keys_after(slice, tile, after);
}

fn score(slice: u32) {
    for (var i: u32 = 0u; i < FRAGMENTS; i++) {
        if KEPT < SLICES && slice >= KEPT { load_query(SPARE, slice, i); }
        for (var j: u32 = 0u; j < KEYS / SIDE; j++) {
            if slice == 0u && i == 0u { clear_sums(SCORES + j); }
            load_b_column_major(0u, j * SIDE * STRIDE + i * SIDE / 4u, STRIDE);
            multiply_add(min(slice * FRAGMENTS + i, SPARE), 0u, SCORES + j);
        }
    }
}

fn take_scores() -> Scores {
    var scores: Scores;
    for (var j: u32 = 0u; j < KEYS / SIDE; j++) {
        let at: u32 = stage(SCORES + j);
        for (var i: u32 = 0u; i < OWN_QUADS; i++) { scores[j * OWN_QUADS + i] = capped(staging[at + i] * SCALE); }
    }
    return scores;
}

fn add_values(factor: f32) {
    // Whether a query is rescaled depends on that query alone: its neighbours multiply by one.
    if subgroupAny(factor != 1.0) { rescale(factor); }
    subgroupBarrier();
    for (var j: u32 = 0u; j < KEYS / SIDE; j++) {
        load_a(SPARE, WEIGHTS + first_of_subgroup() * WEIGHT_STRIDE + j * SIDE / 4u, WEIGHT_STRIDE);
        for (var i: u32 = 0u; i < FRAGMENTS; i++) {
            load_b_row_major(0u, (KEYS + j * SIDE) * STRIDE + i * SIDE / 4u, STRIDE);
            multiply_add(SPARE, 0u, i);
        }
    }
}

fn place_of_queries(slice: u32) -> u32 {
    return select(SPILLED + (slice - KEPT) * QUERIES * STRIDE, 0u, slice < KEPT);
}

fn load_query(left: u32, slice: u32, fragment: u32) {
    load_a(left, place_of_queries(slice) + first_of_subgroup() * STRIDE + fragment * SIDE / 4u, STRIDE);
}

fn load_queries() {
    for (var slice: u32 = 0u; slice < SLICES; slice++) {
        if slice > 0u { workgroupBarrier(); }
        for (var i: u32 = 0u; i < QUERIES * SLICE / 4u / THREADS; i++) {
            let item: u32 = i * THREADS + thread;
            let query: u32 = query_at(item / (SLICE / 4u));
            let start: u32 = query / GROUP * WIDTH + head_start(group_id.x, query) + slice * SLICE;
            let quad: vec4<f32> = queries[start / 4u + item % (SLICE / 4u)];
            let bounded: vec4<f32> = vec4(saturated(quad.x), saturated(quad.y), saturated(quad.z), saturated(quad.w));
            f16_tile[place_of_queries(slice) + item / (SLICE / 4u) * STRIDE + item % (SLICE / 4u)] = vec4<f16>(bounded);
        }
        workgroupBarrier();
        for (var i: u32 = 0u; i < FRAGMENTS; i++) {
            if slice < KEPT { load_query(slice * FRAGMENTS + i, slice, i); }
        }
    }
}

fn fetch_tile(of_values: bool, tile: Tile, slice: u32) -> Eights {
    var eights: Eights;
    for (var i: u32 = 0u; i < LOADS; i++) {
        let item: u32 = min(i * THREADS + thread, KEYS * SLICE / 8u - 1u);
        let cell: u32 = cell_at(tile.page, clamp(tile.first + item / (SLICE / 8u), needed.x, needed.y));
        let eight: u32 = (group_id.x * HEAD + slice * SLICE) / 8u + item % (SLICE / 8u);
        if is_quantized(of_values) {
            eights[i] = vec4(fetch_codes(of_values, cell, eight), 0u);
        } else if of_values {
            eights[i] = values[cell * (CELL / 8u) + eight];
        } else {
            eights[i] = keys[cell * (CELL / 8u) + eight];
        }
    }
    return eights;
}

fn store_tile(of_values: bool, eights: Eights) {
    for (var i: u32 = 0u; i < LOADS; i++) {
        let item: u32 = i * THREADS + thread;
        if item >= KEYS * SLICE / 8u { continue; }
        let at: u32 = (select(0u, KEYS, of_values) + item / (SLICE / 8u)) * STRIDE + item % (SLICE / 8u) * 2u;
        var eight: array<vec4<f16>, 2> = array(as_f16x4(eights[i].xy), as_f16x4(eights[i].zw));
        if is_quantized(of_values) {
            let floats: array<vec4<f32>, 2> = decode_for_f16(of_values, eights[i].xyz);
            eight = array(vec4<f16>(floats[0]), vec4<f16>(floats[1]));
        }
        f16_tile[at] = eight[0];
        f16_tile[at + 1u] = eight[1];
    }
}

fn own_quad(i: u32) -> u32 {
    return i / OWN_QUADS * (SIDE / 4u) + thread % QUERY_LANES * OWN_QUADS + i % OWN_QUADS;
}

fn masked(scores: Scores, first: u32, start: u32, last: u32) -> Scores {
    var visible: Scores;
    for (var i: u32 = 0u; i < QUADS; i++) {
        // A position before the start wraps round to a large offset.
        let offsets: vec4<u32> = first + own_quad(i) * 4u - start + vec4(0u, 1u, 2u, 3u);
        visible[i] = select(vec4(LOWEST), scores[i], offsets <= vec4(last - start));
    }
    return visible;
}

// Leaves a tile's weights, and returns the factor for the sums so far. A query is `fresh` until the
// end of the first tile that it sees.
fn softmax(scores: Scores, fresh: bool) -> f32 {
    var tops: vec4<f32> = scores[0];
    for (var i: u32 = 1u; i < QUADS; i++) { tops = max(tops, scores[i]); }
    let top: f32 = max_lanes(max(max(tops.x, tops.y), max(tops.z, tops.w)), QUERY_LANES);
    if fresh { reference = max(top, UNSEEN); }
    let behind: bool = top > reference + LAG;
    let factor: f32 = select(1.0, exp2(reference - top), behind);
    reference = select(reference, top, behind);
    var probabilities: vec4<f32>;
    for (var i: u32 = 0u; i < QUADS; i++) {
        let probability: vec4<f32> = exp2(scores[i] - reference);
        f16_tile[WEIGHTS + own_index() * WEIGHT_STRIDE + own_quad(i)] = vec4<f16>(probability);
        probabilities += probability;
    }
    weight = fma(weight, factor, total(probabilities));
    return factor;
}

// Shows a fragment to the lanes, and returns where this lane's part of it starts.
fn stage(fragment: u32) -> u32 {
    subgroupBarrier();
    store_sums(fragment, first_of_subgroup() * SCORE_STRIDE, SCORE_STRIDE);
    subgroupBarrier();
    return own_index() * SCORE_STRIDE + thread % QUERY_LANES * OWN_QUADS;
}

// With a stride of zero, a matrix has each query's factor all along its row.
fn rescale(factor: f32) {
    let at: u32 = first_of_subgroup() * SCORE_STRIDE;
    subgroupBarrier();
    if thread % QUERY_LANES == 0u { staging[at + own_index() % SIDE / 4u][own_index() % 4u] = factor; }
    subgroupBarrier();
    for (var i: u32 = 0u; i < DOWN; i++) {
        let factors: Accumulator = coopLoad<Accumulator>(&staging[at + i * M / 4u], 0u);
        for (var n: u32 = 0u; n < FRAGMENTS; n++) {
            for (var j: u32 = 0u; j < ACROSS; j++) { sums[sum_at(n, i, j)] = times_elements(sums[sum_at(n, i, j)], factors); }
        }
    }
}

fn finish_fragment(fragment: u32, factor: f32) {
    let query: u32 = query_at(own_index());
    let start: u32 = head_start(group_id.x, query) + group_id.z * SLICE + fragment * SIDE + thread % QUERY_LANES * OWN_QUADS * 4u;
    let at: u32 = stage(fragment);
    for (var j: u32 = 0u; j < OWN_QUADS; j++) {
        if query == unclamped_query(own_index()) { finish(0u, query / GROUP, start + j * 4u, staging[at + j] * factor, vec4(0.0)); }
    }
}
