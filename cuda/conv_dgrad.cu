// dX[pixel, channel] = sum over tap and out of dY[(pixel - tap) / stride, out] W[out, tap,
// channel].
//
// The pixels of dX that have one position modulo the stride are a phase, and are reached by the
// same taps. Each phase is an implicit GEMM of stride 1 over dY, so no inserted zero is multiplied.
// One launch holds several phases. A block owns 128 pixels of one phase by 128, 64 or 32 channels,
// or 64 by 64.

#include "product/main_loop.cuh"

template <class Config> DEVICE void conv_dgrad(const PhasedParams &p) {
    Block block(p.product);
    const Phase &phase = p.phases[take_digit(block.batch, p.phase_count)];
    const Window &window = phase.window;
    if (block.tile_down * Config::ROWS >= window.rows) return;
    multiply<Config>(
        block, {window.rows, p.product.n, window.columns}, p.product.splits,
        PatchSource<Major::K>{p.images, window, block.batch}, FilterSource{p, phase, block.batch},
        p.output, [&](uint32_t row) { return output_pixel(p, phase, position_of(window, row)); });
}

#define DECLARE(name, FORMAT)                                                                      \
    PRODUCT_KERNEL(conv_dgrad_##name##_wide, PhasedParams) {                                       \
        conv_dgrad<Pipelined<FORMAT, TILE_WIDE, TILE_WIDE>>(p);                                    \
    }                                                                                              \
    PRODUCT_KERNEL(conv_dgrad_##name##_narrow, PhasedParams) {                                     \
        conv_dgrad<Pipelined<FORMAT, TILE_WIDE, TILE_NARROW>>(p);                                  \
    }                                                                                              \
    SMALL_KERNEL(conv_dgrad_##name##_small, PhasedParams) { conv_dgrad<Small<FORMAT>>(p); }
EACH_FORMAT(DECLARE)

PRODUCT_KERNEL(conv_dgrad_elements, PhasedParams) { conv_dgrad<Elements<TILE_WIDE, TILE_SLIM>>(p); }
