// Flash attention for prefill, on mma.sync or, with WARPGROUPS, on wgmma.
//
// The queries of one KV head are numbered through the batch, GROUP for each row. A *team* of TEAM
// warps keeps 16 of them, and their sums, in registers. Each of its warps has a part of the head's
// dimensions for the scores, which they add up through shared memory, and a slice for the sums.
// Keys and values are double-buffered in shared memory, KEYS at a time: one stage is copied
// while the other is used. For wgmma, a team is one warp, KEYS is 64, and a tile is made of panels.
//
// On mma.sync, a stage's copies, all started at once, would hold up the loads behind them. So they
// are dealt out among the scores' MMAs. Larger teams have a second barrier, and deal the values out
// among the sums' MMAs instead. Keys and values are then a group of copies each, awaited in turn.
#include "heads.cuh"
#include "wgmma.cuh"

CONSTANT KEYS, TEAM, WARPGROUPS;

constexpr u32 MAX_KEYS = 64;

INLINE u32 panels() { return ceil_div(HEAD, 64); }
INLINE u32 stride(u32 dimensions) {
    return WARPGROUPS ? panels() * ROW_BYTES : 2 * dimensions + 16;
}
INLINE u32 key_stride() { return stride(HEAD); }
INLINE u32 value_stride() { return stride(TEAM * SLICE); }
INLINE u8 *key_tile(u32 stage) {
    return shared_memory + stage * KEYS * (key_stride() + value_stride());
}
INLINE u8 *value_tile(u32 stage) { return key_tile(stage) + KEYS * key_stride(); }
INLINE u32 member() { return warp() % TEAM; }
INLINE u32 part() { return HEAD / TEAM; }
INLINE u32 block_queries() { return THREADS / WARP / TEAM * 16; }

// One of the places among which a tile's copies are dealt out.
struct Turn {
    u32 index = 0, count = 1;
};

INLINE bool has_groups() { return TEAM > 1 && ARCH >= 80; }

INLINE void end_turn(Turn turn) {
    if (has_groups() && turn.index + 1 == turn.count) cp_async_commit();
}

// Waits for the older of the two groups under way, or else for all copies.
INLINE void await_tile() {
    if (!has_groups()) return cp_async_wait();
    cp_async_wait_group(1);
    __syncthreads();
}

// Adds up the scores of a team's parts, in order. Afterwards the values have arrived.
INLINE void add_parts(Float4 *scores) {
    Float4 *team = (Float4 *)key_tile(2) + (warp() - member()) * (KEYS / 8) * WARP + lane();
    UNROLL
    for (u32 n = 0; n < KEYS / 8; n++) team[(member() * (KEYS / 8) + n) * WARP] = scores[n];
    await_tile();
    UNROLL
    for (u32 n = 0; n < KEYS / 8; n++) {
        scores[n] = team[n * WARP];
        UNROLL
        for (u32 other = 1; other < TEAM; other++) {
            scores[n] += team[(other * (KEYS / 8) + n) * WARP];
        }
    }
}

struct Flash {
    Frame *frame;
    u32 rows;
    // The first and the last position that any of the block's queries sees.
    u32 begin, last;
    Uint4 queries[MAX_HEAD / 16];
    Float4 sums[MAX_SLICE / 8];
    // For this lane's two queries. The weight is only that of its own keys.
    float max_score[2] = {NO_SCORE, NO_SCORE}, weight[2];

    // Late queries have the most keys, so their blocks start first.
    DEVICE u32 first_query() const {
        return ((rows * GROUP - 1) / block_queries() - block_y()) * block_queries();
    }
    DEVICE u32 own_query(u32 r) const {
        return first_query() + warp() / TEAM * 16 + 8 * r + lane() / 4;
    }
    DEVICE u32 row_of(u32 query) const { return min(query / GROUP, rows - 1); }
    DEVICE u32 head_start(u32 query) const { return (block_x() * GROUP + query % GROUP) * HEAD; }

    DEVICE void load_queries(const float *all) {
        UNROLL
        for (u32 k = 0; k < part() / 16; k++) {
            UNROLL
            for (u32 i = 0; i < 4; i++) {
                const float *head =
                    all + (row_of(own_query(i % 2)) * width() + head_start(own_query(i % 2)));
                Float2 pair = *(const Float2 *)(head + member() * part() + lane() % 4 * 2 +
                                                (16 * k + i / 2 * 8));
                queries[k][i] = pack_f16_saturated(pair.x, pair.y);
            }
        }
    }

    // Starts on a tile of `len` of a cache's dimensions from `offset` on. Quantized ones are
    // decoded on the way. A copy that passes through registers takes only the first turn, so that
    // its loads overlap.
    DEVICE void copy_tile(u8 *tile, Cache from, u32 offset, u32 len, u32 page, u32 first,
                          Turn turn) const {
        const u32 pieces = len / 8, items = ceil_div(KEYS * pieces, THREADS);
        const u32 turns = from.is_quantized() || ARCH < 80 ? 1 : turn.count;
        UNROLL
        for (u32 i = 0; i < items; i++) {
            if (i * turns / items != turn.index) continue;
            const u32 item = i * THREADS + thread(), key = item / pieces, piece = item % pieces;
            const u32 index = block_x() * HEAD + offset + piece * 8;
            const u8 *cell = from.cell(page, min(max(first + key, begin), last));
            u8 *to = tile + (WARPGROUPS ? swizzled(piece / 8 * KEYS + key, piece % 8)
                                        : key * stride(len) + piece * 16);
            if (key >= KEYS) continue;
            if (from.is_quantized()) {
                *(Uint4 *)to = from.eight(cell, index);
            } else {
                cp_async(to, from.element(cell, index));
            }
        }
    }

    // Calls `meanwhile` for each turn. On wgmma there is one, while the tensor cores work.
    template <class Work>
    DEVICE void score_keys(u32 stage, u32 first, Float4 *scores, Work meanwhile) const {
        if (WARPGROUPS) {
            // NVIDIA's assembler reuses the registers of an operand that a loop never changes. So
            // the queries are made anew, with a zero that it cannot foresee even if the keys are
            // fixed.
            Uint4 own[MAX_SLICE / 16];
            UNROLL
            for (u32 k = 0; k < HEAD / 16; k++) own[k] = queries[k] ^ (first + rows) >> 31;
            pin((float *)own, HEAD / 4);
            wgmma_fence();
            UNROLL
            for (u32 k = 0; k < HEAD / 16; k++) {
                const u64 keys = descriptor(key_tile(stage) + k / 4 * KEYS * ROW_BYTES) + k % 4 * 2;
                wgmma_async((float *)scores, own[k], keys, k > 0, false);
            }
            wgmma_commit();
            meanwhile(Turn{});
            wgmma_wait(0);
            return pin((float *)scores, KEYS / 2);
        }
        UNROLL
        for (u32 n = 0; n < KEYS / 8; n++) scores[n] = 0;
        UNROLL
        for (u32 k = 0; k < part() / 16; k++) {
            meanwhile(Turn{k, part() / 16});
            UNROLL
            for (u32 n = 0; n < KEYS / 8; n += 2) {
                Uint4 keys = load_b_fragments(key_tile(stage) + 8 * n * key_stride() +
                                                  2 * member() * part() + 32 * k,
                                              key_stride());
                scores[n] = mma_f16(queries[k], keys.x, keys.y, scores[n]);
                scores[n + 1] = mma_f16(queries[k], keys.z, keys.w, scores[n + 1]);
            }
        }
        if (TEAM > 1) add_parts(scores);
    }

    // Turns the scores into weights, and rescales the sums so far to match.
    DEVICE void softmax(Float4 *scores, u32 first, const u32 *own_last, bool on_edge) {
        float factors[2];
        UNROLL
        for (u32 r = 0; r < 2; r++) {
            const u32 visible = own_last[r] - first - lane() % 4 * 2;
            auto score = [&](u32 i) LAMBDA -> float & {
                return ((float *)scores)[i / 2 * 4 + 2 * r + i % 2];
            };
            UNROLL
            for (u32 i = 0; i < KEYS / 4; i++) score(i) = scaled(score(i));
            if (on_edge) {
                const u32 start = first_seen(frame, row_of(own_query(r)), own_last[r]);
                const u32 span = HAS_STARTS ? own_last[r] - start + 1 : WINDOW ? WINDOW : 1u << 31;
                UNROLL
                for (int i = 0; i < int(KEYS / 4); i++) {
                    const u32 age = visible - (i / 2 * 8 + i % 2);
                    if (age >= span) score(i) = LOWEST;
                }
            }
            float top = LOWEST;
            UNROLL
            for (u32 i = 0; i < KEYS / 4; i++) top = max(top, score(i));
            factors[r] = update_max(max_score[r], max_of_row(top));
            weight[r] *= factors[r];
            UNROLL
            for (u32 i = 0; i < KEYS / 4; i++) {
                score(i) = exp2(score(i) - max_score[r]);
                weight[r] += score(i);
            }
        }
        // After the first few tiles, a maximum seldom moves.
        if (!any_lane(factors[0] != 1.f || factors[1] != 1.f)) return;
        UNROLL
        for (u32 i = 0; i < SLICE / 2; i++) sums[i / 4][i % 4] *= factors[i % 4 / 2];
    }

    // Only a team calls `meanwhile`.
    template <class Work>
    DEVICE void add_values(u32 stage, const Float4 *weights, Work meanwhile) {
        Uint4 probabilities[MAX_KEYS / 16];
        UNROLL
        for (u32 k = 0; k < KEYS / 16; k++) {
            const Float4 a = weights[2 * k], b = weights[2 * k + 1];
            probabilities[k] = Uint4{pack_f16(a.x, a.y), pack_f16(a.z, a.w), pack_f16(b.x, b.y),
                                     pack_f16(b.z, b.w)};
        }
        if (WARPGROUPS) {
            // The last panel may have columns beyond the head, whose sums are dropped.
            pin((float *)probabilities, KEYS / 4), pin((float *)sums, 32 * panels());
            wgmma_fence();
            UNROLL
            for (u32 i = 0; i < KEYS / 16 * panels(); i++) {
                const u32 k = i / panels(), panel = i % panels();
                const u8 *values = value_tile(stage) + (panel * KEYS + 16 * k) * ROW_BYTES;
                wgmma_async((float *)(sums + 8 * panel), probabilities[k], descriptor(values), true,
                            true);
            }
            wgmma_commit();
            wgmma_wait(0);
            return pin((float *)sums, 32 * panels());
        }
        UNROLL
        for (u32 k = 0; k < KEYS / 16; k++) {
            UNROLL
            for (u32 n = 0; n < SLICE / 8; n += 2) {
                if (TEAM > 1) meanwhile(Turn{k * (SLICE / 16) + n / 2, KEYS / 16 * (SLICE / 16)});
                Uint4 values =
                    ldmatrix_trans(value_tile(stage) + (16 * k + lane() % 16) * value_stride() +
                                   2 * member() * SLICE + 16 * (n + lane() / 16));
                sums[n] = mma_f16(probabilities[k], values.x, values.y, sums[n]);
                sums[n + 1] = mma_f16(probabilities[k], values.z, values.w, sums[n + 1]);
            }
        }
    }

    // A detour through shared memory gives each lane eight neighbouring columns.
    DEVICE void finish_queries() {
        float *staging = (float *)shared_memory + (8 * warp() + lane() / 4) * (UNIT + 8);
        UNROLL
        for (u32 r = 0; r < 2; r++) {
            const u32 query = own_query(r), own = lane() % 4 * 8;
            const float own_sink = sink(frame, head_start(query) / HEAD);
            const float factor =
                divide(1.f, with_sink(sum_of_lanes(weight[r], 4), max_score[r], own_sink));
            UNROLL
            for (u32 first = 0; first < SLICE; first += UNIT) {
                UNROLL
                for (u32 n = 0; n < UNIT / 8; n++) {
                    const Float4 tile = sums[first / 8 + n] * factor;
                    *(Float2 *)(staging + 8 * n + lane() % 4 * 2) = r ? tile.zw : tile.xy;
                }
                sync_warp();
                const Float4 results[2] = {*(Float4 *)(staging + own),
                                           *(Float4 *)(staging + own + 4)};
                sync_warp();
                const u32 col =
                    head_start(query) + (block_z() * TEAM + member()) * SLICE + first + own;
                finish(frame, 0, query / GROUP, col, query < rows * GROUP && first + own < SLICE,
                       (float *)results, (float *)results);
            }
        }
    }
};

SKELETON void flash(Frame *frame, u32 rows, const float *queries, const u8 *keys, const u8 *values,
                    const u32 *pages, void *, u32 *) {
    if (!EARLY_POSITIONS) await_inputs();
    Flash flash{frame, rows};
    const u32 least = position(frame, flash.row_of(flash.first_query()));
    const u32 last_row = flash.row_of(flash.first_query() + block_queries() - 1);
    const u32 last = flash.last = position(frame, last_row);
    const u32 own_last[2] = {position(frame, flash.row_of(flash.own_query(0))),
                             position(frame, flash.row_of(flash.own_query(1)))};
    flash.begin = first_seen(frame, flash.row_of(flash.first_query()), least);
    pages += sequence(frame, 0) * TABLE;
    auto page_of = [&](u32 first) LAMBDA { return pages[min(first, last) / PAGE]; };
    auto copy_keys = [&](u32 stage, u32 page, u32 first, Turn turn) LAMBDA {
        flash.copy_tile(key_tile(stage), key_cache(keys), 0, HEAD, page, first, turn);
    };
    auto copy_values = [&](u32 stage, u32 page, u32 first, Turn turn) LAMBDA {
        flash.copy_tile(value_tile(stage), value_cache(values), block_z() * TEAM * SLICE,
                        TEAM * SLICE, page, first, turn);
    };
    const u32 start = flash.begin / KEYS * KEYS, first_page = pages[start / PAGE];
    if (EARLY_POSITIONS) await_inputs();
    copy_keys(0, first_page, start, {}), end_turn({});
    copy_values(0, first_page, start, {}), end_turn({});
    flash.load_queries(queries);
    u32 next_page = page_of(start + KEYS);
    ROLLED
    for (u32 first = start, stage = 0; first <= last; first += KEYS, stage ^= 1) {
        await_tile();
        if (WARPGROUPS) fence_shared();
        const u32 next = first + KEYS, page = next_page;
        if (!WARPGROUPS) next_page = page_of(first + 2 * KEYS);
        Float4 scores[MAX_KEYS / 8];
        flash.score_keys(stage, first, scores, [&](Turn turn) LAMBDA {
            if (next <= last) {
                copy_keys(stage ^ 1, page, next, turn);
                if (TEAM == 1) copy_values(stage ^ 1, page, next, turn);
            }
            if (WARPGROUPS) next_page = page_of(first + 2 * KEYS);
            end_turn(turn);
        });
        flash.softmax(scores, first, own_last,
                      first + KEYS - 1 > least || first < first_seen(frame, last_row, last));
        flash.add_values(stage, scores, [&](Turn turn) LAMBDA {
            if (next <= last) copy_values(stage ^ 1, page, next, turn);
            end_turn(turn);
        });
    }
    __syncthreads();
    flash.finish_queries();
}
