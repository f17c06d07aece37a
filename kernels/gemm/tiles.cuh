// What the CUDA GEMMs share. None includes a header of CUDA's, since users have no toolkit.

constexpr int BAND = 16;  // row tiles that walk the weight together, so that it stays in L2
enum Epilogue { STORE, SWIGLU, ADD_GATED, BIASED };

// Two adjacent values of each type that the output may have.
struct float32 {
    float2 bits;
    __device__ float2 get() const { return bits; }
    __device__ void set(float x, float y) { bits = {x, y}; }
};
struct bfloat16 {
    unsigned bits;
    __device__ float2 get() const { return {__uint_as_float(bits << 16), __uint_as_float(bits & 0xFFFF0000)}; }
    __device__ void set(float x, float y) { asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(bits) : "f"(x), "f"(y)); }
};
struct float16 {
    unsigned bits;
    __device__ float2 get() const {
        float2 pair;
        asm("{.reg .b16 x, y; mov.b32 {x, y}, %2; cvt.f32.f16 %0, x; cvt.f32.f16 %1, y;}"
            : "=f"(pair.x), "=f"(pair.y) : "r"(bits));
        return pair;
    }
    __device__ void set(float x, float y) { asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(bits) : "f"(x), "f"(y)); }
};
