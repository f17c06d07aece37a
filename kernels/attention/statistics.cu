// The means of keys and values, and the values' scales. `twin.quantize_keys` says what it computes.
// `keys.py` defines ROPE (whether keys have yet to get their norm and RoPE), and what the headers ask for.

#include "tokens.cuh"

// As in `segments.py`.
constexpr int SAMPLES = 128;
constexpr u32 GOLDEN_STEP = 2654435769;
constexpr float SMALLEST_VALUE_SCALE = 1e-12f, NEGLIGIBLE_MEAN = 1.0f / 128, ZERO_IS_NEAR = 2;

// Combines a column of floats that each warp has left in shared memory.
template <typename Combine> DEVICE float over_warps(int column, int columns, Combine combine) {
    const float* of_warps = (const float*)shared_memory + column;
    float x = of_warps[0];
    for (int i = 1; i < THREADS / 32; i++) x = combine(x, of_warps[i * columns]);
    return x;
}

// Softmax ignores any vector that is taken from all keys, so the mean of a sample serves as well as the true one.
DEVICE void find_key_mean(const Heads& k, const NormRope& norm_rope, const Tokens& tokens, int head, float* mean) {
    Head x = {};
    if (tokens.count) {
        const int token = tokens.at(u64((threadIdx.x / 4 + 1) * GOLDEN_STEP) * tokens.count >> 32);
        load_head(x, k.at(token, head));
        if (ROPE) norm_rope.apply(x, token);
    }
    UNROLLED for (int i = 0; i < D / 4; i++) {
        const float sum = over_lanes<4, 32>(x[i / 8][i % 8], Add());
        if (quad() == 0) ((float*)shared_memory)[warp() * D + 8 * eight_of(i / 8) + i % 8] = sum;
    }
    __syncthreads();
    if (threadIdx.x < D) mean[threadIdx.x] = over_warps(threadIdx.x, D, Add()) / SAMPLES;
}

// Of 32 channels over all tokens, so that no block needs another's result.
DEVICE void find_value_range(const Heads& v, const Tokens& tokens, int head, int part, float* mean, float* scale) {
    constexpr int QUADS = THREADS / 4, IN_FLIGHT = 32 / sizeof(IN);
    const float INFINITE = __uint_as_float(0x7F800000);
    const char* start = v.at(0, head) + eight_of(part) * sizeof(Eight);
    float sum[8], high[8], negated_low[8];
    UNROLLED for (int i = 0; i < 8; i++) sum[i] = 0, high[i] = negated_low[i] = -INFINITE;
    NOT_UNROLLED for (int first = threadIdx.x / 4; first < tokens.count; first += IN_FLIGHT * QUADS) {
        Eight loaded[IN_FLIGHT];
        UNROLLED for (int j = 0; j < IN_FLIGHT; j++)
            loaded[j] = *(const Eight*)(start + tokens.at(first + j * QUADS) * v.token_stride);
        UNROLLED for (int j = 0; j < IN_FLIGHT; j++)
            UNROLLED for (int i = 0; i < 8; i++) {
                sum[i] += first + j * QUADS < tokens.count ? loaded[j][i] : 0;
                high[i] = max_or_nan(high[i], loaded[j][i]), negated_low[i] = max_or_nan(negated_low[i], -loaded[j][i]);
            }
    }
    UNROLLED for (int i = 0; i < 8; i++) {
        const float found[3] = {over_lanes<4, 32>(sum[i], Add()), over_lanes<4, 32>(high[i], Max()),
                                over_lanes<4, 32>(negated_low[i], Max())};
        float* column = (float*)shared_memory + warp() * 96 + 8 * lane() + i;
        if (quad() == 0) column[0] = found[0], column[32] = found[1], column[64] = found[2];
    }
    __syncthreads();
    if (warp() == 0) {
        const float top = over_warps(32 + lane(), 96, Max()), bottom = -over_warps(64 + lane(), 96, Max());
        float centre = over_warps(lane(), 96, Add()) / max(tokens.count, 1);
        if (fabsf(centre) < (top - bottom) * NEGLIGIBLE_MEAN) centre = 0;
        const float reach = fmaxf(top - centre, centre - bottom);
        const bool keeps_zero = centre != 0 && fabsf(centre) < ZERO_IS_NEAR * reach;
        const float step = fmaxf(reach / (keeps_zero ? 126.5f : 127.0f), SMALLEST_VALUE_SCALE);
        mean[32 * part + lane()] = keeps_zero ? rintf(centre / step) * step : centre;
        scale[32 * part + lane()] = step;
    }
}

// A head has a block for each 32 channels of its values, and a shorter one for its keys. Those come last.
extern "C" __global__ void __launch_bounds__(THREADS) key_statistics_kernel(
    Heads k, Heads v, NormRope norm_rope, const int* orders, Segment out, int heads) {
    const bool of_keys = blockIdx.x >= heads * (D / 32);
    const int head = of_keys ? blockIdx.x % heads : blockIdx.x / (D / 32), part = blockIdx.x % (D / 32);
    const Tokens tokens(orders, out, head / k.heads);
    if (of_keys) find_key_mean(k, norm_rope, tokens, head, out.key_mean + head * D);
    else find_value_range(v, tokens, head, part, out.value_mean + head * D, out.value_scale + head * D);
}
