// One block takes one row, which it reads once and keeps in registers. Its launcher defines IN (x's type), WIDTH,
// MODULATED and FILE_ORDER.
//
// A warp takes a group of 256 as a 16 x 16 matrix. A lane holds 4 adjacent values of row `quad()`, and 8 rows below.
#pragma once
#include "floats.cuh"
#include "reductions.cuh"

constexpr int GROUPS = WIDTH / 256, WARPS = THREADS / 32, GROUPS_A_WARP = (GROUPS - 1) / WARPS + 1;
// That leaves a thread 80 registers or more. Left to choose, the compiler spills at some widths to fit another block.
constexpr int BLOCKS_AT_ONCE = 768 / THREADS;
typedef float Group[2][4];

// ConvRot's bf16 [16, 16] factor as an `a` operand, whose words 0 and 2, and 1 and 3, are also two `b` operands.
// The tensor core gives a lane the indices 2c, 2c + 1, 2c + 8 and 2c + 9. Where adjacent, they stand for 4c to 4c + 3.
DEVICE void load_factor(u32 (&words)[4], const u32* factor, bool adjacent_rows, bool adjacent_columns) {
    UNROLLED for (int word = 0; word < 4; word++) {
        const u32 row = adjacent_rows ? quad() / 2 * 4 + quad() % 2 + word % 2 * 2 : quad() + word % 2 * 8;
        const u32 column = adjacent_columns ? 4 * lane_in_quad() + word / 2 * 2 : 2 * lane_in_quad() + word / 2 * 8;
        words[word] = factor[row * 8 + column / 2];
    }
}

// G becomes F G F, transposed unless FILE_ORDER. In bf16, because outliers would overflow fp16.
DEVICE void rotate(Group& x, const u32 (&first)[4], const u32 (&second)[4]) {
    u32 transposed[4];  // of G F
    UNROLLED for (int half = 0; half < 2; half++) {
        float y[4] = {};
        mma_bf16(y, first, to_bf16_pair(x[half][0], x[half][1]), to_bf16_pair(x[half][2], x[half][3]));
        transposed[2 * half] = to_bf16_pair(y[0], y[1]), transposed[2 * half + 1] = to_bf16_pair(y[2], y[3]);
    }
    UNROLLED for (int half = 0; half < 2; half++) {
        float y[4] = {};
        if (FILE_ORDER) mma_bf16(y, second, transposed[half], transposed[half + 2]);
        else mma_bf16(y, transposed, second[half], second[half + 2]);
        UNROLLED for (int i = 0; i < 4; i++) x[i / 2][2 * half + i % 2] = y[i];
    }
}

// Calls `visit(values, index)` for each four values of this thread, with their place among the row's fours.
template <typename Visit> DEVICE void for_each_four(Group (&x)[GROUPS_A_WARP], Visit visit) {
    UNROLLED for (int i = 0; i < GROUPS_A_WARP; i++)
        if (GROUPS % WARPS == 0 || i * WARPS + warp() < GROUPS)
            UNROLLED for (int half = 0; half < 2; half++)
                visit(x[i][half], (i * WARPS + warp()) * 64 + half * 32 + lane());
}

typedef Values<IN, 4> Four;
typedef float (&Held)[4];

typedef Group Row[GROUPS_A_WARP];

// With a modulation, as LayerNorm(row) * (1 + modulation). It takes the first two slots of `over_block`.
DEVICE void load_row(Row& x, const Four* __restrict__ row, const Four* __restrict__ modulation, float eps) {
    for_each_four(x, [&](Held values, int index) {
        const Four loaded = row[index];
        UNROLLED for (int i = 0; i < 4; i++) values[i] = loaded[i];
    });

    if (MODULATED) {
        float sum = 0, squares = 0;
        for_each_four(x, [&](Held values, int) { sum += (values[0] + values[1]) + (values[2] + values[3]); });
        const float mean = over_block(sum, Add(), 0) * (1.0f / WIDTH);
        for_each_four(x, [&](Held values, int) {
            UNROLLED for (int i = 0; i < 4; i++) values[i] -= mean, squares += values[i] * values[i];
        });
        const float inverse_deviation = rsqrtf(over_block(squares, Add(), 1) * (1.0f / WIDTH) + eps);
        for_each_four(x, [&](Held values, int index) {
            const Four loaded = modulation[index];
            UNROLLED for (int i = 0; i < 4; i++) values[i] *= fmaf(loaded[i], inverse_deviation, inverse_deviation);
        });
    }
}

DEVICE void rotate_row(Row& x, const u32* __restrict__ factor) {
    u32 first[4], second[4];
    load_factor(first, factor, FILE_ORDER, true), load_factor(second, factor, !FILE_ORDER, false);
    UNROLLED for (int i = 0; i < GROUPS_A_WARP; i++) rotate(x[i], first, second);
}

DEVICE float peak_of(const Group& x, float peak = 0) {
    UNROLLED for (int j = 0; j < 8; j++) peak = max_or_nan(peak, fabsf(x[j / 4][j % 4]));
    return peak;
}

DEVICE float row_peak(const Row& x, int slot) {
    float peak = 0;
    UNROLLED for (int i = 0; i < GROUPS_A_WARP; i++) peak = peak_of(x[i], peak);
    return over_block(peak, Max(), slot);
}

// It takes the third slot.
DEVICE void store_int8(Row& x, u32* codes, float* scale) {
    const float peak = row_peak(x, 2);
    if (threadIdx.x == 0) scale[blockIdx.x] = peak / 127;
    const float gain = 127 * fast_reciprocal(fmaxf(peak, SMALLEST_PEAK));
    codes += i64(blockIdx.x) * (WIDTH / 4);
    for_each_four(x, [&](Held values, int index) {
        codes[index] = to_int8s(values[0] * gain, values[1] * gain, values[2] * gain, values[3] * gain);
    });
}
