// Normalizes, modulates, rotates and quantizes rows to INT8. `twin.rotate_quantize` says what it computes.

#include "row.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_AT_ONCE) rotate_quantize_kernel(
    const Four* __restrict__ rows, i64 stride, const Four* __restrict__ modulation, float eps,
    const u32* __restrict__ factor, u32* codes, float* scale) {
    Row x = {};
    load_row(x, rows + blockIdx.x * (stride / 4), modulation, eps);
    rotate_row(x, factor);
    store_int8(x, codes, scale);
}
