// Flash attention for prefill, in f32 without cooperative matrices, a page of keys at a time.
//
// For each page: four threads score each key against all QUERIES; a few lanes for each query turn
// the scores into weights; and each thread sums a pair of dimensions of the values, which pass
// through shared memory SLICE dimensions at a time.

const_assert THREADS == 4u * PAGE;
const SLICES: u32 = HEAD / SLICE;
const KEY_LOADS: u32 = (HEAD / 8u + 3u) / 4u;
const VALUE_LOADS: u32 = (SLICE / 8u + 3u) / 4u;
const SOFTMAX_LANES: u32 = min(SUBGROUP, 16u);
const PAIRS: u32 = SLICE / 2u;
const QUERY_LANES: u32 = THREADS / PAIRS;
const QUERIES_EACH: u32 = (QUERIES + QUERY_LANES - 1u) / QUERY_LANES;

var<workgroup> query_tile: array<vec4<f32>, QUERIES * HEAD / 4u>;
var<workgroup> value_tile: array<u32, PAGE * PAIRS>;
var<workgroup> weights: array<f32, QUERIES * PAGE>;
var<workgroup> factors: array<f32, QUERIES>;

var<private> sums: array<array<vec2<f32>, QUERIES_EACH>, SLICES>;
// In a query's softmax lanes: its highest score so far, and the sum of its weights.
var<private> max_score: f32;
var<private> weight: f32;

fn query_at(index: u32) -> u32 {
    return min(group_id.y * QUERIES + index, row_count() * GROUP - 1u);
}

fn row_at(index: u32) -> u32 {
    return query_at(index) / GROUP;
}

fn kernel() {
    let last: u32 = position(row_at(QUERIES - 1u));
    let table: u32 = sequence(row_at(0u)) * TABLE;
    let start: u32 = first_seen(row_at(0u), position(row_at(0u)));
    for (var i: u32 = 0u; i < (QUERIES * HEAD / 4u + THREADS - 1u) / THREADS; i++) {
        let item: u32 = i * THREADS + thread;
        let index: u32 = item / (HEAD / 4u);
        if index < QUERIES {
            let head: u32 = row_at(index) * WIDTH + head_start(group_id.z, query_at(index));
            query_tile[item] = queries[head / 4u + item % (HEAD / 4u)] * SCALE;
        }
    }
    max_score = UNSEEN;
    for (var first: u32 = start / PAGE * PAGE; first <= last; first += PAGE) {
        attend(first, cell_at(pages[table + first / PAGE], clamp(first + thread / 4u, start, last)));
    }
    finish_queries();
}

// `cell` is that of this thread's key.
fn attend(first: u32, cell: u32) {
    let part: u32 = thread % 4u;
    var key: array<vec4<u32>, KEY_LOADS>;
    for (var i: u32 = 0u; i < KEY_LOADS; i++) { key[i] = fetch_eight(false, cell, min(4u * i + part, HEAD / 8u - 1u)); }
    var value: array<vec4<u32>, VALUE_LOADS> = fetch_values(cell, 0u);
    workgroupBarrier();

    var scores: array<f32, QUERIES>;
    for (var i: u32 = 0u; i < KEY_LOADS; i++) {
        if 4u * i + part >= HEAD / 8u { continue; }
        var eight: array<vec4<f32>, 2> = array(widen(key[i].x, key[i].y), widen(key[i].z, key[i].w));
        if KEYS_QUANTIZED { eight = decode_codes(key[i].xyz); }
        for (var q: u32 = 0u; q < QUERIES; q++) {
            let at: u32 = q * (HEAD / 4u) + (4u * i + part) * 2u;
            scores[q] = add_products(eight[1], query_tile[at + 1u], add_products(eight[0], query_tile[at], scores[q]));
        }
    }
    for (var q: u32 = 0u; q < QUERIES; q++) {
        let score: f32 = sum_lanes(scores[q], 4u);
        if part == q % 4u { weights[q * PAGE + thread / 4u] = score; }
    }
    store_values(value);
    workgroupBarrier();
    softmax(thread / SOFTMAX_LANES, first);

    for (var slice: u32 = 0u; slice < SLICES; slice++) {
        workgroupBarrier();
        if slice > 0u {
            store_values(value);
            workgroupBarrier();
        }
        if slice + 1u < SLICES { value = fetch_values(cell, slice + 1u); }
        if own_query(0u) < min(QUERIES, QUERY_LANES) { sum_values(slice); }
    }
}

fn add_products(a: vec4<f32>, b: vec4<f32>, sum: f32) -> f32 {
    return fma(a.w, b.w, fma(a.z, b.z, fma(a.y, b.y, fma(a.x, b.x, sum))));
}

fn fetch_eight(of_values: bool, cell: u32, of_head: u32) -> vec4<u32> {
    let eight: u32 = group_id.z * (HEAD / 8u) + of_head;
    if is_quantized(of_values) { return vec4(fetch_codes(of_values, cell, eight), 0u); }
    if of_values { return values[cell * (CELL / 8u) + eight]; }
    return keys[cell * (CELL / 8u) + eight];
}

fn fetch_values(cell: u32, slice: u32) -> array<vec4<u32>, VALUE_LOADS> {
    var value: array<vec4<u32>, VALUE_LOADS>;
    for (var i: u32 = 0u; i < VALUE_LOADS; i++) {
        value[i] = fetch_eight(true, cell, slice * (SLICE / 8u) + min(4u * i + thread % 4u, SLICE / 8u - 1u));
    }
    return value;
}

fn store_values(value: array<vec4<u32>, VALUE_LOADS>) {
    for (var i: u32 = 0u; i < VALUE_LOADS; i++) {
        let eight: u32 = 4u * i + thread % 4u;
        if eight >= SLICE / 8u { continue; }
        var pairs: vec4<u32> = value[i];
        if VALUES_QUANTIZED {
            let v: array<vec4<f32>, 2> = decode_for_f16(true, pairs.xyz);
            pairs = vec4(pack2x16float(v[0].xy), pack2x16float(v[0].zw), pack2x16float(v[1].xy), pack2x16float(v[1].zw));
        }
        for (var j: u32 = 0u; j < 4u; j++) { value_tile[thread / 4u * PAIRS + eight * 4u + j] = pairs[j]; }
    }
}

fn softmax(index: u32, first: u32) {
    const EACH: u32 = PAGE / SOFTMAX_LANES;
    let key: u32 = thread % SOFTMAX_LANES * EACH;
    let last: u32 = position(row_at(index));
    var scores: array<f32, EACH>;
    var top: f32 = max_score;
    for (var i: u32 = 0u; i < EACH; i++) {
        let visible: bool = first_seen(row_at(index), last) <= first + key + i && first + key + i <= last;
        if index < QUERIES { scores[i] = select(LOWEST, capped(vec4(weights[index * PAGE + key + i])).x, visible); }
        top = max(top, scores[i]);
    }
    top = max_lanes(top, SOFTMAX_LANES);
    var sum: f32 = 0.0;
    for (var i: u32 = 0u; i < EACH; i++) {
        let probability: f32 = exp2(scores[i] - top);
        if index < QUERIES { weights[index * PAGE + key + i] = probability; }
        sum += probability;
    }
    // A page that is all masked must change nothing, and exp2(0) need not be exactly one.
    let factor: f32 = select(exp2(max_score - top), 1.0, max_score == top);
    weight = fma(weight, factor, sum_lanes(sum, SOFTMAX_LANES));
    max_score = top;
    if index < QUERIES && key == 0u { factors[index] = factor; }
}

fn own_query(i: u32) -> u32 {
    return i * QUERY_LANES + thread / PAIRS;
}

fn sum_values(slice: u32) {
    for (var i: u32 = 0u; i < QUERIES_EACH; i++) { sums[slice][i] *= factors[min(own_query(i), QUERIES - 1u)]; }
    for (var first: u32 = 0u; first != PAGE; first += 16u) {
        for (var key: u32 = 0u; key < 16u; key++) {
            let pair: vec2<f32> = unpack2x16float(value_tile[(first + key) * PAIRS + thread % PAIRS]);
            for (var i: u32 = 0u; i < QUERIES_EACH; i++) {
                let probability: f32 = weights[min(own_query(i), QUERIES - 1u) * PAGE + first + key];
                sums[slice][i] = fma(pair, vec2(probability), sums[slice][i]);
            }
        }
    }
}

fn finish_queries() {
    let index: u32 = thread / SOFTMAX_LANES;
    let own_sink: f32 = sink(head_start(group_id.z, query_at(index)) / HEAD);
    workgroupBarrier();
    if index < QUERIES && thread % SOFTMAX_LANES == 0u { factors[index] = with_sink(weight, max_score, own_sink); }
    workgroupBarrier();
    for (var i: u32 = 0u; i < QUERIES_EACH; i++) {
        let own: u32 = own_query(i);
        if own_query(0u) >= QUERY_LANES || own >= QUERIES || query_at(own) != group_id.y * QUERIES + own { continue; }
        for (var slice: u32 = 0u; slice < SLICES; slice++) {
            let col: u32 = head_start(group_id.z, query_at(own)) + slice * SLICE + thread % PAIRS * 2u;
            let pair: vec2<f32> = sums[slice][i] / factors[own];
            epilogue_stores(0u, row_at(own), col, array(pair.xyxy, vec4(0.0)), epilogue_inputs(0u, row_at(own), col));
        }
    }
}
