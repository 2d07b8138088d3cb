// What the gated delta rule's kernels share.
//
// A head's state is a row-major matrix of f32, with a line of HEAD key dimensions for each value
// dimension. The lines never mix, so they can be divided among threads, warps or blocks.
#pragma once
#include "epilogue.cuh"

// EPSILON is the bits of a float.
CONSTANT HEAD, KEY_HEADS, VALUE_HEADS, EPSILON;

constexpr u32 MAX_HEAD = 128;

// A call of the hooks gives HEAD / WARP columns of a query, key or value. For GATES, it gives the
// logarithm of the decay and the beta of head `col`.
enum Operand : u32 { QUERY, KEY, VALUE, GATES, OPERANDS };
// The first of these loads what no earlier step writes.
HOOK void operand_inputs(Frame *, u32 operand, u32 row, u32 col, Inputs *);
HOOK void operand_values(Frame *, u32 operand, u32 row, u32 col, const Inputs *, Float4 *values);

INLINE u32 lane_columns() { return HEAD / WARP; }

// The column of an operand at which this lane starts, when its warp takes one value head.
INLINE u32 operand_col(u32 operand, u32 head) {
    if (operand == GATES) return head;
    return (operand == VALUE ? head : head % KEY_HEADS) * HEAD + lane() * lane_columns();
}

INLINE float *state_of(float *states, u32 slot, u32 head) {
    return states + u64(slot * VALUE_HEADS + head) * HEAD * HEAD;
}

INLINE float sum_of_four(Float4 x) { return (x.x + x.y) + (x.z + x.w); }

// Gives unit length to a vector that is spread over the warp.
INLINE Float4 normalized(Float4 x) {
    return x * f32_rsqrt(sum_of_lanes(sum_of_four(x * x), WARP) + as<float>(EPSILON));
}

// Queries have unit length until the end, when their results are multiplied by this.
INLINE float result_scale() { return 1.f / __builtin_sqrtf(HEAD); }
