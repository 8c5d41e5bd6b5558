// The operands of a product, as matrices in global memory.
//
// A source works out a `line` and a `depth` apart, and then `locate` joins them into an element. A
// thread finds its lines once, and for each tile only its depths. No depth is checked here: the
// loader stops at the end of the block's share of K.

#pragma once

#include "../window.cuh"
#include "tile.cuh"

// An element's offset. One that is not `present` counts as 0, and must not be read.
struct Place {
    uint64_t offset;
    bool present;
};

template <Major MAJOR_> struct MatrixSource {
    static constexpr Major MAJOR = MAJOR_;
    using Line = Place;

    const Matrix &matrix;
    uint32_t batch, lines;

    DEVICE const Tensor &tensor() const { return matrix.tensor; }
    DEVICE Line line(uint32_t index) const {
        const uint64_t offset = MAJOR == Major::K ? index * matrix.row_stride : index;
        return {batch * matrix.batch_stride + offset, index < lines};
    }
    DEVICE uint64_t depth(uint32_t k) const {
        return MAJOR == Major::K ? k : k * matrix.row_stride;
    }
    DEVICE Place locate(Line line, uint64_t depth) const {
        return {line.offset + depth, line.present};
    }
};

// The patches under a window, which are never copied out. K-major, its lines are the window's
// positions and K is its taps and channels. Line-major, the two change places.
template <Major MAJOR_> struct PatchSource {
    static constexpr Major MAJOR = MAJOR_;
    struct Line {
        Point point;
        bool present;
    };

    const Tensor &images;
    const Window &window;
    uint32_t group;

    DEVICE const Tensor &tensor() const { return images; }
    DEVICE Line line(uint32_t index) const {
        Point point = MAJOR == Major::K ? position(index) : tap(index);
        point.offset += group * window.channels.value;
        return {point, index < (MAJOR == Major::K ? window.rows : window.columns)};
    }
    DEVICE Point depth(uint32_t k) const { return MAJOR == Major::K ? tap(k) : position(k); }
    DEVICE Place locate(Line line, Point depth) const {
        const bool inside = is_inside(window, line.point, depth);
        return {line.point.offset + depth.offset, line.present && inside};
    }

    DEVICE Point position(uint32_t row) const { return point_of(window, position_of(window, row)); }
    DEVICE Point tap(uint32_t column) const { return point_of(window, tap_of(window, column)); }
};

// One phase's taps of W[out, kh, kw, in]. Its lines are the input channels, and K is the phase's
// taps and the output channels.
struct FilterSource {
    static constexpr Major MAJOR = Major::LINE;
    struct Line {
        uint32_t offset;
        bool present;
    };

    const PhasedParams &p;
    const Phase &phase;
    uint32_t group;

    DEVICE const Tensor &tensor() const { return p.weight; }
    DEVICE Line line(uint32_t channel) const {
        const uint32_t first_filter = group * phase.window.channels.value;
        return {first_filter * p.filter_taps * p.product.n + channel, channel < p.product.n};
    }
    DEVICE uint32_t depth(uint32_t k) const {
        const Tap tap = tap_of(phase.window, k);
        return (tap.channel * p.filter_taps + filter_tap(phase, tap)) * p.product.n;
    }
    DEVICE Place locate(Line line, uint32_t depth) const {
        return {line.offset + depth, line.present};
    }
};
