// Matvec with dp4a or in f32: bound by the speed at which weights can be read.
//
// A block computes tiles of COLUMNS columns. Thread t takes column t % COLUMNS and partial sum
// t / COLUMNS. Neighbouring threads thus read neighbouring records of the weights' tiles, and share
// their activations. A thread asks for its first weights before its input is even there.
//
// If rows choose their weights, a block takes one pair, and must first wait for its expert. If a
// row's slots are summed, it takes all of them: one long dot product, through their experts in
// turn.
#include "columns.cuh"
#include "experts.cuh"

CONSTANT F32_INPUT, PROLOGUE;
// Whether a thread branches round a unit past the row's end, or computes it and drops the result.
CONSTANT SKIPS_TAIL;
// The first of these loads what no earlier step writes.
HOOK void prologue_inputs(Frame *, Inputs *);
HOOK void prologue(Frame *, const Inputs *, void *input, void *partials);

constexpr u32 MAX_DEPTH = 8;
// For one row, a main loop of up to so many units is unrolled whole. In a rolled one, the
// assembler makes a warp wait for all its loads together.
constexpr u32 MAX_UNROLLED = 32;

// For a prologue that leaves f32.
SKELETON void store_eight(const float *values, Float4 *to, u32 store) {
    UNROLL
    for (u32 i = 0; i < 8; i += 4) {
        if (store) to[i / 4] = Float4{values[i], values[i + 1], values[i + 2], values[i + 3]};
    }
}

INLINE float add_codes(u32 matrix, const Codes &w, const BlockQ8 &x, float sum) {
    const int low = dot_int8(w.low, x.low, 0);
    const int high = dot_int8(w.high, x.high, has_sub_blocks(matrix) ? 0 : low);
    return add_unit(matrix, w.factors, x.factors, float(low), float(high), sum);
}

INLINE float add_f32(const float *weights, const Float4 *x, float sum) {
    Float4 sums = 0;
    UNROLL
    for (u32 i = 0; i < UNIT; i++) sums[i % 4] = fma(weights[i], x[i / 4][i % 4], sums[i % 4]);
    return sum + ((sums.x + sums.y) + (sums.z + sums.w));
}

SKELETON void mmvq(Frame *frame, u32 rows, const void *input, u32 segment, u32 block, void *) {
    const u32 partial = thread() / COLUMNS, operands = segment_operands(segment);
    u32 first_row = block_y() * BATCH, expert = 0;
    Inputs settled;
    if (EXPERTS) {
        // Neighbouring blocks take the same columns of different rows. Those that chose one expert
        // then run together, and all but the first find its weights in the cache.
        const u32 number = block_y() * ceil_div(segment_width(0), ROUNDS * COLUMNS) + block;
        rows *= RESULTS, first_row = number % rows, block = number / rows;
        if (PROLOGUE) prologue_inputs(frame, &settled);
        await_inputs();
        expert = expert_of(frame, first_row * SUMMED_SLOTS + min(lane(), SUMMED_SLOTS - 1));
        if (IS_SHARD && expert >= EXPERTS) return;
    }
    u32 tile = block * ROUNDS, col;

    auto fetch_unit = [&](u32 matrix, u32 unit, Packed *to) LAMBDA {
        if (SUMMED_SLOTS == 1) return fetch(frame, matrix, expert * EXPERT_ROWS + col, unit, to);
        const u32 slot_units = UNITS / SUMMED_SLOTS;
        const u32 start = shuffle(expert * EXPERT_ROWS, unit / slot_units);
        fetch(frame, matrix, start + col, unit % slot_units, to);
    };

    Packed packed[MAX_DEPTH][2];
    auto fill_pipeline = [&]() LAMBDA {
        col = min(tile * COLUMNS + thread() % COLUMNS, segment_width(segment) - 1);
        UNROLL
        for (u32 d = 0; d < DEPTH; d++) {
            const u32 unit = unit_from(d * PARTIALS, partial);
            UNROLL
            for (u32 o = 0; o < 2; o++) {
                if (o < operands) fetch_unit(2 * segment + o, unit, &packed[d][o]);
            }
        }
    };
    fill_pipeline();
    if (!EXPERTS) {
        if (PROLOGUE) prologue_inputs(frame, &settled);
        await_inputs();
    }

    // At the end of a round, warp b finishes row b.
    const bool has_row = warp() < BATCH && first_row + warp() < rows;
    Finisher finisher = {frame, segment, first_row + warp(), tile * COLUMNS};
    if (has_row) finisher.load_inputs();
    if (PROLOGUE) {
        u8 *own = (u8 *)warp_sums(BATCH, 0);
        prologue(frame, &settled, own, own + UNITS * (F32_INPUT ? 4 * UNIT : sizeof(BlockQ8)));
        __syncthreads();
        input = own;
    }

    // DEPTH iterations. Each slot of `packed` is refilled as soon as it has been decoded.
    auto multiply_from = [&](u32 start, float (*sums)[2]) LAMBDA {
        UNROLL
        for (u32 d = 0; d < DEPTH; d++) {
            const u32 base = start + d * PARTIALS, ahead = base + DEPTH * PARTIALS;
            const bool is_ragged = UNITS % PARTIALS != 0 && base + PARTIALS > UNITS;
            if (base >= UNITS || (SKIPS_TAIL && is_ragged && base + partial >= UNITS)) continue;
            UNROLL
            for (u32 o = 0; o < 2; o++) {
                if (o >= operands) continue;
                const u32 matrix = 2 * segment + o;
                Codes codes;
                float weights[UNIT];
                if (F32_INPUT) {
                    dequantize(matrix, &packed[d][o], weights);
                } else {
                    decode(matrix, &packed[d][o], &codes);
                }
                if (ahead < UNITS) {
                    fetch_unit(matrix, unit_from(ahead, partial), &packed[d][o]);
                }
                UNROLL
                for (u32 b = 0; b < BATCH; b++) {
                    const u32 row = min(first_row + b, rows - 1) / RESULTS_PER_INPUT;
                    const u32 unit = row * UNITS + unit_from(base, partial);
                    const float sum =
                        F32_INPUT
                            ? add_f32(weights, (const Float4 *)input + 8 * u64(unit), sums[b][o])
                            : add_codes(matrix, codes, ((const BlockQ8 *)input)[unit], sums[b][o]);
                    if (SKIPS_TAIL || base + partial < UNITS) sums[b][o] = sum;
                }
            }
        }
    };

    ROLLED
    while (true) {
        float sums[MAX_BATCH][2] = {};
        if (BATCH == 1 && !F32_INPUT && UNITS <= MAX_UNROLLED * PARTIALS) {
            UNROLL
            for (u32 start = 0; start < UNITS; start += DEPTH * PARTIALS)
                multiply_from(start, sums);
        } else {
            ROLLED
            for (u32 start = 0; start < UNITS; start += DEPTH * PARTIALS)
                multiply_from(start, sums);
        }
        const bool is_first = tile % ROUNDS == 0, is_last = !has_next(segment, tile, COLUMNS);
        tile++;
        if (!is_last) fill_pipeline();

        if (!is_first) __syncthreads();
        UNROLL
        for (u32 i = 0; i < 2 * BATCH; i++) {
            const u32 b = i / 2, o = i % 2;
            if (o < operands) warp_sums(b, o)[thread()] = sum_of_warp(sums[b][o], COLUMNS);
        }
        __syncthreads();
        if (has_row) finisher.finish(warp_sums(warp(), 0));
        if (is_last) return;
        finisher.first_col = tile * COLUMNS;
        if (has_row) finisher.load_inputs();
    }
}
