// The hooks of a step's epilogues, one for each segment.
#pragma once
#include "library.cuh"
#include "quantize.cuh"

// The kernel's buffers, which only hooks can read.
struct Frame;

// The columns that one call of a hook covers: 1, or all that a lane finishes if every width allows.
CONSTANT RUN;

INLINE u32 finished_columns() { return RUN == 1 ? 8 : RUN; }

// What an epilogue loads without needing the skeleton's results, so that it can be asked for early.
struct Inputs {
    u32 words[64];
};

HOOK u32 segment_width(u32 segment);
HOOK void epilogue_inputs(Frame *, u32 segment, u32 row, u32 col, Inputs *);
// `results` has eight floats for each operand, and then a selection's pick. What is still to be
// quantized is left in `unquantized`.
HOOK void epilogue_stores(Frame *, u32 segment, u32 row, u32 col, const Inputs *,
                          const void *results, float *unquantized);
HOOK u32 epilogue_quantizes(u32 segment);
HOOK BlockQ8 *epilogue_q8_output(Frame *, u32 segment);

INLINE BlockQ8 *q8_block(Frame *frame, u32 segment, u32 row, u32 col) {
    return epilogue_q8_output(frame, segment) +
           (row * (segment_width(segment) / UNIT) + col / UNIT);
}

// Makes the loads of a lane's columns early, if one call of the hooks covers them.
INLINE void load_run(Frame *frame, u32 segment, u32 row, u32 col, Inputs *inputs) {
    if (RUN > 1 && col < segment_width(segment)) epilogue_inputs(frame, segment, row, col, inputs);
}

// Runs the epilogue on a lane's columns, if they `exist`. If it quantizes, neighbouring lanes must
// bring neighbouring columns, a unit to every four, and the whole warp must call it.
INLINE void finish(Frame *frame, u32 segment, u32 row, u32 col, bool exist, const float *first,
                   const float *second, const Inputs *loaded = nullptr) {
    float unquantized[8] = {};
    UNROLL
    for (u32 i = 0; i < finished_columns(); i += RUN) {
        if (!exist || col + i >= segment_width(segment)) continue;
        float results[16];
        UNROLL
        for (u32 j = 0; j < RUN; j++) results[j] = first[i + j], results[8 + j] = second[i + j];
        Inputs inputs;
        const bool is_loaded = loaded && RUN > 1;
        if (!is_loaded) epilogue_inputs(frame, segment, row, col + i, &inputs);
        epilogue_stores(frame, segment, row, col + i, is_loaded ? loaded : &inputs, results,
                        unquantized + i);
    }
    if (epilogue_quantizes(segment)) {
        store_q8(unquantized, q8_block(frame, segment, row, col),
                 exist && col < segment_width(segment));
    }
}

// Runs a selection's epilogue on one column.
INLINE void finish_pick(Frame *frame, u32 row, u32 col, u32 pick, float first, float second) {
    u32 results[17] = {};
    results[0] = as<u32>(first), results[8] = as<u32>(second), results[16] = pick;
    Inputs inputs;
    epilogue_inputs(frame, 0, row, col, &inputs);
    epilogue_stores(frame, 0, row, col, &inputs, results, nullptr);
}
