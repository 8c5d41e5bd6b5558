// How a tile of A or B lies in shared memory.
//
// A tile has some lines, which are rows of A or columns of B, and 64 bytes of K. It keeps the order
// that it has in global memory, so that it can be copied in chunks of 16 bytes. Within each 128
// bytes, which span the 32 banks once, the chunks are permuted so that no read has a bank conflict.

#pragma once

#include "../common.cuh"

constexpr int CHUNK_BYTES = 16;

// Which index of an operand is contiguous in memory.
enum class Major { K, LINE };

template <int LINES_, int ELEMENT_BYTES_, Major MAJOR> struct Tile {
    static constexpr int LINES = LINES_, ELEMENT_BYTES = ELEMENT_BYTES_;
    static constexpr int DEPTH = TILE_DEPTH_BYTES / ELEMENT_BYTES;
    static constexpr int CHUNK = CHUNK_BYTES / ELEMENT_BYTES;
    static constexpr int BYTES = LINES * TILE_DEPTH_BYTES;
    static constexpr bool K_MAJOR = MAJOR == Major::K;

    static_assert(TILE_DEPTH_BYTES == 64, "the K-major swizzle puts two lines across the banks");
    static_assert(K_MAJOR || LINES * ELEMENT_BYTES % 128 == 0, "a row must span all banks");

    // An element's place, in bytes.
    static DEVICE uint32_t offset(uint32_t line, uint32_t k) {
        // Eight neighbouring lines are read at one chunk of K.
        if (K_MAJOR)
            return (line * TILE_DEPTH_BYTES + k * ELEMENT_BYTES) ^ (line / 2 % 4 * CHUNK_BYTES);
        // One chunk is read at eight neighbouring k, or for tf32, two chunks at four.
        const uint32_t swizzle = ELEMENT_BYTES == 2 ? k % 8 : k % 4 * 2;
        return ((k * LINES + line) * ELEMENT_BYTES) ^ (swizzle * CHUNK_BYTES);
    }

    // Moves an offset by constants that share no bit with its own line and k. All but three bits of
    // the move become an instruction's immediate operand, so a few registers serve every access.
    static DEVICE uint32_t moved(uint32_t from, uint32_t lines, uint32_t k) {
        constexpr uint32_t SWIZZLED = 7 * CHUNK_BYTES;
        const uint32_t move = offset(lines, k);
        return (from ^ (move & SWIZZLED)) + (move & ~SWIZZLED);
    }
};
