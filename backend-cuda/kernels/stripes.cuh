// The order of a decode step's products, which no choice of kernel or batch may change.
//
// A *stripe* is the units that are congruent modulo STRIPES, and is summed in order. So is each
// *bundle* of neighbouring stripes, of which a warp has one, and so are the bundles.
#pragma once
#include "weights.cuh"

// A block computes BATCH rows, and a thread keeps DEPTH units of each operand in flight.
CONSTANT STRIPES, BATCH, DEPTH;

INLINE u32 bundle() { return STRIPES / (THREADS / WARP); }

// Adds a unit, given the factors of its `Codes` and of its `Rounded`, and the dot products of their
// halves. Unless the matrix scales its halves, `high` includes `low`.
INLINE float add_unit(u32 matrix, Floats w, Floats x, float low, float high, float sum) {
    if (!scales_halves(matrix)) {
        sum = fma(w.x * x.x, high, sum);
        return has_minimum(matrix) ? fma(-w.z, x.y, sum) : sum;
    }
    sum = fma(fma(w.x, low, w.y * high), x.x, sum);
    return has_minimum(matrix) ? fma(-w.w, x.w, fma(-w.z, x.z, sum)) : sum;
}
