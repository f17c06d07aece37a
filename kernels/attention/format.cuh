// The 8-bit form of keys and values, which `segments.py` describes, and the rotation that queries and keys share.
// The launcher defines T (keys a tile), besides what `heads.cuh` asks for.
#pragma once
#include "heads.cuh"

constexpr int TILE_BYTES = T * D;

// A `KeySegment`. `keys.py` fills it.
struct Segment {
    char* keys;
    float *key_scale, *key_mean;
    char* values;
    float *value_scale, *value_mean;
    const int* counts;
    int length;

    DEVICE int count(int batch) const { return counts ? counts[batch] : length; }
    DEVICE i64 first_tile(int head) const { return i64(head) * ((length + T - 1) / T); }
};

// A lane's share of one float for each head and channel, as in a `Head`.
DEVICE Floats<8> of_channels(const float* floats, int head, int part) {
    return ((const Floats<8>*)floats)[head * (D / 8) + eight_of(part)];
}

// Two heads, the rows `quad()` and `quad() + 8`, times Sylvester's Hadamard matrix. The tensor core mixes each 16
// channels that a quad holds in four values a lane, and sums and differences mix those sixteens.
DEVICE void rotate_heads(Head (&x)[2]) {
    const u32 ones = to_bf16_pair(1, quad() % 2 ? -1 : 1) ^ __popc(quad() / 2 & lane_in_quad()) % 2 * 0x80008000;
    UNROLLED for (int i = 0; i < D / 16; i++) {
        float *upper = x[0][i / 2] + i % 2 * 4, *lower = x[1][i / 2] + i % 2 * 4;
        const u32 a[4] = {to_bf16_pair(upper[0], upper[1]), to_bf16_pair(lower[0], lower[1]),
                          to_bf16_pair(upper[2], upper[3]), to_bf16_pair(lower[2], lower[3])};
        UNROLLED for (int j = 0; j < 4; j += 2) {
            float y[4] = {};
            mma_bf16(y, a, ones, j ? ones ^ 0x80008000 : ones);
            upper[j] = y[0], upper[j + 1] = y[1], lower[j] = y[2], lower[j + 1] = y[3];
        }
    }
    UNROLLED for (int bit = 4; bit < D / 4; bit *= 2)
        UNROLLED for (int i = 0; i < D / 2; i++) {
            const int row = i / (D / 4), first = i % (D / 4), second = first | bit;
            float &a = x[row][first / 8][first % 8], &b = x[row][second / 8][second % 8];
            const float sum = a + b, difference = a - b;
            if (first != second) a = sum, b = difference;
        }
}

DEVICE float peak_of(const Head& x) {
    float peak = 0;
    UNROLLED for (int i = 0; i < D / 4; i++) peak = max_or_nan(peak, fabsf(x[i / 8][i % 8]));
    return peak;
}

// Into one of the HEIGHT rows of int8 [D / 16, HEIGHT, 16].
template <int HEIGHT> DEVICE void store_codes(char* tile, int row, const Head& x, float peak) {
    const float gain = 127 * fast_reciprocal(fmaxf(peak, SMALLEST_PEAK));
    UNROLLED for (int chunk = 0; chunk < D / 16; chunk++) {
        const float* four = x[chunk / 2] + chunk % 2 * 4;
        ((u32*)tile)[(chunk * HEIGHT + row) * 4 + lane_in_quad()] =
            to_int8s(four[0] * gain, four[1] * gain, four[2] * gain, four[3] * gain);
    }
}
