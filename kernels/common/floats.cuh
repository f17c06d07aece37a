// The float types of inputs and outputs, under torch's names. Each struct is two adjacent values.
#pragma once
#include "instructions.cuh"

struct float32 {
    float2 bits;
    DEVICE float2 get() const { return bits; }
    DEVICE void set(float x, float y) { bits = {x, y}; }
};

struct bfloat16 {
    u32 bits;
    DEVICE float2 get() const { return {__uint_as_float(bits << 16), __uint_as_float(bits & 0xFFFF0000)}; }
    DEVICE void set(float x, float y) { bits = to_bf16_pair(x, y); }
};

struct float16 {
    u32 bits;
    DEVICE float2 get() const { return from_f16_pair(bits); }
    DEVICE void set(float x, float y) { bits = to_f16_pair(x, y); }
};

// N adjacent values, aligned so that they move in the widest loads and stores.
template <typename Pair, int N> struct alignas(N / 2 * sizeof(Pair) < 16 ? N / 2 * sizeof(Pair) : 16) Values {
    Pair pairs[N / 2];

    DEVICE float operator[](int i) const { return i % 2 ? pairs[i / 2].get().y : pairs[i / 2].get().x; }

    static DEVICE Values of(const float (&values)[N]) {
        Values packed;
        UNROLLED for (int i = 0; i < N / 2; i++) packed.pairs[i].set(values[2 * i], values[2 * i + 1]);
        return packed;
    }
};

template <int N> using Floats = Values<float32, N>;
