// Decode attention (flash-decoding): one row's keys in splits of SPLIT positions.
//
// A workgroup serves QUERIES query heads of one KV head, sums one SLICE of their dimensions, and
// takes every STRAND_STRIDE-th strand, which is every STRANDS-th split. A few lanes score each run of
// four keys, a few for each query turn the scores into weights, and then each thread sums four
// dimensions over a run of VALUE_RUN values, which VALUE_LANES threads share. Once a split's keys or
// values are used, their registers wait for the next one's. A lone strand goes straight to the
// epilogue. Several go to the workspace, and the last workgroup to finish merges them, in order.
//
// A row of at most SPREAD_SPLITS splits would leave most of the grid idle. It is *spread*: each query
// gets workgroups of its own. A function's `served` queries are then one and not QUERIES, and each
// call passes a constant, so that the others' arithmetic is not there to be skipped.

const KEY_LANES: u32 = THREADS * 4u / SPLIT;
const KEY_LOADS: u32 = (HEAD / 8u + KEY_LANES - 1u) / KEY_LANES;
const QUERY_LOADS: u32 = (QUERIES * HEAD / 4u + THREADS - 1u) / THREADS;
const SOFTMAX_LANES: u32 = min(SPLIT / 4u, SUBGROUP);
// An item is four dimensions of one query's sums. A record is all items, then each query's softmax.
const ITEMS: u32 = QUERIES * SLICE / 4u;
const RECORD: u32 = ITEMS + QUERIES;
// The records that a thread of the merge loads at once.
const IN_FLIGHT: u32 = 8u;
const_assert KEY_LANES <= SUBGROUP && VALUE_RUN >= 4u && MERGERS > 0u && MERGERS * ITEMS <= THREADS && QUERIES * SOFTMAX_LANES <= THREADS;

// Queries while keys are scored; then each run of values' items; then the mergers' parts; at the end, the results.
var<workgroup> tile: array<vec4<f32>, max(QUERIES * HEAD / 4u, ITEMS * THREADS / VALUE_LANES)>;
var<workgroup> weights: array<vec4<f32>, QUERIES * SPLIT / 4u>;
// For each query, its highest score and the sum of its weights.
var<workgroup> softmaxes: array<vec2<f32>, QUERIES>;
var<workgroup> arrived: u32;

// What a thread loads: queries, eight elements of four keys, all such, and its run of values.
alias Queries = array<vec4<f32>, QUERY_LOADS>;
alias Keys = array<vec4<u32>, 4>;
alias AllKeys = array<Keys, KEY_LOADS>;
alias Values = array<vec2<u32>, VALUE_RUN>;

struct Part {
    sums: vec4<f32>,
    softmax: vec2<f32>,
}

// The positions that the row sees, and its pages.
var<private> seen: vec2<u32>;
var<private> table: u32;
// The first that the workgroup serves of its QUERIES.
var<private> first_query: u32;

fn first_head() -> u32 {
    return group_id.z / (HEAD / SLICE) * QUERIES + first_query;
}

fn first_dimension() -> u32 {
    return group_id.z % (HEAD / SLICE) * SLICE;
}

// Which four of a cell's values this thread sums.
fn own_four() -> u32 {
    return (first_head() / GROUP * HEAD + first_dimension()) / 4u + min(thread % VALUE_LANES, SLICE / 4u - 1u);
}

fn own_item(served: u32) -> u32 {
    return min(thread, served * SLICE / 4u - 1u);
}

fn kernel() {
    let row: u32 = group_id.y;
    seen = vec2(first_seen(row, position(row)), position(row));
    table = sequence(row) * TABLE;
    let splits: u32 = seen.y / SPLIT - seen.x / SPLIT + 1u;
    let is_spread: bool = SPREAD_SPLITS > 0u && splits <= SPREAD_SPLITS;
    let strands: u32 = min(splits, STRANDS);
    let workgroups: u32 = select(min(strands, STRAND_STRIDE), strands * QUERIES, is_spread);
    if group_id.x >= workgroups { return; }

    let task: u32 = row * (WIDTH / SLICE / QUERIES) + group_id.z;
    var served: u32 = select(QUERIES, 1u, is_spread);
    first_query = select(0u, group_id.x % QUERIES, is_spread);
    var part: Part;
    if is_spread {
        part = take_strand(task, group_id.x / QUERIES, strands, true);
    } else {
        for (var strand: u32 = group_id.x; strand < strands; strand += STRAND_STRIDE) { part = take_strand(task, strand, strands, false); }
    }
    if strands > 1u {
        storageBarrier();
        if thread == 0u { arrived = atomicAdd(&counters[task], 1u) + 1u; }
        storageBarrier();
        if subgroupMax(arrived) != workgroups { return; }
        served = QUERIES;
        first_query = 0u;
        if thread == 0u { atomicStore(&counters[task], 0u); }
        part = merge(task * STRANDS, strands);
    }
    let own_sink: f32 = sink(first_head() + own_item(served) / (SLICE / 4u));
    finish_items(part.sums / with_sink(part.softmax.y, part.softmax.x, own_sink), served * SLICE / 4u);
}

fn take_strand(task: u32, strand: u32, strands: u32, is_spread: bool) -> Part {
    let served: u32 = select(QUERIES, 1u, is_spread);
    let part: Part = attend((seen.x / SPLIT + strand) * SPLIT, served, is_spread);
    let record: u32 = (task * STRANDS + strand) * RECORD;
    if strands > 1u && thread < served * SLICE / 4u {
        workspace[record + first_query * SLICE / 4u + thread] = part.sums;
        if thread % (SLICE / 4u) == 0u { workspace[record + ITEMS + first_query + thread / (SLICE / 4u)] = part.softmax.xyxy; }
    }
    return part;
}

fn page_of(position: u32) -> u32 {
    return pages[table + clamp(position, seen.x, seen.y) / PAGE];
}

fn cell_of(page: u32, position: u32) -> u32 {
    return cell_at(page, clamp(position, seen.x, seen.y));
}

// Where this thread's keys and values lie in a split.
fn own_offsets() -> vec2<u32> {
    return vec2(thread / KEY_LANES * 4u, thread / VALUE_LANES * VALUE_RUN);
}

fn pages_of(positions: vec2<u32>) -> vec2<u32> {
    return vec2(page_of(positions.x), page_of(positions.y));
}

// Sums a strand. With few registers it has one split, whose values are loaded late.
fn attend(start: u32, served: u32, is_spread: bool) -> Part {
    let own_queries: Queries = fetch_queries(served);
    var own_pages: vec2<u32> = pages_of(start + own_offsets());
    var own_keys: AllKeys = fetch_all_keys(own_pages.x, start + own_offsets().x);
    var own_values: Values;
    if !FEW_REGISTERS { own_values = fetch_values(own_pages.y, start + own_offsets().y); }
    var all: Part = Part(vec4(0.0), vec2(UNSEEN, 0.0));
    for (var first: u32 = start; ; first += STRANDS * SPLIT) {
        let own: vec2<u32> = first + own_offsets();
        let next: vec2<u32> = own + STRANDS * SPLIT;
        let is_last: bool = FEW_REGISTERS || is_spread || first + STRANDS * SPLIT > seen.y;
        let next_pages: vec2<u32> = pages_of(next);
        store_queries(own_queries, served);
        workgroupBarrier();
        score(own_keys, own_pages.x, own.x, served);
        if !is_last { own_keys = fetch_all_keys(next_pages.x, next.x); }
        workgroupBarrier();
        if FEW_REGISTERS { own_values = fetch_values(own_pages.y, own.y); }
        softmax(thread / SOFTMAX_LANES, first, served);
        workgroupBarrier();
        sum_values(own_values, served);
        if !is_last { own_values = fetch_values(next_pages.y, next.y); }
        workgroupBarrier();
        if thread < served * SLICE / 4u { all = with_split(all); }
        workgroupBarrier();
        if is_last { break; }
        own_pages = next_pages;
    }
    return all;
}

// Adds this thread's item of the split that is in shared memory.
fn with_split(all: Part) -> Part {
    var sums: vec4<f32>;
    for (var run: u32 = 0u; run < THREADS / VALUE_LANES; run++) { sums += tile[run * ITEMS + thread]; }
    return joined(all, Part(sums, softmaxes[thread / (SLICE / 4u)]));
}

fn joined(all: Part, next: Part) -> Part {
    let top: f32 = max(all.softmax.x, next.softmax.x);
    let factors: vec2<f32> = exp2(vec2(all.softmax.x, next.softmax.x) - top);
    return Part(fma(next.sums, factors.yyyy, all.sums * factors.x), vec2(top, fma(next.softmax.y, factors.y, all.softmax.y * factors.x)));
}

fn fetch_queries(served: u32) -> Queries {
    var own: Queries;
    for (var i: u32 = 0u; i < QUERY_LOADS; i++) {
        own[i] = queries[(group_id.y * WIDTH + first_head() * HEAD) / 4u + min(i * THREADS + thread, served * HEAD / 4u - 1u)];
    }
    return own;
}

// A head's even vectors lie before its odd ones, so that a key's lanes read side by side.
fn store_queries(own: Queries, served: u32) {
    for (var i: u32 = 0u; i < QUERY_LOADS; i++) {
        let item: u32 = i * THREADS + thread;
        if item < served * HEAD / 4u { tile[item % 2u * (QUERIES * HEAD / 8u) + item / 2u] = own[i] * SCALE; }
    }
}

fn fetch_key(cell: u32, eight: u32) -> vec4<u32> {
    if KEYS_QUANTIZED { return vec4(fetch_codes(false, cell, eight), 0u); }
    return keys[cell * (CELL / 8u) + eight];
}

// The thread's i-th eight elements of four keys.
fn fetch_keys(page: u32, first: u32, i: u32) -> Keys {
    let eight: u32 = first_head() / GROUP * HEAD / 8u + min(i * KEY_LANES + thread % KEY_LANES, HEAD / 8u - 1u);
    var four: Keys;
    for (var k: u32 = 0u; k < 4u; k++) { four[k] = fetch_key(cell_of(page, first + k), eight); }
    return four;
}

fn fetch_all_keys(page: u32, first: u32) -> AllKeys {
    var all: AllKeys;
    for (var i: u32 = 0u; i < KEY_LOADS; i++) { all[i] = fetch_keys(page, first, i); }
    return all;
}

// Four f16, or else the words that hold four codes and their scale. Nothing touches those until the
// keys are scored, so that nothing waits for them.
fn fetch_value(cell: u32, four: u32) -> vec2<u32> {
    if !VALUES_QUANTIZED { return values[cell * (CELL / 4u) + four]; }
    let first: u32 = cell * (VALUE_CELL_BYTES / 4u);
    return vec2(value_words[first + four * VALUE_BITS / 8u], value_words[first + CELL * VALUE_BITS / 32u + four / 16u]);
}

fn fetch_values(page: u32, first: u32) -> Values {
    var run: Values;
    for (var k: u32 = 0u; k < VALUE_RUN; k++) { run[k] = fetch_value(cell_of(page, first + k), own_four()); }
    return run;
}

fn decode_value(words: vec2<u32>) -> vec4<f32> {
    if !VALUES_QUANTIZED { return widen(words.x, words.y); }
    let codes: u32 = select(words.x, from_nibbles(words.x >> (own_four() % 2u * 4u)), has_nibbles(true));
    return scaled(codes, unpack2x16float(words.y >> (own_four() / 8u % 2u * 16u)).x);
}

fn add_scores(scores: ptr<function, array<vec4<f32>, QUERIES>>, four: Keys, i: u32, served: u32) {
    let eight: u32 = i * KEY_LANES + thread % KEY_LANES;
    if (i + 1u) * KEY_LANES > HEAD / 8u && eight >= HEAD / 8u { return; }
    var wide: array<array<vec4<f32>, 2>, 4>;
    for (var k: u32 = 0u; k < 4u; k++) {
        let key: vec4<u32> = four[k];
        if KEYS_QUANTIZED { wide[k] = decode_codes(key.xyz); } else { wide[k] = array(widen(key.x, key.y), widen(key.z, key.w)); }
    }
    for (var q: u32 = 0u; q < QUERIES; q++) {
        if q >= served { continue; }
        for (var half: u32 = 0u; half < 2u; half++) {
            let query: vec4<f32> = tile[(half * QUERIES + q) * (HEAD / 8u) + eight];
            for (var d: u32 = 0u; d < 4u; d++) {
                scores[q] = fma(vec4(wide[0][half][d], wide[1][half][d], wide[2][half][d], wide[3][half][d]), vec4(query[d]), scores[q]);
            }
        }
    }
}

fn score(own_keys: AllKeys, page: u32, first: u32, served: u32) {
    let run: u32 = thread / KEY_LANES;
    var scores: array<vec4<f32>, QUERIES>;
    if FEW_REGISTERS && KEY_LOADS > 4u {
        // They would not fit, so `own_keys` goes unused.
        for (var i: u32 = 0u; i < opaque(KEY_LOADS); i++) { add_scores(&scores, fetch_keys(page, first, i), i, served); }
    } else {
        for (var i: u32 = 0u; i < KEY_LOADS; i++) { add_scores(&scores, own_keys[i], i, served); }
    }
    // Lanes exchange half of their sums, twice, and so end with one each.
    let odd: vec2<bool> = vec2(thread % 2u == 1u, thread / 2u % 2u == 1u);
    for (var q: u32 = 0u; q < QUERIES; q++) {
        if q >= served { continue; }
        let four: vec4<f32> = scores[q];
        let two: vec2<f32> = select(four.xz, four.yw, odd.x) + subgroupShuffleXor(select(four.yw, four.xz, odd.x), 1u);
        var one: f32 = select(two.x, two.y, odd.y) + subgroupShuffleXor(select(two.y, two.x, odd.y), 2u);
        for (var level: u32 = 2u; level < 6u; level++) {
            if 1u << level < KEY_LANES { one += subgroupShuffleXor(one, 1u << level); }
        }
        let all: vec4<f32> = vec4(one, subgroupShuffleXor(one, 1u), subgroupShuffleXor(one, 2u), subgroupShuffleXor(one, 3u));
        if thread % KEY_LANES == 0u { weights[q * (SPLIT / 4u) + run] = all; }
    }
}

fn softmax(query: u32, first: u32, served: u32) {
    const EACH: u32 = SPLIT / 4u / SOFTMAX_LANES;
    let run: u32 = thread % SOFTMAX_LANES * EACH;
    var scores: array<vec4<f32>, EACH>;
    var tops: vec4<f32> = vec4(UNSEEN);
    for (var i: u32 = 0u; i < EACH; i++) {
        // A position before the window wraps round to a large offset.
        let offsets: vec4<u32> = first + (run + i) * 4u - seen.x + vec4(0u, 1u, 2u, 3u);
        if query < served { scores[i] = select(vec4(LOWEST), capped(weights[query * (SPLIT / 4u) + run + i]), offsets <= vec4(seen.y - seen.x)); }
        tops = max(tops, scores[i]);
    }
    let top: f32 = max_lanes(max(max(tops.x, tops.y), max(tops.z, tops.w)), SOFTMAX_LANES);
    var probabilities: vec4<f32>;
    for (var i: u32 = 0u; i < EACH; i++) {
        let probability: vec4<f32> = exp2(scores[i] - top);
        if query < served { weights[query * (SPLIT / 4u) + run + i] = probability; }
        probabilities += probability;
    }
    let weight: f32 = sum_lanes(total(probabilities), SOFTMAX_LANES);
    if query < served && run == 0u { softmaxes[query] = vec2(top, weight); }
}

fn sum_values(own_values: Values, served: u32) {
    let run: u32 = thread / VALUE_LANES;
    var sums: array<vec4<f32>, QUERIES>;
    for (var i: u32 = 0u; i < VALUE_RUN / 4u; i++) {
        var wide: array<vec4<f32>, 4>;
        for (var k: u32 = 0u; k < 4u; k++) { wide[k] = decode_value(own_values[4u * i + k]); }
        for (var q: u32 = 0u; q < QUERIES; q++) {
            if q >= served { continue; }
            let probabilities: vec4<f32> = weights[q * (SPLIT / 4u) + run * (VALUE_RUN / 4u) + i];
            for (var k: u32 = 0u; k < 4u; k++) { sums[q] = fma(wide[k], vec4(probabilities[k]), sums[q]); }
        }
    }
    if thread % VALUE_LANES >= SLICE / 4u { return; }
    for (var q: u32 = 0u; q < QUERIES; q++) {
        if q < served { tile[run * ITEMS + q * (SLICE / 4u) + thread % VALUE_LANES] = sums[q]; }
    }
}

// MERGERS threads share each item, and take turns at runs of records. The first joins their results.
fn merge(first_record: u32, strands: u32) -> Part {
    let item: u32 = thread % ITEMS;
    let merger: u32 = thread / ITEMS;
    var all: Part = Part(vec4(0.0), vec2(UNSEEN, 0.0));
    for (var first: u32 = merger * IN_FLIGHT; merger < MERGERS && first < strands; first += MERGERS * IN_FLIGHT) {
        var parts: array<Part, IN_FLIGHT>;
        var top: f32 = all.softmax.x;
        for (var i: u32 = 0u; i < IN_FLIGHT; i++) {
            let record: u32 = (first_record + min(first + i, strands - 1u)) * RECORD;
            parts[i] = Part(workspace[record + item], workspace[record + ITEMS + item / (SLICE / 4u)].xy);
        }
        for (var i: u32 = 0u; i < IN_FLIGHT; i++) { top = max(top, parts[i].softmax.x); }
        let own: f32 = exp2(all.softmax.x - top);
        all = Part(all.sums * own, vec2(top, all.softmax.y * own));
        for (var i: u32 = 0u; i < IN_FLIGHT; i++) {
            let factor: f32 = select(0.0, exp2(parts[i].softmax.x - top), first + i < strands);
            all.sums = fma(parts[i].sums, vec4(factor), all.sums);
            all.softmax.y = fma(parts[i].softmax.y, factor, all.softmax.y);
        }
    }
    if MERGERS == 1u || strands <= IN_FLIGHT { return all; }
    if merger < MERGERS {
        tile[2u * thread] = all.sums;
        tile[2u * thread + 1u] = all.softmax.xyxy;
    }
    workgroupBarrier();
    for (var other: u32 = 1u; other < MERGERS; other++) {
        let at: u32 = 2u * (other * ITEMS + item);
        all = joined(all, Part(tile[at], tile[at + 1u].xy));
    }
    workgroupBarrier();
    return all;
}

fn column_of(item: u32) -> u32 {
    return (first_head() + item / (SLICE / 4u)) * HEAD + first_dimension() + item % (SLICE / 4u) * 4u;
}

fn finish_items(results: vec4<f32>, items: u32) {
    let row: u32 = group_id.y;
    if thread < items {
        let col: u32 = column_of(thread);
        let left: array<f32, 8> = epilogue_stores(0u, row, col, array(results, results), epilogue_inputs(0u, row, col));
        if epilogue_quantizes(0u) { tile[thread] = vec4(left[0], left[1], left[2], left[3]); }
    }
    if !epilogue_quantizes(0u) { return; }
    workgroupBarrier();
    let item: u32 = 2u * thread % ITEMS;
    let low: vec4<f32> = tile[item];
    let high: vec4<f32> = tile[item + 1u];
    let piece: vec4<u32> = quantize(array(low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w));
    if 2u * thread < items && own_piece() < PIECES { epilogue_piece(0u, row, column_of(item) / UNIT * PIECES + own_piece(), piece); }
}
