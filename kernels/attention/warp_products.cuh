// Attention's two products on a warp's instructions.
// A tile's values arrive during its scores, and the next keys during the product with those values.

struct Products {
    u32 buffers;  // in shared memory: a tile of keys, then one of values
    u32 of_queries, of_keys, of_values;  // the rows that this lane names to `load_matrices`
    const char *keys, *values;  // this thread's first bytes of the next tiles

    // For 32 bytes of 16 rows of a tile [bytes / 16, height, 16], as either operand.
    static DEVICE u32 as_a(u32 height) { return (threadIdx.x / 16 % 2 * height + threadIdx.x % 16) * 16; }
    static DEVICE u32 as_b(u32 height) {
        return (threadIdx.x / 8 % 2 * height + threadIdx.x / 16 % 2 * 8 + threadIdx.x % 8) * 16;
    }

    // Keeps the compiler from working an address out again for each load.
    static DEVICE u32 opaque(u32 address) { return __shfl_xor_sync(~0u, address, 0); }

    DEVICE Products(u32 queries, u32 buffers) : buffers(buffers) {
        of_queries = opaque(queries + 16 * warp() * 16 + as_a(QUERIES));
        of_keys = opaque(buffers + as_b(T)), of_values = opaque(buffers + TILE_BYTES + as_b(D));
    }

    static DEVICE void copy_tile(u32 to, const char*& from, bool wanted = true) {
        UNROLLED for (int at = 0; at < TILE_BYTES; at += 16 * THREADS)
            copy_16_async_if(wanted, to + 16 * threadIdx.x + at, from + at);
        commit_copies();
        from += TILE_BYTES;
    }

    static DEVICE void await_tile() {
        await_copies<0>();
        __syncthreads();  // also: every warp has left the other buffer
    }

    DEVICE void start(const char* first_keys, const char* first_values) {
        keys = first_keys + 16 * threadIdx.x, values = first_values + 16 * threadIdx.x;
        copy_tile(buffers, keys);
    }

    DEVICE void score(Scores& scores, bool) {
        await_tile();
        copy_tile(buffers + TILE_BYTES, values);
        UNROLLED for (int i = 0; i < T / 2; i++) scores[i / 4][i % 4] = 0;
        UNROLLED for (int step = 0; step < D / 32; step++) {
            u32 a[4], b[4];
            load_matrices(a, of_queries + 2 * step * QUERIES * 16);
            UNROLLED for (int j = 0; j < T / 8; j += 2) {
                load_matrices(b, of_keys + (2 * step * T + 8 * j) * 16);
                mma_int8(scores[j], a, b[0], b[1]), mma_int8(scores[j + 1], a, b[2], b[3]);
            }
        }
    }

    // Calls `take(j, sums)` for each 8 stored rows of values.
    template <typename Take> DEVICE void weigh_values(const Weights& weights, bool has_next, Take take) {
        await_tile();
        copy_tile(buffers, keys, has_next);
        UNROLLED for (int j = 0; j < D / 8; j += 2) {
            int sums[2][4] = {};
            UNROLLED for (int step = 0; step < T / 32; step++) {
                u32 b[4];
                load_matrices(b, of_values + (2 * step * D + 8 * j) * 16);
                mma_uint8_int8(sums[0], weights[step], b[0], b[1]), mma_uint8_int8(sums[1], weights[step], b[2], b[3]);
            }
            take(j, sums[0]), take(j + 1, sums[1]);
        }
    }
};
