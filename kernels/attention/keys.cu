// Quantizes keys and values, after `statistics.cu`. `twin.quantize_keys` says what it computes.
// `keys.py` defines ROPE (whether keys have yet to get their norm and RoPE), and what the headers ask for.

#include "tokens.cuh"

// A warp takes 16 tokens, and a lane D / 32 channels of each. That is the transposition.
DEVICE void quantize_values(const Heads& v, const Tokens& tokens, int head, int first, const Segment& out, char* tile) {
    constexpr int CHANNELS = D / 32;
    const Floats<CHANNELS> means = ((const Floats<CHANNELS>*)out.value_mean)[head * 32 + lane()];
    const Floats<CHANNELS> scales = ((const Floats<CHANNELS>*)out.value_scale)[head * 32 + lane()];
    Values<IN, CHANNELS> loaded[16];
    UNROLLED for (int i = 0; i < 16; i++)
        loaded[i] = ((const Values<IN, CHANNELS>*)v.at(tokens.at(first + i), head))[lane()];
    UNROLLED for (int c = 0; c < CHANNELS; c++) {
        const int channel = CHANNELS * lane() + c;
        const float gain = fast_reciprocal(scales[c]);
        auto code = [&](int i) { return first + i < tokens.count ? (loaded[i][c] - means[c]) * gain : 0; };
        auto word = [&](int i) { return to_int8s(code(i), code(i + 1), code(i + 8), code(i + 9)); };
        const int row = channel / 32 * 32 + channel % 8 / 2 * 8 + channel % 32 / 8 * 2 + channel % 2;
        ((uint4*)tile)[warp() * D + row] = {word(0), word(2), word(4), word(6)};
    }
}

constexpr int QUANTIZING_BLOCKS = __CUDA_ARCH__ < 1000 ? 2 : 1;  // a multiprocessor. With 2, Blackwell would spill

// A block takes one tile. Heads vary fastest, so blocks that run together read whole rows.
extern "C" __global__ void __launch_bounds__(THREADS, QUANTIZING_BLOCKS) quantize_keys_kernel(
    Heads k, Heads v, NormRope norm_rope, const int* orders, Segment out, int heads) {
    const int head = blockIdx.x % heads, first = blockIdx.x / heads * T + 16 * warp();
    const i64 tile = out.first_tile(head) + blockIdx.x / heads;
    const Tokens tokens(orders, out, head / k.heads);
    if (blockIdx.x / heads * T >= tokens.count) return;  // attention stops before this tile

    Head x[2];  // loaded first, so that the values' stores do not hold these loads back
    UNROLLED for (int half = 0; half < 2; half++) load_head(x[half], k.at(tokens.at(first + 8 * half + quad()), head));
    quantize_values(v, tokens, head, first, out, out.values + tile * TILE_BYTES);
    UNROLLED for (int half = 0; half < 2; half++) {
        const int index = first + 8 * half + quad();
        if (ROPE) norm_rope.apply(x[half], tokens.at(index));
        UNROLLED for (int part = 0; part < D / 32; part++) {
            const Floats<8> mean = of_channels(out.key_mean, head, part);
            UNROLLED for (int i = 0; i < 8; i++)
                x[half][part][i] = index < tokens.count ? x[half][part][i] - mean[i] : 0;
        }
    }
    rotate_heads(x);
    const float peak = over_block(max_or_nan(peak_of(x[0]), peak_of(x[1])), Max(), 0);
    if (threadIdx.x == 0) out.key_scale[tile] = peak / 127;
    UNROLLED for (int half = 0; half < 2; half++)
        store_codes<T>(out.keys + tile * TILE_BYTES, 16 * warp() + 8 * half + quad(), x[half], peak);
}
