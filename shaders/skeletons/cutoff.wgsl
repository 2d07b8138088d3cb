// The largest value at which a row's weights, added from the top down, reach a goal: a radix select,
// with a launch for each byte of the result and a last one for the epilogue.
//
// Values are keys that order as their floats do. In each pass, PARTS workgroups leave histograms of the
// weights whose keys begin as the result does. Every workgroup of the next adds those up, and so finds
// the same next byte. Weights are integers, so the order of the additions changes nothing.

const PASSES: u32 = 4u;
// The loads that a thread has in flight.
const BATCH: u32 = 8u;
// The bins that are added up together, in the first of two levels.
const BLOCK: u32 = 16u;

// Lanes add to COPIES of each bin, which keeps them out of each other's way.
var<workgroup> bins: array<atomic<u32>, BINS * COPIES>;
var<workgroup> totals: array<u32, BINS>;
var<workgroup> block_totals: array<u32, BINS / BLOCK>;
var<workgroup> found: Search;

struct Search {
    prefix: u32,
    // What the keys above those that begin with the prefix leave of the goal; zero if it is not met.
    missing: u32,
}

// Where a pass leaves its search and its histograms. Passes take turns between two places.
fn record(row: u32, number: u32) -> u32 { return (2u * row + number % 2u) * (2u + PARTS * BINS); }

// Adds the byte that the last pass counted. A thread stands for a bin.
fn narrow(last: u32) -> Search {
    let search = Search(workspace[last], workspace[last + 1u]);
    if search.missing == 0u { return search; }
    var own: u32 = 0u;
    for (var part: u32 = 0u; part < PARTS; part++) { own += workspace[last + 2u + part * BINS + thread]; }
    totals[thread] = own;
    if thread == 0u { found = Search(); }
    workgroupBarrier();
    var above: u32 = 0u;
    for (var i: u32 = 1u; i < BLOCK; i++) {
        above += select(0u, totals[thread / BLOCK * BLOCK + i], i > thread % BLOCK);
    }
    if thread % BLOCK == 0u { block_totals[thread / BLOCK] = own + above; }
    workgroupBarrier();
    for (var i: u32 = 1u; i < BINS / BLOCK; i++) { above += select(0u, block_totals[i], i > thread / BLOCK); }
    if above < search.missing && search.missing - above <= own {
        found = Search(search.prefix | (thread << ((PASSES - PASS) * 8u % 32u)), search.missing - above);
    }
    workgroupBarrier();
    return found;
}

// This workgroup's weight in a thread's bin.
fn count(row: u32, prefix: u32) -> u32 {
    for (var i: u32 = 0u; i < COPIES; i++) { atomicStore(&bins[i * BINS + thread], 0u); }
    workgroupBarrier();
    let start: u32 = group_id.x * BATCH * THREADS + thread;
    for (var first: u32 = start; first <= WIDTH - 1u; first += PARTS * BATCH * THREADS) {
        var digits: array<u32, BATCH>;
        var least: u32 = BINS;
        for (var i: u32 = 0u; i < BATCH; i++) {
            let col: u32 = first + i * THREADS;
            let bits: i32 = bitcast<i32>(value(row, min(col, WIDTH - 1u)));
            let key: u32 = bitcast<u32>(bits) ^ (bitcast<u32>(bits >> 31u) | 0x80000000u);
            digits[i] = select(BINS, (key ^ prefix) >> (24u - PASS % PASSES * 8u), col < WIDTH);
            least = min(least, digits[i]);
        }
        if least == BINS { continue; }
        var weights: array<u32, BATCH>;
        for (var i: u32 = 0u; i < BATCH; i++) { weights[i] = weight(row, min(first + i * THREADS, WIDTH - 1u)); }
        for (var i: u32 = 0u; i < BATCH; i++) {
            if digits[i] < BINS { atomicAdd(&bins[digits[i] * COPIES + thread % COPIES], weights[i]); }
        }
    }
    workgroupBarrier();
    var own: u32 = 0u;
    for (var i: u32 = 0u; i < COPIES; i++) { own += atomicLoad(&bins[thread * COPIES + (i + thread) % COPIES]); }
    return own;
}

fn kernel() {
    let row: u32 = group_id.y;
    var search: Search;
    if PASS == 0u { search.missing = goal(row); } else { search = narrow(record(row, PASS + 1u)); }
    if PASS == PASSES {
        let bits: u32 = search.prefix ^ (bitcast<u32>(bitcast<i32>(~search.prefix) >> 31u) | 0x80000000u);
        let result: f32 = bitcast<f32>(select(0xff7fffffu, bits, search.missing > 0u));
        if thread == 0u { epilogue_stores(0u, row, 0u, 0u, vec2(result), epilogue_inputs(0u, row, 0u)); }
        return;
    }
    let own: u32 = record(row, PASS);
    if group_id.x == 0u && thread < 2u { workspace[own + thread] = select(search.prefix, search.missing, thread == 1u); }
    if search.missing > 0u { workspace[own + 2u + group_id.x * BINS + thread] = count(row, search.prefix); }
}
