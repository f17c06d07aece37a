// Those of Hopper's instructions that attention uses, by NVIDIA's PTX manual. The GEMM's are not here.
#pragma once
#include <map>

#include "instructions.cuh"

struct Barrier {
    u32 phase;
    int expected;
    std::vector<Copy> copies;
};
static std::map<u32, Barrier> barriers;

DEVICE void init_barrier(u32 barrier, int) { barriers[shared_address(shared_bytes(barrier, 8))] = {}; }
DEVICE void expect_bytes(u32 barrier, int bytes) { barriers.at(barrier).expected += bytes; }
DEVICE void load_bytes(u32 to, const void* from, int bytes, u32 barrier) {
    barriers.at(barrier).copies.emplace_back(to, from, bytes);
}

// Another warp may have yet to start the copies.
DEVICE void await_phase(u32 address, u32 parity) {
    Barrier& barrier = barriers.at(address);
    for (int tries = 0; barrier.phase == parity && barrier.copies.empty(); tries++) {
        if (tries > 8) fail("it waits for copies that nobody starts");
        threads::let_other_warps_run();
    }
    if (barrier.phase != parity) return;
    for (const Copy& copy : std::exchange(barrier.copies, {})) copy.arrive(), barrier.expected -= copy.bytes;
    if (barrier.expected) fail("a barrier expects other bytes than arrive");
    barrier.phase ^= 1;
}

DEVICE void publish_shared() {}
DEVICE void begin_products() {}
DEVICE void commit_products() {}
template <typename Sums> DEVICE void await_products(Sums&) {}

DEVICE u64 chunked_operand(u32 address, int rows) { return u64(rows) << 32 | address / 16; }
DEVICE u32 word_of(u64 operand, int row, int chunk) {
    return ((const u32*)shared_bytes((u32(operand) + chunk * (operand >> 32) + row) * 16, 16))[lane_in_quad()];
}

template <typename A, int EIGHTS> DEVICE void wgmma(int (&sums)[EIGHTS][4], const u32 (&a)[4], u64 b, int add) {
    if (!add) memset(sums, 0, sizeof sums);
    for (int j = 0; j < EIGHTS; j++)
        mma<A, Signed8>(sums[j], a, word_of(b, 8 * j + quad(), 0), word_of(b, 8 * j + quad(), 1));
}

#define multiply_uint8_int8 wgmma<Unsigned8>
template <int EIGHTS> DEVICE void multiply_int8(int (&sums)[EIGHTS][4], u64 a, u64 b, int add) {
    u32 words[4];
    for (int i = 0; i < 4; i++) words[i] = word_of(a, warp() % 4 * 16 + i % 2 * 8 + quad(), i / 2);
    wgmma<Signed8>(sums, words, b, add);
}
