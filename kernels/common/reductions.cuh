// Sums and maxima over threads, in a fixed order, so that equal inputs give equal bits.
#pragma once
#include "instructions.cuh"

constexpr float SMALLEST_PEAK = 1e-30f;  // as in `rounding.py`

struct Add {
    DEVICE float operator()(float x, float y) const { return x + y; }
};
struct Max {
    DEVICE float operator()(float x, float y) const { return max_or_nan(x, y); }
    DEVICE int operator()(int x, int y) const { return max(x, y); }
};

// Over the lanes whose numbers differ only in the bits from FIRST up to, but without, END.
template <int FIRST, int END, typename Number, typename Combine> DEVICE Number over_lanes(Number x, Combine combine) {
    UNROLLED for (int bit = FIRST; bit < END; bit *= 2) x = combine(x, __shfl_xor_sync(~0u, x, bit));
    return x;
}

template <typename Number, typename Combine> DEVICE Number over_quad(Number x, Combine combine) {
    return over_lanes<1, 4>(x, combine);
}

// Each call of a kernel needs a `slot` of its own: a float of shared memory for each warp.
template <typename Combine> DEVICE float over_block(float x, Combine combine, int slot) {
    float* of_warps = (float*)shared_memory + slot * (THREADS / 32);
    x = over_lanes<1, 32>(x, combine);
    if (lane() == 0) of_warps[warp()] = x;
    __syncthreads();
    x = of_warps[0];
    UNROLLED for (int i = 1; i < THREADS / 32; i++) x = combine(x, of_warps[i]);
    return x;
}
