// The largest value at which a row's weights, added from the top down, reach a goal: a radix
// select, by one block.
//
// Values are keys that order as their floats do. Each pass finds another byte of the result's, from
// a histogram of the weights whose keys begin as it does. Weights are integers, so the order of the
// additions changes nothing. Lanes add to COPIES of each bin, which keeps them out of each other's
// way.
#include "epilogue.cuh"

CONSTANT WIDTH, BINS, COPIES;
HOOK float value(Frame *, u32 row, u32 col);
HOOK u32 weight(Frame *, u32 row, u32 col);
HOOK u32 goal(Frame *, u32 row);

// The loads that a thread has in flight.
constexpr u32 BATCH = 8;

INLINE void count(Frame *frame, u32 row, u32 prefix, u32 shift, u32 *bins) {
    ROLLED
    for (u32 first = thread(); first < WIDTH; first += BATCH * THREADS) {
        u32 digits[BATCH], weights[BATCH], least = BINS;
        UNROLL
        for (u32 i = 0; i < BATCH; i++) {
            const u32 col = first + i * THREADS;
            const u32 bits = as<u32>(value(frame, row, min(col, WIDTH - 1)));
            const u32 key = ordered_key(bits);
            digits[i] = col < WIDTH ? (key ^ prefix) >> shift : BINS;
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
}

SKELETON void cutoff(Frame *frame, u32) {
    await_inputs();
    u32 *bins = (u32 *)shared_memory, *totals = bins + BINS * COPIES, *found = totals + BINS;
    const u32 row = block_y();
    // What the keys above those that begin with the prefix leave of the goal; zero if it is not
    // met.
    u32 prefix = 0, missing = goal(frame, row);
    ROLLED
    for (int shift = 24; shift >= 0 && missing > 0; shift -= 8) {
        for (u32 i = thread(); i < BINS * COPIES; i += THREADS) bins[i] = 0;
        __syncthreads();
        count(frame, row, prefix, shift, bins);
        __syncthreads();
        u32 own = 0, above = 0;
        if (thread() < BINS) {
            UNROLL
            for (u32 i = 0; i < COPIES; i++) own += bins[thread() * COPIES + (i + lane()) % COPIES];
            totals[thread()] = own;
        }
        if (thread() == 0) found[1] = 0;
        __syncthreads();
#pragma unroll 16
        for (u32 bin = thread() + 1; bin < BINS; bin++) above += totals[bin];
        if (above < missing && missing - above <= own) {
            found[0] = prefix | thread() << shift, found[1] = missing - above;
        }
        __syncthreads();
        prefix = found[0], missing = found[1];
    }
    const float result = as<float>(bits_of_key(prefix));
    if (thread() == 0) finish_pick(frame, row, 0, 0, missing ? result : -__FLT_MAX__, 0);
}
