// CUTLASS's tensor-core GEMM, D = A·B, as kernels with plain arguments. D is row-major f32.
// A kernel's name gives the operands' type, then whether A and B are row- or column-major.

#include <cutlass/epilogue/thread/linear_combination.h>
#include <cutlass/gemm/kernel/default_gemm.h>
#include <cutlass/gemm/threadblock/threadblock_swizzle.h>

using cutlass::gemm::GemmShape;
using Row = cutlass::layout::RowMajor;
using Column = cutlass::layout::ColumnMajor;

#if __CUDA_ARCH__ >= 800
using Arch = cutlass::arch::Sm80;
constexpr int kStages = 3, kInstructionBytes = 32;
#else
using Arch = cutlass::arch::Sm75;
constexpr int kStages = 2, kInstructionBytes = 16;
#endif

// A block of 128 threads makes a 64×64 tile of D.
template <class T, class LayoutA, class LayoutB>
__device__ __forceinline__ void gemm(T *a, T *b, float *d, int m, int n, int k) {
    constexpr int kAlignment = 16 / sizeof(T), kDepth = 64 / sizeof(T);
    using Kernel = typename cutlass::gemm::kernel::DefaultGemm<
        T, LayoutA, kAlignment, T, LayoutB, kAlignment, float, Row, float,
        cutlass::arch::OpClassTensorOp, Arch, GemmShape<64, 64, kDepth>, GemmShape<32, 32, kDepth>,
        GemmShape<16, 8, kInstructionBytes / sizeof(T)>,
        cutlass::epilogue::thread::LinearCombination<float, 4, float, float>,
        cutlass::gemm::threadblock::GemmIdentityThreadblockSwizzle<>, kStages, false,
        cutlass::arch::OpMultiplyAdd, cutlass::gemm::SharedMemoryClearOption::kZfill>::GemmKernel;
    __shared__ typename Kernel::SharedStorage shared;
    const typename Kernel::Params params({m, n, k}, {(m + 63) / 64, (n + 63) / 64, 1},
                                         {a, LayoutA::packed({m, k})}, {b, LayoutB::packed({k, n})},
                                         {d, Row(n)}, {d, Row(n)}, {1.0f, 0.0f});
    Kernel()(params, shared);
}

#define KERNEL(name, T, LayoutA, LayoutB)                                                          \
    extern "C" __global__ void name(T *a, T *b, float *d, int m, int n, int k) {                   \
        gemm<T, LayoutA, LayoutB>(a, b, d, m, n, k);                                               \
    }

KERNEL(f16_row_column, cutlass::half_t, Row, Column)
KERNEL(f16_column_row, cutlass::half_t, Column, Row)
#if __CUDA_ARCH__ >= 800
KERNEL(bf16_row_column, cutlass::bfloat16_t, Row, Column)
KERNEL(bf16_column_row, cutlass::bfloat16_t, Column, Row)
KERNEL(tf32_row_column, cutlass::tfloat32_t, Row, Column)
KERNEL(tf32_column_row, cutlass::tfloat32_t, Column, Row)
#endif
