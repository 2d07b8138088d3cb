// Activations rounded to signed bytes.
#pragma once
#include "ptx.cuh"

struct Rounded {
    Words low, high;
    // The scale, and the scale times the sum of all codes, of the low ones, and of the high ones.
    Floats factors;
};

// Four neighbouring lanes bring eight values of a unit each. The whole warp must take part.
struct Rounding {
    float scale;
    u32 codes[2];

    DEVICE explicit Rounding(const float *values) {
        // As integers, magnitudes order as they do as floats, and a NaN wins and spoils the scale.
        u32 size = 0;
        UNROLL for (u32 i = 0; i < 8; i++) size = max(size, as<u32>(values[i]) & 0x7fffffff);
        size = max(size, swap_lanes(size, 1));
        const float largest = as<float>(max(size, swap_lanes(size, 2)));
        const float factor = largest > 1e-30f ? divide(127.f, largest) : 0.f;
        scale = largest * (1.f / 127.f);

        // Adding 1.5 * 2^23 rounds to an integer and leaves it in the low bits.
        UNROLL for (u32 word = 0; word < 2; word++) {
            Words bits;
            UNROLL for (u32 i = 0; i < 4; i++) bits[i] = as<u32>(fma(values[4 * word + i], factor, 12582912.f));
            codes[word] = pick_bytes(pick_bytes(bits.x, bits.y, 0x40), pick_bytes(bits.z, bits.w, 0x40), 0x5410);
        }
    }
};

// Rounds a unit, and fills `unit` with it if the lanes `store`. Generated row loops call it too.
SKELETON void store_rounded(const float *values, Rounded *unit, u32 store) {
    const Rounding own(values);
    const Words codes = {own.codes[0], own.codes[1], swap_lanes(own.codes[0], 1), swap_lanes(own.codes[1], 1)};
    const int half = dot_bytes(codes, Words(0x01010101), 0), other = swap_lanes(half, 2);
    const Floats factors = own.scale * Floats{1.f, float(half + other), float(half), float(other)};
    const u32 piece = lane() % 2 * 2 + lane() / 2 % 2;
    if (store && piece < 3) at<Words>(unit, 16 * piece) = piece == 2 ? as<Words>(factors) : codes;
}
