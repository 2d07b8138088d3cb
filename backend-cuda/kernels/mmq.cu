// Matrix times matrix on tensor cores: bytes for quantized weights, and HALVES for float ones.
//
// Each warp computes 16 * FRAGMENTS rows of two strips. The inner dimension goes through two buffers
// in shared memory. While the tensor cores work on one, activations are copied into the other
// asynchronously, and weights travel to registers, to be decoded into it afterwards. Where a block
// has few TOKENS, most of its warps only bring weights in.
#include "mma.cuh"
#include "strips.cuh"

CONSTANT FRAGMENTS, HALVES;

constexpr u32 MOST_FRAGMENTS = 4;

INLINE u32 input_unit() { return HALVES ? 64 : sizeof(Rounded); }
INLINE u32 weight_unit() { return HALVES ? 64 : 32; }
INLINE u32 shuffled() { return lane() % 8 / 2 * 8 + lane() / 8 * 2 + lane() % 2; }
// An odd number of 16-byte pieces spreads rows over the banks.
INLINE u32 input_stride() { return DEPTH * input_unit() + 16; }
INLINE u32 weight_stride() { return DEPTH * weight_unit() + 16; }

struct Buffer {
    u8 *input, *weights;
    // By factor (see Codes), then unit, then line, shuffled so that a lane finds its eight together.
    float *factors;

    DEVICE explicit Buffer(u32 index) {
        u32 size = TOKENS * input_stride() + lines() * (weight_stride() + (HALVES ? 0 : DEPTH * 16));
        input = shared_memory + index * size;
        weights = input + TOKENS * input_stride();
        factors = (float *)(weights + lines() * weight_stride());
    }

    DEVICE float *factor(u32 which, u32 unit, u32 line) const { return factors + (which * DEPTH + unit) * lines() + line; }
};

struct Mmq : Strips {
    const u8 *input;
    Loads loads;
    Floats sums[2][MOST_FRAGMENTS][4];

    DEVICE u32 top() const { return warp() / (STRIPS / 2) * FRAGMENTS * 16; }
    DEVICE u32 left() const { return warp() % (STRIPS / 2) * 2; }
    DEVICE bool computes() const { return top() < TOKENS; }

    DEVICE void store_weights(Buffer to) {
        each_load([&](u32 i, u32 matrix, u32 strip, u32 unit) LAMBDA {
            Words *place = (Words *)(to.weights + (strip * STRIP + lane()) * weight_stride() + unit * weight_unit());
            if (HALVES) {
                Words pieces[4];
                to_halves(matrix, loads.of(i, matrix), pieces);
                UNROLL for (u32 j = 0; j < 4; j++) place[j] = pieces[j];
                return;
            }
            Codes codes;
            decode(matrix, loads.of(i, matrix), &codes);
            place[0] = codes.low;
            place[1] = codes.high;
            UNROLL for (u32 half = 0; half < 2; half++) {
                if (half > scales_halves(matrix)) continue;
                *to.factor(half, unit, strip * STRIP + shuffled()) = codes.factors[half];
                if (has_minimum(matrix)) *to.factor(2 + half, unit, strip * STRIP + shuffled()) = codes.factors[2 + half];
            }
        });
    }

    DEVICE void copy_input(Buffer to, u32 first) {
        const u32 pieces = DEPTH * input_unit() / 16, row_pieces = UNITS * input_unit() / 16;
        UNROLL for (u32 i = 0; i < ceil_div(TOKENS * pieces, THREADS); i++) {
            u32 item = i * THREADS + thread(), row = min(block_y() * TOKENS + item / pieces, rows - 1);
            u32 piece = first * (input_unit() / 16) + item % pieces;
            if (item < TOKENS * pieces && (UNITS % DEPTH == 0 || piece < row_pieces))
                start_copy(to.input + item / pieces * input_stride() + item % pieces * 16, input + 16 * u64(row * row_pieces + piece));
        }
    }

    DEVICE const u8 *columns(Buffer from, u32 strip, u32 pair, u32 unit) const {
        return from.weights + ((left() + strip) * STRIP + 16 * pair) * weight_stride() + unit * weight_unit();
    }

    DEVICE void multiply_halves(Buffer from, u32 unit) {
        UNROLL for (u32 byte = 0; byte < 64; byte += 32) {
            Words x[MOST_FRAGMENTS];
            UNROLL for (u32 i = 0; i < FRAGMENTS; i++)
                x[i] = load_rows(from.input + (top() + 16 * i) * input_stride() + unit * 64 + byte, input_stride());
            UNROLL for (u32 n = 0; n < 4; n++) {
                Words w = load_columns(columns(from, n / 2, n % 2, unit) + byte, weight_stride());
                UNROLL for (u32 i = 0; i < FRAGMENTS; i++) {
                    Floats *two = &sums[n / 2][i][n % 2 * 2];
                    two[0] = mma_halves(x[i], w.x, w.y, two[0]);
                    two[1] = mma_halves(x[i], w.z, w.w, two[1]);
                }
            }
        }
    }

    DEVICE void multiply_bytes(Buffer from, u32 unit) {
        Words x[MOST_FRAGMENTS];
        Floats x_factors[MOST_FRAGMENTS][2];
        UNROLL for (u32 i = 0; i < FRAGMENTS; i++) {
            const u8 *first = from.input + (top() + 16 * i) * input_stride() + unit * sizeof(Rounded);
            x[i] = load_rows(first, input_stride());
            UNROLL for (u32 r = 0; r < 2; r++) x_factors[i][r] = at<Rounded>(first, (lane() / 4 + 8 * r) * input_stride()).factors;
        }
        UNROLL for (u32 n = 0; n < 4; n++) {
            const u32 strip = n / 2, line = (left() + strip) * STRIP + lane() % 4 * 8 + n % 2 * 4;
            Words w = load_columns(columns(from, strip, n % 2, unit), weight_stride());
            Floats w_factors[4];
            UNROLL for (u32 which = 0; which < 4; which++) w_factors[which] = *(Floats *)from.factor(which, unit, line);
            UNROLL for (u32 i = 0; i < FRAGMENTS; i++)
                UNROLL for (u32 j = 0; j < 2; j++)
                    add_tile(matrix(strip), x[i], x_factors[i], w, w_factors, j, sums[strip][i][n % 2 * 2 + j]);
        }
    }

    // One unit's part of a 16 x 8 tile, which takes the j-th half of `w` and of its factors.
    static DEVICE void add_tile(u32 matrix, Words x, const Floats *x_factors, Words w, const Floats *w_factors, u32 j, Floats &sums) {
        const Ints bias = as<int>(BIAS);
        const bool split = scales_halves(matrix);
        Floats low = as<Floats>(split ? mma_half_bytes(x.x, x.y, w[2 * j], bias) : mma_bytes(x, w[2 * j], w[2 * j + 1], bias));
        Floats high = split ? as<Floats>(mma_half_bytes(x.z, x.w, w[2 * j + 1], bias)) : low;
        UNROLL for (u32 e = 0; e < 4; e++) {
            const Floats row = x_factors[e / 2];
            auto factor = [&](u32 which) LAMBDA { return w_factors[which][2 * j + e % 2]; };
            // A scale is a half times a few bits, so its product with the bias is exact.
            float scaled = fma(low[e], factor(0), factor(0) * -BIAS);
            if (split) scaled += fma(high[e], factor(1), factor(1) * -BIAS);
            sums[e] = fma(scaled, row.x, sums[e]);
            if (has_minimum(matrix))
                sums[e] = split ? fma(-factor(3), row.w, fma(-factor(2), row.z, sums[e])) : fma(-factor(2), row.y, sums[e]);
        }
    }

    DEVICE void run() {
        fetch_weights(0, loads);
        await_inputs();
        copy_input(Buffer(0), 0);
        store_weights(Buffer(0));
        ROLLED for (u32 first = 0, turn = 0; first < UNITS; first += DEPTH, turn ^= 1) {
            finish_copies();
            const bool more = first + DEPTH < UNITS;
            if (more) {
                copy_input(Buffer(turn ^ 1), first + DEPTH);
                fetch_weights(first + DEPTH, loads);
            }
            // With more than two units unrolled, their loads are hoisted until registers spill.
            ROLLED for (u32 pair = 0; pair < DEPTH; pair += 2)
                UNROLL for (u32 i = 0; i < min(DEPTH, 2u); i++) {
                    if (!computes() || (UNITS % DEPTH != 0 && first + pair + i >= UNITS)) continue;
                    if (HALVES) multiply_halves(Buffer(turn), pair + i);
                    else multiply_bytes(Buffer(turn), pair + i);
                }
            if (more) store_weights(Buffer(turn ^ 1));
        }
        UNROLL for (u32 i = 0; i < FRAGMENTS; i++)
            if (computes()) finish_strips(top() + 16 * i, left(), sums[0][i], sums[1][i]);
    }
};

SKELETON void mmq(Frame *frame, u32 rows, const u8 *input, u32 segment, u32 block) {
    Mmq{{frame, rows, segment, block}, input}.run();
}
