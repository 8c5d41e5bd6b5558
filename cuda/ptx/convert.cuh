// Conversions between f32 and the narrower formats.
//
// Before sm_80 there is no tf32. The launchers refuse it there, so that path traps.

#pragma once

#include "../common.cuh"

namespace ptx {

DEVICE uint16_t to_f16(float value) {
    uint16_t bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}

DEVICE float from_f16(uint16_t bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

DEVICE uint16_t to_bf16(float value) {
    uint16_t bits = 0;
#if HAS_AMPERE
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
#else
    // To nearest, and a tie to even. That could carry a NaN into infinity.
    const uint32_t wide = __float_as_uint(value);
    bits = isnan(value) ? 0x7fff : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
#endif
    return bits;
}

DEVICE float from_bf16(uint16_t bits) { return __uint_as_float(uint32_t{bits} << 16); }

// Rounds to nearest, with ties away from zero. A tensor core would only cut the low bits off.
DEVICE uint32_t to_tf32(float value) {
    uint32_t bits = 0;
#if HAS_AMPERE
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
#else
    __trap();
#endif
    return bits;
}

} // namespace ptx
