// What the CUDA GEMMs share.
#pragma once
#include "floats.cuh"

constexpr int BAND = 16;  // row tiles that walk the weight together, so that it stays in L2
enum Epilogue { STORE, SWIGLU, ADD_GATED, BIASED };

struct Tile {
    int row, column;
};

// The `index`th of rows x columns tiles.
DEVICE Tile tile_at(int index, int rows, int columns, int band = BAND) {
    const int first = index / (band * columns) * band, within = index % (band * columns);
    const int height = min(rows - first, band);
    return {first + within % height, within / height};
}

DEVICE float silu(float x) { return x * fast_reciprocal(1 + fast_exp2(-1.44269504f * x)); }
