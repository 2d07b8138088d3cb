// Matmul on mma.sync: int8 for quantized weights, and f16 (F16_INPUT) for float ones.
//
// Each warp computes 16 * FRAGMENTS rows of two strips. The inner dimension is double-buffered
// in shared memory. While the tensor cores work on one stage, activations are copied into the other
// asynchronously, and weights travel to registers, to be decoded into it afterwards. Where a block
// has a small TILE_M, most of its warps only bring weights in.
#include "mma.cuh"
#include "strips.cuh"

CONSTANT FRAGMENTS, F16_INPUT;

constexpr u32 MAX_FRAGMENTS = 4;

INLINE u32 input_unit() { return F16_INPUT ? 64 : sizeof(BlockQ8); }
INLINE u32 weight_unit() { return F16_INPUT ? 64 : 32; }
INLINE u32 permuted_lane() { return lane() % 8 / 2 * 8 + lane() / 8 * 2 + lane() % 2; }
// An odd number of 16-byte pieces in a row avoids bank conflicts.
INLINE u32 input_stride() { return DEPTH * input_unit() + 16; }
INLINE u32 weight_stride() { return DEPTH * weight_unit() + 16; }

// Four lanes have two of every eight columns of a strip, and exchange them for eight neighbours
// each. Shuffling the columns on their way in would spare this, but would scatter every load of
// weights.
INLINE void gather_neighbours(float *own) {
    UNROLL
    for (u32 mask = 1; mask < 4; mask *= 2) {
        UNROLL
        for (u32 low = 0; low < 8; low++) {
            const u32 high = low | 2 * mask;
            if (high == low) continue;
            const bool upper = lane() & mask;
            const float a = own[low], b = own[high], exchanged = shuffle_xor(upper ? a : b, mask);
            own[low] = upper ? exchanged : a, own[high] = upper ? b : exchanged;
        }
    }
}

struct Stage {
    u8 *input, *weights;
    // By factor (see Codes), then unit, then row of weights, permuted so that a lane finds its
    // eight together.
    float *factors;

    DEVICE explicit Stage(u32 index) {
        u32 size =
            TILE_M * input_stride() + tile_n() * (weight_stride() + (F16_INPUT ? 0 : DEPTH * 16));
        input = shared_memory + index * size;
        weights = input + TILE_M * input_stride();
        factors = (float *)(weights + tile_n() * weight_stride());
    }

    DEVICE float *factor(u32 which, u32 unit, u32 weight_row) const {
        return factors + (which * DEPTH + unit) * tile_n() + weight_row;
    }
};

struct Mmq : Strips {
    const u8 *input;
    Loads loads;
    Float4 sums[2][MAX_FRAGMENTS][4];

    DEVICE u32 top() const { return warp() / (STRIPS / 2) * FRAGMENTS * 16; }
    DEVICE u32 left() const { return warp() % (STRIPS / 2) * 2; }
    DEVICE bool computes() const { return top() < (EXPERTS ? rows : TILE_M); }

    DEVICE void store_weights(Stage to) {
        each_load([&](u32 i, u32 matrix, u32 strip, u32 unit) LAMBDA {
            Uint4 *place = (Uint4 *)(to.weights + (strip * STRIP + lane()) * weight_stride() +
                                     unit * weight_unit());
            if (F16_INPUT) {
                Uint4 pieces[4];
                dequantize_to_f16(matrix, loads.of(i, matrix), pieces);
                UNROLL
                for (u32 j = 0; j < 4; j++) place[j] = pieces[j];
                return;
            }
            Codes codes;
            decode(matrix, loads.of(i, matrix), &codes);
            place[0] = codes.low;
            place[1] = codes.high;
            UNROLL
            for (u32 half = 0; half < 2; half++) {
                if (half > has_sub_blocks(matrix)) continue;
                *to.factor(half, unit, strip * STRIP + permuted_lane()) = codes.factors[half];
                if (has_minimum(matrix)) {
                    *to.factor(2 + half, unit, strip * STRIP + permuted_lane()) =
                        codes.factors[2 + half];
                }
            }
        });
    }

    DEVICE void copy_input(Stage to, u32 first) {
        const u32 pieces = DEPTH * input_unit() / 16, row_pieces = UNITS * input_unit() / 16;
        UNROLL
        for (u32 i = 0; i < ceil_div(TILE_M * pieces, THREADS); i++) {
            u32 item = i * THREADS + thread();
            u32 piece = first * (input_unit() / 16) + item % pieces;
            if (item < TILE_M * pieces && has_row(item / pieces) &&
                (UNITS % DEPTH == 0 || piece < row_pieces)) {
                cp_async(to.input + item / pieces * input_stride() + item % pieces * 16,
                         input_piece(input, item / pieces, piece, input_unit() / 16));
            }
        }
    }

    DEVICE const u8 *columns(Stage from, u32 strip, u32 pair, u32 unit) const {
        return from.weights + ((left() + strip) * STRIP + 16 * pair) * weight_stride() +
               unit * weight_unit();
    }

    DEVICE void multiply_f16(Stage from, u32 unit) {
        UNROLL
        for (u32 byte = 0; byte < 64; byte += 32) {
            Uint4 x[MAX_FRAGMENTS];
            UNROLL
            for (u32 i = 0; i < FRAGMENTS; i++) {
                x[i] = load_a_fragment(from.input + (top() + 16 * i) * input_stride() + unit * 64 +
                                           byte,
                                       input_stride());
            }
            UNROLL
            for (u32 n = 0; n < 4; n++) {
                Uint4 w =
                    load_b_fragments(columns(from, n / 2, n % 2, unit) + byte, weight_stride());
                UNROLL
                for (u32 i = 0; i < FRAGMENTS; i++) {
                    Float4 *two = &sums[n / 2][i][n % 2 * 2];
                    two[0] = mma_f16(x[i], w.x, w.y, two[0]);
                    two[1] = mma_f16(x[i], w.z, w.w, two[1]);
                }
            }
        }
    }

    DEVICE void multiply_int8(Stage from, u32 unit) {
        Uint4 x[MAX_FRAGMENTS];
        Float4 x_factors[MAX_FRAGMENTS][2];
        UNROLL
        for (u32 i = 0; i < FRAGMENTS; i++) {
            const u8 *first =
                from.input + (top() + 16 * i) * input_stride() + unit * sizeof(BlockQ8);
            x[i] = load_a_fragment(first, input_stride());
            UNROLL
            for (u32 r = 0; r < 2; r++) {
                x_factors[i][r] = at<BlockQ8>(first, (lane() / 4 + 8 * r) * input_stride()).factors;
            }
        }
        UNROLL
        for (u32 n = 0; n < 4; n++) {
            const u32 strip = n / 2;
            const u32 weight_row = (left() + strip) * STRIP + lane() % 4 * 8 + n % 2 * 4;
            Uint4 w = load_b_fragments(columns(from, strip, n % 2, unit), weight_stride());
            Float4 w_factors[4];
            UNROLL
            for (u32 which = 0; which < 4; which++) {
                w_factors[which] = *(Float4 *)from.factor(which, unit, weight_row);
            }
            UNROLL
            for (u32 i = 0; i < FRAGMENTS; i++) {
                UNROLL
                for (u32 j = 0; j < 2; j++) {
                    add_tile(matrix(strip), x[i], x_factors[i], w, w_factors, j,
                             sums[strip][i][n % 2 * 2 + j]);
                }
            }
        }
    }

    // One unit's part of a 16 x 8 tile, which takes the j-th half of `w` and of its factors.
    static DEVICE void add_tile(u32 matrix, Uint4 x, const Float4 *x_factors, Uint4 w,
                                const Float4 *w_factors, u32 j, Float4 &sums) {
        const Int4 bias = as<int>(FLOAT_BIAS);
        const bool sub_blocks = has_sub_blocks(matrix);
        Float4 low = as<Float4>(sub_blocks ? mma_int8_k16(x.x, x.y, w[2 * j], bias)
                                           : mma_int8(x, w[2 * j], w[2 * j + 1], bias));
        Float4 high = sub_blocks ? as<Float4>(mma_int8_k16(x.z, x.w, w[2 * j + 1], bias)) : low;
        UNROLL
        for (u32 e = 0; e < 4; e++) {
            const Float4 row = x_factors[e / 2];
            auto factor = [&](u32 which) LAMBDA { return w_factors[which][2 * j + e % 2]; };
            // A scale is an f16 times a few bits, so its product with the bias is exact.
            float scaled = fma(low[e], factor(0), factor(0) * -FLOAT_BIAS);
            if (sub_blocks) scaled += fma(high[e], factor(1), factor(1) * -FLOAT_BIAS);
            sums[e] = fma(scaled, row.x, sums[e]);
            if (has_minimum(matrix)) {
                sums[e] = sub_blocks ? fma(-factor(3), row.w, fma(-factor(2), row.z, sums[e]))
                                     : fma(-factor(2), row.y, sums[e]);
            }
        }
    }

    // Runs the epilogue on 16 rows of two strips, whose sums lie in four tiles each.
    DEVICE void finish_strips(u32 top, u32 strip, const Float4 *first, const Float4 *second) const {
        UNROLL
        for (u32 r = 0; r < 2; r++) {
            const u32 i = top + 8 * r + lane() / 4, row = result_row(i);
            float results[2][8];
            UNROLL
            for (u32 e = 0; e < 16; e++) {
                results[e / 8][e % 8] = (e < 8 ? first : second)[e % 8 / 2][2 * r + e % 2];
            }
            gather_neighbours(results[0]), gather_neighbours(results[1]);
            UNROLL
            for (u32 s = 0; s < 2; s++) {
                if (s == 0 || !paired()) {
                    finish(frame, segment, row, first_col(strip + s) + lane() % 4 * 8, has_row(i),
                           results[s], results[1]);
                }
            }
        }
    }

    DEVICE void run() {
        fetch_weights(0, loads);
        await_inputs();
        copy_input(Stage(0), 0);
        store_weights(Stage(0));
        ROLLED
        for (u32 first = 0, stage = 0; first < UNITS; first += DEPTH, stage ^= 1) {
            cp_async_wait();
            const bool more = first + DEPTH < UNITS;
            if (more) {
                if (EXPERTS) copy_input(Stage(stage ^ 1), first + DEPTH);
                fetch_weights(first + DEPTH, loads);
            }
            // With more than two units unrolled, their loads are hoisted until registers spill.
            ROLLED
            for (u32 pair = 0; pair < DEPTH; pair += 2) {
                UNROLL
                for (u32 i = 0; i < min(DEPTH, 2u); i++) {
                    // Any earlier, the copies would hold up the first unit's loads. Routed ones
                    // need the head start, as they must look their rows up.
                    if (!EXPERTS && more && pair == 0 && i + 1 == min(DEPTH, 2u)) {
                        copy_input(Stage(stage ^ 1), first + DEPTH);
                    }
                    if (!computes() || (UNITS % DEPTH != 0 && first + pair + i >= UNITS)) continue;
                    if (F16_INPUT) {
                        multiply_f16(Stage(stage), pair + i);
                    } else {
                        multiply_int8(Stage(stage), pair + i);
                    }
                }
            }
            if (more) store_weights(Stage(stage ^ 1));
        }
        UNROLL
        for (u32 i = 0; i < FRAGMENTS; i++) {
            if (computes()) finish_strips(top() + 16 * i, left(), sums[0][i], sums[1][i]);
        }
    }
};

SKELETON void mmq(Frame *frame, u32 rows, const u8 *input, u32 segment, u32 block,
                  const void *workspace) {
    Mmq tile = {{frame, rows, segment, block}, input};
    if (tile.take_tile(workspace)) tile.run();
}
