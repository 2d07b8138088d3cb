// sm_90's wgmma: a *warpgroup* of four warps multiplies 64 rows, while its threads run on.
//
// Each warp has 16 of the rows, and holds their sums, or their `a`, as mma.cuh says. Operands in
// shared memory lie in *panels*. A row of a panel is 64 f16, in wgmma's 128-byte swizzle: its
// 16-byte pieces change places from row to row, which avoids bank conflicts.
#pragma once
#include "ptx.cuh"

constexpr u32 ROW_BYTES = 128;

INLINE u32 swizzled(u32 row, u32 piece) { return row * ROW_BYTES + (piece ^ row % 8) * 16; }

// A matrix descriptor: the swizzle mode, the stride between groups of eight rows (twice, as one
// that is transposed has two strides), and the address in pieces.
INLINE u64 descriptor(const u8 *first) {
    constexpr u32 GROUP_PIECES = 8 * ROW_BYTES / 16;
    return u64(1) << 62 | u64(GROUP_PIECES) << 32 |
           (GROUP_PIECES << 16 | shared_address(first) / 16);
}

// The same with no swizzle, where a piece of each of so many `rows` comes before the next of any.
INLINE u64 plain_descriptor(const u8 *first, u32 rows) {
    return u64(8) << 32 | (rows << 16 | shared_address(first) / 16);
}

// Orders threads' writes to shared memory before wgmma's reads.
INLINE void fence_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
INLINE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;"); }
INLINE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;"); }
INLINE void wgmma_wait(u32 pending) {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(pending) : "memory");
}

// Keeps the compiler's reads and writes of these sums on their side of a fence or a wait.
INLINE void pin(float *sums, u32 count) {
    UNROLL
    for (u32 i = 0; i < count; i++) asm volatile("" : "+f"(sums[i]));
}

#define SUMS_4(n) "+f"(d[n]), "+f"(d[n + 1]), "+f"(d[n + 2]), "+f"(d[n + 3])
#define SUMS_16(n) SUMS_4(n), SUMS_4(n + 4), SUMS_4(n + 8), SUMS_4(n + 12)
#define SUMS_32(n) SUMS_16(n), SUMS_16(n + 16)
#define TEN(n)                                                                                     \
    "%" #n "0, %" #n "1, %" #n "2, %" #n "3, %" #n "4, %" #n "5, %" #n "6, %" #n "7, %" #n         \
    "8, %" #n "9, "
#define FIRST_TEN "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, "
#define THIRTY FIRST_TEN TEN(1) TEN(2)
#define SIXTY THIRTY TEN(3) TEN(4) TEN(5)
#define WGMMA(n) "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32.f16.f16 "

// Starts to add 16 of the inner dimension to the sums of 192 columns, or a power of two from 16 to
// 256.
INLINE void wgmma_async(float *d, u32 columns, u64 a, u64 b) {
    if (columns == 16) {
        asm volatile(WGMMA(16) "{%0, %1, %2, %3, %4, %5, %6, %7}, %8, %9, 1, 1, 1, 0, 0;"
                     : SUMS_4(0), SUMS_4(4)
                     : "l"(a), "l"(b));
    } else if (columns == 32) {
        asm volatile(WGMMA(32) "{" FIRST_TEN
                               "%10, %11, %12, %13, %14, %15}, %16, %17, 1, 1, 1, 0, 0;"
                     : SUMS_16(0)
                     : "l"(a), "l"(b));
    } else if (columns == 64) {
        asm volatile(WGMMA(64) "{" THIRTY "%30, %31}, %32, %33, 1, 1, 1, 0, 0;"
                     : SUMS_32(0)
                     : "l"(a), "l"(b));
    } else if (columns == 128) {
        asm volatile(WGMMA(128) "{" SIXTY "%60, %61, %62, %63}, %64, %65, 1, 1, 1, 0, 0;"
                     : SUMS_32(0), SUMS_32(32)
                     : "l"(a), "l"(b));
    } else if (columns == 192) {
        asm volatile(WGMMA(192) "{" SIXTY TEN(6) TEN(7)
                         TEN(8) "%90, %91, %92, %93, %94, %95}, %96, %97, 1, 1, 1, 0, 0;"
                     : SUMS_32(0), SUMS_32(32), SUMS_32(64)
                     : "l"(a), "l"(b));
    } else {
        asm volatile(WGMMA(256) "{" SIXTY TEN(6) TEN(7) TEN(8) TEN(9) TEN(10)
                         TEN(11) "%120, %121, %122, %123, %124, %125, %126, %127}, "
                                 "%128, %129, 1, 1, 1, 0, 0;"
                     : SUMS_32(0), SUMS_32(32), SUMS_32(64), SUMS_32(96)
                     : "l"(a), "l"(b));
    }
}

// The same for 64 columns, with `a` in registers. Unless it `adds`, it replaces the sums. The rows
// of a `transposed` panel run along the inner dimension.
INLINE void wgmma_async(float *d, Uint4 a, u64 b, bool adds, bool transposed) {
    asm volatile(WGMMA(64) "{" THIRTY "%30, %31}, {%32, %33, %34, %35}, %36, %37, 1, 1, %38;"
                 : SUMS_32(0)
                 : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b), "n"(u32(adds)),
                   "n"(u32(transposed)));
}
