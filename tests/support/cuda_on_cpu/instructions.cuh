// What each instruction of the kernels' header of this name computes, by NVIDIA's PTX manual.
#pragma once
#include <deque>

#include "basics.cuh"

DEVICE float fast_exp2(float x) { return x < -126 ? 0 : exp2f(x); }
DEVICE float fast_reciprocal(float x) { return 1 / x; }
DEVICE float max_or_nan(float x, float y) { return x > y || x != x ? x : y; }

DEVICE u32 to_bf16_pair(float x, float y) {
    auto round = [](float value) {
        const u32 bits = bits_of<u32>(value);
        return value != value ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
    };
    return round(x) | round(y) << 16;
}

struct Halves { _Float16 x, y; };
DEVICE u32 to_f16_pair(float x, float y) { return bits_of<u32>(Halves{_Float16(x), _Float16(y)}); }
DEVICE float2 from_f16_pair(u32 bits) { return {float(bits_of<Halves>(bits).x), float(bits_of<Halves>(bits).y)}; }

DEVICE u32 to_bytes(float low, float a, float b, float c, float d) {
    auto byte = [=](float x) { return x != x ? 0u : int(rintf(std::clamp(x, low, low + 255))) & 255u; };
    return byte(a) | byte(b) << 8 | byte(c) << 16 | byte(d) << 24;
}
DEVICE u32 to_int8s(float a, float b, float c, float d) { return to_bytes(-128, a, b, c, d); }
DEVICE u32 to_uint8s(float a, float b, float c, float d) { return to_bytes(0, a, b, c, d); }

DEVICE u32 shared_address(const void* pointer) { return (const char*)pointer - shared_memory; }
DEVICE char* shared_bytes(u32 address, int bytes) {
    if (address % min(bytes, 16) || address + bytes > SHARED_BYTES) fail("a bad address in shared memory");
    return shared_memory + address;
}

// A copy spoils its target at once and arrives only when it is awaited, so a missing wait or barrier shows.
struct Copy {
    char* to;
    const void* from;
    int bytes;

    Copy(u32 address, const void* from, int bytes) : to(shared_bytes(address, bytes)), from(from), bytes(bytes) {
        if (size_t(from) % min(bytes, 16)) fail("a misaligned copy");
        memset(to, 0x55, bytes);
    }
    void arrive() const { memcpy(to, from, bytes); }
};

static struct {
    std::vector<Copy> open;
    std::deque<std::vector<Copy>> committed;
} copies[THREADS];

DEVICE void copy_16_async(u32 to, const void* from) { copies[threadIdx.x].open.emplace_back(to, from, 16); }
DEVICE void copy_16_async_if(bool wanted, u32 to, const void* from) {
    if (wanted) copy_16_async(to, from);
}
DEVICE void commit_copies() { copies[threadIdx.x].committed.push_back(std::exchange(copies[threadIdx.x].open, {})); }
template <int PENDING> DEVICE void await_copies() {
    for (auto& groups = copies[threadIdx.x].committed; groups.size() > PENDING; groups.pop_front())
        for (const Copy& copy : groups.front()) copy.arrive();
}

static void load_matrices(u32 (&words)[4], u32 row) {
    const uint4* rows = threads::exchange(bits_of<uint4>(*(uint4*)shared_bytes(row, 16)));
    for (int i = 0; i < 4; i++) words[i] = ((const u32*)&rows[8 * i + quad()])[lane_in_quad()];
}

// Each gives the `i`th element of a word.
struct Signed8 {
    static constexpr int COUNT = 4;
    static int at(u32 word, int i) { return (signed char)(word >> 8 * i); }
};
struct Unsigned8 {
    static constexpr int COUNT = 4;
    static int at(u32 word, int i) { return word >> 8 * i & 255; }
};
struct Signed4 {
    static constexpr int COUNT = 8;
    static int at(u32 word, int i) { return int(word << (28 - 4 * i)) >> 28; }
};
struct Brain16 {
    static constexpr int COUNT = 2;
    static float at(u32 word, int i) { return bits_of<float>(word >> 16 * i << 16); }
};
struct E4M3 {
    static constexpr int COUNT = 4;
    static float at(u32 word, int i) {
        const u32 byte = word >> 8 * i & 255;
        return (byte & 127) == 127 ? NAN : bits_of<float>((byte & 128) << 24 | (byte & 127) << 20) * 0x1p120f;
    }
};

// Lane 0 leaves the exchange first, and multiplies for its whole warp.
template <typename A, typename B, typename Sum>
__attribute__((noinline)) static void mma(Sum (&sums)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    struct Operands { u32 a[4], b[2]; };
    static Sum product[16][8];
    const Operands* lanes = threads::exchange(Operands{{a[0], a[1], a[2], a[3]}, {b0, b1}});
    if (lane() == 0) {
        Sum left[16][8 * A::COUNT], right[8 * A::COUNT][8];
        for (int from = 0; from < 32; from++)
            for (int half = 0; half < 2; half++)
                for (int i = 0; i < A::COUNT; i++) {
                    const int k = (4 * half + from % 4) * A::COUNT + i;
                    left[from / 4][k] = A::at(lanes[from].a[2 * half], i);
                    left[from / 4 + 8][k] = A::at(lanes[from].a[2 * half + 1], i);
                    right[k][from / 4] = B::at(lanes[from].b[half], i);
                }
        typedef Sum Row __attribute__((vector_size(32), aligned(4)));
        for (int row = 0; row < 16; row++) {
            Row total = {};
            for (int k = 0; k < 8 * A::COUNT; k++) total += left[row][k] * *(Row*)right[k];
            *(Row*)product[row] = total;
        }
    }
    for (int i = 0; i < 4; i++) sums[i] += product[quad() + i / 2 * 8][2 * lane_in_quad() + i % 2];
}

#define mma_int8 mma<Signed8, Signed8>
#define mma_uint8_int8 mma<Unsigned8, Signed8>
#define mma_int4 mma<Signed4, Signed4>
#define mma_bf16 mma<Brain16, Brain16>
#define mma_fp8 mma<E4M3, E4M3>
