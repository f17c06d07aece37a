// One instruction, on each lane's 8 words: a's four, b's two, and the two of scales.
#include "nvfp4_instruction.cuh"

extern "C" __global__ void one_product_kernel(const u32* lanes, float (*sums)[4]) {
    const u32* mine = lanes + 8 * lane();
    mma_nvfp4<0>(sums[lane()], {mine[0], mine[1], mine[2], mine[3]}, mine[4], mine[5], mine[6], mine[7]);
}
