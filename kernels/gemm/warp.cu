// The GEMM for GPUs other than Hopper, on a warp's tensor-core instruction. `twin.row_scaled_gemm` says what it
// computes. `warp.py` defines INSTRUCTION, BM (the rows of its tile), OUT (the output's type) and EPILOGUE.
//
// The main loop sees only bytes, so it serves any instruction that takes 32 bytes of a row. A block stays on its
// multiprocessor and makes one tile after another. It starts the next tile's copies before this one's epilogue.

#include "tiles.cuh"

struct Int8 {
    typedef int Sum;
    static DEVICE void multiply(Sum (&sums)[4], const u32 (&a)[4], u32 b0, u32 b1) { mma_int8(sums, a, b0, b1); }
};

struct Fp8 {
    typedef float Sum;
    // Added outside the tensor core, whose FP8 sums drift.
    static DEVICE void multiply(Sum (&sums)[4], const u32 (&a)[4], u32 b0, u32 b1) {
        float product[4] = {};
        mma_fp8(product, a, b0, b1);
        UNROLLED for (int i = 0; i < 4; i++) sums[i] += product[i];
    }
};

// On an H100 a step's products take 61 ms. With a BN of 128 they take 67, and with a block for each tile 66.
constexpr int BN = 256, BK = 64, STAGES = 4;  // 96 KB of the 99 that an RTX card has
constexpr int CHUNKS = BK / 16, STAGE_BYTES = (BM + BN) * BK, ROWS_A_COPY = THREADS / CHUNKS;

// A warp makes half of the rows of two spans of 32 columns.
// The spans are 64 apart, so that a thread holds both factors of SwiGLU's products.
constexpr int SPAN = 32, SPANS_APART = 64, SIXTEENS = BM / 32;
typedef INSTRUCTION::Sum Sums[SIXTEENS][8][4];
DEVICE int warp_row() { return warp() / (BN / 64) * (BM / 2); }
DEVICE int warp_column() { return warp() % (BN / 64) / 2 * 128 + warp() % 2 * SPAN; }

// Where a row's 16-byte chunk lies in a stage, so that `load_matrices` meets no bank conflict.
DEVICE u32 swizzled(u32 row, u32 chunk) { return row * BK + 16 * (chunk ^ row / 2 % 4); }

// b's rows are shuffled within a span as they are copied, so that a thread ends with 8 adjacent columns.
DEVICE u32 shuffled(u32 row) { return row / SPAN * SPAN + row % 8 / 2 * 8 + row % SPAN / 8 * 2 + row % 2; }

// One thread's share of a tile's operands. Rows past an edge are not copied, and their sums are never stored.
struct Copier {
    const char *a, *b;
    int a_rows, b_rows, K;

    DEVICE Copier(const char* a_start, const char* b_start, int m, int n, int M, int N, int K) : K(K) {
        const int row = threadIdx.x / CHUNKS, byte = threadIdx.x % CHUNKS * 16;
        a = a_start + i64(m + row) * K + byte, a_rows = M - m - row;
        b = b_start + i64(n + row) * K + byte, b_rows = N - n - row;
    }

    // The BK bytes from `k` on. Past the end, it commits an empty group, so that the waits count alike.
    DEVICE void copy(int k, u32 stage) const {
        const int row = threadIdx.x / CHUNKS, chunk = threadIdx.x % CHUNKS;
        const u32 a_to = stage + swizzled(row, chunk), b_to = stage + swizzled(BM + shuffled(row), chunk);
        UNROLLED for (int below = 0; below < BM; below += ROWS_A_COPY)
            copy_16_async_if(k < K & below < a_rows, a_to + below * BK, a + u32(below * K) + u32(k));
        UNROLLED for (int below = 0; below < BN; below += ROWS_A_COPY)
            copy_16_async_if(k < K & below < b_rows, b_to + below * BK, b + u32(below * K) + u32(k));
        commit_copies();
    }

    DEVICE void fill_pipeline() const {
        UNROLLED for (int stage = 0; stage < STAGES - 1; stage++)
            copy(stage * BK, shared_address(shared_memory) + stage * STAGE_BYTES);
    }
};

// 32 bytes of the warp's rows of each operand.
struct Fragments {
    u32 a[SIXTEENS][4], b[4][4];

    DEVICE void load(u32 stage, int step) {
        const u32 b_row = BM + warp_column() + lane() / 16 * 8 + lane() % 8;
        const u32 of_a = stage + (swizzled(warp_row() + lane() % 16, lane() / 16) ^ 32 * step);
        const u32 of_b = stage + (swizzled(b_row, lane() / 8 % 2) ^ 32 * step);
        UNROLLED for (int i = 0; i < 4; i++) {
            if (i < SIXTEENS) load_matrices(a[i], of_a + i * 16 * BK);
            load_matrices(b[i], of_b + (i / 2 * SPANS_APART + i % 2 * 16) * BK);
        }
    }

    DEVICE void multiply(Sums& sums) const {
        UNROLLED for (int j = 0; j < 8; j++)
            UNROLLED for (int step = 0; step < SIXTEENS; step++) {
                const int i = j % 2 ? SIXTEENS - 1 - step : step;  // to and fro, to reuse an operand
                INSTRUCTION::multiply(sums[i][j], a[i], b[j / 2][j % 2 * 2], b[j / 2][j % 2 * 2 + 1]);
            }
    }
};

DEVICE void await_stage() {
    await_copies<STAGES - 2>();
    __syncthreads();  // also: every warp has left the stage that the next copies overwrite
}

// The next fragments are loaded under this step's products, across the end of a stage too.
DEVICE void multiply_tile(Sums& sums, const Copier& copier) {
    const u32 first = shared_address(shared_memory), last = first + (STAGES - 1) * STAGE_BYTES;
    u32 stage = first;
    Fragments even, odd;
    await_stage();
    even.load(stage, 0);
    copier.copy((STAGES - 1) * BK, last);
    NOT_UNROLLED for (int k = 0; k < copier.K; k += BK) {
        odd.load(stage, 1);
        even.multiply(sums);
        await_stage();
        const u32 spent = stage;
        stage = stage == last ? first : stage + STAGE_BYTES;
        even.load(stage, 0);
        copier.copy(k + STAGES * BK, spent);
        odd.multiply(sums);
    }
}

typedef Values<OUT, 8> Eight;

struct Output {
    const float *row_scale, *column_scale;
    const Eight* vector;
    Eight* values;
    i64 stride;  // in eights
    int M, N;

    // This thread's 8 columns of every eighth row, in one span.
    DEVICE void finish(const Sums& sums, int m, int n, int span) const {
        const int row = m + warp_row() + quad(), column = n + warp_column() + span * SPANS_APART + 8 * lane_in_quad();
        if (column >= N) return;
        Eight* place = values + row * stride + (EPILOGUE == SWIGLU ? column / 128 * 64 + column % 64 : column) / 8;

        // Loads go in batches, or each would wait for the store before it.
        const Floats<8> scale = *(const Floats<8>*)(column_scale + column);
        Floats<8> up_scale;
        Eight gate_or_bias, before[4];
        float scales[2 * SIXTEENS];
        if (EPILOGUE == SWIGLU) up_scale = *(const Floats<8>*)(column_scale + column + SPANS_APART);
        if (EPILOGUE == ADD_GATED || EPILOGUE == BIASED) gate_or_bias = vector[column / 8];
        UNROLLED for (int i = 0; i < 2 * SIXTEENS; i++) scales[i] = row_scale[min(row + 8 * i, M - 1)];

        UNROLLED for (int i = 0; i < 2 * SIXTEENS; i++) {
            if (EPILOGUE == ADD_GATED && i % 4 == 0)
                UNROLLED for (int j = i; j < i + 4; j++)
                    before[j % 4] = row + 8 * j < M ? place[8 * j * stride] : Eight{};
            auto sum = [&](int span, int c) { return sums[i / 2][span * 4 + c / 2][i % 2 * 2 + c % 2] * scales[i]; };
            float y[8];
            UNROLLED for (int c = 0; c < 8; c++) {
                y[c] = sum(span, c) * (EPILOGUE == ADD_GATED ? scale[c] * gate_or_bias[c] : scale[c]);
                if (EPILOGUE == SWIGLU) y[c] = silu(y[c]) * (sum(1, c) * up_scale[c]);
                if (EPILOGUE == BIASED) y[c] += gate_or_bias[c];
            }
            if (EPILOGUE == ADD_GATED) {
                const Eight rounded = Eight::of(y);  // as Hopper's copy engine and torch add it
                UNROLLED for (int c = 0; c < 8; c++) y[c] = before[i % 4][c] + rounded[c];
            }
            if (row + 8 * i < M) place[8 * i * stride] = Eight::of(y);
        }
    }
};

extern "C" __global__ void __launch_bounds__(THREADS, 1) warp_gemm_kernel(
    const char* a, const float* a_scale, const char* b, const float* b_scale, const Eight* vector, Eight* out,
    i64 out_stride, int M, int N, int K) {
    const Output output{a_scale, b_scale, vector, out, out_stride / 8, M, N};
    const int rows = (M - 1) / BM + 1, columns = (N - 1) / BN + 1;
    Tile tile = tile_at(blockIdx.x, rows, columns);
    Copier copier(a, b, tile.row * BM, tile.column * BN, M, N, K);
    copier.fill_pipeline();
    NOT_UNROLLED for (int index = blockIdx.x; index < rows * columns; index += gridDim.x) {
        const int m = tile.row * BM, n = tile.column * BN;
        Sums sums = {};
        multiply_tile(sums, copier);
        if (index + gridDim.x < rows * columns) {
            tile = tile_at(index + gridDim.x, rows, columns);
            copier = Copier(a, b, tile.row * BM, tile.column * BN, M, N, K);
            __syncthreads();  // a slower warp's last, unused fragments would race with these copies
            copier.fill_pipeline();
        }
        UNROLLED for (int span = 0; span < (EPILOGUE == SWIGLU ? 1 : 2); span++) output.finish(sums, m, n, span);
    }
}
