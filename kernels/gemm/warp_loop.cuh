// The main loop of the GEMMs that run on a warp's tensor-core instruction. It sees only bytes, so it serves any
// instruction that takes 32 bytes of a row. Its includer defines BM and BN (a tile's size), STAGES and Sum.
#pragma once
#include "tiles.cuh"

constexpr int BK = 64, CHUNKS = BK / 16, CODE_BYTES = (BM + BN) * BK, ROWS_A_COPY = THREADS / CHUNKS;

// A warp makes half of the rows of two spans of 32 columns.
// The spans are 64 apart, so that a thread holds both factors of SwiGLU's products.
constexpr int SPAN = 32, SPANS_APART = 64, SIXTEENS = BM / 32;
typedef Sum Sums[SIXTEENS][8][4];
DEVICE int warp_row() { return warp() / (BN / 64) * (BM / 2); }
DEVICE int warp_column() { return warp() % (BN / 64) / 2 * 128 + warp() % 2 * SPAN; }

// Where a row's 16-byte chunk lies in a stage, so that `load_matrices` meets no bank conflict.
DEVICE u32 swizzled(u32 row, u32 chunk) { return row * BK + 16 * (chunk ^ row / 2 % 4); }

// b's rows are shuffled within a span as they are copied, so that a thread ends with 8 adjacent columns.
DEVICE u32 shuffled(u32 row) { return row / SPAN * SPAN + row % 8 / 2 * 8 + row % SPAN / 8 * 2 + row % 2; }

// What else a stage holds after its codes, how that gets there, and what an instruction takes of it.
struct NoScales {
    static constexpr int BYTES = 0;
    DEVICE void copy(bool wanted, int k, u32 to) const {}
    struct Words {
        DEVICE void load(u32 scales, int step) {}
    };
};

// One thread's share of a tile's operands. Rows past an edge are not copied, and their sums are never stored.
template <typename Scales> struct Copier {
    static constexpr int STAGE_BYTES = CODE_BYTES + Scales::BYTES;
    const char *a, *b;
    int a_rows, b_rows, K;
    Scales scales;

    DEVICE Copier(const char* a_start, const char* b_start, int m, int n, int M, int N, int K, Scales scales = {})
        : K(K), scales(scales) {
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
        scales.copy(k < K, k, stage + CODE_BYTES);
        commit_copies();
    }

    DEVICE void fill_pipeline(int first) const {
        UNROLLED for (int stage = 0; stage < STAGES - 1; stage++)
            copy(first + stage * BK, shared_address(shared_memory) + stage * STAGE_BYTES);
    }
};

// 32 bytes of the warp's rows of each operand.
template <typename Scales> struct Fragments {
    u32 a[SIXTEENS][4], b[4][4];
    typename Scales::Words scales;

    DEVICE void load(u32 stage, int step) {
        const u32 b_row = BM + warp_column() + lane() / 16 * 8 + lane() % 8;
        const u32 of_a = stage + (swizzled(warp_row() + lane() % 16, lane() / 16) ^ 32 * step);
        const u32 of_b = stage + (swizzled(b_row, lane() / 8 % 2) ^ 32 * step);
        UNROLLED for (int i = 0; i < 4; i++) {
            if (i < SIXTEENS) load_matrices(a[i], of_a + i * 16 * BK);
            load_matrices(b[i], of_b + (i / 2 * SPANS_APART + i % 2 * 16) * BK);
        }
        scales.load(stage + CODE_BYTES, step);
    }

    template <typename Instruction> DEVICE void multiply(Sums& sums) const {
        UNROLLED for (int j = 0; j < 8; j++)
            UNROLLED for (int step = 0; step < SIXTEENS; step++) {
                const int i = j % 2 ? SIXTEENS - 1 - step : step;  // to and fro, to reuse an operand
                Instruction::multiply(sums[i][j], a[i], b[j / 2][j % 2 * 2], b[j / 2][j % 2 * 2 + 1], scales, i, j);
            }
    }
};

// One tile's pass through its rows, from byte `k` on, with which the pipeline was filled.
template <typename Scales> struct Loop {
    static constexpr int STAGE_BYTES = Copier<Scales>::STAGE_BYTES;
    const Copier<Scales>& copier;
    int k;
    const u32 first = shared_address(shared_memory), last = first + (STAGES - 1) * STAGE_BYTES;
    u32 stage = first;
    Fragments<Scales> even, odd;

    DEVICE Loop(const Copier<Scales>& copier, int k) : copier(copier), k(k) {
        await_stage();
        even.load(stage, 0);
        copier.copy(k + (STAGES - 1) * BK, last);
    }

    static DEVICE void await_stage() {
        await_copies<STAGES - 2>();
        __syncthreads();  // also: every warp has left the stage that the next copies overwrite
    }

    // BK bytes. The next fragments are loaded under this step's products, across the end of a stage too.
    template <typename Instruction> DEVICE void advance(Sums& sums) {
        odd.load(stage, 1);
        even.template multiply<Instruction>(sums);
        await_stage();
        const u32 spent = stage;
        stage = stage == last ? first : stage + STAGE_BYTES;
        even.load(stage, 0);
        copier.copy(k + STAGES * BK, spent);
        odd.template multiply<Instruction>(sums);
        k += BK;
    }
};

struct Int8 {
    template <typename... Scales>
    static DEVICE void multiply(int (&sums)[4], const u32 (&a)[4], u32 b0, u32 b1, const Scales&...) {
        mma_int8(sums, a, b0, b1);
    }
};
