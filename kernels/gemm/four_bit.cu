// The 4-bit GEMMs, with their low-rank branch. `twin.int4_gemm` and `twin.nvfp4_gemm` say what they compute.
// `four_bit.py` defines NVFP4, STAGES, OUT (the output's type) and EPILOGUE.
//
// A row starts with the branch's RANK bytes of INT8, so that its products run first, in the same loop.

constexpr int BM = 128, BN = 256, RANK = 128;
typedef float Sum;
#include "nvfp4_instruction.cuh"
#include "warp_output.cuh"

// Integer products are added to the bits of a float near 1.5 * 2^23, whose last bit is worth 1. So a sum is an integer
// and a float at once, and one FMA rescales it in place. The quantizers keep it within 2^22 of that.
constexpr float OFFSET = 12582912.0f;

struct Int4 {
    static DEVICE void multiply(int (&sums)[4], const u32 (&a)[4], u32 b0, u32 b1) { mma_int4(sums, a, b0, b1); }
};

template <typename Integers> struct OnOffset {
    template <typename... Scales>
    static DEVICE void multiply(float (&sums)[4], const u32 (&a)[4], u32 b0, u32 b1, const Scales&...) {
        int bits[4];
        UNROLLED for (int i = 0; i < 4; i++) bits[i] = __float_as_int(sums[i]);
        Integers::multiply(bits, a, b0, b1);
        UNROLLED for (int i = 0; i < 4; i++) sums[i] = __int_as_float(bits[i]);
    }
};

// Each sum becomes (sum - OFFSET) * its row's factor + `offset`. `factor_of` counts rows from this thread's first.
template <typename FactorOf> DEVICE void rescale(Sums& sums, float offset, FactorOf factor_of) {
    UNROLLED for (int i = 0; i < 2 * SIXTEENS; i++) {
        const float factor = factor_of(8 * i), shift = fmaf(-OFFSET, factor, offset);  // off by under one old unit
        UNROLLED for (int c = 0; c < 16; c++) {
            float& sum = sums[i / 2][c / 2][i % 2 * 2 + c % 2];
            sum = fmaf(sum, factor, shift);
        }
    }
}

template <typename Value> DEVICE const Value& shared_at(u32 address) {
    return *(const Value*)(shared_memory + (address - shared_address(shared_memory)));
}

// INT4: the first stage of each 256 codes has the factors that bring the sums so far to those codes' scale.
struct Factors {
    static constexpr int BYTES = 4 * BM, GROUP_BYTES = 2 * BK;
    const float* from;
    u32 m, stride;
    typedef NoScales::Words Words;

    DEVICE void copy(bool wanted, int k, u32 to) const {
        const bool is_mine = wanted & k >= RANK & u32(k) % GROUP_BYTES == 0 & threadIdx.x < BYTES / 16;
        const float* group = from + i64(u32(k) / GROUP_BYTES - 1) * stride;
        copy_16_async_if(is_mine, to + 16 * threadIdx.x, group + (m + 4 * threadIdx.x));
    }
};

// NVFP4: a stage has the e4m3 scales of a's 128 rows and of b's two 128, swizzled as in the files. For each step, those
// are 32 lines of 4 words: row r's word is word r / 32 of line r % 32, and has a byte for each 16 codes.
struct BlockScales {
    static constexpr int STEP_BYTES = 512, PART_BYTES = 2 * STEP_BYTES, BYTES = 3 * PART_BYTES;
    const char* from;  // null if this thread copies none

    DEVICE BlockScales(const char* a, const char* b, int m, int n, int N, int K) {
        const int part = threadIdx.x / (PART_BYTES / 16), row = part ? n + 128 * (part - 1) : m;
        const char* start = (part ? b : a) + i64(row / 128) * ((K - RANK) / BK * PART_BYTES);
        from = part == 0 || (part < 3 && row < N) ? start + threadIdx.x * 16 % PART_BYTES : nullptr;
    }

    DEVICE void copy(bool wanted, int k, u32 to) const {
        const bool is_mine = wanted & k >= RANK & from != nullptr;
        copy_16_async_if(is_mine, to + 16 * threadIdx.x, from + (k - RANK) * (PART_BYTES / BK));
    }

    // The instruction reads a's rows from a quad's first two lanes, and b's from the lane that we name.
    struct Words {
        u32 a[SIXTEENS], b[2];

        DEVICE void load(u32 scales, int step) {
            const u32 of_a = scales + step * STEP_BYTES + (quad() + 8 * (lane() % 2)) * 16 + warp_row() / 32 * 4;
            const u32 of_b = scales + step * STEP_BYTES + (1 + warp_column() / 128) * PART_BYTES;
            UNROLLED for (int i = 0; i < 2; i++) {
                const Floats<2> words = shared_at<Floats<2>>(of_a + 16 * 16 * i);
                a[i] = __float_as_int(words[0]), a[i + 2] = __float_as_int(words[1]);
                b[i] = shared_at<u32>(of_b + shuffled(8 * lane_in_quad() + quad()) * 16 + (warp() % 2 + 2 * i) * 4);
            }
        }
    };
};

struct Nvfp4 {
    static DEVICE void multiply(
        float (&sums)[4], const u32 (&a)[4], u32 b0, u32 b1, const BlockScales::Words& scales, int i, int j) {
        if (j % 4 == 0) mma_nvfp4<0>(sums, a, b0, b1, scales.a[i], scales.b[j / 4]);
        if (j % 4 == 1) mma_nvfp4<1>(sums, a, b0, b1, scales.a[i], scales.b[j / 4]);
        if (j % 4 == 2) mma_nvfp4<2>(sums, a, b0, b1, scales.a[i], scales.b[j / 4]);
        if (j % 4 == 3) mma_nvfp4<3>(sums, a, b0, b1, scales.a[i], scales.b[j / 4]);
    }
};

template <typename Scales> DEVICE void add_branch(Sums& sums, Loop<Scales>& loop) {
    UNROLLED for (int i = 0; i < SIXTEENS * 32; i++) sums[i / 32][i / 4 % 8][i % 4] = OFFSET;
    NOT_UNROLLED while (loop.k < RANK) loop.template advance<OnOffset<Int8>>(sums);
}

// K counts a row's bytes, of which those before `first` are skipped. `last_factors` is the last row of `factors`.
extern "C" __global__ void __launch_bounds__(THREADS, 1) four_bit_gemm_kernel(
    const char* a, const float* factors, const float* last_factors, const char* a_blocks, const char* b,
    const float* b_scale, const char* b_blocks, const Eight* vector, Eight* out, i64 stride, int M, int N, int rows,
    int columns, int K, int first, u32 factors_stride) {
    const Output output{last_factors, b_scale, vector, out, stride, M, N, rows, columns};
#if NVFP4
    auto copier_at = [&](int m, int n) {
        return Copier<BlockScales>(a, b, m, n, M, N, K, {a_blocks, b_blocks, m, n, N, K});
    };
    make_tiles(output, first, copier_at, [&](Sums& sums, const Copier<BlockScales>& copier, int m) {
        Loop<BlockScales> loop(copier, first);
        add_branch(sums, loop);
        const float* mine = factors + m + warp_row() + quad();
        rescale(sums, 0, [&](int below) { return mine[below]; });
        NOT_UNROLLED while (loop.k < K) loop.advance<Nvfp4>(sums);
    });
#else
    auto copier_at = [&](int m, int n) {
        return Copier<Factors>(a, b, m, n, M, N, K, {factors, u32(m), factors_stride});
    };
    make_tiles(output, first, copier_at, [&](Sums& sums, const Copier<Factors>& copier, int) {
        Loop<Factors> loop(copier, first);
        add_branch(sums, loop);
        NOT_UNROLLED while (loop.k < K) {
            const float* mine = &shared_at<float>(loop.stage + CODE_BYTES + 4 * (warp_row() + quad()));
            rescale(sums, OFFSET, [&](int below) { return mine[below]; });
            // Unrolled, it spills on an RTX card, and takes 9% longer as a stand-in.
            NOT_UNROLLED for (int half = 0; half < 2; half++) loop.advance<OnOffset<Int4>>(sums);
        }
        rescale(sums, 0, [](int) { return 1.0f; });
    });
#endif
}
