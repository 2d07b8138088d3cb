// The instructions that skeletons use, in place of the CUDA toolkit's headers.
//
// Skeletons are compiled to bitcode once, before any size is known. Names in capitals are constants
// that each kernel's MLIR defines, and everything is inlined before it is optimized, so a test of
// one costs nothing and an array that only unrolled loops index lives in registers. Such arrays
// are declared with their largest size.
#pragma once

#define DEVICE __attribute__((device, always_inline))
#define INLINE static inline DEVICE
#define SKELETON extern "C" DEVICE
#define HOOK extern "C" __attribute__((device))
#define CONSTANT extern "C" __attribute__((constant)) const u32
#define LAMBDA __attribute__((always_inline))
#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")

using u8 = unsigned char;
using u32 = unsigned;
using u64 = unsigned long long;
using Uint4 = u32 __attribute__((ext_vector_type(4)));
using Int4 = int __attribute__((ext_vector_type(4)));
using Float4 = float __attribute__((ext_vector_type(4)));
using Half2 = _Float16 __attribute__((ext_vector_type(2)));
using Float2 = float __attribute__((ext_vector_type(2)));

// The compute capability, such as 86, and the threads in a block.
CONSTANT ARCH, THREADS;

constexpr u32 WARP = 32, UNIT = 32;
constexpr float LOWEST = -3.0e38f;
// 1.5 * 2^23. An integer added to its bits is added to its value, which converts between the two
// without the slow conversion instructions.
constexpr float FLOAT_BIAS = 12582912.f;

extern __attribute__((shared, aligned(1024))) u8 shared_memory[];

template <class To, class From>
INLINE To as(From value) {
    return __builtin_bit_cast(To, value);
}
template <class T>
INLINE T &at(const void *base, u64 byte) {
    return *(T *)((u8 *)base + byte);
}
INLINE u32 min(u32 a, u32 b) { return a < b ? a : b; }
INLINE u32 max(u32 a, u32 b) { return a > b ? a : b; }
INLINE u32 ceil_div(u32 a, u32 b) { return (a + b - 1) / b; }
INLINE float max(float a, float b) { return __builtin_fmaxf(a, b); }
INLINE float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
INLINE Float4 fma(Float4 a, Float4 b, Float4 c) { return __builtin_elementwise_fma(a, b, c); }

INLINE u32 thread() {
    u32 index = __nvvm_read_ptx_sreg_tid_x();
    __builtin_assume(index < THREADS);
    return index;
}
INLINE u32 lane() { return thread() % WARP; }
INLINE u32 warp() { return thread() / WARP; }
INLINE u32 block_x() { return __nvvm_read_ptx_sreg_ctaid_x(); }
INLINE u32 block_y() { return __nvvm_read_ptx_sreg_ctaid_y(); }
INLINE u32 block_z() { return __nvvm_read_ptx_sreg_ctaid_z(); }
INLINE u32 grid_x() { return __nvvm_read_ptx_sreg_nctaid_x(); }
INLINE u32 grid_y() { return __nvvm_read_ptx_sreg_nctaid_y(); }
INLINE bool any_lane(bool holds) { return __nvvm_vote_any_sync(~0u, holds); }
INLINE void sync_warp() { __nvvm_bar_warp_sync(~0u); }

// On sm_90 a kernel starts while the one before it still runs. Until this returns it may read only
// what no earlier step writes. Some block must call it, so that a kernel's end implies the end of
// all before it.
INLINE void await_inputs() {
    if (ARCH >= 90) {
        asm volatile("griddepcontrol.wait;\n\tgriddepcontrol.launch_dependents;" ::: "memory");
    }
}

template <class T>
INLINE T shuffle_xor(T value, u32 mask) {
    return as<T>(__nvvm_shfl_sync_bfly_i32(~0u, as<int>(value), mask, 31));
}
template <class T>
INLINE T shuffle(T value, u32 source) {
    return as<T>(__nvvm_shfl_sync_idx_i32(~0u, as<int>(value), source, 31));
}

INLINE float exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

INLINE float divide(float a, float b) {
    asm("div.full.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}

// Two f16 in a word.
INLINE u32 pack_f16(float low, float high) {
    return as<u32>(__builtin_convertvector(Float2{low, high}, Half2));
}

// Brings a value into the range of f16. NaN stays NaN.
INLINE float clamp_to_f16(float x) {
    return __builtin_fabsf(x) > 65504.f ? __builtin_copysignf(65504.f, x) : x;
}
INLINE u32 pack_f16_saturated(float low, float high) {
    return pack_f16(clamp_to_f16(low), clamp_to_f16(high));
}

// Four of the eight bytes of two words, each named by a nibble of `selector`.
INLINE u32 byte_perm(u32 low, u32 high, u32 selector) { return __nvvm_prmt(low, high, selector); }

// The n-th two int8 of a word. A byte in the low bits of 1024 is an f16 with no conversion.
INLINE Half2 int8_pair_to_f16(u32 word, u32 n) {
    return as<Half2>(byte_perm(word ^ 0x80808080, 0x64, n ? 0x4342 : 0x4140)) - Half2(1152);
}

// LLVM merges no loads across inline assembly, so this is its own name for the instruction.
extern "C" __attribute__((device)) int dp4a(u32 a, u32 b, int sum) asm("llvm.nvvm.idp4a.s.s");

// Adds the dot product of 16 pairs of int8.
INLINE int dot_int8(Uint4 a, Uint4 b, int sum) {
    UNROLL
    for (u32 i = 0; i < 4; i++) sum = dp4a(a[i], b[i], sum);
    return sum;
}

INLINE u32 shared_address(const void *pointer) {
    return (u32)(u64)(__attribute__((address_space(3))) void *)pointer;
}

// Returns what was there before.
INLINE u32 atomic_add(u32 *shared, u32 value) {
    asm volatile("atom.shared.add.u32 %0, [%1], %0;"
                 : "+r"(value)
                 : "r"(shared_address(shared))
                 : "memory");
    return value;
}

// Starts a copy of 16 bytes to shared memory. Before sm_80 it is an ordinary one.
INLINE void cp_async(void *to, const void *from) {
    if (ARCH < 80) {
        *(Uint4 *)to = *(const Uint4 *)from;
    } else {
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(to)),
                     "l"(from)
                     : "memory");
    }
}

// The same for 4, 8 or 16 bytes by way of the first-level cache, for what other warps copy too.
// This and the groups below need sm_80.
INLINE void cp_async_cached(void *to, const void *from, u32 bytes) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(shared_address(to)), "l"(from),
                 "n"(bytes)
                 : "memory");
}

// Copies 16 bytes if they `exist`, and else stores zeros.
INLINE void cp_async_or_zero(void *to, const void *from, bool exist) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)),
                 "l"(from), "r"(exist ? 16 : 0)
                 : "memory");
}

// Closes a group of this thread's copies.
INLINE void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most so many of its groups have yet to arrive.
INLINE void cp_async_wait_group(u32 pending) {
    asm volatile("cp.async.wait_group %0;" ::"n"(pending) : "memory");
}

// Waits until the whole block's copies have arrived.
INLINE void cp_async_wait() {
    if (ARCH >= 80) asm volatile("cp.async.wait_all;" ::: "memory");
    __syncthreads();
}

INLINE void prefetch(const void *from) { asm volatile("prefetch.global.L2 [%0];" ::"l"(from)); }

// Reads what another block wrote, from the cache that all share.
INLINE Float4 load_coherent(const void *from) {
    float a, b, c, d;
    asm volatile("ld.global.cg.v4.f32 {%0, %1, %2, %3}, [%4];"
                 : "=f"(a), "=f"(b), "=f"(c), "=f"(d)
                 : "l"(from));
    return {a, b, c, d};
}

// Whether this is the last of `blocks` to get here, in which case it sees all that they wrote.
// The counter starts and ends at zero.
INLINE bool arrives_last(u32 *counter, u32 blocks) {
    __syncthreads();
    u32 arrived = 0;
    if (thread() == 0) {
        asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                     : "=r"(arrived)
                     : "l"(counter), "r"(blocks - 1)
                     : "memory");
    }
    u32 last;
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %1, 0; bar.red.or.pred p, 0, p; selp.u32 %0, 1, 0, p; }"
        : "=r"(last)
        : "r"(u32(thread() == 0 && arrived == blocks - 1))
        : "memory");
    return last;
}

// Adds up a value over every so many neighbouring lanes.
INLINE float sum_of_lanes(float x, u32 lanes) {
    UNROLL
    for (u32 mask = 1; mask < WARP; mask *= 2) {
        if (mask < lanes) x += shuffle_xor(x, mask);
    }
    return x;
}

// A float's bits as an integer of the same order, and back.
INLINE u32 ordered_key(u32 bits) { return bits ^ (as<int>(bits) >> 31 | 0x80000000); }
INLINE u32 bits_of_key(u32 key) { return key ^ (as<int>(~key) >> 31 | 0x80000000); }
