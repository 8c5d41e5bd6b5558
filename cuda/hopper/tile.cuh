// How a tile of A or B lies in shared memory, where the copy engine puts it and tensor cores read
// it.
//
// A tile has some lines, which are rows of A or columns of B, and 64 elements of K. It is made of
// boxes of 64 stored rows by 128 bytes, in which chunk `c` of row `r` stands at place `c ^ r % 8`.

#pragma once

#include "../product/tile.cuh"
#include "../ptx/copy_tensor.cuh"
#include "../ptx/warpgroup.cuh"

constexpr uint32_t BOX_ROW_BYTES = HOPPER_BOX * sizeof(uint16_t);
// The swizzle is a function of the address, and repeats after eight rows.
constexpr uint32_t SWIZZLE_BYTES = 8 * BOX_ROW_BYTES;
static_assert(BOX_ROW_BYTES == 128, "the tensor maps and descriptors name the 128-byte swizzle");

template <int LINES, Major MAJOR> struct BoxedTile {
    static constexpr bool BY_LINE = MAJOR == Major::LINE;
    static constexpr uint32_t BYTES = LINES * BOX_ROW_BYTES;
    static_assert(LINES % HOPPER_BOX == 0 && LINES <= 256, "a copy takes at most 256 rows");

    // Where K is contiguous the boxes lie one below another, and one copy takes them all.
    static DEVICE void load(uint32_t tile, const TensorMap &map, uint32_t matrix, uint32_t line,
                            uint32_t k, uint32_t barrier) {
        if constexpr (BY_LINE) {
#pragma unroll
            for (uint32_t first = 0; first < LINES; first += HOPPER_BOX)
                ptx::load_box(tile + first * BOX_ROW_BYTES, map, {line + first, k, matrix},
                              barrier);
        } else {
            ptx::load_box(tile, map, {k, line, matrix}, barrier);
        }
    }

    // Describes the lines from `line`, which starts a box, at the 16 depths from `k`.
    static DEVICE uint64_t describe(uint32_t tile, uint32_t line, uint32_t k) {
        constexpr uint32_t ADDRESS_BITS = 0x3ffff;
        constexpr uint64_t SWIZZLE_128 = uint64_t{1} << 62;
        // The step to the next box of lines, which only that order uses, and to the next 8 rows.
        constexpr uint64_t TO_BOX = BY_LINE ? HOPPER_BOX * BOX_ROW_BYTES / CHUNK_BYTES : 1;
        constexpr uint64_t TO_ROWS = SWIZZLE_BYTES / CHUNK_BYTES;
        const uint32_t first = ((tile + line * BOX_ROW_BYTES) & ADDRESS_BITS) / CHUNK_BYTES;
        const uint32_t along = k * (BY_LINE ? BOX_ROW_BYTES : sizeof(uint16_t)) / CHUNK_BYTES;
        return SWIZZLE_128 | TO_ROWS << 32 | TO_BOX << 16 | (first + along);
    }
};
