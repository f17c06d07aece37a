// Normalizes, modulates and quantizes rows to 4 bits and, for the low-rank branch, to rotated INT8 as well.
// `twin.quantize_int4` and `twin.quantize_nvfp4` say what it computes. `four_bit.py` defines NVFP4 and the constants.

#include "row.cuh"

constexpr int RANK = 128, SLOTS = 4;

// `factor_of(g)` is given to each of this row's `count` factors.
template <typename FactorOf> DEVICE void store_factors(float* factors, int stride, int count, FactorOf factor_of) {
    for (int g = threadIdx.x; g < count; g += THREADS) factors[i64(g) * stride + blockIdx.x] = factor_of(g);
}

DEVICE void store_int4(Row& x, unsigned short* codes, float* factors, int stride, bool has_branch) {
    float steps[GROUPS_A_WARP], total = 0;
    UNROLLED for (int i = 0; i < GROUPS_A_WARP; i++) {
        float squares = 0;
        UNROLLED for (int j = 0; j < 8; j++) squares = fmaf(x[i][j / 4][j % 4], x[i][j / 4][j % 4], squares);
        const float by_rms = sqrtf(over_lanes<1, 32>(squares, Add())) * float(STEP_OVER_RMS / 16);
        steps[i] = fminf(over_lanes<1, 32>(peak_of(x[i]), Max()) * (1.0f / 7), by_rms), total += squares;
    }
    const float rms = sqrtf(over_block(total, Add(), 3) * (1.0f / WIDTH));
    const float least = max_or_nan(rms * float(WIDTH * LEAST_STEP), SMALLEST_PEAK);
    float* step_of = (float*)shared_memory + SLOTS * WARPS;
    UNROLLED for (int i = 0; i < GROUPS_A_WARP; i++)
        if (lane() == 0 && i * WARPS + warp() < GROUPS) step_of[i * WARPS + warp()] = max_or_nan(steps[i], least);
    __syncthreads();
    store_factors(factors, stride, GROUPS + 1, [&](int g) {
        return (g ? step_of[g - 1] : has_branch) / (g < GROUPS ? step_of[g] : 1);
    });
    for_each_four(x, [&](Held values, int index) {
        const float gain = fast_reciprocal(step_of[index / 64]);
        auto code = [&](int i) { return fminf(fmaxf(values[i] * gain, -8), 7); };
        const u32 bytes = to_int8s(code(0), code(1), code(2), code(3)) & 0x0F0F0F0F, pairs = bytes | bytes >> 4;
        codes[index] = pairs & 0xFF | pairs >> 8 & 0xFF00;
    });
}

// x >= 0, to the nearest float with that many bits after the point, and the same steps below `smallest_normal`.
template <int BITS> DEVICE float rounded_to(float x, float smallest_normal) {
    const float large = fmaxf(__int_as_float(__float_as_int(x) & 0x7F800000), smallest_normal) * (1 << 23 - BITS);
    return (x + large) - large;
}

// A quad's 16 values in E2M1, under the e4m3 scale that brings their peak nearest to `top`.
struct Block {
    float scale, levels[4], error = 0;

    DEVICE Block(const float (&sizes)[4], float peak, float top) {
        scale = fmaxf(rounded_to<3>(peak * (1 / top), 0x1p-6f), 0x1p-9f);
        const float gain = fast_reciprocal(scale);
        UNROLLED for (int i = 0; i < 4; i++) {
            levels[i] = rounded_to<1>(fminf(sizes[i] * gain, 6), 1);
            const float off = fmaf(levels[i], scale, -sizes[i]);
            error = fmaf(off, off, error);
        }
        error = over_quad(error, Add());
    }
};

DEVICE void store_nvfp4(Row& x, unsigned short* codes, char* blocks, float* factors, int stride, bool has_branch) {
    const float step = max_or_nan(row_peak(x, 3) * float(1 / ROW_PEAK), SMALLEST_PEAK), gain = fast_reciprocal(step);
    store_factors(factors, stride, 2, [&](int g) { return g ? step : has_branch / step; });
    blocks += i64(blockIdx.x / 128) * (WIDTH / 64 * 512) + blockIdx.x % 32 * 16 + blockIdx.x % 128 / 32 * 4;
    for_each_four(x, [&](Held values, int index) {
        float sizes[4];
        UNROLLED for (int i = 0; i < 4; i++) sizes[i] = fabsf(values[i]) * gain;
        const float peak = over_quad(fmaxf(fmaxf(sizes[0], sizes[1]), fmaxf(sizes[2], sizes[3])), Max());
        const Block to_6(sizes, peak, 6), to_4(sizes, peak, 4);
        const bool takes_4 = to_4.error < to_6.error;
        u32 nibbles = 0;
        UNROLLED for (int i = 0; i < 4; i++) {
            // With a small format's bias, a float's leading bits are its code. The even column is the high nibble.
            const u32 size = __float_as_int((takes_4 ? to_4.levels[i] : to_6.levels[i]) * 0x1p-126f) >> 22;
            nibbles |= (size | u32(__float_as_int(values[i])) >> 31 << 3) << 4 * (i ^ 1);
        }
        codes[index] = nibbles;
        const char scale = __float_as_int((takes_4 ? to_4.scale : to_6.scale) * 0x1p-120f) >> 20;
        if (lane_in_quad() == 0) blocks[index / 16 * 512 + index / 4 % 4] = scale;
    });
}

// Without a branch, `int8_codes` is null.
extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_AT_ONCE) quantize_four_bit_kernel(
    const Four* __restrict__ rows, i64 stride, const Four* __restrict__ modulation, float eps,
    const u32* __restrict__ factor, unsigned short* codes, char* blocks, float* factors, int factors_stride,
    u32* int8_codes, float* int8_scale) {
    Row x = {};
    load_row(x, rows + blockIdx.x * (stride / 4), modulation, eps);
    codes += i64(blockIdx.x) * (RANK / 2 + WIDTH / 4) + RANK / 2;
    if (NVFP4) store_nvfp4(x, codes, blocks, factors, factors_stride, int8_codes);
    if (!NVFP4 || int8_codes) rotate_row(x, factor);
    if (!NVFP4) store_int4(x, codes, factors, factors_stride, int8_codes);
    if (int8_codes) store_int8(x, int8_codes, int8_scale);
}
