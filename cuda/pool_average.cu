// The mean of each window, sliding or adaptive, and its gradient.
//
// A thread takes 16 bytes of channels, and each element of a result has one writer. Memory bounds
// the speed.

#include "pool.cuh"

// A window's pixels are shared by the lanes of a warp that lie `threads_across` apart, so that a
// few large windows still fill the device.
KERNEL(pool_average_forward, PoolParams, BLOCK_THREADS, 4) {
    const uint32_t across = p.threads_across, lane = threadIdx.x % WARP;
    const uint32_t index = (blockIdx.x * BLOCK_WARPS + threadIdx.x / WARP) * across + lane % across;
    with_access(p.access, [&](auto access) {
        using A = decltype(access);
        // Lanes past the end repeat the last item, since the whole warp takes part in the sum.
        const Item item(p, access, min(index, p.items - 1));
        const Box box = window(p, item.row, item.column);
        typename A::Values sums = {};
        item.scan(box, lane / across, WARP / across, [&](uint32_t, const auto &x) {
            unrolled<A::LEN>([&](uint32_t i) { sums.at[i] += x.at[i]; });
        });
        sum_down_warp(sums, across);
        if (lane >= across || index >= p.items) return;
        unrolled<A::LEN>([&](uint32_t i) { sums.at[i] /= divisor(p, box); });
        access.store(p.result, item.output(item.row, item.column), sums);
    });
}

// A thread takes a pixel of the input, and gathers from the windows that hold it.
KERNEL(pool_average_backward, PoolParams, BLOCK_THREADS, 4) {
    with_item(p, [&](const auto &item, auto access) {
        using A = decltype(access);
        const Range rows = readers(p.down, {item.row, item.row + 1});
        const Range columns = readers(p.across, {item.column, item.column + 1});
        typename A::Values dx = {};
#pragma unroll 1
        for (uint32_t row = rows.begin; row < rows.end; ++row) {
#pragma unroll 1
            for (uint32_t column = columns.begin; column < columns.end; ++column) {
                const auto dy = access.decode(access.fetch(p.dy, item.output(row, column)));
                const float share = 1.0f / divisor(p, window(p, row, column));
                unrolled<A::LEN>([&](uint32_t i) { dx.at[i] = fmaf(dy.at[i], share, dx.at[i]); });
            }
        }
        access.store(p.result, item.input(item.pixel(item.row, item.column)), dx);
    });
}
