// Finding the pixels under a convolution's window.
//
// No tensor of a convolution has 2^31 elements. So offsets are 32-bit, and those of the padding may
// wrap round: the sum for a pixel that is inside the image is still right.

#pragma once

#include "common.cuh"

// A position of the window, or one of its taps and channels. The two add up to an element.
struct Point {
    uint32_t y, x, offset;
};

// The digits of a window's row number, or of its column number.
struct Position {
    uint32_t image, down, across;
};
struct Tap {
    uint32_t down, across, channel;
};

DEVICE Position position_of(const Window &window, uint32_t row) {
    const auto [line, across] = divide(row, window.across.positions);
    const auto [image, down] = divide(line, window.down.positions);
    return {image, down, across};
}

DEVICE Tap tap_of(const Window &window, uint32_t column) {
    const auto [tap, channel] = divide(column, window.channels);
    const auto [down, across] = divide(tap, window.across.taps);
    return {down, across, channel};
}

DEVICE Point point_of(const Window &window, Position position) {
    const uint32_t y = window.down.origin + position.down * window.down.step;
    const uint32_t x = window.across.origin + position.across * window.across.step;
    const uint32_t pixel = (position.image * window.down.size + y) * window.across.size + x;
    return {y, x, pixel * window.pixel_stride};
}

DEVICE Point point_of(const Window &window, Tap tap) {
    const uint32_t y = tap.down * window.down.tap_step, x = tap.across * window.across.tap_step;
    return {y, x, (y * window.across.size + x) * window.pixel_stride + tap.channel};
}

// False in the padding.
DEVICE bool is_inside(const Window &window, Point position, Point tap) {
    return (position.y + tap.y < window.down.size) & (position.x + tap.x < window.across.size);
}

// The filter's tap under one of a phase's.
DEVICE uint32_t filter_tap(const Phase &phase, Tap tap) {
    return phase.first_tap + tap.down * phase.tap_down + tap.across * phase.tap_across;
}

// The output pixel that belongs to one of a phase's positions.
DEVICE uint32_t output_pixel(const PhasedParams &p, const Phase &phase, Position position) {
    return phase.first_pixel + position.image * p.image_step + position.down * p.row_step +
           position.across * p.column_step;
}
