// Gives each expert that the rows chose a slot in their cache.
//
// The n-th miss trades places with the n-th lowest of the cached experts that were not chosen. Both
// find their ranks by counting the keys below their own. Misses rank from the highest score down,
// and those beyond the number to be admitted stay as they are.
#include "epilogue.cuh"

CONSTANT EXPERTS, SLOTS, CHOICES, OFFSETS, MISSES, SCORES;
HOOK u32 chosen(Frame *, u32 row, u32 col);
HOOK u32 admitted(Frame *, u32 misses);

// What a use adds to a score, which thus stays below 2^18.
constexpr u32 USE = 1 << 12, MAX_SCORE = (1 << 18) - 1;
// A key is an expert's kind, then its score, then its number.
enum Kind : u32 { VICTIM = 0, MISS = 1 << 29, OTHER = 2 << 29, KIND_BITS = 3 << 29 };
constexpr u32 MAX_EACH = 8;

SKELETON void admit(Frame *frame, u32 rows, u32 *table) {
    // The places of the misses, and after those of the victims, by rank.
    u32 *keys = (u32 *)shared_memory, *places = keys + EXPERTS, &all_misses = places[EXPERTS];
    for (u32 expert = thread(); expert < EXPERTS; expert += THREADS) keys[expert] = false;
    if (thread() == 0) all_misses = 0;
    await_inputs();
    __syncthreads();
    for (u32 pair = thread(); pair < rows * CHOICES; pair += THREADS) {
        keys[chosen(frame, pair / CHOICES, pair % CHOICES)] = true;
    }
    __syncthreads();

    for (u32 expert = thread(); expert < EXPERTS; expert += THREADS) {
        const bool is_chosen = keys[expert], is_cached = table[OFFSETS + expert] + expert < SLOTS;
        const u32 old = table[SCORES + expert], score = old - ceil_div(old, 32) + is_chosen * USE;
        const Kind kind = is_chosen == is_cached ? OTHER : is_chosen ? MISS : VICTIM;
        table[SCORES + expert] = score, table[MISSES + expert] = false;
        keys[expert] = kind | (kind == MISS ? MAX_SCORE - score : score) << 11 | expert;
        if (kind == MISS) atomic_add(&all_misses, 1);
    }
    __syncthreads();
    const u32 misses = admitted(frame, all_misses);
    if (misses == 0) return;

    // Where each of this thread's experts finds its new place.
    u32 partners[MAX_EACH];
    const u32 each = ceil_div(EXPERTS, THREADS);
    UNROLL
    for (u32 i = 0; i < each; i++) {
        const u32 expert = i * THREADS + thread();
        const u32 key = expert < EXPERTS ? keys[expert] : OTHER, kind = key & KIND_BITS;
        partners[i] = EXPERTS;
        if (kind == OTHER) continue;
        u32 rank = 0;
        for (u32 other = 0; other < EXPERTS; other++) rank += keys[other] - kind < key - kind;
        if (rank >= misses) continue;
        places[(kind == MISS ? 0 : misses) + rank] = table[OFFSETS + expert] + expert;
        table[MISSES + expert] = kind == MISS;
        partners[i] = (kind == MISS ? misses : 0) + rank;
    }
    __syncthreads();
    UNROLL
    for (u32 i = 0; i < each; i++) {
        const u32 expert = i * THREADS + thread();
        if (partners[i] < EXPERTS) table[OFFSETS + expert] = places[partners[i]] - expert;
    }
}
