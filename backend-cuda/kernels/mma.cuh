// Tensor cores: a 16 x 8 tile of sums, from 16 rows and 8 columns of 32 bytes each.
//
// Lane 4g + t holds bytes 4t to 4t + 3 of each half of those: in `a`, of rows g and g + 8 for the
// first half and then for the second; in `b`, of column g. It gets the sums of row g, then of row
// g + 8, with columns 2t and 2t + 1. On sm_75 each product is made of smaller ones.
#pragma once
#include "ptx.cuh"

// Four 8 x 16-byte matrices from shared memory. Lane 8m + r names row r of matrix m.
INLINE Words load_matrices(const void *row) {
    u32 a, b, c, d;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(a), "=r"(b), "=r"(c), "=r"(d) : "r"(shared_address(row)));
    return {a, b, c, d};
}

// The same, with each matrix of halves transposed.
INLINE Words load_transposed(const void *row) {
    u32 a, b, c, d;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(a), "=r"(b), "=r"(c), "=r"(d) : "r"(shared_address(row)));
    return {a, b, c, d};
}

// An `a` from 16 rows that lie `stride` apart.
INLINE Words load_rows(const u8 *first, u32 stride) { return load_matrices(first + lane() % 16 * stride + lane() / 16 * 16); }

// Two `b`s, from 16 columns that lie `stride` apart.
INLINE Words load_columns(const u8 *first, u32 stride) {
    return load_matrices(first + (lane() / 16 * 8 + lane() % 8) * stride + lane() / 8 % 2 * 16);
}

INLINE Floats mma_halves(Words a, u32 b0, u32 b1, Floats sums) {
    float c0 = sums.x, c1 = sums.y, c2 = sums.z, c3 = sums.w;
    if (ARCH >= 80)
        asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
            : "+f"(c0), "+f"(c1), "+f"(c2), "+f"(c3) : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
    else UNROLL for (u32 k = 0; k < 2; k++)
        asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
            : "+f"(c0), "+f"(c1), "+f"(c2), "+f"(c3) : "r"(a[2 * k]), "r"(a[2 * k + 1]), "r"(k ? b1 : b0));
    return {c0, c1, c2, c3};
}

// An integer sum that starts from the bits of 1.5 * 2^23 ends as a float, with no conversion.
constexpr float BIAS = 12582912.f;

// Signed bytes, over one half of the 32.
INLINE Ints mma_half_bytes(u32 upper, u32 lower, u32 b, Ints sums) {
    int c0 = sums.x, c1 = sums.y, c2 = sums.z, c3 = sums.w;
    if (ARCH >= 80) {
        asm("mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
            : "+r"(c0), "+r"(c1), "+r"(c2), "+r"(c3) : "r"(upper), "r"(lower), "r"(b));
    } else {
        asm("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0, %1}, {%2}, {%3}, {%0, %1};" : "+r"(c0), "+r"(c1) : "r"(upper), "r"(b));
        asm("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0, %1}, {%2}, {%3}, {%0, %1};" : "+r"(c2), "+r"(c3) : "r"(lower), "r"(b));
    }
    return {c0, c1, c2, c3};
}

INLINE Ints mma_bytes(Words a, u32 b0, u32 b1, Ints sums) {
    if (ARCH < 80) return mma_half_bytes(a.z, a.w, b1, mma_half_bytes(a.x, a.y, b0, sums));
    int c0 = sums.x, c1 = sums.y, c2 = sums.z, c3 = sums.w;
    asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+r"(c0), "+r"(c1), "+r"(c2), "+r"(c3) : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
    return {c0, c1, c2, c3};
}
