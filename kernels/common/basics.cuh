// Names that every kernel uses. No kernel includes a header of CUDA's, since users have no toolkit.
#pragma once

typedef unsigned int u32;
typedef unsigned long long u64;
typedef long long i64;
#define DEVICE __device__ __forceinline__
#define UNROLLED _Pragma("unroll")
#define NOT_UNROLLED _Pragma("unroll 1")

extern __shared__ __align__(1024) char shared_memory[];

DEVICE int lane() { return threadIdx.x % 32; }
DEVICE int warp() { return threadIdx.x / 32; }
// In a tensor core's operands and results, a quad of four lanes holds a row.
DEVICE int quad() { return lane() / 4; }
DEVICE int lane_in_quad() { return threadIdx.x % 4; }
