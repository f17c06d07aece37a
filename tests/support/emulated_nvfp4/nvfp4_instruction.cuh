// What RTX 50's block-scaled instruction computes, by NVIDIA's PTX manual, for any other GPU and for the CPU.
// A code times its scale has 6 significant bits, so bf16 holds it exactly.
#pragma once
#include "instructions.cuh"

DEVICE float e2m1_at(u32 word, int i) {
    const u32 code = word >> 4 * i & 15, doubled = 0xC8643210u >> 4 * (code & 7) & 15;  // 0, 0.5, 1, 1.5, 2, 3, 4, 6
    return doubled * (code & 8 ? -0.5f : 0.5f);
}

DEVICE float ue4m3_at(u32 word, int i) {
    const u32 byte = word >> 8 * i & 127;
    return __uint_as_float(byte == 127 ? 0x7FC00000 : byte << 20) * 0x1p120f;
}

DEVICE u32 decoded_pair(u32 word, int first, float scale) {
    return to_bf16_pair(e2m1_at(word, first) * scale, e2m1_at(word, first + 1) * scale);
}

template <int B_LANE>
DEVICE void mma_nvfp4(float (&sums)[4], const u32 (&a)[4], u32 b0, u32 b1, u32 a_scales, u32 b_scales) {
    const u32 of_upper = __shfl_sync(~0u, a_scales, 4 * quad()), of_lower = __shfl_sync(~0u, a_scales, 4 * quad() + 1);
    const u32 of_b = __shfl_sync(~0u, b_scales, 4 * quad() + B_LANE);
    NOT_UNROLLED for (int half = 0; half < 2; half++) {
        // Lane t of a quad has the 8 columns from 32 * half + 8 * t on.
        const u32 upper = half ? a[2] : a[0], lower = half ? a[3] : a[1], b = half ? b1 : b0;
        const int block = 2 * half + lane_in_quad() / 2;
        const float upper_scale = ue4m3_at(of_upper, block), lower_scale = ue4m3_at(of_lower, block);
        const float b_scale = ue4m3_at(of_b, block);
        NOT_UNROLLED for (int i = 0; i < 8; i += 4) {
            const u32 rows[4] = {
                decoded_pair(upper, i, upper_scale), decoded_pair(lower, i, lower_scale),
                decoded_pair(upper, i + 2, upper_scale), decoded_pair(lower, i + 2, lower_scale)};
            mma_bf16(sums, rows, decoded_pair(b, i, b_scale), decoded_pair(b, i + 2, b_scale));
        }
    }
}
