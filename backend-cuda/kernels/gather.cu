// Looks up a row of a packed table for each row of the step. A warp has one row, and
// each of its lanes decodes one unit.
#include "weights.cuh"

HOOK u32 table_row(Frame *, u32 row);

SKELETON void gather(Frame *frame, u32 rows) {
    await_inputs();
    u32 row = block_y() * (THREADS / WARP) + warp(), unit = block_x() * WARP + lane();
    if (row >= rows || unit >= UNITS) return;
    Packed packed;
    float weights[UNIT];
    fetch(frame, 0, table_row(frame, row), unit, &packed);
    dequantize(0, &packed, weights);
    UNROLL
    for (u32 i = 0; i < UNIT; i += 8) {
        finish(frame, 0, row, unit * UNIT + i, true, weights + i, weights + i);
    }
}
