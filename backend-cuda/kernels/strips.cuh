// What the matmuls share: how a block's weights come in and its sums go out.
//
// A block computes TILE_M rows by STRIPS *strips* of 32 columns: neighbouring ones, or alternately
// the same columns of two operands. It takes the inner dimension DEPTH units at a time, always in
// order, so no size here changes a bit of the result.
#pragma once
#include "experts.cuh"
#include "weights.cuh"

// The block's last LOADERS warps bring the weights in.
CONSTANT TILE_M, STRIPS, DEPTH, LOADERS, BAND_TILES;
// The shared memory of the stages. A routed tile's pairs follow them.
CONSTANT STAGES_BYTES;
// The units in a row of the input. A row's activations may be gathered from several of those.
CONSTANT INPUT_UNITS, IS_GATHERED;
HOOK u32 gathered_row(Frame *, u32 row, u32 col);

constexpr u32 STRIP = 32, MAX_LOADS = 4;

// Blocks start in the order of the grid. They go down a band of tiles before they go across, so
// that those which run together share their weights in the cache. Routed tiles share none.
INLINE u32 band_start() { return EXPERTS ? block_y() : block_y() / BAND_TILES * BAND_TILES; }
INLINE u32 band_height() { return EXPERTS ? 1 : min(BAND_TILES, grid_y() - band_start()); }
INLINE u32 place_in_band() { return (block_y() - band_start()) * grid_x() + block_x(); }
SKELETON u32 column_block() { return place_in_band() / band_height(); }

INLINE u32 tile_n() { return STRIPS * STRIP; }
INLINE u32 loader() { return (warp() - (THREADS / WARP - LOADERS)) % LOADERS; }

// Dequantizes a unit of weights to f16.
INLINE void dequantize_to_f16(u32 matrix, const Packed *packed, Uint4 *out) {
    if (!has_codes(matrix)) {
        float w[UNIT];
        dequantize(matrix, packed, w);
        UNROLL
        for (u32 i = 0; i < UNIT / 2; i++) out[i / 4][i % 4] = pack_f16(w[2 * i], w[2 * i + 1]);
        return;
    }
    Codes codes;
    decode(matrix, packed, &codes);
    UNROLL
    for (u32 i = 0; i < UNIT / 2; i++) {
        const Half2 scale = _Float16(codes.factors[i / 8]);
        const Half2 minimum = _Float16(codes.factors[2 + i / 8]);
        const Half2 code = int8_pair_to_f16((i < 8 ? codes.low : codes.high)[i / 2 % 4], i % 2);
        out[i / 4][i % 4] = as<u32>(
            has_minimum(matrix) ? __builtin_elementwise_fma(code, scale, -minimum) : code * scale);
    }
}

// A warp's prefetched weights. Two operands that shared registers would wait for each other's
// loads, even those not taken; only floats are too large to be kept apart.
struct Loads {
    Packed packed[MAX_LOADS][2];

    DEVICE Packed *of(u32 load, u32 matrix) {
        return &packed[load][has_codes(matrix) ? matrix % 2 : 0];
    }
};

struct Strips {
    Frame *frame;
    // If they are routed, the rows are those of this tile alone.
    u32 rows, segment, block, expert = 0;
    u32 first_row = (band_start() + place_in_band() % band_height()) * TILE_M;
    // If the warp has branched on the one operand that it loads, it needs registers only for that.
    static constexpr u32 EITHER = 2;
    u32 loaded_operand = EITHER;

    static DEVICE u32 *pairs() { return (u32 *)(shared_memory + STAGES_BYTES); }

    // Takes the tile that `group_pairs` made for this block, and tells whether it has any rows.
    DEVICE bool take_tile(const void *workspace) {
        if (!EXPERTS) return true;
        await_inputs();
        const TileRecord &record = TileRecord::in(workspace, block_y(), TILE_M);
        const u32 pair = record.pairs[min(thread(), TILE_M - 1)];
        expert = record.expert, rows = record.rows;
        if (thread() < TILE_M) pairs()[thread()] = has_row(thread()) ? pair : 0;
        __syncthreads();
        return rows > 0;
    }

    DEVICE bool has_row(u32 i) const { return (EXPERTS ? i : result_row(i)) < rows; }
    DEVICE u32 result_row(u32 i) const { return EXPERTS ? pairs()[i] : first_row + i; }
    // Rows that a tile lacks get no input, and their sums are dropped. Copying one row in place of
    // them all would have every block queue for the same lines of the L2 cache.
    DEVICE u32 input_row(u32 i) const { return result_row(i) / (EXPERTS ? RESULTS_PER_INPUT : 1); }

    // The n-th 16 bytes of a row's activations, of which a unit has so many `pieces`.
    DEVICE const u8 *input_piece(const u8 *input, u32 i, u32 n, u32 pieces) const {
        const u32 row =
            IS_GATHERED ? gathered_row(frame, input_row(i), n / pieces * UNIT) : input_row(i);
        const u32 row_pieces = INPUT_UNITS * pieces;
        return input + u64(row) * (16 * row_pieces) + 16 * (IS_GATHERED ? n % row_pieces : n);
    }

    DEVICE bool paired() const { return segment_operands(segment) == 2; }
    DEVICE u32 matrix(u32 strip) const { return 2 * segment + (paired() ? strip % 2 : 0); }
    DEVICE u32 first_col(u32 strip) const {
        return (block * STRIPS + strip) / segment_operands(segment) * STRIP;
    }
    DEVICE u32 weight_row(u32 strip) const {
        return expert * EXPERT_ROWS + min(first_col(strip) + lane(), segment_width(segment) - 1);
    }

    // Calls `visit(load, matrix, strip, unit)` for each strip of a unit that this warp brings in.
    template <class Visit>
    DEVICE void each_load(Visit visit) const {
        UNROLL
        for (u32 i = 0; i < ceil_div(STRIPS * DEPTH, LOADERS); i++) {
            const u32 item = i * LOADERS + loader(), strip = item % STRIPS, unit = item / STRIPS;
            if (STRIPS * DEPTH % LOADERS != 0 && unit >= DEPTH) continue;
            // Hooks want a constant for the matrix.
            if (paired() && (loaded_operand == EITHER ? strip % 2 : loaded_operand)) {
                visit(i, matrix(1), strip, unit);
            } else {
                visit(i, matrix(0), strip, unit);
            }
        }
    }

    // The barrier keeps the loads here, well ahead of their use.
    DEVICE void fetch_weights(u32 first, Loads &to) const {
        each_load([&](u32 i, u32 matrix, u32 strip, u32 unit) LAMBDA {
            fetch(frame, matrix, weight_row(strip), min(first + unit, UNITS - 1), to.of(i, matrix));
        });
        sync_warp();
    }
};
