// Accesses of four elements at once. Written in C++ beside a path that stores them one by one, the
// compiler may merge the two paths' last stores, and so break the wide one up.

#pragma once

#include "../common.cuh"

namespace ptx {

DEVICE void store_global(float *to, const float (&values)[4]) {
    asm volatile("st.global.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(__cvta_generic_to_global(to)),
                 "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3]));
}

DEVICE void store_global(uint16_t *to, const uint16_t (&values)[4]) {
    asm volatile("st.global.v4.b16 [%0], {%1, %2, %3, %4};" ::"l"(__cvta_generic_to_global(to)),
                 "h"(values[0]), "h"(values[1]), "h"(values[2]), "h"(values[3]));
}

DEVICE void store_global(uint64_t address, uint4 bits) {
    asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(address), "r"(bits.x),
                 "r"(bits.y), "r"(bits.z), "r"(bits.w)
                 : "memory");
}

DEVICE uint4 load_global(uint64_t address) {
    uint4 bits;
    asm volatile("ld.global.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(bits.x), "=r"(bits.y), "=r"(bits.z), "=r"(bits.w)
                 : "l"(address)
                 : "memory");
    return bits;
}

// Goes past the multiprocessor's cache, which has no use for bytes that are read once.
DEVICE uint4 load_volatile(uint64_t address) {
    uint4 bits;
    asm volatile("ld.volatile.global.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(bits.x), "=r"(bits.y), "=r"(bits.z), "=r"(bits.w)
                 : "l"(address)
                 : "memory");
    return bits;
}

} // namespace ptx
