// Loads and stores of words that another GPU, or the host, uses at the same time. All have system
// scope. None is an atomic, which a link with working peer access may still lack.

#pragma once

#include "../common.cuh"

namespace ptx {

DEVICE uint64_t load_relaxed(uint64_t address) {
    uint64_t value;
    asm volatile("ld.relaxed.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(address) : "memory");
    return value;
}

DEVICE uint64_t load_acquire(uint64_t address) {
    uint64_t value;
    asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(address) : "memory");
    return value;
}

DEVICE void store_relaxed(uint64_t address, uint64_t value) {
    asm volatile("st.relaxed.sys.global.u64 [%0], %1;" ::"l"(address), "l"(value) : "memory");
}

DEVICE void store_release(uint64_t address, uint64_t value) {
    asm volatile("st.release.sys.global.u64 [%0], %1;" ::"l"(address), "l"(value) : "memory");
}

} // namespace ptx
