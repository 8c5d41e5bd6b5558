// One tensor-core product for a warp: sums[16,8] += a[16, 32 bytes] * b[32 bytes, 8], in f32.
//
// Lane `4g + t` holds word `t` of 16 bytes of K in each register. For A those are rows `g` and
// `g + 8` of the first 16 bytes, and then of the second. For B they are column `g` of each.
// The sums are columns `2t` and `2t + 1` of rows `g` and `g + 8`.

#pragma once

#include "../common.cuh"

namespace ptx {

#define MMA(shape, type)                                                                           \
    asm volatile("mma.sync.aligned." shape ".row.col.f32." type "." type ".f32 "                   \
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                 \
                 : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                      \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

// The f16 product of sm_75, which is half as deep.
DEVICE void mma_shallow(float (&sums)[4], uint32_t a0, uint32_t a1, uint32_t b) {
    asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 "
                 "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
                 : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
                 : "r"(a0), "r"(a1), "r"(b));
}

template <int FORMAT>
DEVICE void mma(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    static_assert(HAS_AMPERE || FORMAT == FORMAT_F16, "sm_75 multiplies only f16");
    if constexpr (FORMAT == FORMAT_TF32) {
        MMA("m16n8k8", "tf32");
    } else if constexpr (FORMAT == FORMAT_BF16) {
        MMA("m16n8k16", "bf16");
    } else if constexpr (HAS_AMPERE) {
        MMA("m16n8k16", "f16");
    } else {
        mma_shallow(sums, a[0], a[1], b0);
        mma_shallow(sums, a[2], a[3], b1);
    }
}

#undef MMA

} // namespace ptx
