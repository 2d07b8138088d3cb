// Warp-specialized f16 matmul on sm_90's wgmma.
//
// Weights are the first operand. Each consumer warpgroup multiplies two strips by all the block's
// rows, straight from shared memory, so a tile may have 16 rows or 256. Producer warps decode
// weights one stage ahead, and hold those of PREFETCH_STAGES more in registers. Activations are
// copied two stages ahead: for a tall tile by the consumers, if they are as many as the producers.
// Weights that are f16 already are copied with them, and need no producers.
//
// All wait at one barrier for each stage, when at most PENDING stages before it are still being
// multiplied. A stage's activations are panels of two units. At the end the sums are transposed
// through shared memory, and all warps share the epilogue.
#include "strips.cuh"
#include "wgmma.cuh"

// The assembler has a warp wait for all its weights together, once in PREFETCH_STAGES stages, and
// so for the last that it asked for. With registers to spare, it asks for all those stages after
// the wait: FETCH_TOGETHER.
CONSTANT PREFETCH_STAGES, FETCH_TOGETHER;
CONSTANT INPUT_STAGES, WEIGHT_STAGES, PENDING;

constexpr u32 MAX_TILE_M = 256, MAX_PREFETCH_STAGES = 3;

INLINE u32 consumer_warps() { return 2 * STRIPS; }
INLINE bool has_producers() { return THREADS > consumer_warps() * WARP; }
INLINE bool consumers_copy() {
    return !has_producers() || (TILE_M > 32 && consumer_warps() >= LOADERS);
}
INLINE u32 stages() { return ceil_div(UNITS, DEPTH); }
INLINE bool exists(u32 stage, u32 unit) {
    return UNITS % DEPTH == 0 || stage * DEPTH + unit < UNITS;
}
INLINE u8 *input_panel(u32 stage, u32 panel) {
    return shared_memory + (stage % INPUT_STAGES * DEPTH / 2 + panel) * TILE_M * ROW_BYTES;
}
// Weights arrive with a row in each lane, so they lie piece by piece and need no swizzle.
INLINE u8 *weight_piece(u32 stage, u32 row, u32 piece) {
    return shared_memory + INPUT_STAGES * DEPTH / 2 * TILE_M * ROW_BYTES +
           ((stage % WEIGHT_STAGES * 4 * DEPTH + piece) * tile_n() + row) * 16;
}
// Padded to avoid bank conflicts.
INLINE u32 sums_stride() { return tile_n() + 4; }
INLINE void stage_barrier() { asm volatile("barrier.sync 0;" ::: "memory"); }

// Starts a group of copies. Units past the last are any activations times weights of zero.
INLINE void copy_stage(const Strips &strips, const u8 *input, u32 stage) {
    const u32 threads = (consumers_copy() ? consumer_warps() : LOADERS) * WARP;
    const u32 pieces = 4 * DEPTH, own = consumers_copy() ? thread() : loader() * WARP + lane();
    const u32 piece = own % pieces, of_row = min(stage * pieces + piece, 4 * UNITS - 1);
    UNROLL
    for (u32 i = 0; i < ceil_div(TILE_M * pieces, threads); i++) {
        const u32 token = i * (threads / pieces) + own / pieces;
        if (token < TILE_M && strips.has_row(token) && stage < stages()) {
            cp_async(input_panel(stage, piece / 8) + swizzled(token, piece % 8),
                     strips.input_piece(input, token, of_row, 4));
        }
    }
    if (!has_producers() && stage < stages()) {
        strips.each_load([&](u32, u32 matrix, u32 strip, u32 unit) LAMBDA {
            const u8 *records[4];
            locate(strips.frame, matrix, strips.weight_row(strip),
                   min(stage * DEPTH + unit, UNITS - 1), records);
            UNROLL
            for (u32 j = 0; j < 4; j++) {
                cp_async_or_zero(weight_piece(stage, strip * STRIP + lane(), 4 * unit + j),
                                 records[j], exists(stage, unit));
            }
        });
    }
    cp_async_commit();
}

INLINE void consume(const Strips &strips, const u8 *input) {
    float sums[MAX_TILE_M / 2] = {};
    await_inputs();
    if (consumers_copy()) copy_stage(strips, input, 0), copy_stage(strips, input, 1);
    ROLLED
    for (u32 stage = 0; stage < stages(); stage++) {
        if (consumers_copy()) cp_async_wait_group(1);
        stage_barrier();
        fence_shared();
        wgmma_fence();
        UNROLL
        for (u32 k = 0; k < 2 * DEPTH; k++) {
            const u8 *weights = weight_piece(stage, warp() / 4 * 2 * STRIP, 2 * k);
            wgmma_async(sums, TILE_M, plain_descriptor(weights, tile_n()),
                        descriptor(input_panel(stage, k / 4)) + k % 4 * 2);
        }
        wgmma_commit();
        if (consumers_copy()) copy_stage(strips, input, stage + 2);
        wgmma_wait(PENDING);
    }
    wgmma_wait(0);
    pin(sums, TILE_M / 2);
    stage_barrier();
    float *own = (float *)shared_memory + lane() % 4 * 2 * sums_stride() + 16 * warp() + lane() / 4;
    UNROLL
    for (u32 i = 0; i < TILE_M / 2; i++) {
        own[(i / 4 * 8 + i % 2) * sums_stride() + i % 4 / 2 * 8] = sums[i];
    }
}

INLINE void produce(const Strips &strips, const u8 *input) {
    auto store_weights = [&](u32 stage, Loads &loads) LAMBDA {
        strips.each_load([&](u32 i, u32 matrix, u32 strip, u32 unit) LAMBDA {
            Uint4 pieces[4];
            dequantize_to_f16(matrix, loads.of(i, matrix), pieces);
            UNROLL
            for (u32 j = 0; j < 4; j++) {
                *(Uint4 *)weight_piece(stage, strip * STRIP + lane(), 4 * unit + j) =
                    exists(stage, unit) ? pieces[j] : 0;
            }
        });
        if (!FETCH_TOGETHER) strips.fetch_weights((stage + PREFETCH_STAGES) * DEPTH, loads);
    };

    Loads loads[MAX_PREFETCH_STAGES] = {};
    UNROLL
    for (u32 i = 0; i < PREFETCH_STAGES; i++) strips.fetch_weights(i * DEPTH, loads[i]);
    if (!consumers_copy()) {
        await_inputs();
        copy_stage(strips, input, 0), copy_stage(strips, input, 1);
    }
    ROLLED
    for (u32 first = 0; first < stages(); first += PREFETCH_STAGES) {
        Loads arrived[MAX_PREFETCH_STAGES];
        if (FETCH_TOGETHER) {
            UNROLL
            for (u32 i = 0; i < PREFETCH_STAGES; i++) arrived[i] = loads[i];
            UNROLL
            for (u32 i = 0; i < PREFETCH_STAGES; i++) {
                strips.fetch_weights((first + PREFETCH_STAGES + i) * DEPTH, loads[i]);
            }
        }
        UNROLL
        for (u32 i = 0; i < PREFETCH_STAGES; i++) {
            if (stages() % PREFETCH_STAGES != 0 && first + i >= stages()) continue;
            if (FETCH_TOGETHER) {
                store_weights(first + i, arrived[i]);
            } else {
                store_weights(first + i, loads[i]);
            }
            if (!consumers_copy()) cp_async_wait_group(1);
            stage_barrier();
            if (!consumers_copy()) copy_stage(strips, input, first + i + 2);
        }
    }
    if (consumers_copy()) await_inputs();
    stage_barrier();
}

// A thread takes a run of columns of several rows. It makes the loads of a few before their stores,
// so as to wait for them together.
INLINE void finish_tile(const Strips &strips) {
    constexpr u32 BATCH_COLUMNS = 16;
    const u32 run = finished_columns(), batch = BATCH_COLUMNS / run;
    const u32 operands = segment_operands(strips.segment), runs = tile_n() / run / operands;
    const u32 strip = thread() % runs * run / STRIP * operands, own = thread() * run % STRIP;
    const u32 col = strips.first_col(strip) + own, step = THREADS / runs;
    stage_barrier();
    ROLLED
    for (u32 first = thread() / runs; first < TILE_M; first += batch * step) {
        Inputs inputs[BATCH_COLUMNS / 4];
        auto has_row = [&](u32 i) LAMBDA { return i < TILE_M && strips.has_row(i); };
        UNROLL
        for (u32 n = 0, i = first; n < batch; n++, i += step) {
            if (has_row(i))
                load_run(strips.frame, strips.segment, strips.result_row(i), col, &inputs[n]);
        }
        UNROLL
        for (u32 n = 0, i = first; n < batch; n++, i += step) {
            const u32 row = min(i, TILE_M - 1);
            const Float4 *sums =
                (Float4 *)shared_memory + (row * sums_stride() + strip * STRIP + own) / 4;
            const Float4 *other = sums + (operands - 1) * STRIP / 4;
            const Float4 results[4] = {sums[0], sums[run / 8], other[0], other[run / 8]};
            finish(strips.frame, strips.segment, strips.result_row(row), col, has_row(i),
                   (float *)results, (float *)(results + 2), &inputs[n]);
        }
    }
}

SKELETON void wgmma(Frame *frame, u32 rows, const u8 *input, u32 segment, u32 block,
                    const void *workspace) {
    Strips strips = {frame, rows, segment, block};
    if (!strips.take_tile(workspace)) return;
    // By way of a shuffle, the assembler can see that a whole warp takes one side.
    if (!has_producers() || shuffle(warp(), 0) < consumer_warps()) {
        consume(strips, input);
    } else if (strips.paired() && shuffle(loader(), 0) % 2) {
        strips.loaded_operand = 1, produce(strips, input);
    } else {
        strips.loaded_operand = 0, produce(strips, input);
    }
    finish_tile(strips);
}
