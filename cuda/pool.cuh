// The windows of a pool over channels-last images, and the item that a thread takes.

#pragma once

#include "access.cuh"

// The loads that a thread has in flight: all of a 2 x 2 window.
constexpr uint32_t POOL_LOADS = 4;

DEVICE uint32_t divide_up(uint32_t number, const Divisor &by) {
    return divide(number + by.value - 1, by).quotient;
}

// A place on the padded axis, as the nearest on the input.
DEVICE uint32_t unpadded(const PoolAxis &axis, uint32_t at) {
    return min(max(at, axis.padding) - axis.padding, axis.input);
}

// The input's pixels in a window: at least one.
DEVICE Range window(const PoolAxis &axis, uint32_t at) {
    const uint32_t start = at * axis.step.value;
    return {unpadded(axis, divide(start, axis.scale).quotient),
            unpadded(axis, divide_up(start + axis.span, axis.scale))};
}

// The windows that hold any of these pixels: perhaps none.
DEVICE Range readers(const PoolAxis &axis, Range pixels) {
    const uint32_t start = (pixels.begin + axis.padding) * axis.scale.value;
    const uint32_t end = (pixels.end + axis.padding) * axis.scale.value;
    return {start < axis.span ? 0 : divide(start - axis.span, axis.step).quotient + 1,
            min(divide_up(end, axis.step), axis.output)};
}

struct Box {
    Range rows, columns;

    DEVICE uint32_t width() const { return columns.end - columns.begin; }
    DEVICE uint32_t area() const { return (rows.end - rows.begin) * width(); }
};

DEVICE Box window(const PoolParams &p, uint32_t row, uint32_t column) {
    return {window(p.down, row), window(p.across, column)};
}

DEVICE float divisor(const PoolParams &p, const Box &box) {
    return p.divisor != 0.0f ? p.divisor : box.area();
}

template <class A> struct Item {
    const PoolParams &p;
    A access;
    uint32_t image, row, column, channel;

    DEVICE Item(const PoolParams &p, A access, uint32_t index) : p(p), access(access) {
        const auto [place, chunk] = divide(index, p.items_across);
        const auto [line, across] = divide(place, p.across.places);
        const auto [batch, down] = divide(line, p.down.places);
        image = batch, row = down, column = across, channel = chunk * A::LEN;
    }

    DEVICE uint32_t pixel(uint32_t row, uint32_t column) const {
        return row * p.across.input + column;
    }

    // Where this item's channels of a pixel are, in the input and in the output.
    DEVICE uint32_t input(uint32_t pixel) const {
        return (image * p.down.input * p.across.input + pixel) * p.channels + channel;
    }

    DEVICE uint32_t output(uint32_t row, uint32_t column) const {
        return ((image * p.down.output + row) * p.across.output + column) * p.channels + channel;
    }

    // Calls `use(pixel, x)` for every `step`th pixel of a box, from the `first`, row by row.
    template <class Use>
    DEVICE void scan(const Box &box, uint32_t first, uint32_t step, Use use) const {
        const uint32_t width = box.width();
        uint32_t row = box.rows.begin, column = 0;
        const auto advance = [&](uint32_t by) {
            for (column += by; column >= width; column -= width)
                ++row;
        };
        advance(first);
#pragma unroll 1
        while (row < box.rows.end) {
            constexpr uint32_t NONE = UINT32_MAX;
            uint32_t pixels[POOL_LOADS];
            typename A::Bits bits[POOL_LOADS] = {};
            unrolled<POOL_LOADS>([&](uint32_t i) {
                pixels[i] = row < box.rows.end ? pixel(row, box.columns.begin + column) : NONE;
                if (pixels[i] != NONE) bits[i] = access.fetch(p.x, input(pixels[i]));
                advance(step);
            });
            unrolled<POOL_LOADS>([&](uint32_t i) {
                if (pixels[i] != NONE) use(pixels[i], access.decode(bits[i]));
            });
        }
    }
};

// Calls `body` with this thread's item, if it has one.
template <class Body> DEVICE void with_item(const PoolParams &p, Body body) {
    const uint32_t index = blockIdx.x * BLOCK_THREADS + threadIdx.x;
    if (index >= p.items) return;
    with_access(p.access, [&](auto access) { body(Item(p, access, index), access); });
}
