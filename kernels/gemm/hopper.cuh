// Hopper's instructions, by name: barriers, the copy engine and warpgroup products. Shared memory goes by its address.

typedef unsigned int u32;
typedef unsigned long long u64;
#define DEVICE __device__ __forceinline__
#define UNROLLED _Pragma("unroll")

DEVICE float silu(float x) {
    float y = -1.44269504f * x;
    asm("ex2.approx.ftz.f32 %0, %0; add.f32 %0, %0, 1.0; rcp.approx.ftz.f32 %0, %0;" : "+f"(y));
    return x * y;
}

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

// Lets the engine see what this warp has written to shared memory.
DEVICE void publish_box() {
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
DEVICE u64 operand(u32 address) { return 1ull << 62 | u64(8 * 128 / 16) << 32 | 1 << 16 | address % (1 << 18) / 16; }

// 128 sums, as operands of `asm` and as its text.
#define SUMS_4(i) "+r"(sums[i]), "+r"(sums[i + 1]), "+r"(sums[i + 2]), "+r"(sums[i + 3])
#define SUMS_16(i) SUMS_4(i), SUMS_4(i + 4), SUMS_4(i + 8), SUMS_4(i + 12)
#define SUMS SUMS_16(0), SUMS_16(16), SUMS_16(32), SUMS_16(48), SUMS_16(64), SUMS_16(80), SUMS_16(96), SUMS_16(112)
#define TEN(n) "%" #n "0,%" #n "1,%" #n "2,%" #n "3,%" #n "4,%" #n "5,%" #n "6,%" #n "7,%" #n "8,%" #n "9,"
#define SUMS_TEXT "{" TEN() TEN(1) TEN(2) TEN(3) TEN(4) TEN(5) TEN(6) TEN(7) TEN(8) TEN(9) TEN(10) TEN(11) \
    "%120,%121,%122,%123,%124,%125,%126,%127}"

// A warpgroup's [64, 128] by [256, 128] transposed. Of each 8 columns a thread holds 2, in two rows that are 8 apart.
DEVICE void multiply(int (&sums)[128], u32 a, u32 b, bool add) {
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
    UNROLLED for (int k = 0; k < 4; k++)  // 32 bytes of each row at a time
        asm volatile("{ .reg .pred add; setp.ne.b32 add, %130, 0;"
                     "wgmma.mma_async.sync.aligned.m64n256k32.s32.s8.s8 " SUMS_TEXT ", %128, %129, add; }"
                     : SUMS : "l"(operand(a) + 2 * k), "l"(operand(b) + 2 * k), "r"(add | k));
    asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" ::: "memory");
    // Keeps the sums' uses after the wait. Given them all at once, NVRTC 13.0 does not unroll the loop above.
    UNROLLED for (int i = 0; i < 128; i++) asm volatile("" : "+r"(sums[i])::"memory");
}
