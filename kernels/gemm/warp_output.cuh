// The epilogue of the warp-level GEMMs, and their walk over the tiles. Its includer defines OUT and EPILOGUE too.
#pragma once
#include "warp_loop.cuh"

typedef Values<OUT, 8> Eight;

struct Output {
    const float *row_scale, *column_scale;
    const Eight* vector;
    Eight* values;
    i64 stride;  // in eights
    int M, N, rows, columns;  // the last two count tiles. As arguments, they take no register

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

// A block stays on its multiprocessor and makes one tile after another, starting the next one's copies before this
// one's epilogue. `copier_at(m, n)` gives a tile's Copier, and `multiply(sums, copier, m)` sums from byte `first` on.
template <typename CopierAt, typename Multiply>
DEVICE void make_tiles(const Output& output, int first, CopierAt copier_at, Multiply multiply) {
    const int rows = output.rows, columns = output.columns;
    Tile tile = tile_at(blockIdx.x, rows, columns);
    auto copier = copier_at(tile.row * BM, tile.column * BN);
    copier.fill_pipeline(first);
    NOT_UNROLLED for (int index = blockIdx.x; index < rows * columns; index += gridDim.x) {
        const int m = tile.row * BM, n = tile.column * BN;
        Sums sums = {};
        multiply(sums, copier, m);
        if (index + gridDim.x < rows * columns) {
            tile = tile_at(index + gridDim.x, rows, columns);
            copier = copier_at(tile.row * BM, tile.column * BN);
            __syncthreads();  // a slower warp's last, unused fragments would race with these copies
            copier.fill_pipeline(first);
        }
        UNROLLED for (int span = 0; span < (EPILOGUE == SWIGLU ? 1 : 2); span++) output.finish(sums, m, n, span);
    }
}
