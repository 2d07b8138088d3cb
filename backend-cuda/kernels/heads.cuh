// What attention's kernels share.
//
// A block reads one KV head for GROUP query heads. A warp sums one SLICE of its dimensions, so wider
// heads take more warps or blocks. Tiles of keys lie on absolute positions. A position outside
// those that a block needs reads the nearest that it does and is masked, so no stale cell is touched.
#pragma once
#include "epilogue.cuh"
#include "mma.cuh"

// SCALE is the bits of a float that turns a score into a logarithm to base two. WINDOW is zero
// if there is none.
CONSTANT PAGE, TABLE, HEAD, KV_HEADS, GROUP, SLICE, SCALE, WINDOW, ROUNDED_KEYS, ROUNDED_VALUES;
// Whether a row's sequence, position and pages can be read before the steps before this one end.
CONSTANT PLACED_EARLY;
HOOK u32 sequence(Frame *, u32 row);
HOOK u32 position(Frame *, u32 row);

constexpr u32 MOST_HEAD = 512, MOST_SLICE = 128;
// A softmax starts above the score of a masked key, which then weighs exactly nothing.
constexpr float NO_SCORE = LOWEST / 2;

INLINE u32 width() { return KV_HEADS * GROUP * HEAD; }

// The first position that a row sees, given its last.
INLINE u32 window_start(u32 last) { return WINDOW ? max(last + 1, WINDOW) - WINDOW : 0; }

// Keys or values: in each cell halves, or else bytes and then a half to scale each unit of them.
struct Cache {
    const u8 *start;
    bool rounded;

    DEVICE const u8 *cell(u32 page, u32 position) const {
        const u32 len = KV_HEADS * HEAD, bytes = rounded ? len + ceil_div(len, 8 * UNIT) * 16 : 2 * len;
        return start + u64(page * PAGE + position % PAGE) * bytes;
    }

    DEVICE const u8 *element(const u8 *cell, u32 index) const { return cell + (rounded ? index : 2 * index); }

    // Eight elements of a cell, as halves.
    DEVICE Words eight(const u8 *cell, u32 index) const {
        if (!rounded) return at<Words>(cell, 2 * index);
        const u64 codes = at<u64>(cell, index);
        const Halves scale = at<_Float16>(cell, KV_HEADS * HEAD + index / UNIT * 2);
        Words four;
        UNROLL for (u32 i = 0; i < 4; i++) four[i] = as<u32>(two_bytes(codes >> i / 2 * 32, i % 2) * scale);
        return four;
    }
};

// The four lanes that hold one row of a tile.
INLINE float max_of_row(float x) {
    x = max(x, swap_lanes(x, 1));
    return max(x, swap_lanes(x, 2));
}

INLINE float sum_of_row(float x) {
    x += swap_lanes(x, 1);
    return x + swap_lanes(x, 2);
}

// Raises a softmax's highest score, and returns the factor for what it has summed so far. A tile
// that is all masked must change nothing, so that is then exactly one.
INLINE float raise(float &highest, float top) {
    float factor = top > highest ? exp2(highest - top) : 1.f;
    highest = max(highest, top);
    return factor;
}
