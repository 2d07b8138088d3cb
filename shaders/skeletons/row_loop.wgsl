// One workgroup reduces a span of a row, and then visits each of its columns.
//
// Each of the first ROW_THREADS threads takes ROW_RUNS runs of ROW_RUN columns. If those are few it
// loads all their inputs at the start, so that the whole loop waits for memory once. Reductions
// follow lowering's `SumOrder` for `RowReduction::Serial`.

const HOLD: bool = ROW_RUNS <= select(4u, 1u, FEW_REGISTERS);
const PAST_THE_END: u32 = 0xffffffffu;

var<workgroup> subtotals: array<f32, THREADS / SUBGROUP * max(REDUCTIONS, 1u)>;
var<private> held: array<RowInputs, select(1u, ROW_RUNS, HOLD)>;

fn run_start(start: u32, run: u32) -> u32 {
    return select(start + (run * ROW_THREADS + thread) * ROW_RUN, PAST_THE_END, thread >= ROW_THREADS);
}

fn load_run(row: u32, start: u32, end: u32, run: u32) -> RowInputs {
    return row_inputs(0u, row, min(run_start(start, run), end - ROW_RUN));
}

fn run_inputs(row: u32, start: u32, end: u32, run: u32) -> RowInputs {
    if HOLD { return held[run]; }
    return load_run(row, start, end, run);
}

fn combine(reduction: u32, a: f32, b: f32) -> f32 {
    return select(a + b, max(a, b), is_max(reduction));
}

fn start_row_loop(row: u32, start: u32, end: u32) {
    if HOLD {
        for (var run: u32 = 0u; run < ROW_RUNS; run++) { held[run] = load_run(row, start, end, run); }
    }
}

fn finish_row_loop(row: u32, start: u32, end: u32) {
    var acc: RowAcc;
    for (var n: u32 = 0u; n < REDUCTIONS; n++) {
        var own: f32 = select(0.0, float_from_bits(0xff800000u), is_max(n));
        for (var run: u32 = 0u; run < ROW_RUNS; run++) {
            let col: u32 = run_start(start, run);
            if col < end {
                var terms: array<f32, ROW_RUN> = row_terms(n, row, col, acc, run_inputs(row, start, end, run));
                for (var i: u32 = 0u; i < ROW_RUN; i++) { own = combine(n, own, terms[i]); }
            }
        }
        if is_max(n) { own = max_lanes(own, SUBGROUP); } else { own = sum_lanes(own, SUBGROUP); }
        let first: u32 = n * (THREADS / SUBGROUP);
        if thread % SUBGROUP == 0u { subtotals[first + thread / SUBGROUP] = own; }
        workgroupBarrier();
        acc[n] = subtotals[first];
        for (var i: u32 = 1u; i < ROW_THREADS / SUBGROUP; i++) { acc[n] = combine(n, acc[n], subtotals[first + i]); }
    }

    for (var run: u32 = 0u; run < ROW_RUNS; run++) {
        let col: u32 = run_start(start, run);
        var unquantized: array<f32, 8>;
        if col < end { unquantized = row_stores(0u, row, col, acc, run_inputs(row, start, end, run)); }
        if row_quantizes(0u) {
            var piece: vec4<u32>;
            if ROW_NIBBLES { piece = quantize_to_nibbles(unquantized); } else { piece = quantize(unquantized); }
            if col < end && own_piece() < PIECES { row_piece(0u, row, col / UNIT * PIECES + own_piece(), piece); }
        }
    }
}

// As `quantize`, for a q4_0 cache. The first piece has all the codes, and the third the scale, which
// takes the value of the largest size to the level -8.
fn quantize_to_nibbles(values: array<f32, 8>) -> vec4<u32> {
    // With their signs last, floats order by size, and a NaN wins and spoils the scale.
    var key: u32;
    for (var i: u32 = 0u; i < 8u; i++) { key = max(key, (bitcast<u32>(values[i]) << 1u) | (bitcast<u32>(values[i]) >> 31u)); }
    key = max(key, subgroupShuffleXor(key, 1u));
    key = max(key, subgroupShuffleXor(key, 2u));
    let peak: f32 = bitcast<f32>((key >> 1u) | (key << 31u));
    let factor: f32 = select(0.0, -8.0 / peak, abs(peak) > 1e-30);

    var word: u32;
    for (var i: u32 = 0u; i < 8u; i++) { word |= min(u32(round(values[i] * factor) + 8.0), 15u) << (i % 4u * 8u + i / 4u * 4u); }
    let codes: vec4<u32> = vec4(word, subgroupShuffleXor(word, 1u), subgroupShuffleXor(word, 2u), subgroupShuffleXor(word, 3u));
    return select(codes, vec4(bitcast<u32>(saturated(peak) * -0.125)), thread % 2u == 1u);
}
