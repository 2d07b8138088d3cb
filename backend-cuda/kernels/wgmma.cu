// Warp-specialized f16 matmul on sm_90's wgmma.
//
// Each consumer warpgroup multiplies 64 rows by all the block's strips, straight from shared
// memory. The producer warps copy activations two stages ahead, decode weights one
// stage ahead, and hold those of PREFETCH_STAGES more in registers. All wait at one barrier for
// each stage, when the stage before it may still be multiplied, and no earlier one is.
//
// A stage is made of panels of two units.
#include "wgmma.cuh"
#include "strips.cuh"

// The assembler has a warp wait for all its weights together, once in PREFETCH_STAGES stages, and
// so for the last that it asked for. With registers to spare, it asks for all those stages after
// the wait: FETCH_TOGETHER.
CONSTANT PREFETCH_STAGES, FETCH_TOGETHER;
CONSTANT SWAPPED;

constexpr u32 INPUT_STAGES = 4;
constexpr u32 WEIGHT_STAGES = 3;
constexpr u32 MAX_STRIPS = 8;
constexpr u32 MAX_PREFETCH_STAGES = 3;

INLINE u32 consumer_warps() { return SWAPPED ? 2 * STRIPS : ceil_div(TILE_M, 64) * 4; }
INLINE u32 stages() { return ceil_div(UNITS, DEPTH); }
INLINE u8 *input_panel(u32 stage, u32 panel) {
    return shared_memory + (stage % INPUT_STAGES * DEPTH / 2 + panel) * TILE_M * ROW_BYTES;
}
INLINE u8 *weight_panel(u32 stage, u32 panel) {
    return shared_memory + INPUT_STAGES * DEPTH / 2 * TILE_M * ROW_BYTES +
           (stage % WEIGHT_STAGES * DEPTH / 2 + panel) * tile_n() * ROW_BYTES;
}
INLINE float *staged_row(u32 i) { return (float *)shared_memory + i * (tile_n() + 4); }
INLINE void stage_barrier() { asm volatile("barrier.sync 0;" ::: "memory"); }

// With TILE_M below 64, the rows beyond are whatever follows in memory, and their sums unused.
INLINE void consume(const Strips &strips) {
    float sums[16 * MAX_STRIPS] = {};
    await_inputs();
    ROLLED
    for (u32 stage = 0; stage < stages(); stage++) {
        stage_barrier();
        fence_shared();
        wgmma_fence();
        UNROLL
        for (u32 k = 0; k < 2 * DEPTH; k++) {
            if (SWAPPED) {
                const u8 *own = weight_panel(stage, k / 4) + warp() / 4 * 64 * ROW_BYTES;
                wgmma_async(sums, TILE_M, descriptor(own) + k % 4 * 2,
                            descriptor(input_panel(stage, k / 4)) + k % 4 * 2);
                continue;
            }
            const u64 rows =
                descriptor(input_panel(stage, k / 4) + warp() / 4 * 64 * ROW_BYTES) + k % 4 * 2;
            wgmma_async(sums, tile_n(), rows, descriptor(weight_panel(stage, k / 4)) + k % 4 * 2);
        }
        wgmma_commit();
        wgmma_wait(1);
    }
    wgmma_wait(0);
    if (SWAPPED) {
        pin(sums, TILE_M / 2);
        stage_barrier();
        float *own = staged_row(lane() % 4 * 2) + 16 * warp() + lane() / 4;
        UNROLL
        for (u32 i = 0; i < TILE_M / 2; i++) {
            own[staged_row(i / 4 * 8 + i % 2) - staged_row(0) + i % 4 / 2 * 8] = sums[i];
        }
        return;
    }
    pin(sums, 16 * STRIPS);
    Float4 tiles[4 * MAX_STRIPS];
    UNROLL
    for (u32 i = 0; i < 16 * STRIPS; i++) tiles[i / 4][i % 4] = sums[i];
    if (16 * warp() >= TILE_M) return;
    UNROLL
    for (u32 strip = 0; strip < STRIPS; strip += 2) {
        strips.finish_strips(16 * warp(), strip, tiles + 4 * strip, tiles + 4 * strip + 4);
    }
}

// Units past the last are any activations times weights of zero.
INLINE void produce(const Strips &strips, const u8 *input) {
    auto copy_input = [&](u32 stage) LAMBDA {
        const u32 pieces = 4 * DEPTH, threads = LOADERS * WARP, own = loader() * WARP + lane();
        const u32 piece = own % pieces, of_row = min(stage * pieces + piece, 4 * UNITS - 1);
        UNROLL
        for (u32 i = 0; i < ceil_div(TILE_M * pieces, threads); i++) {
            const u32 token = i * (threads / pieces) + own / pieces;
            if (token < TILE_M && strips.has_row(token) && stage < stages()) {
                cp_async(input_panel(stage, piece / 8) + swizzled(token, piece % 8),
                         strips.input_piece(input, token, of_row, 4));
            }
        }
        cp_async_commit();
    };
    auto store_weights = [&](u32 stage, Loads &loads) LAMBDA {
        strips.each_load([&](u32 i, u32 matrix, u32 strip, u32 unit) LAMBDA {
            Uint4 pieces[4];
            dequantize_to_f16(matrix, loads.of(i, matrix), pieces);
            const bool exists = stages() * DEPTH == UNITS || stage * DEPTH + unit < UNITS;
            UNROLL
            for (u32 j = 0; j < 4; j++) {
                at<Uint4>(weight_panel(stage, unit / 2),
                          swizzled(strip * STRIP + lane(), unit % 2 * 4 + j)) =
                    exists ? pieces[j] : 0;
            }
        });
        if (!FETCH_TOGETHER) strips.fetch_weights((stage + PREFETCH_STAGES) * DEPTH, loads);
    };

    Loads loads[MAX_PREFETCH_STAGES] = {};
    UNROLL
    for (u32 i = 0; i < PREFETCH_STAGES; i++) strips.fetch_weights(i * DEPTH, loads[i]);
    await_inputs();
    copy_input(0);
    copy_input(1);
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
            cp_async_wait_group(1);
            stage_barrier();
            copy_input(first + i + 2);
        }
    }
    asm volatile("cp.async.wait_all;" ::: "memory");
    if (SWAPPED) stage_barrier();
}

INLINE void finish_tile(const Strips &strips) {
    const u32 runs = tile_n() / 8 / segment_operands(strips.segment);
    stage_barrier();
#pragma unroll 2
    for (u32 item = thread(); item < TILE_M * runs; item += THREADS) {
        const u32 i = item / runs, col = item % 4 * 8;
        const u32 strip = item % runs / 4 * segment_operands(strips.segment);
        const Float4 *own = (Float4 *)(staged_row(i) + strip * STRIP + col);
        const Float4 *other = own + (strips.paired() ? STRIP / 4 : 0);
        const Float4 results[4] = {own[0], own[1], other[0], other[1]};
        finish(strips.frame, strips.segment, strips.result_row(i), strips.first_col(strip) + col,
               strips.has_row(i), (float *)results, (float *)(results + 2));
    }
}

SKELETON void wgmma(Frame *frame, u32 rows, const u8 *input, u32 segment, u32 block,
                    const void *workspace) {
    Strips strips = {frame, rows, segment, block};
    if (!strips.take_tile(workspace)) return;
    // By way of a shuffle, the assembler can see that a whole warp takes one side.
    if (shuffle(warp(), 0) < consumer_warps()) {
        consume(strips);
    } else if (strips.paired() && shuffle(loader(), 0) % 2) {
        strips.loaded_operand = 1, produce(strips, input);
    } else {
        strips.loaded_operand = 0, produce(strips, input);
    }
    if (SWAPPED) finish_tile(strips);
}
