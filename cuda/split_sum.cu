// The second half of a split sum: adds the parts' f32 results, and finishes C.
//
// A team of warps owns 32 quads of C and shares their parts, and all add in a fixed order, so the
// bits are the same on every run. The parts are still in the level-2 cache, and latency bounds the
// speed, so a team is only as large as still leaves each thread several loads in flight.

#include "output.cuh"

KERNEL(split_sum, SplitSumParams, BLOCK_THREADS, 4) {
    const uint32_t warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
    const uint32_t member = warp % p.team;
    const uint32_t quad = (blockIdx.x * BLOCK_WARPS + warp) / p.team * WARP + lane;
    const auto [line, across] = divide(quad, p.quads_across);
    const uint32_t column = across * QUAD, len = quad < p.quads ? quad_len(column, p.n) : 0;

    const Tensor partials = {p.partials.data, FORMAT_F32, FORMAT_F32, p.partials.aligned};
    Quad sum = {};
#pragma unroll 4
    for (uint32_t split = member; split < p.splits; split += p.team)
        sum += load_quad(partials, split * p.split_stride + line * p.n + column, len);

    __shared__ Quad sums[BLOCK_WARPS][WARP];
    if (p.team > 1) {
        sums[warp][lane] = sum;
        __syncthreads();
        if (member != 0) return;
        for (uint32_t other = 1; other < p.team; ++other)
            sum += sums[warp + other][lane];
    }
    const auto [batch, row] = divide(line, p.m);
    ColumnWriter(p.output, batch, 0, p.n, column, len).write(row, sum);
}
