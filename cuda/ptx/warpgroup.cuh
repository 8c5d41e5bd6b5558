// What four warps do together: asynchronous products, and trading registers. Needs sm_90a.

#pragma once

#include "../common.cuh"

namespace ptx {

constexpr uint32_t WARPGROUP = 4 * WARP;
// The rows of A and the depth of one product.
constexpr uint32_t WGMMA_ROWS = 64, WGMMA_DEPTH = 16;

// True in one lane of a warp, which the assembler then knows to be alone.
DEVICE bool elect() {
    uint32_t chosen;
    asm volatile("{\n"
                 ".reg .pred chosen;\n"
                 "elect.sync _|chosen, 0xffffffff;\n"
                 "selp.u32 %0, 1, 0, chosen;\n"
                 "}"
                 : "=r"(chosen));
    return chosen;
}

template <int REGISTERS> DEVICE void shrink_registers() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

template <int REGISTERS> DEVICE void grow_registers() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

// Keeps the compiler from moving any use of the sums across this point.
template <int N> DEVICE void pin(float (&sums)[N]) {
#pragma unroll
    for (float &sum : sums)
        asm volatile("" : "+f"(sum)::"memory");
}

DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

DEVICE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits for all but the `NEWEST` groups of products.
template <int NEWEST> DEVICE void wait_for_products() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(NEWEST) : "memory");
}

// clang-format off
#define NAMES_TO_3(tens) "%" #tens "0, %" #tens "1, %" #tens "2, %" #tens "3"
#define NAMES_TO_7(tens) NAMES_TO_3(tens) ", %" #tens "4, %" #tens "5, %" #tens "6, %" #tens "7"
#define NAMES(tens) NAMES_TO_7(tens) ", %" #tens "8, %" #tens "9, "
#define NAMES_60 NAMES() NAMES(1) NAMES(2) NAMES(3) NAMES(4) NAMES(5)
#define NAMES_120 NAMES_60 NAMES(6) NAMES(7) NAMES(8) NAMES(9) NAMES(10) NAMES(11)
#define SUMS_4(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define SUMS_16(i) SUMS_4(i), SUMS_4(i + 4), SUMS_4(i + 8), SUMS_4(i + 12)
#define SUMS_64(i) SUMS_16(i), SUMS_16(i + 16), SUMS_16(i + 32), SUMS_16(i + 48)
#define WGMMA(shape, type, operands, ...)                                                          \
    asm volatile("{\n"                                                                             \
                 ".reg .pred adds;\n"                                                              \
                 "setp.eq.u32 adds, 0, 0;\n"                                                       \
                 "wgmma.mma_async.sync.aligned." shape ".f32." type "." type operands ";\n"        \
                 "}"                                                                               \
                 : __VA_ARGS__                                                                     \
                 : "l"(a), "l"(b), "n"(int{A_BY_LINE}), "n"(int{B_BY_LINE}))
#define WGMMA_OF(type)                                                                             \
    if constexpr (N == 64)                                                                         \
        WGMMA("m64n128k16", type, " {" NAMES_60 NAMES_TO_3(6) "}, %64, %65, adds, 1, 1, %66, %67", \
              SUMS_64(0));                                                                         \
    else                                                                                           \
        WGMMA("m64n256k16", type,                                                                  \
              " {" NAMES_120 NAMES_TO_7(12) "}, %128, %129, adds, 1, 1, %130, %131",               \
              SUMS_64(0), SUMS_64(64))
// clang-format on

// Starts adding the product of two matrices in shared memory, which `a` and `b` describe, to a
// result of `2 * N` columns. Each warp has 16 of its rows. Of each 8 columns, lane `4r + c` has
// columns `2c` and `2c + 1` of row `r`, and then of row `r + 8`.
template <int FORMAT, bool A_BY_LINE, bool B_BY_LINE, int N>
DEVICE void start_product(float (&sums)[N], uint64_t a, uint64_t b) {
    static_assert((N == 64 || N == 128) && (FORMAT == FORMAT_F16 || FORMAT == FORMAT_BF16));
    if constexpr (FORMAT == FORMAT_F16) {
        WGMMA_OF("f16");
    } else {
        WGMMA_OF("bf16");
    }
}

// Rounds two numbers into one word, the first in its low half.
template <int FORMAT> DEVICE uint32_t pack(float first, float second) {
    uint32_t pair;
    if constexpr (FORMAT == FORMAT_F16)
        asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
    else
        asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
    return pair;
}

// Undoes `load_matrices<false>`.
DEVICE void store_matrices(uint32_t address, const uint32_t (&from)[4]) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
                 "r"(from[0]), "r"(from[1]), "r"(from[2]), "r"(from[3])
                 : "memory");
}

} // namespace ptx
