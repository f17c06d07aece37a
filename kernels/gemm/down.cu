// The first product of the low-rank branch: INT8 rows [M, K] by `down` [RANK, K], rounded to INT8 again.
// It leaves that in each row's first RANK bytes, and multiplies the row's first factor by its scale.

constexpr int BM = 32, BN = 128, STAGES = 4;  // small tiles, since there is only one across
typedef int Sum;
#include "reductions.cuh"
#include "warp_loop.cuh"

extern "C" __global__ void __launch_bounds__(THREADS) down_gemm_kernel(
    const char* x, const float* x_scale, const char* down, const float* down_scale, u32* rows, float* factors, int M,
    int K) {
    const int m = blockIdx.x * BM;
    const Copier<NoScales> copier(x, down, m, 0, M, BN, K);
    copier.fill_pipeline(0);
    Sums sums = {};
    Loop<NoScales> loop(copier, 0);
    NOT_UNROLLED while (loop.k < K) loop.advance<Int8>(sums);
    auto sum = [&](int half, int c) { return float(sums[0][c / 2][2 * half + c % 2]); };

    __syncthreads();  // the stages are free
    float(*peaks)[2] = (float(*)[2])shared_memory;  // of each row, from the two warps that share it
    UNROLLED for (int half = 0; half < 2; half++) {
        float peak = 1;
        UNROLLED for (int c = 0; c < 16; c++) peak = fmaxf(peak, fabsf(sum(half, c)));
        peak = over_quad(peak, Max());
        if (lane_in_quad() == 0) peaks[warp_row() + quad() + 8 * half][warp() % 2] = peak;
    }
    __syncthreads();
    UNROLLED for (int half = 0; half < 2; half++) {
        const int row = warp_row() + quad() + 8 * half, column = warp_column() + 8 * lane_in_quad();
        if (m + row >= M) continue;
        const float peak = fmaxf(peaks[row][0], peaks[row][1]), gain = 127 * fast_reciprocal(peak);
        u32* words = rows + i64(m + row) * ((BN + K / 2) / 4) + column / 4;
        UNROLLED for (int c = 0; c < 16; c += 4)
            words[c / 8 * (SPANS_APART / 4) + c / 4 % 2] = to_int8s(
                sum(half, c) * gain, sum(half, c + 1) * gain, sum(half, c + 2) * gain, sum(half, c + 3) * gain);
        if (column == 0) factors[m + row] *= peak / 127 * *down_scale * x_scale[m + row];
    }
}
