// The instructions of sm_80 and later, by name. The tests have a header of this name that computes each on the CPU.
#pragma once
#include "basics.cuh"

// Numbers

DEVICE float fast_exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

DEVICE float fast_reciprocal(float x) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

// `fmaxf` would drop a NaN, and so hide it.
DEVICE float max_or_nan(float x, float y) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
    return x;
}

// Each puts its first argument in the lowest bits.
DEVICE u32 to_bf16_pair(float x, float y) {
    u32 bits;
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(bits) : "f"(x), "f"(y));
    return bits;
}

DEVICE u32 to_f16_pair(float x, float y) {
    u32 bits;
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(bits) : "f"(x), "f"(y));
    return bits;
}

DEVICE float2 from_f16_pair(u32 bits) {
    float2 pair;
    asm("{ .reg .b16 x, y; mov.b32 {x, y}, %2; cvt.f32.f16 %0, x; cvt.f32.f16 %1, y; }"
        : "=f"(pair.x), "=f"(pair.y) : "r"(bits));
    return pair;
}

// Rounded to the nearest, and clamped. From sm_86 on, this is two instructions.
#define TO_BYTES(NAME, TYPE)                                                                                          \
    DEVICE u32 NAME(float a, float b, float c, float d) {                                                             \
        u32 bits;                                                                                                     \
        asm("{ .reg .s32 a, b, c, d; .reg .b32 high; cvt.rni.s32.f32 a, %1; cvt.rni.s32.f32 b, %2;"                   \
            "cvt.rni.s32.f32 c, %3; cvt.rni.s32.f32 d, %4; cvt.pack.sat." TYPE ".s32.b32 high, d, c, 0;"              \
            "cvt.pack.sat." TYPE ".s32.b32 %0, b, a, high; }" : "=r"(bits) : "f"(a), "f"(b), "f"(c), "f"(d));         \
        return bits;                                                                                                  \
    }
TO_BYTES(to_int8s, "s8")
TO_BYTES(to_uint8s, "u8")

// Shared memory, which these take by its 32-bit address

DEVICE u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

DEVICE void copy_16_async(u32 to, const void* from) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
}

// Under an `if`, the compiler would compute the addresses anew each time.
DEVICE void copy_16_async_if(bool wanted, u32 to, const void* from) {
    asm volatile("{ .reg .pred wanted; setp.ne.b32 wanted, %2, 0; @wanted cp.async.cg.shared.global [%0], [%1], 16; }"
                 ::"r"(to), "l"(from), "r"(int(wanted)) : "memory");
}

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Until all but this thread's last PENDING commits have arrived.
template <int PENDING> DEVICE void await_copies() { asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory"); }

// Four matrices of 8 rows of 16 bytes. Each lane names a row, and gets 4 bytes of row `quad()` of each matrix.
DEVICE void load_matrices(u32 (&words)[4], u32 row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3]) : "r"(row) : "memory");
}

// A warp's products: sums [16, 8] += a [16, 32 bytes] times b [8, 32 bytes] transposed.
// `a` is rows 0-7 and rows 8-15 of the first 16 bytes, then of the last. `sums` is 2 columns of each of those rows.
#define PRODUCT(NAME, SUM, KIND, INSTRUCTION)                                                                         \
    DEVICE void NAME(SUM (&sums)[4], const u32 (&a)[4], u32 b0, u32 b1) {                                             \
        asm("mma.sync.aligned." INSTRUCTION " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"        \
            : KIND(sums[0]), KIND(sums[1]), KIND(sums[2]), KIND(sums[3])                                              \
            : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));                                          \
    }
PRODUCT(mma_int8, int, "+r", "m16n8k32.row.col.s32.s8.s8.s32")
PRODUCT(mma_uint8_int8, int, "+r", "m16n8k32.row.col.s32.u8.s8.s32")
PRODUCT(mma_int4, int, "+r", "m16n8k64.row.col.s32.s4.s4.s32")  // the lower column is a byte's low nibble
PRODUCT(mma_bf16, float, "+f", "m16n8k16.row.col.f32.bf16.bf16.f32")
PRODUCT(mma_fp8, float, "+f", "m16n8k32.row.col.f32.e4m3.e4m3.f32")  // from sm_89 on
