// The largest value at which a row's weights, added from the top down, reach a goal: a radix
// select, with a launch for each byte of the result and a last one for the epilogue.
//
// Values are keys that order as their floats do. In each pass, PARTS blocks leave histograms of the
// weights whose keys begin as the result does. Every block of the next adds those up, and so finds
// the same next byte. Weights are integers, so the order of the additions changes nothing.
#include "epilogue.cuh"

CONSTANT WIDTH, PARTS, BINS, COPIES, PASS;
HOOK float value(Frame *, u32 row, u32 col);
HOOK u32 weight(Frame *, u32 row, u32 col);
HOOK u32 goal(Frame *, u32 row);

constexpr u32 PASSES = 4;
// The loads that a thread has in flight.
constexpr u32 BATCH = 8;
// The bins that are added up together, in the first of two levels.
constexpr u32 BLOCK = 16;

struct Search {
    u32 prefix;
    // What the keys above those that begin with the prefix leave of the goal; zero if it is not
    // met.
    u32 missing;
};

// Adds the byte that the last pass counted. A thread stands for a bin.
INLINE Search narrow(const u32 *last) {
    const Search search{last[0], last[1]};
    if (search.missing == 0) return search;
    u32 *totals = (u32 *)shared_memory + BINS * COPIES, *block_totals = totals + BINS;
    Search *found = (Search *)(block_totals + BINS / BLOCK);
    u32 own = 0, above = 0;
    UNROLL
    for (u32 part = 0; part < PARTS; part++) own += last[2 + part * BINS + thread()];
    totals[thread()] = own;
    if (thread() == 0) *found = {};
    __syncthreads();
    UNROLL
    for (u32 i = 1; i < BLOCK; i++) {
        above += i > thread() % BLOCK ? totals[thread() / BLOCK * BLOCK + i] : 0;
    }
    if (thread() % BLOCK == 0) block_totals[thread() / BLOCK] = own + above;
    __syncthreads();
    UNROLL
    for (u32 i = 1; i < BINS / BLOCK; i++) above += i > thread() / BLOCK ? block_totals[i] : 0;
    if (above < search.missing && search.missing - above <= own) {
        *found = {search.prefix | thread() << (PASSES - PASS) * 8, search.missing - above};
    }
    __syncthreads();
    return *found;
}

// This block's weight in a thread's bin. Lanes add to COPIES of each bin, which keeps them out of
// each other's way.
INLINE u32 count(Frame *frame, u32 row, u32 prefix) {
    u32 *bins = (u32 *)shared_memory;
    UNROLL
    for (u32 i = 0; i < COPIES; i++) bins[i * BINS + thread()] = 0;
    __syncthreads();
    const u32 start = block_x() * BATCH * THREADS + thread();
    ROLLED
    for (u32 first = start; first < WIDTH; first += PARTS * BATCH * THREADS) {
        u32 digits[BATCH], weights[BATCH], least = BINS;
        UNROLL
        for (u32 i = 0; i < BATCH; i++) {
            const u32 col = first + i * THREADS;
            const u32 key = ordered_key(as<u32>(value(frame, row, min(col, WIDTH - 1))));
            digits[i] = col < WIDTH ? (key ^ prefix) >> (24 - PASS * 8) : BINS;
            least = min(least, digits[i]);
        }
        if (least == BINS) continue;
        UNROLL
        for (u32 i = 0; i < BATCH; i++) {
            weights[i] = weight(frame, row, min(first + i * THREADS, WIDTH - 1));
        }
        UNROLL
        for (u32 i = 0; i < BATCH; i++) {
            if (digits[i] < BINS)
                atomic_add(bins + digits[i] * COPIES + lane() % COPIES, weights[i]);
        }
    }
    __syncthreads();
    u32 own = 0;
    UNROLL
    for (u32 i = 0; i < COPIES; i++) own += bins[thread() * COPIES + (i + lane()) % COPIES];
    return own;
}

SKELETON void cutoff(Frame *frame, u32, u32 *workspace) {
    await_inputs();
    const u32 row = block_y();
    // Where a pass leaves its search and its histograms. Passes take turns between two places.
    auto record = [&](u32 pass) { return workspace + (2 * row + pass % 2) * (2 + PARTS * BINS); };
    const Search search = PASS == 0 ? Search{0, goal(frame, row)} : narrow(record(PASS - 1));
    if (PASS == PASSES) {
        const float result = search.missing ? as<float>(bits_of_key(search.prefix)) : -__FLT_MAX__;
        if (thread() == 0) finish_pick(frame, row, 0, 0, result, 0);
        return;
    }
    u32 *own = record(PASS);
    if (block_x() == 0 && thread() == 0) own[0] = search.prefix, own[1] = search.missing;
    if (search.missing) own[2 + block_x() * BINS + thread()] = count(frame, row, search.prefix);
}
