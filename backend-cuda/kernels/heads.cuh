// What attention's kernels share.
//
// A block reads one KV head for GROUP query heads. A warp sums one SLICE of its dimensions, so
// wider heads take more warps or blocks. Tiles of keys lie on absolute positions. A position
// outside those that a block needs reads the nearest that it does and is masked, so no stale cell
// is touched.
#pragma once
#include "epilogue.cuh"
#include "mma.cuh"

// SCALE is the bits of a float that turns a score into a logarithm to base two, and CAP those of
// its soft cap. CAP and WINDOW are zero if there is none.
CONSTANT PAGE, TABLE, HEAD, KV_HEADS, GROUP, SLICE, SCALE, CAP, WINDOW, HAS_STARTS, HAS_SINKS;
// The bits of an element in each cache, and the bytes of a cell.
CONSTANT KEY_BITS, VALUE_BITS, KEY_CELL_BYTES, VALUE_CELL_BYTES;
// Whether a row's sequence, positions and pages can be read before the steps before this one end.
CONSTANT EARLY_POSITIONS;
HOOK u32 sequence(Frame *, u32 row);
HOOK u32 position(Frame *, u32 row);
HOOK u32 text_start(Frame *, u32 row);
HOOK float sink(Frame *, u32 head);

constexpr u32 MAX_HEAD = 576, MAX_SLICE = 128;
// A softmax starts above the score of a masked key, which then weighs exactly nothing.
constexpr float NO_SCORE = LOWEST / 2;

INLINE u32 width() { return KV_HEADS * GROUP * HEAD; }

INLINE float scaled(float product) {
    const float score = product * as<float>(SCALE);
    return CAP ? as<float>(CAP) * f32_tanh(score * divide(1.f, as<float>(CAP))) : score;
}

// The first position that a row sees, given its last.
INLINE u32 first_seen(Frame *frame, u32 row, u32 last) {
    const u32 in_window = WINDOW ? max(last + 1, WINDOW) - WINDOW : 0;
    return HAS_STARTS ? max(text_start(frame, row), in_window) : in_window;
}

// Keys or values. A cell holds one position of all heads: as f16, or quantized, as the codes of all
// its units and then an f16 scale for each. Four-bit codes lie eight to a word, the first four in
// the low nibbles.
struct Cache {
    const u8 *start;
    u32 bits, cell_bytes;

    DEVICE bool is_quantized() const { return bits < 16; }

    DEVICE const u8 *cell(u32 page, u32 position) const {
        return start + u64(page * PAGE + position % PAGE) * cell_bytes;
    }

    DEVICE const u8 *element(const u8 *cell, u32 index) const {
        return cell + (bits == 4 ? index / 2 : index * (bits / 8));
    }

    // Eight elements of a cell, as f16.
    DEVICE Uint4 eight(const u8 *cell, u32 index) const {
        if (!is_quantized()) return at<Uint4>(cell, 2 * index);
        Uint4 four;
        const Half2 scale = at<_Float16>(cell, KV_HEADS * HEAD * bits / 8 + index / UNIT * 2);
        if (bits == 4) {
            // In the mantissa of 2^10, a code is an f16 with no conversion.
            const u32 word = at<u32>(cell, index / 2);
            UNROLL
            for (u32 i = 0; i < 4; i++) {
                const u32 codes = word >> i / 2 * 4 & 0x0f0f0f0f;
                const Half2 biased = as<Half2>(byte_perm(codes, 0x64, i % 2 ? 0x4342 : 0x4140));
                four[i] = as<u32>((biased - Half2(1024 + 8)) * scale);
            }
            return four;
        }
        const u64 codes = at<u64>(cell, index);
        UNROLL
        for (u32 i = 0; i < 4; i++) {
            four[i] = as<u32>(int8_pair_to_f16(codes >> i / 2 * 32, i % 2) * scale);
        }
        return four;
    }
};

INLINE Cache key_cache(const u8 *start) { return {start, KEY_BITS, KEY_CELL_BYTES}; }
INLINE Cache value_cache(const u8 *start) { return {start, VALUE_BITS, VALUE_CELL_BYTES}; }

// The four lanes that hold one row of a tile.
INLINE float max_of_row(float x) {
    x = max(x, shuffle_xor(x, 1));
    return max(x, shuffle_xor(x, 2));
}

// Updates an online softmax's maximum, and returns the factor for what it has summed so far. A tile
// that is all masked must change nothing, so that is then exactly one.
INLINE float update_max(float &max_score, float top) {
    float factor = top > max_score ? exp2(max_score - top) : 1.f;
    max_score = max(max_score, top);
    return factor;
}

// A softmax's sum of weights, with that of the head's sink.
INLINE float with_sink(float weight, float max_score, float own_sink) {
    return HAS_SINKS ? weight + exp2(own_sink * LOG2_E - max_score) : weight;
}
