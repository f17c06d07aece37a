// For timing the 4-bit loops on an H100. On its own card each 4-bit instruction takes the registers and the time of
// INT8's, which is in its place here. So the schedule is the real one, and the results are wrong.
#pragma once
#include "instructions.cuh"

#define mma_int4 mma_int8

// Without signs, so that what it adds to a float's bits leaves that finite.
PRODUCT(mma_uint8, int, "+r", "m16n8k32.row.col.s32.u8.u8.s32")

// The scales are mixed into the codes, or the compiler would drop their loads.
template <int B_LANE>
DEVICE void mma_nvfp4(float (&sums)[4], const u32 (&a)[4], u32 b0, u32 b1, u32 a_scales, u32 b_scales) {
    int bits[4];
    UNROLLED for (int i = 0; i < 4; i++) bits[i] = __float_as_int(sums[i]);
    mma_uint8(bits, {a[0] ^ a_scales, a[1], a[2], a[3]}, B_LANE ? b0 : b0 ^ b_scales, b1);
    UNROLLED for (int i = 0; i < 4; i++) sums[i] = __int_as_float(bits[i]);
}
