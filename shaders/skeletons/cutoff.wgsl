// The largest value at which a row's weights, added from the top down, reach a goal: a radix select,
// by one workgroup.
//
// Values are keys that order as their floats do. Each pass finds another byte of the result's, from
// a histogram of the weights whose keys begin as it does. Weights are integers, so the order of the
// additions changes nothing. Lanes add to COPIES of each bin, which keeps them out of each other's way.

// The loads that a thread has in flight.
const BATCH: u32 = 8u;

var<workgroup> bins: array<atomic<u32>, BINS * COPIES>;
var<workgroup> totals: array<u32, BINS>;
var<workgroup> found: vec2<u32>;

fn count(row: u32, prefix: u32, shift: u32) {
    for (var first: u32 = thread; first <= WIDTH - 1u; first += BATCH * THREADS) {
        var digits: array<u32, BATCH>;
        var least: u32 = BINS;
        for (var i: u32 = 0u; i < BATCH; i++) {
            let col: u32 = first + i * THREADS;
            let bits: i32 = bitcast<i32>(value(row, min(col, WIDTH - 1u)));
            let key: u32 = bitcast<u32>(bits) ^ (bitcast<u32>(bits >> 31u) | 0x80000000u);
            digits[i] = select(BINS, (key ^ prefix) >> shift, col < WIDTH);
            least = min(least, digits[i]);
        }
        if least == BINS { continue; }
        var weights: array<u32, BATCH>;
        for (var i: u32 = 0u; i < BATCH; i++) { weights[i] = weight(row, min(first + i * THREADS, WIDTH - 1u)); }
        for (var i: u32 = 0u; i < BATCH; i++) {
            if digits[i] < BINS { atomicAdd(&bins[digits[i] * COPIES + thread % COPIES], weights[i]); }
        }
    }
}

fn kernel() {
    let row: u32 = group_id.y;
    var prefix: u32;
    // What the keys above those that begin with the prefix leave of the goal; zero if it is not met.
    var missing: u32 = goal(row);
    for (var shift: u32 = 24u; shift <= 24u && missing > 0u; shift -= 8u) {
        for (var i: u32 = thread; i < BINS * COPIES; i += THREADS) { atomicStore(&bins[i], 0u); }
        workgroupBarrier();
        count(row, prefix, shift);
        workgroupBarrier();
        var own: u32 = 0u;
        if thread < BINS {
            for (var i: u32 = 0u; i < COPIES; i++) { own += atomicLoad(&bins[thread * COPIES + (i + thread) % COPIES]); }
            totals[thread] = own;
        }
        if thread == 0u { found = vec2(0u); }
        workgroupBarrier();
        var above: u32 = 0u;
        for (var bin: u32 = thread + 1u; bin < BINS; bin++) { above += totals[bin]; }
        if above < missing && missing - above <= own { found = vec2(prefix | (thread << shift), missing - above); }
        workgroupBarrier();
        prefix = found.x;
        missing = found.y;
    }
    let bits: u32 = prefix ^ (bitcast<u32>(bitcast<i32>(~prefix) >> 31u) | 0x80000000u);
    let result: f32 = bitcast<f32>(select(0xff7fffffu, bits, missing > 0u));
    if thread == 0u { epilogue_stores(0u, row, 0u, 0u, vec2(result), epilogue_inputs(0u, row, 0u)); }
}
