// The largest value in each window, and its gradient.
//
// No indices are stored: the way back finds each window's winner again. A thread takes 16 bytes of
// channels, and each element of a result has one writer. Memory bounds the speed, unless windows
// overlap by much.

#include "pool.cuh"

template <class A> struct Winners {
    typename A::Values values;
    Channels<A::LEN, uint32_t> pixels;

    // The first of the largest values, or the last NaN.
    DEVICE Winners(const Item<A> &item, const Box &box) {
        unrolled<A::LEN>([&](uint32_t i) {
            values.at[i] = -INFINITY;
            pixels.at[i] = item.pixel(box.rows.begin, box.columns.begin);
        });
        item.scan(box, 0, 1, [&](uint32_t pixel, const auto &x) {
            unrolled<A::LEN>([&](uint32_t i) {
                const bool wins = x.at[i] > values.at[i] || x.at[i] != x.at[i];
                values.at[i] = wins ? x.at[i] : values.at[i];
                pixels.at[i] = wins ? pixel : pixels.at[i];
            });
        });
    }

    // Adds `dy` to the channels of `dx` in which this pixel has won.
    DEVICE void reward(uint32_t pixel, const typename A::Values &dy, typename A::Values &dx) const {
        unrolled<A::LEN>([&](uint32_t i) { dx.at[i] += pixels.at[i] == pixel ? dy.at[i] : 0.0f; });
    }
};

// A thread takes a window.
KERNEL(pool_max_forward, PoolParams, BLOCK_THREADS, 4) {
    with_item(p, [&](const auto &item, auto access) {
        const Winners winners(item, window(p, item.row, item.column));
        access.store(p.result, item.output(item.row, item.column), winners.values);
    });
}

// A window, and the pixels that follow it unread.
DEVICE Range cell(const PoolAxis &axis, uint32_t at) {
    return {unpadded(axis, at * axis.step.value),
            at + 1 == axis.output ? axis.input : unpadded(axis, (at + 1) * axis.step.value)};
}

// For windows that do not overlap. A thread takes one, and writes all of its cell.
KERNEL(pool_max_backward, PoolParams, BLOCK_THREADS, 4) {
    with_item(p, [&](const auto &item, auto access) {
        const auto bits = access.fetch(p.dy, item.output(item.row, item.column));
        const Winners winners(item, window(p, item.row, item.column));
        const auto dy = access.decode(bits);
        const Range rows = cell(p.down, item.row), columns = cell(p.across, item.column);
#pragma unroll 1
        for (uint32_t row = rows.begin; row < rows.end; ++row) {
#pragma unroll 1
            for (uint32_t column = columns.begin; column < columns.end; ++column) {
                typename decltype(access)::Values dx = {};
                winners.reward(item.pixel(row, column), dy, dx);
                access.store(p.result, item.input(item.pixel(row, column)), dx);
            }
        }
    });
}

// Pairs of pixels start where windows of stride 2 do, so that few windows touch each.
DEVICE Range pair(const PoolAxis &axis, uint32_t at) {
    const uint32_t shift = axis.padding % 2;
    return {max(2 * at, shift) - shift, min(2 * at + 2 - shift, axis.input)};
}

// A thread takes 2 x 2 pixels, and judges every window that touches them.
KERNEL(pool_max_backward_overlapping, PoolParams, BLOCK_THREADS, 2) {
    with_item(p, [&](const auto &item, auto access) {
        const Box own = {pair(p.down, item.row), pair(p.across, item.column)};
        typename decltype(access)::Values dx[4] = {};
        const auto each = [&](auto body) {
            unrolled<4>([&](uint32_t i) {
                const uint32_t row = own.rows.begin + i / 2, column = own.columns.begin + i % 2;
                if (row < own.rows.end && column < own.columns.end)
                    body(item.pixel(row, column), dx[i]);
            });
        };
        const Range rows = readers(p.down, own.rows), columns = readers(p.across, own.columns);
#pragma unroll 1
        for (uint32_t row = rows.begin; row < rows.end; ++row) {
#pragma unroll 1
            for (uint32_t column = columns.begin; column < columns.end; ++column) {
                const auto bits = access.fetch(p.dy, item.output(row, column));
                const Winners winners(item, window(p, row, column));
                const auto dy = access.decode(bits);
                each([&](uint32_t pixel, auto &sum) { winners.reward(pixel, dy, sum); });
            }
        }
        each([&](uint32_t pixel, auto &sum) { access.store(p.result, item.input(pixel), sum); });
    });
}
