// Row loops are generated whole, and take from here only what is not about any one of them.
#include "library.cuh"
#include "quantize.cuh"

SKELETON void start_rows() { await_inputs(); }
SKELETON void *shared_start() { return shared_memory; }

// Rounds eight columns into a cell of a cache: `width` bytes, and then a half for each unit.
SKELETON void store_cached(const float *values, u8 *cell, u32 width, u32 col, u32 store) {
    const Rounding own(values);
    if (store) at<u64>(cell, col) = u64(own.codes[1]) << 32 | own.codes[0];
    if (store && col % UNIT == 0) at<_Float16>(cell, width + col / UNIT * 2) = limited(own.scale);
}
