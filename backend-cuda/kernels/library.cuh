// What generated code calls: the primitives that MLIR would take from the CUDA toolkit's library,
// and the instructions that it has no operation for.
#pragma once
#include "ptx.cuh"

constexpr float LOG2_E = 1.442695041f;

SKELETON float f32_div(float a, float b) { return divide(a, b); }
SKELETON float f32_min(float a, float b) { return __builtin_fminf(a, b); }
SKELETON float f32_max(float a, float b) { return max(a, b); }
SKELETON float f32_abs(float x) { return __builtin_fabsf(x); }
SKELETON float f32_exp(float x) { return exp2(x * LOG2_E); }
SKELETON float saturated(float x) { return clamp_to_f16(x); }

SKELETON float f32_log(float x) {
    // Near one, the instruction's error is large beside its result.
    const float y = x - 1.f, series = y * fma(y, fma(y, fma(y, -0.25f, 1.f / 3.f), -0.5f), 1.f);
    asm("lg2.approx.f32 %0, %0;" : "+f"(x));
    return f32_abs(y) < 0.03f ? series : x * (1.f / LOG2_E);
}

SKELETON float f32_tanh(float x) {
    const float square = x * x, series = fma(x * square, fma(square, 2.f / 15.f, -1.f / 3.f), x);
    return square < 0.02f ? series : 1.f - divide(2.f, exp2(x * (2.f * LOG2_E)) + 1.f);
}

SKELETON float f32_rsqrt(float x) {
    asm("rsqrt.approx.f32 %0, %0;" : "+f"(x));
    return x;
}

SKELETON u32 f32_to_u32(float x) {
    u32 whole;
    asm("cvt.rzi.u32.f32 %0, %1;" : "=r"(whole) : "f"(x));
    return whole;
}

// Replaces each byte, which is below 16, by that byte of a table of four words.
SKELETON u32 look_up(u32 bytes, u32 a, u32 b, u32 c, u32 d) {
    const u32 nibbles = byte_perm(bytes | bytes >> 4, 0, 0x4420), within = nibbles & 0x7777;
    return byte_perm(byte_perm(a, b, within), byte_perm(c, d, within),
                     0x3210 | (nibbles & 0x8888) >> 1);
}

// The same for the low nibbles of a word's bytes, or the `high` ones. Nibbles are selectors as they
// lie, so the two halves share all their work but the last step.
SKELETON u32 look_up_nibbles(u32 word, u32 high, u32 a, u32 b, u32 c, u32 d) {
    const u32 within = word & 0x77777777, sides = 0x32103210 | (word & 0x88888888) >> 1;
    auto four = [&](u32 shift) LAMBDA {
        return byte_perm(byte_perm(a, b, within >> shift), byte_perm(c, d, within >> shift),
                         sides >> shift);
    };
    return byte_perm(four(0), four(16), high ? 0x7531 : 0x6420);
}

// Reads an entry of a codebook through the first-level cache. Constant memory would serve the lanes
// one at a time.
SKELETON u32 load_constant(const u32 *from) {
    u32 word;
    asm("ld.global.nc.u32 %0, [%1];" : "=r"(word) : "l"(from));
    return word;
}

// Loads a record of weights. The assembler would put off a read-only load until its use; an
// ordinary one stays ahead of a barrier. Whole vectors are read once, so they pass the first-level
// cache by.
SKELETON void fetch_record(const void *from, u32 bytes, u32 *words) {
    if (bytes == 1) asm volatile("ld.global.u8 %0, [%1];" : "=r"(words[0]) : "l"(from));
    if (bytes == 2) asm volatile("ld.global.u16 %0, [%1];" : "=r"(words[0]) : "l"(from));
    if (bytes == 4) asm volatile("ld.global.u32 %0, [%1];" : "=r"(words[0]) : "l"(from));
    if (bytes == 8) {
        asm volatile("ld.global.v2.u32 {%0, %1}, [%2];"
                     : "=r"(words[0]), "=r"(words[1])
                     : "l"(from));
    }
    if (bytes == 16) {
        asm volatile("ld.global.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
                     : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                     : "l"(from));
    }
}

// When a run is profiled, leaves in `clock` the nanosecond at which the kernel's last block ends.
SKELETON void record_time(u64 *clock) {
    if (clock && thread() == 0) {
        asm volatile(
            "{ .reg .u64 t; mov.u64 t, %%globaltimer; red.global.max.u64 [%0], t; }" ::"l"(clock));
    }
}
