// The kinds of tiled product. Each says how large a block's tile is, how its operands are loaded,
// and what multiplies them.

#pragma once

#include "loaders.cuh"
#include "math_fma.cuh"
#include "math_mma.cuh"

template <bool FIRST, class A, class B> struct Choose {
    using Type = A;
};
template <class A, class B> struct Choose<false, A, B> {
    using Type = B;
};

// The warps stand two by two, which reads shared memory least, unless the tile is too slim for
// that.
template <int ROWS_, int COLUMNS_> struct Shape {
    static constexpr int ROWS = ROWS_, COLUMNS = COLUMNS_;
    static constexpr int WARPS = PRODUCT_THREADS / WARP;
    static constexpr int WARPS_ACROSS = COLUMNS == TILE_SLIM ? 1 : 2;
    static constexpr int WARP_ROWS = ROWS * WARPS_ACROSS / WARPS;
    static constexpr int WARP_COLUMNS = COLUMNS / WARPS_ACROSS;
    static constexpr int STAGE_BYTES = (ROWS + COLUMNS) * TILE_DEPTH_BYTES;
};

// Arithmetic in one format. The bits of a sum do not depend on the tile's size, or on its loader.
template <int FORMAT, int ROWS, int COLUMNS> struct InFormat : Shape<ROWS, COLUMNS> {
    using Base = Shape<ROWS, COLUMNS>;
    static constexpr int ELEMENT_BYTES = FORMAT == FORMAT_F16 || FORMAT == FORMAT_BF16 ? 2 : 4;

    template <class A, class B>
    using Math =
        typename Choose<FORMAT == FORMAT_F32, FmaMath<A, B, Base::WARP_ROWS, Base::WARP_COLUMNS>,
                        MmaMath<FORMAT, A, B, Base::WARP_ROWS, Base::WARP_COLUMNS>>::Type;
};

// For operands in one format whose contiguous runs are whole, aligned chunks.
template <int FORMAT, int ROWS, int COLUMNS> struct Pipelined : InFormat<FORMAT, ROWS, COLUMNS> {
    // As many as fit, up to the four that scripts/check-launches goes by. Without cp.async, a tile
    // in flight is in registers, and more than two would not help.
    static constexpr int FIT = 48 * 1024 / Shape<ROWS, COLUMNS>::STAGE_BYTES;
    static constexpr int STAGES = !HAS_AMPERE ? 2 : FIT < 4 ? FIT : 4;

    template <class Tile, class Source> using Loader = ChunkLoader<Tile, Source>;
};

// For a C that larger tiles would not spread over the device.
template <int FORMAT> using Small = Pipelined<FORMAT, TILE_NARROW, TILE_NARROW>;

// For operands in one format, at any alignment.
template <int FORMAT, int ROWS, int COLUMNS> struct Unaligned : InFormat<FORMAT, ROWS, COLUMNS> {
    static constexpr int STAGES = 2;

    template <class Tile, class Source> using Loader = ElementLoader<Tile, Source>;
};

// For operands in any format, at any alignment.
template <int ROWS, int COLUMNS> using Elements = Unaligned<FORMAT_F32, ROWS, COLUMNS>;

// Calls `DECLARE(name, format)` for each format that this architecture multiplies.
#if HAS_AMPERE
#define EACH_FORMAT(DECLARE)                                                                       \
    DECLARE(f32, FORMAT_F32)                                                                       \
    DECLARE(tf32, FORMAT_TF32) DECLARE(f16, FORMAT_F16) DECLARE(bf16, FORMAT_BF16)
#else
#define EACH_FORMAT(DECLARE) DECLARE(f32, FORMAT_F32) DECLARE(f16, FORMAT_F16)
#endif

// Two blocks to a multiprocessor leave a thread all 255 registers, and let one block multiply while
// the other is at its barrier.
#define PRODUCT_KERNEL(name, Params) KERNEL(name, Params, PRODUCT_THREADS, 2)
// A small tile's sums take so few that four blocks have room, or three where registers hold the
// tiles in flight.
#define SMALL_KERNEL(name, Params) KERNEL(name, Params, PRODUCT_THREADS, HAS_AMPERE ? 4 : 3)
