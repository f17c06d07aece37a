// The INT8 GEMM for Hopper. `twin.row_scaled_gemm` says what it computes.
// `hopper.py` defines OUT (the output's type) and EPILOGUE.
//
// A block stays on its multiprocessor and makes one tile of 128 x 256 outputs after another. Two warpgroups multiply,
// while one thread of a third has the copy engine load ahead, into the next tile too. The two blocks of a cluster
// take tiles of the same columns, and each loads half of that weight for both.

#include "hopper_instructions.cuh"
#include "tiles.cuh"

constexpr int BM = 128, BN = 256, BK = 128, STAGES = 4, CLUSTER = 2;
constexpr int WORKER_WARPS = THREADS / 32 - 4;
constexpr int STAGE_BYTES = (BM + BN) * BK;
constexpr int BOX_BYTES = 16 * 128, BOX_PAIRS = 128 / sizeof(OUT);  // a warp stores its 16 rows in such boxes

typedef int Sums[BN / 8][4];  // of each 8 columns a thread holds 2, in two rows that are 8 apart

// Shared memory: the stages, two boxes for each warp, and two barriers for each stage. Each side counts iterations.
struct Shared {
    u32 start;

    DEVICE u32 a(u32 iter) const { return start + iter % STAGES * STAGE_BYTES; }
    DEVICE u32 b(u32 iter) const { return a(iter) + BM * BK; }
    DEVICE u32 box(int index) const { return start + STAGES * STAGE_BYTES + index * BOX_BYTES; }
    DEVICE u32 full(u32 iter) const { return box(2 * WORKER_WARPS) + iter % STAGES * 16; }
    DEVICE u32 empty(u32 iter) const { return full(iter) + 8; }
    DEVICE void await_full(u32 iter) const { await_phase(full(iter), iter / STAGES & 1); }
    DEVICE void await_empty(u32 iter) const { await_phase(empty(iter), ~(iter / STAGES) & 1); }
};

// Calls `visit(m, n)` with the corner of each tile of this block. One may lie wholly below the last row.
template <typename Visit> DEVICE void for_each_tile(int M, int N, Visit visit) {
    const int rows = (M - 1) / (CLUSTER * BM) + 1, columns = (N - 1) / BN + 1;
    for (int index = blockIdx.x / CLUSTER; index < rows * columns; index += gridDim.x / CLUSTER) {
        const Tile tile = tile_at(index, rows, columns, BAND / CLUSTER);
        visit((tile.row * CLUSTER + int(blockIdx.x % CLUSTER)) * BM, tile.column * BN);
    }
}

// A value for each of a tile's columns, spread over a warp.
struct Columns {
    float2 held[BN / 64];

    // Those of this thread's two sums in the `i`th eight columns.
    DEVICE float2 at(int i) const {
        const int lane = i % 8 * 4 + threadIdx.x % 4;
        return {__shfl_sync(~0u, held[i / 8].x, lane), __shfl_sync(~0u, held[i / 8].y, lane)};
    }
};

// What the epilogue needs of a warp's 16 rows. It is loaded before the products, which hide the wait.
struct Factors {
    float row_scale[2];
    Columns scale, vector;

    DEVICE Factors(const float* a_scale, const float* b_scale, const OUT* pairs, int m, int n, int M, int N) {
        const int lane = threadIdx.x % 32;
        UNROLLED for (int row = 0; row < 2; row++) row_scale[row] = a_scale[min(m + lane / 4 + 8 * row, M - 1)];
        UNROLLED for (int i = 0; i < BN / 64; i++) {
            const int even = min(n + 64 * i + 2 * lane, N - 2);
            scale.held[i] = {b_scale[even], b_scale[even + 1]};
            if (EPILOGUE == ADD_GATED || EPILOGUE == BIASED) vector.held[i] = pairs[even / 2].get();
        }
    }

    DEVICE float2 scaled(const Sums& sums, int i, int row, float2 by) const {
        return {sums[i][2 * row] * row_scale[row] * by.x, sums[i][2 * row + 1] * row_scale[row] * by.y};
    }
};

// This thread's two pairs in the output's `i`th eight columns.
DEVICE void finish(OUT (&pairs)[2], const Sums& sums, const Factors& factors, int i) {
    if (EPILOGUE == SWIGLU) i += i / 8 * 8;  // 64 gate columns, then 64 up columns
    const float2 scale = factors.scale.at(i);
    const float2 bias = EPILOGUE == BIASED ? factors.vector.at(i) : float2{};
    const float2 up_scale = EPILOGUE == SWIGLU ? factors.scale.at(i + 8) : float2{};
    UNROLLED for (int row = 0; row < 2; row++) {
        float2 y = factors.scaled(sums, i, row, scale);
        if (EPILOGUE == BIASED) y = {y.x + bias.x, y.y + bias.y};
        if (EPILOGUE == SWIGLU) {
            const float2 up = factors.scaled(sums, i + 8, row, up_scale);
            y = {silu(y.x) * up.x, silu(y.y) * up.y};
        }
        pairs[row].set(y.x, y.y);
    }
}

// A warp's 16 rows from (m, n) on. It fills one of its boxes while the engine empties the other.
DEVICE void store(const TensorMap& out, int m, int n, const Sums& sums, Factors& factors, u32 boxes) {
    constexpr int EIGHTS = BOX_PAIRS / 4, INPUTS = EPILOGUE == SWIGLU ? 2 : 1;
    const int lane = threadIdx.x % 32;
    if (EPILOGUE == ADD_GATED)
        UNROLLED for (int i = 0; i < BN / 64; i++) {
            factors.scale.held[i].x *= factors.vector.held[i].x;
            factors.scale.held[i].y *= factors.vector.held[i].y;
        }
    UNROLLED for (int index = 0; index < BN / INPUTS / 8 / EIGHTS; index++) {
        const u32 box = boxes + index % 2 * BOX_BYTES;
        await_boxes<1>();
        UNROLLED for (int i = 0; i < EIGHTS; i++) {
            OUT pairs[2];
            finish(pairs, sums, factors, index * EIGHTS + i);
            const u32 swizzled = box + lane / 4 * 128 + ((4 * i + lane % 4) * u32(sizeof(OUT)) ^ lane / 4 * 16);
            UNROLLED for (int row = 0; row < 2; row++)
                *(OUT*)__cvta_shared_to_generic(swizzled + 8 * row * 128) = pairs[row];
        }
        publish_shared();
        // Added by the engine, not for a race, as each element has one writer, but so that we wait for no load.
        const int column = n / INPUTS + index * 2 * BOX_PAIRS;
        if (lane == 0) EPILOGUE == ADD_GATED ? add_box(out, m, column, box) : store_box(out, m, column, box);
    }
}

extern "C" __global__ void __cluster_dims__(CLUSTER) __launch_bounds__(THREADS, 1) hopper_gemm_kernel(
    const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap b, const __grid_constant__ TensorMap out,
    const float* __restrict__ a_scale, const float* __restrict__ b_scale, const OUT* __restrict__ vector,
    int M, int N, int K) {
    const Shared shared{shared_address(shared_memory)};
    const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);  // so that the compiler knows it is uniform
    if (threadIdx.x < STAGES) {
        init_barrier(shared.full(threadIdx.x), 1);
        init_barrier(shared.empty(threadIdx.x), CLUSTER * WORKER_WARPS);
    }
    await_cluster();

    u32 iter = 0;
    if (warp >= WORKER_WARPS) {
        give_registers();
        if (threadIdx.x != 32 * WORKER_WARPS) return;
        const int half = blockIdx.x % CLUSTER * BN / 2;
        for_each_tile(M, N, [&](int m, int n) {
            NOT_UNROLLED for (int k = 0; k < K; k += BK, iter++) {
                shared.await_empty(iter);
                expect_bytes(shared.full(iter), STAGE_BYTES);
                load_box(shared.a(iter), a, m, k, shared.full(iter));
                load_box_for_both_blocks(shared.b(iter) + half * BK, b, n + half, k, shared.full(iter));
            }
        });
        // The other block's last arrivals need this one's barriers to be there.
        for (int stage = 0; stage < STAGES; stage++) shared.await_empty(iter++);
    } else {
        take_registers();
        Sums sums = {};  // never read, but without the zeros NVRTC 12.8 waits after every product
        for_each_tile(M, N, [&](int m, int n) {
            Factors factors(a_scale, b_scale, vector, m + 16 * warp, n, M, N);
            NOT_UNROLLED for (int k = 0; k < K; k += BK, iter++) {
                shared.await_full(iter);
                const u64 of_a = swizzled_operand(shared.a(iter) + warp / 4 * 64 * BK);
                begin_products();
                UNROLLED for (int step = 0; step < BK / 32; step++)
                    multiply_int8(sums, of_a + 2 * step, swizzled_operand(shared.b(iter)) + 2 * step, k > 0 | step);
                commit_products();
                await_products(sums);
                if (threadIdx.x % 32 < CLUSTER) arrive_in_block(shared.empty(iter), threadIdx.x % 32);
            }
            store(out, m + 16 * warp, n, sums, factors, shared.box(2 * warp));
        });
        await_boxes<0>();
    }
}
