// The RMS norm and RoPE in place, for attention that takes floats. `twin.norm_rope_` says what it computes.

#include "heads.cuh"

// Heads vary fastest, so that a token's angles are read from memory once.
extern "C" __global__ void __launch_bounds__(THREADS) norm_rope_kernel(Heads x, NormRope norm_rope, int tokens) {
    const i64 wanted = i64(blockIdx.x) * (THREADS / 4) + threadIdx.x / 4, last = i64(tokens) * x.heads - 1;
    const int token = min(wanted, last) / x.heads, head = min(wanted, last) % x.heads;
    Head values = {};
    if (wanted <= last) load_head(values, x.at(token, head));
    norm_rope.apply(values, token);
    if (wanted <= last) store_head(x.at(token, head), values);
}
