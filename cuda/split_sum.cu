// The second half of a split sum: adds the parts' f32 results, and finishes C.
//
// A block owns 32 quads of C. Its warps share the parts, and all add in a fixed order, so the bits
// are the same on every run. The parts are still in the level-2 cache, and latency bounds the
// speed.

#include "output.cuh"

KERNEL(split_sum, SplitSumParams, BLOCK_THREADS, 4) {
    const uint32_t warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
    const uint32_t quad = blockIdx.x * WARP + lane;
    const auto [line, across] = divide(quad, p.quads_across);
    const uint32_t column = across * QUAD, len = quad < p.quads ? quad_len(column, p.n) : 0;

    const Tensor partials = {p.partials.data, FORMAT_F32, FORMAT_F32, p.partials.aligned};
    Quad sum = {};
#pragma unroll 4
    for (uint32_t split = warp; split < p.splits; split += BLOCK_WARPS)
        sum += load_quad(partials, split * p.split_stride + line * p.n + column, len);

    __shared__ Quad sums[BLOCK_WARPS][WARP];
    sums[warp][lane] = sum;
    __syncthreads();
    if (warp != 0) return;
#pragma unroll
    for (uint32_t other = 1; other < BLOCK_WARPS; ++other)
        sum += sums[other][lane];
    const auto [batch, row] = divide(line, p.m);
    ColumnWriter(p.output, batch, 0, p.n, column, len).write(row, sum);
}
