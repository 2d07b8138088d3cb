// The order of a matvec's sums, which no choice of kernel or batch may change. It is lowering's
// `SumOrder` for `MatvecReduction::Shuffle`.
//
// Partial sum p adds, in order, the units that are congruent to p modulo PARTIALS. A warp has
// WARP_PARTIALS neighbouring ones, and adds them in order. The warps' sums are then added in order.
#pragma once
#include "weights.cuh"

CONSTANT PARTIALS, WARP_PARTIALS;
// A block computes BATCH rows, and a thread keeps DEPTH units of each operand in flight.
CONSTANT BATCH, DEPTH;

SKELETON u32 column_block() { return block_x(); }

// Adds one unit to a sum. `w` and `x` are the factors of its `Codes` and of its `BlockQ8`, and
// `low` and `high` the integer dot products of its two sub-blocks. Unless those have scales of
// their own, `high` includes `low`.
INLINE float add_unit(u32 matrix, Float4 w, Float4 x, float low, float high, float sum) {
    if (!has_sub_blocks(matrix)) {
        sum = fma(w.x * x.x, high, sum);
        return has_minimum(matrix) ? fma(-w.z, x.y, sum) : sum;
    }
    sum = fma(fma(w.x, low, w.y * high), x.x, sum);
    return has_minimum(matrix) ? fma(-w.w, x.w, fma(-w.z, x.z, sum)) : sum;
}
