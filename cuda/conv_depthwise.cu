// Convolutions with one channel in each group, where a product would use one column of its tile.
//
// A thread owns four neighbouring channels. Images are channels-last and W is [channel, tap]. Each
// pixel is read once for each tap, mostly from cache, and that bounds the speed.

#include "block.cuh"
#include "columns.cuh"
#include "output.cuh"
#include "window.cuh"

// The forward pass, as one phase, or the input gradient, as several. `tiles_down` blocks cover the
// largest phase, with a thread for each pixel and quad of channels.
KERNEL(conv_depthwise_filter, PhasedParams, BLOCK_THREADS, 4) {
    uint32_t rest = blockIdx.x;
    uint32_t row = take_digit(rest, p.product.tiles_down) * BLOCK_THREADS + threadIdx.x;
    const uint32_t channels = p.product.n;
    const uint32_t channel = take_digit(row, (channels + QUAD - 1) / QUAD) * QUAD;
    const uint32_t len = quad_len(channel, channels);
    const Phase &phase = p.phases[rest];
    const Window &window = phase.window;
    if (row >= window.rows) return;

    const Position position = position_of(window, row);
    const Point corner = point_of(window, position);
    const uint32_t *filters = global<const uint32_t>(p.weight.data) + channel * p.filter_taps;
    const Tensor weight = {p.weight.data, FORMAT_F32, p.weight.rounding, false};
    Quad sums = {};
#pragma unroll 1
    for (uint32_t column = 0; column < window.columns; ++column) {
        const Tap tap = tap_of(window, column);
        const Point point = point_of(window, tap);
        const bool inside = is_inside(window, corner, point);
        const uint4 x =
            fetch_quad(p.images, corner.offset + point.offset + channel, inside ? len : 0);
        uint32_t bits[QUAD];
#pragma unroll
        for (uint32_t i = 0; i < QUAD; ++i)
            bits[i] = i < len ? filters[i * p.filter_taps + filter_tap(phase, tap)] : 0;
        Quad weights;
        decode(weight, bits, weights.at);
        add_product(sums, weights, decode_quad(p.images, x));
    }
    ColumnWriter(p.output, 0, 0, channels, channel, len)
        .write(output_pixel(p, phase, position), sums);
}

// The weight gradient: for each tap, the column sums of dY times X.
KERNEL(conv_depthwise_wgrad, DepthwiseWgradParams, BLOCK_THREADS, 4) {
    const Window &window = p.window;
    const ColumnBlock block(p.columns);
    const uint32_t tap = block.rest;
    const Point point = point_of(window, tap_of(window, tap));
    Quad total;
    const bool has_total = block.sum(total, [&](uint32_t row) {
        const Point corner = point_of(window, position_of(window, row));
        const uint32_t len = is_inside(window, corner, point) ? block.len : 0;
        const uint4 x = fetch_quad(p.images, corner.offset + point.offset + block.column, len);
        const Quad dy = load_quad(p.dy, row * p.columns.columns + block.column, block.len);
        Quad term = {};
        add_product(term, dy, decode_quad(p.images, x));
        return term;
    });
    if (!has_total) return;
    const ColumnWriter writer(p.output, 0, block.split, 0, tap, 1);
#pragma unroll
    for (uint32_t i = 0; i < QUAD; ++i)
        if (i < block.len) writer.write(block.column + i, {total.at[i]});
}
