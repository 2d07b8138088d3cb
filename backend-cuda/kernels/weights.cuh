// The hooks that read packed weights, generated from their packing and their format's decoder.
// `fetch` only loads and the others only compute, so that a skeleton can keep loads in flight.
// Matrices are numbered 2 * segment + operand.
#pragma once
#include "epilogue.cuh"

// Units in a row of weights.
CONSTANT UNITS;

// A unit as it lies in memory.
struct Packed {
    u32 words[32];
};

// A unit of weights `scale * code - minimum`.
struct Codes {
    Uint4 low, high;
    // The scale of each sub-block of 16, and then the minimum of each.
    Float4 factors;
};

HOOK u32 segment_operands(u32 segment);
HOOK void fetch(Frame *, u32 matrix, u32 col, u32 unit, Packed *);
// Gives the address of the unit's record in each stream.
HOOK void locate(Frame *, u32 matrix, u32 col, u32 unit, const u8 **records);
HOOK void decode(u32 matrix, const Packed *, Codes *);
HOOK void dequantize(u32 matrix, const Packed *, float *weights);
// Whether `decode` serves the matrix, or only `dequantize`.
HOOK u32 has_codes(u32 matrix);
// Whether the sub-blocks' factors can differ, and whether the minimums can be other than zero.
HOOK u32 has_sub_blocks(u32 matrix);
HOOK u32 has_minimum(u32 matrix);
