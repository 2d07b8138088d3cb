// Gives each expert that the rows chose a slot in their cache.
//
// The n-th miss trades places with the n-th lowest of the cached experts that were not chosen. Both
// find their ranks by counting the keys below their own. Misses rank from the highest score down, and
// those beyond the number to be admitted stay as they are.

// What a use adds to a score, which thus stays below 2^18.
const USE: u32 = 1u << 12u;
const MAX_SCORE: u32 = (1u << 18u) - 1u;
// A key is an expert's kind, then its score, then its number.
const VICTIM: u32 = 0u;
const MISS: u32 = 1u;
const OTHER: u32 = 2u;

var<workgroup> keys: array<atomic<u32>, EXPERTS>;
// The places of the misses, and after those of the victims, by rank.
var<workgroup> places: array<u32, EXPERTS>;
var<workgroup> miss_count: atomic<u32>;

const EACH: u32 = (EXPERTS + THREADS - 1u) / THREADS;

fn kernel() {
    for (var expert: u32 = thread; expert < EXPERTS; expert += THREADS) { atomicStore(&keys[expert], 0u); }
    if thread == 0u { atomicStore(&miss_count, 0u); }
    workgroupBarrier();
    for (var pair: u32 = thread; pair < row_count() * CHOICES; pair += THREADS) {
        atomicStore(&keys[chosen(pair / CHOICES, pair % CHOICES)], 1u);
    }
    workgroupBarrier();

    for (var expert: u32 = thread; expert < EXPERTS; expert += THREADS) {
        let is_chosen: bool = atomicLoad(&keys[expert]) == 1u;
        let is_cached: bool = table[OFFSETS + expert] + expert < SLOTS;
        let old: u32 = table[SCORES + expert];
        let score: u32 = old - (old + 31u) / 32u + select(0u, USE, is_chosen);
        let kind: u32 = select(select(VICTIM, MISS, is_chosen), OTHER, is_chosen == is_cached);
        table[SCORES + expert] = score;
        table[MISSES + expert] = 0u;
        atomicStore(&keys[expert], kind << 29u | select(score, MAX_SCORE - score, kind == MISS) << 11u | expert);
        if kind == MISS { atomicAdd(&miss_count, 1u); }
    }
    workgroupBarrier();

    // Where each of this thread's experts finds its new place.
    let misses: u32 = admitted(atomicLoad(&miss_count));
    var partners: array<u32, EACH>;
    for (var i: u32 = 0u; i < EACH; i++) {
        let expert: u32 = i * THREADS + thread;
        partners[i] = EXPERTS;
        if expert >= EXPERTS || misses == 0u { continue; }
        let key: u32 = atomicLoad(&keys[expert]);
        let kind: u32 = key >> 29u;
        if kind == OTHER { continue; }
        var rank: u32 = 0u;
        for (var other: u32 = 0u; other != EXPERTS; other++) {
            rank += u32(atomicLoad(&keys[other]) - (kind << 29u) < key - (kind << 29u));
        }
        if rank >= misses { continue; }
        places[select(misses, 0u, kind == MISS) + rank] = table[OFFSETS + expert] + expert;
        table[MISSES + expert] = u32(kind == MISS);
        partners[i] = select(0u, misses, kind == MISS) + rank;
    }
    workgroupBarrier();
    for (var i: u32 = 0u; i < EACH; i++) {
        let expert: u32 = i * THREADS + thread;
        if partners[i] < EXPERTS { table[OFFSETS + expert] = places[partners[i]] - expert; }
    }
}
