// Warp-specialized f16 matmul on sm_90's wgmma.
//
// Each consumer warpgroup multiplies 64 rows by all the block's strips, straight from shared
// memory. The producer warps copy activations two stages ahead, decode weights one
// stage ahead, and hold those of PREFETCH_STAGES more in registers. All wait at one barrier for
// each stage, when the stage before it may still be multiplied, and no earlier one is.
//
// A stage is made of *panels* of two units. A row of a panel is 128 bytes, in wgmma's 128-byte
// swizzle: its 16-byte pieces change places from row to row, which avoids bank conflicts.
#include "strips.cuh"

// The assembler has a warp wait for all its weights together, once in PREFETCH_STAGES stages, and
// so for the last that it asked for. With registers to spare, it asks for all those stages after
// the wait: FETCH_TOGETHER.
CONSTANT PREFETCH_STAGES, FETCH_TOGETHER;

constexpr u32 INPUT_STAGES = 4;
constexpr u32 WEIGHT_STAGES = 3;
constexpr u32 ROW_BYTES = 128;
constexpr u32 MAX_STRIPS = 4;
constexpr u32 MAX_PREFETCH_STAGES = 3;

INLINE u32 consumer_warps() { return ceil_div(TILE_M, 64) * 4; }
INLINE u32 stages() { return ceil_div(UNITS, DEPTH); }
INLINE u8 *input_panel(u32 stage, u32 panel) {
    return shared_memory + (stage % INPUT_STAGES * DEPTH / 2 + panel) * TILE_M * ROW_BYTES;
}
INLINE u8 *weight_panel(u32 stage, u32 panel) {
    return shared_memory + INPUT_STAGES * DEPTH / 2 * TILE_M * ROW_BYTES +
           (stage % WEIGHT_STAGES * DEPTH / 2 + panel) * tile_n() * ROW_BYTES;
}
INLINE u32 swizzled(u32 row, u32 piece) { return row * ROW_BYTES + (piece ^ row % 8) * 16; }
INLINE void stage_barrier() { asm volatile("barrier.sync 0;" ::: "memory"); }

// wgmma's matrix descriptor: the swizzle mode, the stride between groups of eight rows, an unused
// leading stride, and the address.
INLINE u64 descriptor(const u8 *first) {
    return u64(1) << 62 | u64(8 * ROW_BYTES / 16) << 32 | (1 << 16 | shared_address(first) / 16);
}

#define TILE(n) "+f"(d[4 * (n)]), "+f"(d[4 * (n) + 1]), "+f"(d[4 * (n) + 2]), "+f"(d[4 * (n) + 3])
#define TWO_STRIPS(n)                                                                              \
    TILE(n), TILE(n + 1), TILE(n + 2), TILE(n + 3), TILE(n + 4), TILE(n + 5), TILE(n + 6),         \
        TILE(n + 7)
#define TEN(n)                                                                                     \
    "%" #n "0, %" #n "1, %" #n "2, %" #n "3, %" #n "4, %" #n "5, %" #n "6, %" #n "7, %" #n         \
    "8, %" #n "9, "
#define THIRTY "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, " TEN(1) TEN(2)

// Starts on 16 of the inner dimension, for 64 rows by two strips or, if the block has them, four.
INLINE void wgmma_async(float *d, u64 rows, u64 columns) {
    if (STRIPS == 2) {
        asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 {" THIRTY
                     "%30, %31}, %32, %33, 1, 1, 1, 0, 0;"
                     : TWO_STRIPS(0)
                     : "l"(rows), "l"(columns));
    } else {
        asm volatile("wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16 {" THIRTY TEN(3) TEN(4)
                         TEN(5) "%60, %61, %62, %63}, %64, %65, 1, 1, 1, 0, 0;"
                     : TWO_STRIPS(0), TWO_STRIPS(8)
                     : "l"(rows), "l"(columns));
    }
}

// With TILE_M below 64, the rows beyond are whatever follows in memory, and their sums unused.
INLINE void consume(const Strips &strips) {
    float sums[16 * MAX_STRIPS] = {};
    await_inputs();
    ROLLED
    for (u32 stage = 0; stage < stages(); stage++) {
        stage_barrier();
        asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
        asm volatile("wgmma.fence.sync.aligned;");
        UNROLL
        for (u32 k = 0; k < 2 * DEPTH; k++) {
            const u64 rows =
                descriptor(input_panel(stage, k / 4) + warp() / 4 * 64 * ROW_BYTES) + k % 4 * 2;
            wgmma_async(sums, rows, descriptor(weight_panel(stage, k / 4)) + k % 4 * 2);
        }
        asm volatile("wgmma.commit_group.sync.aligned;\n\twgmma.wait_group.sync.aligned 1;");
    }
    asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
    Float4 tiles[4 * MAX_STRIPS];
    UNROLL
    for (u32 i = 0; i < 16 * STRIPS; i++) {
        // Nothing may read a sum before the wait.
        asm volatile("" : "+f"(sums[i]));
        tiles[i / 4][i % 4] = sums[i];
    }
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
        const u32 piece = own % pieces, offset = 16 * min(stage * pieces + piece, 4 * UNITS - 1);
        UNROLL
        for (u32 i = 0; i < ceil_div(TILE_M * pieces, threads); i++) {
            const u32 token = i * (threads / pieces) + own / pieces;
            if (token < TILE_M && strips.has_row(token) && stage < stages()) {
                cp_async(input_panel(stage, piece / 8) + swizzled(token, piece % 8),
                         input + u64(strips.input_row(token)) * (64 * UNITS) + offset);
            }
        }
        asm volatile("cp.async.commit_group;");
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
            asm volatile("cp.async.wait_group 1;" ::: "memory");
            stage_barrier();
            copy_input(first + i + 2);
        }
    }
    asm volatile("cp.async.wait_all;" ::: "memory");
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
}
