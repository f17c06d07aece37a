// INT4 x INT4 with a scale for each 64 codes, plus a low-rank bf16 branch. `twin.int4_gemm` says what it computes.
// `int4.py` defines OUT (the output's type) and STAGES.
//
// A block of 8 warps makes 128 x 128 outputs. An iteration brings 128 bytes of every row to shared memory: 256 codes,
// or, in the last iterations, 64 of the branch's values. Both tensor-core instructions take 32 bytes of a row, laid out
// alike, so both kinds of iteration share one pipeline.

#include "tiles.cuh"

constexpr int TILE = 128, ROW_BYTES = 128, GROUPS = 4;

struct Stage {
    uint4 a[TILE][ROW_BYTES / 16], b[TILE][ROW_BYTES / 16];  // chunk c of row r is at c ^ (r % 8): no bank conflicts
    float a_scales[TILE][GROUPS];
    signed char b_multiples[TILE][GROUPS];
};

// One iteration's bytes of the rows from `first` on. Rows past `last` repeat it, which keeps branches out of the loop.
__device__ void copy_tile(uint4 (&tile)[TILE][8], const char* rows, int row_bytes, int first, int last, int iteration) {
#pragma unroll
    for (int pass = 0; pass < TILE * 8 / THREADS; pass++) {
        const int row = pass * (THREADS / 8) + threadIdx.x / 8, chunk = threadIdx.x % 8;
        const char* from = rows + (long long)min(first + row, last) * row_bytes + iteration * ROW_BYTES + chunk * 16;
        copy_16_async(shared_address(&tile[row][chunk ^ row % 8]), from);
    }
}

// 16 rows of 32 bytes: a's operand, or the operands {0, 2} and {1, 3} for b's two groups of 8 rows.
__device__ void load_operand(unsigned (&words)[4], const uint4 (&tile)[TILE][8], int first, int group) {
    const int lane = threadIdx.x % 32, row = first + lane % 16, chunk = 2 * group + lane / 16;
    load_matrices(words, shared_address(&tile[row][chunk ^ row % 8]));
}

// The sums start from the bits of 1.5 * 2^23, so they are floats already, and need no slow conversion.
constexpr float OFFSET = 12582912.0f;

// A warp makes 64 rows of 16 columns in each half of the tile, so a thread holds both factors of SwiGLU's products.
// sums[i][j][e] is the output at row_of(i, e / 2) and column_of(j) + e % 2.
using Sums = float[4][4][4];
__device__ int warp_row(int i) { return threadIdx.x / 128 * 64 + i * 16; }
__device__ int warp_column(int j) { return threadIdx.x / 32 % 4 * 16 + j / 2 * 64 + j % 2 * 8; }
__device__ int row_of(int i, int half) { return warp_row(i) + half * 8 + threadIdx.x % 32 / 4; }
__device__ int column_of(int j) { return warp_column(j) + threadIdx.x % 4 * 2; }

template <bool BRANCH>
__device__ void add_iteration(Sums& sums, const Stage& stage) {
#pragma unroll 2  // more would spill
    for (int group = 0; group < GROUPS; group++) {
        unsigned a[4][4], b[2][4];
#pragma unroll
        for (int i = 0; i < 4; i++) load_operand(a[i], stage.a, warp_row(i), group);
#pragma unroll
        for (int half = 0; half < 2; half++) load_operand(b[half], stage.b, warp_column(2 * half), group);
#pragma unroll
        for (int tile = 0; tile < 16; tile++) {
            const int i = tile % 4, j = tile / 4;
            const unsigned b0 = b[j / 2][j % 2], b1 = b[j / 2][j % 2 + 2];
            if (BRANCH) {
                mma_bf16(sums[i][j], a[i], b0, b1);
                continue;
            }
            const int start = __float_as_int(OFFSET);
            int products[4] = {start, start, start, start};
            mma_int4(products, a[i], b0, b1);
#pragma unroll
            for (int e = 0; e < 4; e++) {
                const float multiple = stage.b_multiples[column_of(j) + e % 2][group];
                const float exact = fmaf(__int_as_float(products[e]), multiple, -OFFSET * multiple);
                sums[i][j][e] = fmaf(exact, stage.a_scales[row_of(i, e / 2)][group], sums[i][j][e]);
            }
        }
    }
}

// `out` and `vector` start at the tile's corner, and `stride` counts pairs.
__device__ void finish(const Sums& sums, OUT* out, long long stride, int rows, int epilogue, const OUT* vector) {
#pragma unroll
    for (int pair = 0; pair < 32; pair++) {
        const int i = pair / 8, half = pair / 4 % 2, j = pair % 4, row = row_of(i, half), column = column_of(j) / 2;
        if (row >= rows || (epilogue == SWIGLU && j >= 2)) continue;
        float x = sums[i][j][2 * half], y = sums[i][j][2 * half + 1];
        OUT& place = out[row * stride + column];
        if (epilogue == SWIGLU) {
            x = silu(x) * sums[i][j | 2][2 * half], y = silu(y) * sums[i][j | 2][2 * half + 1];
        } else if (epilogue == ADD_GATED) {
            const float2 gate = vector[column].get(), before = place.get();
            x = fmaf(x, gate.x, before.x), y = fmaf(y, gate.y, before.y);
        } else if (epilogue == BIASED) {
            const float2 bias = vector[column].get();
            x += bias.x, y += bias.y;
        }
        place.set(x, y);
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) int4_gemm_kernel(
    const char* a, const float* a_scales, const char* projected, const char* b, const char* b_multiples,
    const float* b_scale, const char* up, OUT* out, const OUT* vector, long long out_stride, int M, int N, int K,
    int rank, int epilogue) {
    Stage* stages = (Stage*)shared_memory;
    const Tile tile = tile_at(blockIdx.x, (M + TILE - 1) / TILE, N / TILE);
    const int m = tile.row * TILE, n = tile.column * TILE;
    const int int4_iterations = K / (2 * ROW_BYTES), iterations = int4_iterations + 2 * rank / ROW_BYTES;

    auto start_copies = [&](int iteration) {
        Stage& stage = stages[iteration % STAGES];
        const int row = threadIdx.x % TILE;
        if (iteration < int4_iterations) {
            copy_tile(stage.a, a, K / 2, m, M - 1, iteration);
            copy_tile(stage.b, b, K / 2, n, N - 1, iteration);
            auto scales_at = [&](int of_row) { return ((long long)of_row * int4_iterations + iteration) * GROUPS; };
            if (threadIdx.x < TILE)
                copy_16_async(shared_address(stage.a_scales[row]), a_scales + scales_at(min(m + row, M - 1)));
            else copy_4_async(shared_address(stage.b_multiples[row]), b_multiples + scales_at(n + row));
        } else if (iteration < iterations) {
            copy_tile(stage.a, projected, 2 * rank, m, M - 1, iteration - int4_iterations);
            copy_tile(stage.b, up, 2 * rank, n, N - 1, iteration - int4_iterations);
        }
        commit_copies();
    };
    auto arrived = [&](int iteration) -> const Stage& {
        await_copies<STAGES - 2>();
        __syncthreads();  // also: every warp has left the stage that the next copies overwrite
        start_copies(iteration + STAGES - 1);
        return stages[iteration % STAGES];
    };

    Sums sums = {};
    for (int iteration = 0; iteration < STAGES - 1; iteration++) start_copies(iteration);
#pragma unroll 1
    for (int i = 0; i < int4_iterations; i++) add_iteration<false>(sums, arrived(i));
#pragma unroll
    for (int e = 0; e < 64; e++) sums[e / 16][e / 4 % 4][e % 4] *= b_scale[n + column_of(e / 4 % 4) + e % 2];
#pragma unroll 1
    for (int i = int4_iterations; i < iterations; i++) add_iteration<true>(sums, arrived(i));

    OUT* corner = out + m * (out_stride / 2) + (epilogue == SWIGLU ? n / 4 : n / 2);
    finish(sums, corner, out_stride / 2, M - m, epilogue, vector + n / 2);
}
