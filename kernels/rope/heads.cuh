// How kernels find a head in q, k, v or attention's output, and give it the RMS norm and RoPE.
// The launcher defines IN (their type) and D (a head's size).
#pragma once
#include "floats.cuh"
#include "reductions.cuh"

typedef Values<IN, 8> Eight;

// [tokens, batch, heads, D] at any strides, which count bytes. `heads.py` fills it.
struct Heads {
    char* start;
    i64 token_stride, batch_stride, head_stride;
    int heads;  // of one batch row

    // `head` is counted across batch rows.
    DEVICE char* at(int token, int head) const {
        return start + token * token_stride + head / heads * batch_stride + head % heads * head_stride;
    }
};

// A quad holds one token's head. A lane has 8 adjacent channels of each 32.
typedef float Head[D / 32][8];
DEVICE int eight_of(int part) { return 4 * part + lane_in_quad(); }

DEVICE void load_head(Head& x, const char* from) {
    UNROLLED for (int part = 0; part < D / 32; part++) {
        const Eight loaded = ((const Eight*)from)[eight_of(part)];
        UNROLLED for (int i = 0; i < 8; i++) x[part][i] = loaded[i];
    }
}

DEVICE void store_head(char* to, const Head& x) {
    UNROLLED for (int part = 0; part < D / 32; part++) ((Eight*)to)[eight_of(part)] = Eight::of(x[part]);
}

struct NormRope {
    const Eight* weight;
    const Floats<8>* table;  // [tokens, D / 2, 2]: each pair's cosine and sine
    float eps;

    DEVICE void apply(Head& x, int token) const {
        float squares = 0;
        UNROLLED for (int i = 0; i < D / 4; i++) squares += x[i / 8][i % 8] * x[i / 8][i % 8];
        const float inverse_rms = rsqrtf(over_quad(squares, Add()) * (1.0f / D) + eps);
        UNROLLED for (int part = 0; part < D / 32; part++) {
            const Eight weights = weight[eight_of(part)];
            const Floats<8> angles = table[i64(token) * (D / 8) + eight_of(part)];
            UNROLLED for (int i = 0; i < 8; i += 2) {
                const float even = x[part][i] * inverse_rms * weights[i];
                const float odd = x[part][i + 1] * inverse_rms * weights[i + 1];
                x[part][i] = even * angles[i] - odd * angles[i + 1];
                x[part][i + 1] = even * angles[i + 1] + odd * angles[i];
            }
        }
    }
};
