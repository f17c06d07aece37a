// CUDA's threads and built-ins on the CPU. Each thread is a coroutine.
//
// A warp runs alone until its block's next barrier, which is as far out of step as a GPU could take it.
#pragma once
#undef _FORTIFY_SOURCE  // it forbids a jump to another stack
#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <utility>
#include <vector>

#define __CUDA_ARCH__ 860
#define __device__
#define __global__
#define __shared__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))

struct alignas(8) float2 { float x, y; };
struct alignas(16) uint4 { unsigned x, y, z, w; };
static struct { unsigned x; } threadIdx, blockIdx, gridDim;
__align__(1024) char shared_memory[SHARED_BYTES + 1];

[[noreturn]] static void fail(const char* fault) {
    fprintf(stderr, "block %u, thread %u: %s\n", blockIdx.x, threadIdx.x, fault);
    abort();
}

namespace threads {
enum State { NEW, READY, WAITING, AT_BARRIER, DONE };
static struct Thread {
    jmp_buf resume;
    State state;
    unsigned exchanges;
    char stack[1 << 15];
} all[THREADS];
static jmp_buf launcher;
static std::function<void()> body;
static bool is_reversed;  // the order of the warps

static void start();

[[noreturn]] static void run(unsigned index) {
    Thread& thread = all[threadIdx.x = index];
    if (thread.state != NEW) _longjmp(thread.resume, 1);
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack.ss_sp = thread.stack, context.uc_stack.ss_size = sizeof thread.stack;
    makecontext(&context, start, 0);
    thread.state = READY;
    setcontext(&context);
    abort();
}

[[noreturn]] static void run_next() {
    const unsigned warp = threadIdx.x / 32 * 32;
    for (unsigned i = 1; i <= 32; i++)
        if (const unsigned lane = warp + (threadIdx.x + i) % 32; all[lane].state <= READY) run(lane);
    for (const State woken : {WAITING, AT_BARRIER, DONE}) {
        for (unsigned i = 0; i < THREADS; i += 32)
            if (const unsigned first = is_reversed ? THREADS - 32 - i : i; all[first].state <= READY) run(first);
        for (Thread& thread : all)
            if (thread.state == woken && woken != DONE) thread.state = READY;
    }
    _longjmp(launcher, 1);
}

static void start() {
    body();
    all[threadIdx.x].state = DONE;
    run_next();
}

__attribute__((noinline)) static void yield(State state) {
    all[threadIdx.x].state = state;
    if (!_setjmp(all[threadIdx.x].resume)) run_next();
}

static void let_other_warps_run() { yield(WAITING); }

// Gives every lane what all 32 of its warp passed.
template <typename Value> static const Value* exchange(const Value& value) {
    static Value slots[2][32];
    Value* slot = slots[all[threadIdx.x].exchanges++ % 2];
    slot[threadIdx.x % 32] = value;
    yield(READY);
    if (threadIdx.x % 32 == 0)
        for (int lane = 1; lane < 32; lane++)
            if (all[threadIdx.x + lane].exchanges != all[threadIdx.x].exchanges) fail("a warp's lanes went apart");
    return slot;
}

template <typename... Parameter, size_t... I>
static void call(void (*kernel)(Parameter...), void** arguments, std::index_sequence<I...>) {
    kernel(*(Parameter*)arguments[I]...);
}

template <typename... Parameter>
static void launch(void (*kernel)(Parameter...), unsigned first, unsigned blocks, void** arguments) {
    body = [=] { call(kernel, arguments, std::index_sequence_for<Parameter...>()); };
    for (gridDim.x = blocks, blockIdx.x = first; blockIdx.x < blocks; blockIdx.x++) {
        memset(shared_memory, 0xFF, sizeof shared_memory);
        for (Thread& thread : all) thread.state = NEW, thread.exchanges = 0;
        is_reversed = blockIdx.x % 2;
        if (!_setjmp(launcher)) run(is_reversed ? THREADS - 32 : 0);
    }
}
}  // namespace threads

template <typename To, typename From> static To bits_of(From from) {
    To to;
    memcpy(&to, &from, sizeof to);
    return to;
}

using std::max;
using std::min;
static void __syncthreads() { threads::yield(threads::AT_BARRIER); }
template <typename Value> static Value __shfl_xor_sync(unsigned, Value x, int bits) {
    return threads::exchange(x)[threadIdx.x % 32 ^ bits];
}
template <typename Value> static Value __shfl_sync(unsigned, Value x, int lane) { return threads::exchange(x)[lane]; }
static float __uint_as_float(unsigned bits) { return bits_of<float>(bits); }
static float __int_as_float(int bits) { return bits_of<float>(bits); }
static int __float_as_int(float x) { return bits_of<int>(x); }
static int __popc(unsigned bits) { return __builtin_popcount(bits); }
static float __fmaf_rd(float x, float y, float z) {
    const double exact = double(x) * y + z;
    return float(exact) > exact ? nextafterf(exact, -INFINITY) : exact;
}
static float rsqrtf(float x) { return 1 / sqrtf(x); }
#define __log2f log2f
