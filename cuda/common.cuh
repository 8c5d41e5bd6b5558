// What every kernel uses: how one is declared, division, and sums across a warp.

#pragma once

#include "params.h"

#define DEVICE __device__ __forceinline__

// Declares a kernel with parameters `p`. The compiler leaves registers for `blocks` of them to
// share a multiprocessor.
#define KERNEL(name, Params, threads, blocks)                                                      \
    extern "C" __global__ void __launch_bounds__(threads, blocks)                                  \
        name(const __grid_constant__ Params p)

// Whether this architecture has cp.async, bf16 and tf32.
#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 800
#define HAS_AMPERE 1
#else
#define HAS_AMPERE 0
#endif

constexpr uint32_t WARP = 32;
constexpr uint32_t ALL_LANES = 0xffffffff;
constexpr uint32_t BLOCK_WARPS = BLOCK_THREADS / WARP;

// The intrinsic `__cvta_global_to_generic` would say the same, but sends nvcc 13.0 into an endless
// loop.
template <class T> DEVICE T *global(uint64_t address) {
    T *pointer = reinterpret_cast<T *>(address);
    __builtin_assume(__isGlobal(pointer));
    return pointer;
}

struct Division {
    uint32_t quotient, remainder;
};

DEVICE Division divide(uint32_t number, const Divisor &by) {
    const uint32_t quotient = (__umulhi(number, by.multiplier) + number) >> by.shift;
    return {quotient, number - quotient * by.value};
}

// Takes the fastest-moving digit, of base `base`, off a block's index.
DEVICE uint32_t take_digit(uint32_t &index, uint32_t base) {
    const uint32_t digit = index % base;
    index /= base;
    return digit;
}

struct Range {
    uint32_t begin, end;
};

// Part `part` of `parts` of `0..len`, cut at multiples of `grain`. The last parts may be empty.
DEVICE Range share(uint32_t len, uint32_t grain, uint32_t parts, uint32_t part) {
    const uint32_t grains = (len + grain - 1) / grain;
    const uint32_t each = (grains + parts - 1) / parts * grain;
    const uint32_t begin = min(part * each, len);
    return {begin, begin + min(each, len - begin)};
}

// Gives every lane the same sum, in a fixed order.
template <class T> DEVICE T warp_sum(T value) {
#pragma unroll
    for (uint32_t distance = WARP / 2; distance > 0; distance /= 2)
        value += __shfl_xor_sync(ALL_LANES, value, distance);
    return value;
}
