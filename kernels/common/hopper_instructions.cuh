// Hopper's instructions, by name: barriers, the copy engine and warpgroup products. Shared memory goes by its address.
#pragma once
#include "basics.cuh"

// The warpgroup that only loads gives its registers to the two that multiply.
DEVICE void give_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 24;"); }
DEVICE void take_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 240;"); }

// Barriers

DEVICE void init_barrier(u32 barrier, int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1; fence.mbarrier_init.release.cluster;"
                 ::"r"(barrier), "r"(arrivals) : "memory");
}

DEVICE void arrive_in_block(u32 barrier, u32 block) {
    asm volatile("{ .reg .b32 theirs; mapa.shared::cluster.u32 theirs, %0, %1;"
                 "mbarrier.arrive.shared::cluster.b64 _, [theirs]; }" ::"r"(barrier), "r"(block) : "memory");
}

DEVICE void expect_bytes(u32 barrier, int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

DEVICE void await_phase(u32 barrier, u32 parity) {
    asm volatile("{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
                 "@!done bra again; }" ::"r"(barrier), "r"(parity) : "memory");
}

DEVICE void await_cluster() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

// The copy engine

struct __align__(64) TensorMap {
    u64 opaque[16];
};

#define LOAD "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"

DEVICE void load_box(u32 to, const TensorMap& map, int row, int column, u32 barrier) {
    asm volatile(LOAD " [%0], [%1, {%2, %3}], [%4];"
                 ::"r"(to), "l"(&map), "r"(column), "r"(row), "r"(barrier) : "memory");
}

DEVICE void load_box_for_both_blocks(u32 to, const TensorMap& map, int row, int column, u32 barrier) {
    asm volatile(LOAD ".multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;"
                 ::"r"(to), "l"(&map), "r"(column), "r"(row), "r"(barrier), "h"((unsigned short)0b11) : "memory");
}

DEVICE void load_bytes(u32 to, const void* from, int bytes, u32 barrier) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                 ::"r"(to), "l"(from), "r"(bytes), "r"(barrier) : "memory");
}

// Lets the engine and the tensor cores see what this warp has written to shared memory.
DEVICE void publish_shared() {
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    __syncwarp();
}

DEVICE void store_box(const TensorMap& map, int row, int column, u32 from) {
    asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];"
                 "cp.async.bulk.commit_group;" ::"l"(&map), "r"(column), "r"(row), "r"(from) : "memory");
}

DEVICE void add_box(const TensorMap& map, int row, int column, u32 from) {
    asm volatile("cp.reduce.async.bulk.tensor.2d.global.shared::cta.add.bulk_group [%0, {%1, %2}], [%3];"
                 "cp.async.bulk.commit_group;" ::"l"(&map), "r"(column), "r"(row), "r"(from) : "memory");
}

// Until the engine has read all but the last PENDING boxes of this warp.
template <int PENDING> DEVICE void await_boxes() {
    asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
    __syncwarp();
}

// Products

// How a product finds rows of 128 bytes, as the copy engine swizzled them: that mode, the distance between groups of
// 8 rows, an offset that the mode ignores, and the address, all in units of 16 bytes.
DEVICE u64 swizzled_operand(u32 address) {
    return 1ull << 62 | u64(8 * 128 / 16) << 32 | 1 << 16 | address % (1 << 18) / 16;
}

// The same for [bytes / 16, rows, 16], with no swizzle. Its offset is the distance between a row's chunks.
DEVICE u64 chunked_operand(u32 address, int rows) { return u64(8) << 32 | rows << 16 | address % (1 << 18) / 16; }

DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int EIGHTS> DEVICE void await_products(int (&sums)[EIGHTS][4]) {
    asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
    // Keeps the sums' uses after the wait. Given them all at once, NVRTC 13.0 does not unroll the products' loop.
    UNROLLED for (int i = 0; i < 4 * EIGHTS; i++) asm volatile("" : "+r"(sums[i / 4][i % 4])::"memory");
}

// The sums, as operands of `asm` and as its text.
#define SUMS_4(i) "+r"(sums[i][0]), "+r"(sums[i][1]), "+r"(sums[i][2]), "+r"(sums[i][3])
#define SUMS_16(i) SUMS_4(i), SUMS_4(i + 1), SUMS_4(i + 2), SUMS_4(i + 3)
#define SUMS_32(i) SUMS_16(i), SUMS_16(i + 4)
#define SUMS_64(i) SUMS_32(i), SUMS_32(i + 8)
#define TEN(n) "%" #n "0,%" #n "1,%" #n "2,%" #n "3,%" #n "4,%" #n "5,%" #n "6,%" #n "7,%" #n "8,%" #n "9,"
#define TEXT_32 "{" TEN() TEN(1) TEN(2) "%30,%31}"
#define TEXT_64 "{" TEN() TEN(1) TEN(2) TEN(3) TEN(4) TEN(5) "%60,%61,%62,%63}"
#define TEXT_128 "{" TEN() TEN(1) TEN(2) TEN(3) TEN(4) TEN(5) TEN(6) TEN(7) TEN(8) TEN(9) TEN(10) TEN(11) \
    "%120,%121,%122,%123,%124,%125,%126,%127}"
#define WGMMA(ADD, SHAPE, OPERANDS) \
    "{ .reg .pred add; setp.ne.b32 add, " ADD ", 0; wgmma.mma_async.sync.aligned." SHAPE " " OPERANDS ", add; }"

// A warpgroup's a [64, 32] times b [64, 128 or 256, 32] transposed. Each warp has 16 rows, laid out as for `mma_int8`.
DEVICE void multiply_int8(int (&sums)[32][4], u64 a, u64 b, int add) {
    asm volatile(WGMMA("%130", "m64n256k32.s32.s8.s8", TEXT_128 ", %128, %129")
                 : SUMS_64(0), SUMS_64(16) : "l"(a), "l"(b), "r"(add));
}

DEVICE void multiply_int8(int (&sums)[16][4], u64 a, u64 b, int add) {
    asm volatile(WGMMA("%66", "m64n128k32.s32.s8.s8", TEXT_64 ", %64, %65") : SUMS_64(0) : "l"(a), "l"(b), "r"(add));
}

DEVICE void multiply_uint8_int8(int (&sums)[16][4], const u32 (&a)[4], u64 b, int add) {
    asm volatile(WGMMA("%69", "m64n128k32.s32.u8.s8", TEXT_64 ", {%64, %65, %66, %67}, %68")
                 : SUMS_64(0) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(add));
}

DEVICE void multiply_uint8_int8(int (&sums)[8][4], const u32 (&a)[4], u64 b, int add) {
    asm volatile(WGMMA("%37", "m64n64k32.s32.u8.s8", TEXT_32 ", {%32, %33, %34, %35}, %36")
                 : SUMS_32(0) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(add));
}
