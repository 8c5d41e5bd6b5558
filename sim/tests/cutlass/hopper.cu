// CUTLASS's warp-specialised GEMMs for sm_90a, D = A·B, with D row-major in the operands' type.
//
// `hopper NAME M N K A B D` prints a kernel's launch for those device addresses: the grid, the
// threads and the shared bytes, and then each byte of its parameter. CUTLASS's own host code makes
// that, and gets its tensor maps from the driver that this is linked with.

#define CUTLASS_ENABLE_DIRECT_CUDA_DRIVER_CALL
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include <cutlass/cutlass.h>

#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/kernel/gemm_universal.hpp>

using namespace cute;
namespace gemm = cutlass::gemm;
namespace epilogue = cutlass::epilogue;
using Row = cutlass::layout::RowMajor;
using Column = cutlass::layout::ColumnMajor;

template <class T, class LayoutA, class LayoutB, class Tile, class Schedule, class EndTile,
          class EndSchedule>
struct Build {
    using Alone = Shape<_1, _1, _1>;
    using End = typename epilogue::collective::CollectiveBuilder<
        cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, Tile, Alone, EndTile, float, float,
        void, Row, 8, T, Row, 8, EndSchedule>::CollectiveOp;
    using Loop = typename gemm::collective::CollectiveBuilder<
        cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, T, LayoutA, 8, T, LayoutB, 8, float,
        Tile, Alone, gemm::collective::StageCount<3>, Schedule>::CollectiveOp;
    using Kernel = gemm::kernel::GemmUniversal<Shape<int, int, int>, Loop, End>;
};

// Both operands K-major, and the 128-byte swizzle for them and for D. It is persistent.
using Cooperative = Build<cutlass::bfloat16_t, Row, Column, Shape<_128, _256, _64>,
                          gemm::KernelTmaWarpSpecializedCooperative, Shape<_128, _64>,
                          epilogue::TmaWarpSpecializedCooperative>::Kernel;
// Neither operand K-major, and the 128-byte swizzle. Its two consumers take turns.
using Pingpong = Build<cutlass::half_t, Column, Row, Shape<_64, _128, _64>,
                       gemm::KernelTmaWarpSpecializedPingpong, Shape<_64, _32>,
                       epilogue::TmaWarpSpecialized>::Kernel;
// One operand of each kind, with the 32-byte swizzle for A and the 64-byte one for B.
using Plain =
    Build<cutlass::bfloat16_t, Row, Row, Shape<_64, _32, _16>, gemm::KernelTmaWarpSpecialized,
          epilogue::collective::EpilogueTileAuto, epilogue::NoSmemWarpSpecialized>::Kernel;

#define EACH_KERNEL(DO)                                                                            \
    DO(bf16_row_column, Cooperative) DO(f16_column_row, Pingpong) DO(bf16_row_row, Plain)

#define DECLARE(name, Kernel)                                                                      \
    extern "C" __global__ void __launch_bounds__(Kernel::MaxThreadsPerBlock, 1)                    \
        name(const __grid_constant__ Kernel::Params params) {                                      \
        extern __shared__ __align__(1024) char shared[];                                           \
        Kernel()(params, shared);                                                                  \
    }
EACH_KERNEL(DECLARE)

// The strides of a packed matrix, whose contiguous one is a constant.
template <class Stride> Stride packed(int lines, int depth) {
    Stride stride{};
    if constexpr (is_static<decltype(get<0>(Stride{}))>::value)
        get<1>(stride) = lines;
    else
        get<0>(stride) = depth;
    return stride;
}

template <class Kernel> int describe(char **words) {
    using T = typename Kernel::ElementA;
    const int m = atoi(words[0]), n = atoi(words[1]), k = atoi(words[2]);
    const auto address = [&](int i) { return reinterpret_cast<T *>(atoll(words[i])); };
    typename Kernel::Arguments arguments;
    arguments.mode = gemm::GemmUniversalMode::kGemm;
    arguments.problem_shape = {m, n, k};
    arguments.mainloop = {address(3), packed<typename Kernel::StrideA>(m, k), address(4),
                          packed<typename Kernel::StrideB>(n, k)};
    arguments.epilogue.ptr_D = address(5);
    arguments.epilogue.dD = packed<typename Kernel::StrideD>(m, n);
    // So few that each persistent block takes several tiles.
    arguments.hw_info.sm_count = 2;
    if (!Kernel::can_implement(arguments)) return 1;

    const auto params = Kernel::to_underlying_arguments(arguments, nullptr);
    const dim3 grid = Kernel::get_grid_shape(params);
    printf("%u %u %u %u %d", grid.x, grid.y, grid.z, Kernel::get_block_shape().x,
           Kernel::SharedStorageSize);
    for (size_t i = 0; i < sizeof params; ++i)
        printf(" %u", reinterpret_cast<const unsigned char *>(&params)[i]);
    return 0;
}

int main(int count, char **words) {
    CUcontext context;
    if (count != 8 || cuInit(0) || cuDevicePrimaryCtxRetain(&context, 0) ||
        cuCtxSetCurrent(context))
        return 1;
#define DESCRIBE(name, Kernel)                                                                     \
    if (!strcmp(words[1], #name)) return describe<Kernel>(words + 2);
    EACH_KERNEL(DESCRIBE)
    return 1;
}
