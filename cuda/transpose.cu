// Transposes each [rows, columns] matrix of a batch, bit for bit.
//
// A block owns a 32 x 32 tile. It passes through shared memory, so that both reads and writes run
// along rows. Memory bounds the speed.

#include "common.cuh"

template <class Bits> DEVICE void transpose_tile(const TransposeParams &p, uint32_t *tile) {
    constexpr uint32_t SIDE = TRANSPOSE_SIDE;
    uint32_t batch = blockIdx.x;
    const uint32_t left = take_digit(batch, p.tiles_across) * SIDE;
    const uint32_t top = take_digit(batch, p.tiles_down) * SIDE;
    const uint64_t first = uint64_t{batch} * p.rows * p.columns;
    const Bits *from = global<const Bits>(p.from.data) + first;
    Bits *to = global<Bits>(p.to.data) + first;

    const uint32_t warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
#pragma unroll
    for (uint32_t i = 0; i < SIDE; i += BLOCK_WARPS) {
        const uint32_t row = top + warp + i, column = left + lane;
        if (row < p.rows && column < p.columns)
            tile[(warp + i) * (SIDE + 1) + lane] = from[uint64_t{row} * p.columns + column];
    }
    __syncthreads();
#pragma unroll
    for (uint32_t i = 0; i < SIDE; i += BLOCK_WARPS) {
        const uint32_t row = top + lane, column = left + warp + i;
        if (row < p.rows && column < p.columns)
            to[uint64_t{column} * p.rows + row] = tile[lane * (SIDE + 1) + warp + i];
    }
}

KERNEL(transpose, TransposeParams, BLOCK_THREADS, 4) {
    static_assert(TRANSPOSE_SIDE == WARP);
    // One more word to a row puts a column in 32 different banks.
    __shared__ uint32_t tile[TRANSPOSE_SIDE * (TRANSPOSE_SIDE + 1)];
    if (p.from.format == FORMAT_F32)
        transpose_tile<uint32_t>(p, tile);
    else
        transpose_tile<uint16_t>(p, tile);
}
