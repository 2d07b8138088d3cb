// The COUNT largest values of a row. Each of its PARTS blocks leaves its own in the workspace, and
// the last to finish finds the largest of those.
//
// A thread holds a few values, as keys that order as their floats do, and four lanes are a *team*.
// The COUNT-th highest of the teams' maxima is a bound that COUNT values reach, and that only the
// values of fewer than COUNT teams exceed. Those are listed and ranked by counting, and any ranks
// that are left take the bound. The order of the list changes nothing.
#include "epilogue.cuh"

CONSTANT WIDTH, PARTS, COUNT;
HOOK float value(Frame *, u32 row, u32 col);

constexpr u32 MAX_EACH = 32, TEAM = 4;

// How many numbers below `len` pass a test. The lanes of a team share the work.
template <class Test>
INLINE u32 count_together(u32 len, Test passes) {
    u32 count = 0;
#pragma unroll 8
    for (u32 i = lane() % TEAM; i < len; i += TEAM) count += passes(i);
    count += shuffle_xor(count, 1);
    return count + shuffle_xor(count, 2);
}

// Calls `keep(rank, key)` for the COUNT highest of the `each` keys that `fetch(i)` gives a thread.
template <class Fetch, class Keep>
INLINE void select(u32 each, Fetch fetch, Keep keep) {
    const u32 teams = THREADS / TEAM, team = thread() / TEAM;
    u32 *maxima = (u32 *)shared_memory;
    u32 *bound = maxima + teams;
    u32 *listed = bound + 1;
    u32 *list = bound + 4;
    u32 keys[MAX_EACH], top = 0;
    UNROLL
    for (u32 i = 0; i < each; i++) keys[i] = fetch(i), top = max(top, keys[i]);
    top = max(top, shuffle_xor(top, 1));
    top = max(top, shuffle_xor(top, 2));
    if (lane() % TEAM == 0) maxima[team] = top;
    if (thread() == 0) *bound = ~0u, *listed = 0;
    __syncthreads();

    const u32 higher = count_together(teams, [&](u32 i) LAMBDA { return maxima[i] > top; });
    if (higher < COUNT && lane() % TEAM == 0) __nvvm_atom_min_gen_ui(bound, top);
    __syncthreads();

    const u32 least = *bound;
    u32 above = 0;
    UNROLL
    for (u32 i = 0; i < each; i++) above += keys[i] > least;
    u32 place = above ? __nvvm_atom_add_gen_i((int *)listed, above) : 0;
    UNROLL
    for (u32 i = 0; i < each; i++) {
        if (keys[i] > least) list[place++] = keys[i];
    }
    __syncthreads();

    const u32 len = *listed;
    ROLLED
    for (u32 first = 0; first < max(len, COUNT); first += teams) {
        const u32 own = first + team, key = own < len ? list[own] : least;
        const u32 before =
            count_together(len, [&](u32 i) LAMBDA { return list[i] > key - (i < own); });
        const u32 rank = own < len ? before : own;
        if (rank < COUNT && lane() % TEAM == 0) keep(rank, key);
    }
}

SKELETON void largest(Frame *frame, u32, u32 *workspace, u32 *counters) {
    await_inputs();
    const u32 row = block_y();
    workspace += row * COUNT * PARTS;
    auto own_key = [&](u32 i) LAMBDA {
        const u32 col = (i * PARTS + block_x()) * THREADS + thread();
        const u32 bits = as<u32>(value(frame, row, min(col, WIDTH - 1)));
        return col < WIDTH ? ordered_key(bits) : 0;
    };
    // Rank by rank, so that the best of all parts go to different threads.
    select(ceil_div(WIDTH, PARTS * THREADS), own_key,
           [&](u32 rank, u32 key) LAMBDA { workspace[rank * PARTS + block_x()] = key; });
    if (!arrives_last(counters + row, PARTS)) return;

    auto left_key = [&](u32 i) LAMBDA {
        const u32 index = i * THREADS + thread();
        return index < COUNT * PARTS ? ((volatile u32 *)workspace)[index] : 0;
    };
    select(ceil_div(COUNT * PARTS, THREADS), left_key, [&](u32 rank, u32 key) LAMBDA {
        const u32 bits = bits_of_key(key);
        Inputs inputs;
        epilogue_inputs(frame, 0, row, rank, &inputs);
        epilogue_stores(frame, 0, row, rank, &inputs, &bits, nullptr);
    });
}
