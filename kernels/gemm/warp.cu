// The 8-bit GEMM for GPUs other than Hopper. `twin.row_scaled_gemm` says what it computes.
// `warp.py` defines INSTRUCTION, SUM (its sums' type), BM (a tile's rows), OUT (the output's type) and EPILOGUE.

// On an H100 a step's products take 61 ms. With a BN of 128 they take 67, and with a block for each tile 66.
constexpr int BN = 256, STAGES = 4;  // 96 KB of the 99 that an RTX card has
typedef SUM Sum;
#include "warp_output.cuh"

struct Fp8 {
    // Added outside the tensor core, whose FP8 sums drift.
    template <typename... Scales>
    static DEVICE void multiply(float (&sums)[4], const u32 (&a)[4], u32 b0, u32 b1, const Scales&...) {
        float product[4] = {};
        mma_fp8(product, a, b0, b1);
        UNROLLED for (int i = 0; i < 4; i++) sums[i] += product[i];
    }
};

extern "C" __global__ void __launch_bounds__(THREADS, 1) warp_gemm_kernel(
    const char* a, const float* a_scale, const char* b, const float* b_scale, const Eight* vector, Eight* out,
    i64 stride, int M, int N, int rows, int columns, int K) {
    auto copier_at = [&](int m, int n) { return Copier<NoScales>(a, b, m, n, M, N, K); };
    const Output output{a_scale, b_scale, vector, out, stride, M, N, rows, columns};
    make_tiles(output, 0, copier_at, [](Sums& sums, const Copier<NoScales>& copier, int) {
        Loop<NoScales> loop(copier, 0);
        NOT_UNROLLED while (loop.k < copier.K) loop.advance<INSTRUCTION>(sums);
    });
}
