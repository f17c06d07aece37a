// Only RTX 50 has this instruction, so the tests and the benchmark put a header of their own in this one's place.
#pragma once
#include "instructions.cuh"

// `mma_int4` for E2M1 codes. A scale word has an e4m3 byte for each 16 codes of a row. In quad g, the first two lanes
// give those of a's rows g and g + 8, and lane B_LANE that of b's row g.
template <int B_LANE>
DEVICE void mma_nvfp4(float (&sums)[4], const u32 (&a)[4], u32 b0, u32 b1, u32 a_scales, u32 b_scales) {
    asm("mma.sync.aligned.m16n8k64.row.col.kind::mxf4nvf4.block_scale.scale_vec::4X.f32.e2m1.e2m1.f32.ue4m3 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3}, %10, {0, 0}, %11, {0, %12};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1), "r"(a_scales), "r"(b_scales), "n"(B_LANE));
}
