// Attention's two products on Hopper's warpgroup instructions. The copy engine loads one tile ahead.

#include "hopper_instructions.cuh"

static_assert(THREADS == 128, "a block is one warpgroup");

struct Products {
    u32 queries, buffers;  // in shared memory: two stages of keys and values, then a barrier for each
    const char *keys, *values;  // the next tiles
    u32 taken = 0;  // tiles, over both segments

    DEVICE u32 stage(u32 index) const { return buffers + index % 2 * 2 * TILE_BYTES; }
    DEVICE u32 barrier(u32 index) const { return buffers + 4 * TILE_BYTES + index % 2 * 8; }

    DEVICE Products(u32 queries, u32 buffers) : queries(queries), buffers(buffers) {
        if (threadIdx.x < 2) init_barrier(barrier(threadIdx.x), 1);
    }

    DEVICE void copy_tile(u32 index, bool wanted = true) {
        if (threadIdx.x == 0 && wanted) {
            expect_bytes(barrier(index), 2 * TILE_BYTES);
            load_bytes(stage(index), keys, TILE_BYTES, barrier(index));
            load_bytes(stage(index) + TILE_BYTES, values, TILE_BYTES, barrier(index));
        }
        keys += TILE_BYTES, values += TILE_BYTES;
    }

    DEVICE void start(const char* first_keys, const char* first_values) {
        keys = first_keys, values = first_values;
        publish_shared();  // the queries
        __syncthreads();
        copy_tile(taken);
    }

    DEVICE void score(Scores& scores, bool has_next) {
        const u64 a = chunked_operand(queries, QUERIES), b = chunked_operand(stage(taken), T);
        await_phase(barrier(taken), taken / 2 % 2);
        begin_products();
        UNROLLED for (int step = 0; step < D / 32; step++)
            multiply_int8(scores, a + 2 * QUERIES * step, b + 2 * T * step, step > 0);
        commit_products();
        __syncthreads();  // every warp has left the other stage
        copy_tile(taken + 1, has_next);
        await_products(scores);
    }

    // Calls `take(j, sums)` for each 8 stored rows of values.
    template <typename Take> DEVICE void weigh_values(const Weights& weights, bool, Take take) {
        const u64 b = chunked_operand(stage(taken++) + TILE_BYTES, D);
        int sums[D / 8][4];
        begin_products();
        UNROLLED for (int step = 0; step < T / 32; step++)
            multiply_uint8_int8(sums, weights[step], b + 2 * D * step, step > 0);
        commit_products();
        await_products(sums);
        UNROLLED for (int j = 0; j < D / 8; j++) take(j, sums[j]);
    }
};
