// Decode attention (flash-decoding): one row's keys in splits of SPLIT positions, on tensor cores.
//
// A block serves QUERIES query heads, at most 8, and takes every STRAND_STRIDE-th strand, which is
// every STRANDS-th split. Its warps take 16 keys at a time, straight from the cache into registers:
// a sum does not care in which order it takes the dimensions, so each lane reads 16 neighbouring
// bytes. At a strand's end, the warps' parts are merged in shared memory. If there are several
// strands they go to the workspace, and the last block to finish merges them, in an order that
// depends on their number alone.
#include "heads.cuh"

CONSTANT QUERIES, SPLIT, STRANDS, STRAND_STRIDE, CROWDED;

// A block's warps, and the keys that each takes at a time.
constexpr u32 WARPS = 8, STEP = 16;

// The blocks of a CROWDED grid queue for the multiprocessors. Those of the last strands go first:
// short rows leave them idle, and they then pass while the step before this one still runs.
INLINE u32 first_strand() { return CROWDED ? STRAND_STRIDE - 1 - block_z() : block_x(); }

// Which queries of its row a block serves, and which slice of them.
INLINE u32 row_task() { return CROWDED ? block_x() : block_z(); }

// Part of a softmax, for eight dimensions of one query.
struct Part {
    Float4 sums[2];
    float max_score = NO_SCORE, weight;

    DEVICE void add(const Part &other) {
        const float own = update_max(max_score, other.max_score);
        const float theirs = exp2(other.max_score - max_score);
        weight = fma(weight, own, other.weight * theirs);
        UNROLL
        for (u32 i = 0; i < 8; i++) {
            sums[i / 4][i % 4] = fma(sums[i / 4][i % 4], own, other.sums[i / 4][i % 4] * theirs);
        }
    }
};

INLINE u32 items() { return QUERIES * SLICE / 8; }

// The parts of all of a block's items: their first sums, their second ones, and for each query its
// maximum score and weight.
struct Record {
    Float4 *start;

    static DEVICE Record in(void *all, u64 index) {
        return {(Float4 *)all + index * (2 * items() + QUERIES)};
    }

    DEVICE Part load(u32 item, bool from_another_block) const {
        auto read = [&](u32 index) LAMBDA {
            return from_another_block ? load_coherent(start + index) : start[index];
        };
        Float4 softmax = read(2 * items() + item / (SLICE / 8));
        return {{read(item), read(items() + item)}, softmax.x, softmax.y};
    }

    DEVICE void store(u32 item, const Part &part) const {
        start[item] = part.sums[0];
        start[items() + item] = part.sums[1];
        if (item % (SLICE / 8) == 0) {
            start[2 * items() + item / (SLICE / 8)] = Float4{part.max_score, part.weight};
        }
    }
};

// Merges what the warps have left in shared memory. Thread t gets item t.
INLINE Part merge_warps() {
    __syncthreads();
    Part part{};
    if (thread() < items()) {
        UNROLL
        for (u32 w = 0; w < WARPS; w++)
            part.add(Record::in(shared_memory, w).load(thread(), false));
    }
    return part;
}

// One warp's keys. Lane 4g + t holds query g, and dimensions 16t to 16t + 15 of every 64 of its
// sums.
struct Warp {
    Float2 sums[MAX_SLICE / 8];
    float max_score = NO_SCORE, weight;

    DEVICE void attend(const Uint4 *queries, Cache keys, Cache values, u32 page, u32 kv_head,
                       u32 slice, u32 first, u32 begin, u32 last) {
        const u32 g = lane() / 4, t = lane() % 4;
        auto load = [&](Cache cache, u32 key, u32 dimension) LAMBDA {
            return cache.eight(cache.cell(page, min(max(first + key, begin), last)),
                               kv_head * HEAD + dimension);
        };
        Uint4 tile[MAX_SLICE / 64][4];
        UNROLL
        for (u32 c = 0; c < ceil_div(SLICE, 64); c++) {
            UNROLL
            for (u32 i = 0; i < 4; i++) {
                tile[c][i] =
                    load(values, i / 2 * 8 + 2 * t + i % 2, slice + min(64 * c + 8 * g, SLICE - 8));
            }
        }

        Float4 products[2] = {};
        UNROLL
        for (u32 c = 0; c < ceil_div(HEAD, 32); c++) {
            UNROLL
            for (u32 n = 0; n < 2; n++) {
                const Uint4 key = load(keys, 8 * n + g, min(32 * c + 8 * t, HEAD - 8));
                const Uint4 query = queries[c * WARP + lane()];
                products[n] = mma_f16(Uint4{query.x, 0, query.y, 0}, key.x, key.y, products[n]);
                products[n] = mma_f16(Uint4{query.z, 0, query.w, 0}, key.z, key.w, products[n]);
            }
        }
        Float4 scores;
        UNROLL
        for (u32 i = 0; i < 4; i++) {
            scores[i] = first + i / 2 * 8 + 2 * t + i % 2 - begin <= last - begin
                            ? scaled(products[i / 2][i % 2])
                            : LOWEST;
        }
        const float factor = update_max(
            max_score, max_of_row(max(max(scores.x, scores.y), max(scores.z, scores.w))));
        UNROLL
        for (u32 i = 0; i < 4; i++) scores[i] = exp2(scores[i] - max_score);
        weight = fma(weight, factor, (scores.x + scores.y) + (scores.z + scores.w));

        const Uint4 probabilities = {pack_f16(scores.x, scores.y), 0, pack_f16(scores.z, scores.w),
                                     0};
        UNROLL
        for (u32 n = 0; n < 8 * ceil_div(SLICE, 64); n++) {
            auto two_keys = [&](u32 i) LAMBDA {
                return byte_perm(tile[n / 8][i][n % 8 / 2], tile[n / 8][i + 1][n % 8 / 2],
                                 n % 2 ? 0x7632 : 0x5410);
            };
            sums[n] = mma_f16(probabilities, two_keys(0), two_keys(2),
                              Float4{sums[n].x * factor, sums[n].y * factor})
                          .xy;
        }
    }

    DEVICE void store(Record record) const {
        Part part = {{}, max_score, sum_of_lanes(weight, 4)};
        UNROLL
        for (u32 run = 0; run < 2 * ceil_div(SLICE, 64); run++) {
            UNROLL
            for (u32 i = 0; i < 8; i++) part.sums[i / 4][i % 4] = sums[run / 2 * 8 + i][run % 2];
            const u32 eight = run / 2 * 8 + lane() % 4 * 2 + run % 2;
            if (lane() / 4 < QUERIES && eight < SLICE / 8) {
                record.store(lane() / 4 * (SLICE / 8) + eight, part);
            }
        }
    }
};

// A warp takes every WARPS-th record, several at a time to have their loads in flight together.
// Each load has a condition of its own, or the assembler would move it behind its sum's branch.
INLINE Part merge_strands(void *records, u32 strands) {
    constexpr u32 MAX_EACH = 8 * MAX_SLICE / 8 / WARP, IN_FLIGHT = 4;
    const u32 each = ceil_div(items(), WARP);
    const u32 together = min(IN_FLIGHT / each, ceil_div(STRANDS, WARPS));
    Part parts[MAX_EACH] = {};
    ROLLED
    for (u32 first = warp(); first < strands; first += together * WARPS) {
        Part next[IN_FLIGHT];
        UNROLL
        for (u32 i = 0; i < together * each; i++) {
            const u32 strand = first + i / each * WARPS;
            const u32 item = min(i % each * WARP + lane(), items() - 1);
            if (strand < strands) next[i] = Record::in(records, strand).load(item, true);
        }
        UNROLL
        for (u32 i = 0; i < together * each; i++) {
            if (first + i / each * WARPS < strands) parts[i % each].add(next[i]);
        }
    }
    UNROLL
    for (u32 i = 0; i < each; i++) {
        if (i * WARP + lane() < items()) {
            Record::in(shared_memory, warp()).store(i * WARP + lane(), parts[i]);
        }
    }
    return merge_warps();
}

SKELETON void splits(Frame *frame, u32, const float *all_queries, const u8 *all_keys,
                     const u8 *all_values, const u32 *pages, void *workspace, u32 *counters) {
    if (!EARLY_POSITIONS) await_inputs();
    const u32 row = block_y();
    const u32 first_head = row_task() / (HEAD / SLICE) * QUERIES;
    const u32 slice = row_task() % (HEAD / SLICE) * SLICE;
    const u32 last = position(frame, row), begin = first_seen(frame, row, last);
    const u32 kv_head = first_head / GROUP;
    const u32 origin = begin / SPLIT * SPLIT, strands = min((last - origin) / SPLIT + 1, STRANDS);
    // An idle block makes way at once, without waiting for its inputs.
    if (CROWDED && first_strand() >= strands) return;
    const Cache keys = key_cache(all_keys), values = value_cache(all_values);
    pages += sequence(frame, row) * TABLE;
    auto page_of = [&](u32 first) LAMBDA { return pages[min(max(first, begin), last) / PAGE]; };
    auto is_seen = [&](u32 first) LAMBDA { return first <= last && first + STEP > begin; };

    // A warp's first keys start on their way from memory while the step before this one still runs.
    const u32 start = origin + first_strand() * SPLIT + warp() * STEP;
    u32 page = page_of(start);
    if (EARLY_POSITIONS) {
        auto prefetch_cells = [&](Cache cache) LAMBDA {
            const u8 *cell = cache.cell(page, min(max(start + lane() % STEP, begin), last));
            UNROLL
            for (u32 i = 0; i < HEAD; i += 128) {
                prefetch(
                    cache.element(cell, kv_head * HEAD + min(i + lane() / STEP * 64, HEAD - 1)));
            }
        };
        if (ARCH >= 90 && is_seen(start)) prefetch_cells(keys), prefetch_cells(values);
        await_inputs();
    }
    if (first_strand() >= strands) return;

    // Every warp wants the same queries, in the same lanes.
    Uint4 *queries = (Uint4 *)Record::in(shared_memory, WARPS).start;
    UNROLL
    for (u32 i = 0; i < ceil_div(HEAD, 32 * WARPS); i++) {
        const u32 c = i * WARPS + warp(), dimension = 32 * c + lane() % 4 * 8;
        const Float4 *eight =
            (const Float4 *)(all_queries +
                             (row * width() + (first_head + lane() / 4) * HEAD + dimension));
        Float4 a = 0, b = 0;
        if (lane() / 4 < QUERIES && dimension < HEAD) a = eight[0], b = eight[1];
        if (32 * c < HEAD) {
            queries[c * WARP + lane()] =
                Uint4{pack_f16_saturated(a.x, a.y), pack_f16_saturated(a.z, a.w),
                      pack_f16_saturated(b.x, b.y), pack_f16_saturated(b.z, b.w)};
        }
    }
    __syncthreads();

    const u32 task = row * (width() / SLICE / QUERIES) + row_task();
    void *records = Record::in(workspace, u64(task) * STRANDS).start;
    const float own_sink = sink(frame, first_head + min(thread(), items() - 1) / (SLICE / 8));
    Part part;
    ROLLED
    for (u32 strand = first_strand(); strand < strands; strand += STRAND_STRIDE) {
        u32 first = origin + strand * SPLIT + warp() * STEP;
        if (strand != first_strand()) page = page_of(first);
        Warp own{};
        ROLLED
        while (first <= last) {
            const bool ends_split = (first + WARPS * STEP) / SPLIT != first / SPLIT;
            const u32 next = first + WARPS * STEP + (ends_split ? (STRANDS - 1) * SPLIT : 0);
            const u32 next_page = page_of(next);
            if (is_seen(first)) {
                own.attend(queries, keys, values, page, kv_head, slice, first, begin, last);
            }
            first = next, page = next_page;
        }
        if (strand != first_strand()) __syncthreads();
        own.store(Record::in(shared_memory, warp()));
        part = merge_warps();
        if (strands > 1 && thread() < items()) Record::in(records, strand).store(thread(), part);
    }
    if (strands > 1) {
        if (!arrives_last(counters + task, min(strands, STRAND_STRIDE))) return;
        part = merge_strands(records, strands);
    }

    if (warp() * WARP >= items()) return;
    float results[8];
    const float factor = divide(1.f, with_sink(part.weight, part.max_score, own_sink));
    UNROLL
    for (u32 i = 0; i < 8; i++) results[i] = part.sums[i / 4][i % 4] * factor;
    const u32 col =
        (first_head + thread() / (SLICE / 8)) * HEAD + slice + thread() % (SLICE / 8) * 8;
    finish(frame, 0, row, col, thread() < items(), results, results);
}
