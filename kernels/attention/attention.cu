// INT8 q.k and INT8 p.v over a prefix and a target. `twin.attend` says what it computes.
// `kernel.py` defines HOPPER, BLOCKS (that share a multiprocessor), ROPE (whether queries have yet to get their
// norm and RoPE), and what the headers ask for.
//
// A warp takes 16 queries. It quantizes them into shared memory, so they never return to the GPU's memory.
// Scores are in base 2.

#include "format.cuh"

constexpr int QUERIES = THREADS / 2;
typedef int Scores[T / 8][4];  // a thread has 2 of each 8 keys, for the queries `quad()` and `quad() + 8`
typedef u32 Weights[T / 32][4];

#if HOPPER
#include "hopper_products.cuh"
#else
#include "warp_products.cuh"
#endif

constexpr float LOG2_255 = 7.99435344f;
constexpr float HEADROOM = 32;  // the sums are rescaled only when a tile's top score passes theirs by this much

// One query's online softmax. Its sums are weighted by 255 * 2^(score - top).
struct Softmax {
    Head sums = {};
    float mass = 0;  // this lane's share
    float top = -1e30f, query_scale;
    float tile_top, tile_mass, tile_factor;

    // Rounds a tile's weights against that tile's own top score, so that none vanishes behind an earlier sink.
    DEVICE void weigh(const Scores& scores, int half, float key_scale, Weights& weights) {
        int largest = scores[0][2 * half];
        UNROLLED for (int i = 1; i < T / 4; i++) largest = max(largest, scores[i / 2][2 * half + i % 2]);
        const float scale = query_scale * key_scale;
        const float top_code = over_quad(largest, Max());
        const float offset = __fmaf_rd(-top_code, scale, LOG2_255);  // rounded down, so that no weight passes 255
        tile_top = top_code * scale;
        tile_mass = 0;  // of the unrounded weights, which errs less on trained attention
        UNROLLED for (int word = 0; word < T / 16; word++) {
            float p[4];
            UNROLLED for (int i = 0; i < 4; i++)
                p[i] = fast_exp2(fmaf(float(scores[2 * word + i / 2][2 * half + i % 2]), scale, offset));
            tile_mass += (p[0] + p[1]) + (p[2] + p[3]);
            weights[word / 2][word % 2 * 2 + half] = to_uint8s(p[0], p[1], p[2], p[3]);
        }
    }

    DEVICE bool is_outgrown() const { return tile_top > top + HEADROOM; }

    DEVICE void rescale() {
        const float new_top = is_outgrown() ? tile_top : top, shrink = fast_exp2(top - new_top);
        UNROLLED for (int i = 0; i < D / 4; i++) sums[i / 8][i % 8] *= shrink;
        mass *= shrink, top = new_top;
    }

    DEVICE void add_mass() { tile_factor = fast_exp2(tile_top - top), mass = fmaf(tile_mass, tile_factor, mass); }

    // The product of the tile's weights with the `j`th 8 stored rows of values.
    DEVICE void add(int j, int first, int second) {
        sums[j / 4][j % 4 * 2] += first * tile_factor, sums[j / 4][j % 4 * 2 + 1] += second * tile_factor;
    }

    // Between segments, `sums` is the result so far and has a mass of 1. Within one, it counts in that one's codes.
    DEVICE void enter(const Segment& segment, int head) {
        UNROLLED for (int part = 0; part < D / 32; part++) {
            const Floats<8> scale = of_channels(segment.value_scale, head, part);
            const Floats<8> mean = of_channels(segment.value_mean, head, part);
            UNROLLED for (int i = 0; i < 8; i++) sums[part][i] = (sums[part][i] - mean[i]) * fast_reciprocal(scale[i]);
        }
    }

    DEVICE void leave(const Segment& segment, int head, int padding) {
        const float total = over_quad(mass, Add()) - (padding ? padding * fast_exp2(LOG2_255 - top) : 0);
        const float share = fast_reciprocal(total);
        UNROLLED for (int part = 0; part < D / 32; part++) {
            const Floats<8> scale = of_channels(segment.value_scale, head, part);
            const Floats<8> mean = of_channels(segment.value_mean, head, part);
            UNROLLED for (int i = 0; i < 8; i++) sums[part][i] = fmaf(sums[part][i] * share, scale[i], mean[i]);
        }
        top += __log2f(total), mass = 0.25f;
    }
};

DEVICE int query_of(int half) { return 16 * warp() + 8 * half + quad(); }

// Shared memory has the queries' codes, then these, then the products' buffers.
DEVICE float& prefix_bias(int half) { return ((float*)(shared_memory + QUERIES * D))[query_of(half)]; }

// Each segment's keys lack their own mean, so the prefix's scores lack q . (its mean - the target's).
DEVICE void find_prefix_bias(const Head (&q)[2], const Segment& prefix, const Segment& target, int head, float scale) {
    float bias[2] = {};
    UNROLLED for (int part = 0; part < D / 32; part++) {
        const Floats<8> from = of_channels(prefix.key_mean, head, part), to = of_channels(target.key_mean, head, part);
        UNROLLED for (int i = 0; i < 16; i++) bias[i / 8] += q[i / 8][part][i % 8] * (from[i % 8] - to[i % 8]);
    }
    UNROLLED for (int half = 0; half < 2; half++) {
        const float whole = over_quad(bias[half], Add());
        if (lane_in_quad() == 0) prefix_bias(half) = whole * scale;
    }
}

DEVICE void attend_to_tiles(Softmax (&rows)[2], Products& products, const float* key_scales, int tiles) {
    NOT_UNROLLED for (int left = tiles - 1; left >= 0; left--) {
        const float key_scale = *key_scales++;
        Scores scores;
        Weights weights;
        products.score(scores, left > 0);
        UNROLLED for (int half = 0; half < 2; half++) rows[half].weigh(scores, half, key_scale, weights);
        // One branch for both, so that their arithmetic interleaves.
        if (rows[0].is_outgrown() | rows[1].is_outgrown()) rows[0].rescale(), rows[1].rescale();
        rows[0].add_mass(), rows[1].add_mass();
        products.weigh_values(weights, left > 0, [&](int j, const int (&sums)[4]) {
            rows[0].add(j, sums[0], sums[1]), rows[1].add(j, sums[2], sums[3]);
        });
    }
}

struct Segments {
    Segment prefix_and_target[2];
};

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) attention_kernel(
    Heads q, NormRope norm_rope, const __grid_constant__ Segments segments, Heads out, float score_scale, int tokens,
    int first_block) {
    const int blocks_a_head = (tokens - 1) / QUERIES + 1, head = (first_block + blockIdx.x) / blocks_a_head;
    const int first = (first_block + blockIdx.x) % blocks_a_head * QUERIES;
    const Segment &prefix = segments.prefix_and_target[0], &target = segments.prefix_and_target[1];
    Products products(shared_address(shared_memory), shared_address(shared_memory) + QUERIES * (D + 4));
    Softmax rows[2];

    Head x[2];
    auto token = [&](int half) { return min(first + query_of(half), tokens - 1); };
    UNROLLED for (int half = 0; half < 2; half++) load_head(x[half], q.at(token(half), head));
    if (ROPE) norm_rope.apply(x[0], token(0)), norm_rope.apply(x[1], token(1));
    if (prefix.length) find_prefix_bias(x, prefix, target, head, score_scale);
    rotate_heads(x);
    UNROLLED for (int half = 0; half < 2; half++) {
        const float peak = over_quad(peak_of(x[half]), Max());
        rows[half].query_scale = peak * (score_scale / (127 * D));  // the rotation scales a product by D
        store_codes<QUERIES>(shared_memory, query_of(half), x[half], peak);
    }

    NOT_UNROLLED for (int index = !prefix.length; index < 2; index++) {
        const Segment& segment = segments.prefix_and_target[index];
        const int count = segment.count(head / q.heads), tiles = (count + T - 1) / T;
        if (!tiles) continue;
        const i64 first_tile = segment.first_tile(head);
        products.start(segment.keys + first_tile * TILE_BYTES, segment.values + first_tile * TILE_BYTES);
        if (index && prefix.length)
            UNROLLED for (int half = 0; half < 2; half++)
                rows[half].enter(segment, head), rows[half].top += prefix_bias(half);
        attend_to_tiles(rows, products, segment.key_scale + first_tile, tiles);
        UNROLLED for (int half = 0; half < 2; half++) rows[half].leave(segment, head, tiles * T - count);
    }

    UNROLLED for (int half = 0; half < 2; half++)
        if (first + query_of(half) < tokens) store_head(out.at(first + query_of(half), head), rows[half].sums);
}
