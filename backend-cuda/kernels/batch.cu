// Matrix times 8 or 16 vectors on tensor cores, with the bits that `mmvq` gives each of them.
//
// A block computes 32 columns of one segment. Each warp walks a bundle, a unit at a time, and meets
// the others only at the end. Its lanes decode a column each, and pass the codes and the rows'
// activations to the tensor cores through the warp's own part of shared memory. Integer sums are
// exact, so only what follows them has an order to keep.
#include "mma.cuh"
#include "stripes.cuh"

constexpr u32 COLUMNS = 32, MOST_BATCH = 16, MOST_DEPTH = 4, PIECES = sizeof(Rounded) / 16;

union Bench {
    struct {
        Codes weights[COLUMNS];
        Rounded input[MOST_BATCH];
    };
    // With padding that spreads the rows over the banks.
    float sums[MOST_BATCH][COLUMNS + 4];
};

INLINE Bench &bench(u32 warp) { return ((Bench *)shared_memory)[warp]; }
INLINE u32 stripe_len() { return ceil_div(UNITS, STRIPES); }
INLINE u32 turns() { return bundle() * stripe_len(); }
INLINE u32 unit_of(u32 turn) { return turn % stripe_len() * STRIPES + warp() * bundle() + turn / stripe_len(); }

// A turn's loads. Lane 4g + t brings piece t of rows g and g + 8.
struct Loads {
    Packed weights[2];
    Words input[MOST_BATCH / 8];
};

// Lane 4g + t has columns g, g + 8, g + 16 and g + 24, of rows 2t and 2t + 1 in every eight.
struct Sums {
    Floats tiles[MOST_BATCH / 8][COLUMNS / 16];

    DEVICE void add(u32 matrix, const Bench &from) {
        const bool split = scales_halves(matrix);
        const Ints bias = as<int>(BIAS);
        const Words x = load_columns((const u8 *)from.input, sizeof(Rounded));
        UNROLL for (u32 m = 0; m < COLUMNS / 16; m++) {
            const Words w = load_rows((const u8 *)(from.weights + 16 * m), sizeof(Codes));
            UNROLL for (u32 n = 0; n < BATCH / 8; n++) {
                const Floats low = split ? as<Floats>(mma_half_bytes(w.x, w.y, x[2 * n], bias)) - BIAS : 0;
                const Floats high = as<Floats>(split ? mma_half_bytes(w.z, w.w, x[2 * n + 1], bias) : mma_bytes(w, x[2 * n], x[2 * n + 1], bias)) - BIAS;
                UNROLL for (u32 e = 0; e < 4; e++) {
                    const Floats of_column = from.weights[16 * m + e / 2 * 8 + lane() / 4].factors;
                    const Floats of_row = from.input[8 * n + lane() % 4 * 2 + e % 2].factors;
                    tiles[n][m][e] = add_unit(matrix, of_column, of_row, low[e], high[e], tiles[n][m][e]);
                }
            }
        }
    }

    DEVICE void take(Sums &other) {
        UNROLL for (u32 i = 0; i < BATCH / 4; i++) tiles[i / 2][i % 2] += other.tiles[i / 2][i % 2];
        other = {};
    }

    DEVICE void store(Bench &to) const {
        UNROLL for (u32 i = 0; i < BATCH; i++)
            to.sums[i / 8 * 8 + lane() % 4 * 2 + i % 2][i % 8 / 2 * 8 + lane() / 4] = tiles[i / 8][i % 8 / 4][i % 4];
    }
};

SKELETON void batch(Frame *frame, u32 rows, const Rounded *input, u32 segment, u32 block) {
    const u32 operands = segment_operands(segment), first_row = block_y() * BATCH, piece = min(lane() % 4, PIECES - 1);
    const u32 col = min(block * COLUMNS + lane(), segment_width(segment) - 1);
    auto fetch_weights = [&](u32 turn, u32 o, Loads &to) LAMBDA {
        fetch(frame, 2 * segment + o, col, min(unit_of(turn), UNITS - 1), &to.weights[o]);
    };
    auto fetch_input = [&](u32 turn, Loads &to) LAMBDA {
        UNROLL for (u32 n = 0; n < BATCH / 8; n++) {
            const u32 unit = min(first_row + 8 * n + lane() / 4, rows - 1) * UNITS + min(unit_of(turn), UNITS - 1);
            to.input[n] = at<Words>(input + unit, 16 * piece);
        }
    };

    Loads loads[MOST_DEPTH];
    UNROLL for (u32 d = 0; d < DEPTH; d++)
        UNROLL for (u32 o = 0; o < 2; o++)
            if (o < operands) fetch_weights(d, o, loads[d]);
    await_inputs();
    UNROLL for (u32 d = 0; d < DEPTH; d++) fetch_input(d, loads[d]);

    Bench &own = bench(warp());
    Sums of_stripe[2] = {}, of_bundle[2] = {};
    ROLLED for (u32 start = 0; start < turns(); start += DEPTH) {
        UNROLL for (u32 d = 0; d < DEPTH; d++) {
            const u32 turn = start + d;
            if (turns() % DEPTH != 0 && turn >= turns()) continue;
            const bool more = turn + DEPTH < turns();
            UNROLL for (u32 n = 0; n < BATCH / 8; n++)
                if (lane() % 4 < PIECES) at<Words>(own.input + 8 * n + lane() / 4, 16 * piece) = loads[d].input[n];
            if (more) fetch_input(turn + DEPTH, loads[d]);
            UNROLL for (u32 o = 0; o < 2; o++) {
                if (o >= operands) continue;
                Codes codes;
                decode(2 * segment + o, &loads[d].weights[o], &codes);
                own.weights[lane()].low = codes.low, own.weights[lane()].high = codes.high, own.weights[lane()].factors = codes.factors;
                if (more) fetch_weights(turn + DEPTH, o, loads[d]);
                sync_warp();
                if (UNITS % STRIPES == 0 || unit_of(turn) < UNITS) of_stripe[o].add(2 * segment + o, own);
                sync_warp();
                if (bundle() > 1 && (turn + 1) % stripe_len() == 0) of_bundle[o].take(of_stripe[o]);
            }
        }
    }

    // Thread t finishes eight columns of row t / 4.
    const bool finishes = thread() < 4 * BATCH;
    float results[2][8] = {};
    UNROLL for (u32 o = 0; o < 2; o++) {
        if (o >= operands) continue;
        if (o > 0) __syncthreads();
        if (bundle() > 1) of_bundle[o].store(own);
        else of_stripe[o].store(own);
        __syncthreads();
        if (finishes) UNROLL for (u32 w = 0; w < THREADS / WARP; w++)
            UNROLL for (u32 i = 0; i < 8; i++) results[o][i] += bench(w).sums[thread() / 4][thread() % 4 * 8 + i];
    }
    const u32 row = first_row + thread() / 4;
    if (finishes) finish(frame, segment, row, block * COLUMNS + thread() % 4 * 8, row < rows, results[0], results[1]);
}
