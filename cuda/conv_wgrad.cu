// dW[out, tap, channel] = sum over pixels of dY[pixel, out] X[pixel + tap, channel], in f32.
//
// An implicit GEMM whose K is the pixels, with one product for each group. dW is small and K is
// long, so K is split among blocks. A block owns 128 or 64 filters by 128 taps and channels, or 64
// by 64. In the `elements` kernel it owns 64 by 32, which just holds a first layer's 27.

#include "product/main_loop.cuh"

template <class Config> DEVICE void conv_wgrad(const ConvParams &p) {
    const Product &product = p.product;
    const Block block(product);
    multiply<Config>(block, {product.m, product.n, product.k}, product.splits,
                     MatrixSource<Major::LINE>{p.matrix, block.batch, product.m},
                     PatchSource<Major::LINE>{p.images, p.window, block.batch}, p.output);
}

#define DECLARE(name, FORMAT)                                                                      \
    PRODUCT_KERNEL(conv_wgrad_##name##_wide, ConvParams) {                                         \
        conv_wgrad<Pipelined<FORMAT, TILE_WIDE, TILE_WIDE>>(p);                                    \
    }                                                                                              \
    PRODUCT_KERNEL(conv_wgrad_##name##_narrow, ConvParams) {                                       \
        conv_wgrad<Pipelined<FORMAT, TILE_NARROW, TILE_WIDE>>(p);                                  \
    }                                                                                              \
    SMALL_KERNEL(conv_wgrad_##name##_small, ConvParams) { conv_wgrad<Small<FORMAT>>(p); }
EACH_FORMAT(DECLARE)

PRODUCT_KERNEL(conv_wgrad_elements, ConvParams) { conv_wgrad<Elements<TILE_NARROW, TILE_SLIM>>(p); }
