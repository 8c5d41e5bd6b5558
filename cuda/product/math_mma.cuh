// A warp's part of a product on tensor cores, in f16, bf16 or tf32, with sums in f32.
//
// A fragment is 16 lines by 32 bytes of K, in four registers: one operand of A, or two of B. A
// 64 x 64 part takes four products for each fragment that it loads.

#pragma once

#include "../ptx/convert.cuh"
#include "../ptx/mma.cuh"
#include "../ptx/shared.cuh"
#include "tile.cuh"

template <class Tile, bool IS_A> class FragmentReader {
    static constexpr bool IS_TF32 = Tile::ELEMENT_BYTES == 4;
    // ldmatrix can transpose only 16-bit elements.
    static constexpr bool BY_WORDS = IS_TF32 && !Tile::K_MAJOR;

    // Where a fragment's register starts, in the order that mma wants for this operand.
    static DEVICE uint32_t first_line(uint32_t part) { return 8 * (IS_A ? part % 2 : part / 2); }
    static DEVICE uint32_t first_k(uint32_t part) {
        return Tile::CHUNK * (IS_A ? part / 2 : part % 2);
    }

  public:
    static constexpr int DEPTH = 2 * Tile::CHUNK;

    DEVICE explicit FragmentReader(uint32_t line) {
        const uint32_t lane = threadIdx.x % WARP, part = lane / 8, row = lane % 8;
        if constexpr (BY_WORDS)
            own_offset = Tile::offset(line + lane / 4, lane % 4);
        else if constexpr (Tile::K_MAJOR)
            own_offset = Tile::offset(line + first_line(part) + row, first_k(part));
        else
            own_offset = Tile::offset(line + first_line(part), first_k(part) + row);
    }

    DEVICE void read(uint32_t tile, int line, int k, uint32_t (&fragment)[4]) const {
        if constexpr (BY_WORDS) {
#pragma unroll
            for (int part = 0; part < 4; ++part)
                fragment[part] = ptx::load_shared(
                    tile + Tile::moved(own_offset, line + first_line(part), k + first_k(part)));
        } else {
            ptx::load_matrices<!Tile::K_MAJOR>(tile + Tile::moved(own_offset, line, k), fragment);
        }
        if constexpr (IS_TF32) {
#pragma unroll
            for (uint32_t &word : fragment)
                word = ptx::to_tf32(__uint_as_float(word));
        }
    }

  private:
    uint32_t own_offset;
};

template <int FORMAT, class TileA, class TileB, int ROWS, int COLUMNS> class MmaMath {
    using ReaderA = FragmentReader<TileA, true>;
    static constexpr int DOWN = ROWS / 16, ACROSS = COLUMNS / 16;
    static_assert(ROWS % 16 == 0 && COLUMNS % 16 == 0);

  public:
    DEVICE MmaMath(uint32_t first_row, uint32_t first_column) : a(first_row), b(first_column) {}

    // Adds the product of two tiles over depths `BEGIN..END`. It calls `meanwhile` while its first
    // fragments are on the way.
    template <int BEGIN, int END, class Work>
    DEVICE void multiply(uint32_t tile_a, uint32_t tile_b, Work meanwhile) {
#pragma unroll
        for (int k = BEGIN; k < END; k += ReaderA::DEPTH) {
            uint32_t left[DOWN][4], right[ACROSS][4];
#pragma unroll
            for (int i = 0; i < DOWN; ++i)
                a.read(tile_a, 16 * i, k, left[i]);
#pragma unroll
            for (int j = 0; j < ACROSS; ++j)
                b.read(tile_b, 16 * j, k, right[j]);
            if (k == BEGIN) meanwhile();
#pragma unroll
            for (int i = 0; i < DOWN; ++i)
#pragma unroll
                for (int j = 0; j < ACROSS; ++j) {
                    ptx::mma<FORMAT>(sums[i][2 * j], left[i], right[j][0], right[j][1]);
                    ptx::mma<FORMAT>(sums[i][2 * j + 1], left[i], right[j][2], right[j][3]);
                }
        }
    }

    // Writes the sums of one band of 16 rows. `address(row, column)` is a place in shared memory.
    template <class Address> DEVICE void write_band(int band, Address address) const {
        const uint32_t row = threadIdx.x % WARP / 4, column = threadIdx.x % 4 * 2;
#pragma unroll
        for (int j = 0; j < 2 * ACROSS; ++j) {
            const float (&four)[4] = sums[band][j];
            ptx::store_shared(address(row, 8 * j + column), four[0], four[1]);
            ptx::store_shared(address(row + 8, 8 * j + column), four[2], four[3]);
        }
    }

  private:
    ReaderA a;
    FragmentReader<TileB, false> b;
    float sums[DOWN][2 * ACROSS][4] = {};
};
