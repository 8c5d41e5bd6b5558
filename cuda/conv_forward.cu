// Y[pixel, out] = sum over tap and channel of X[pixel + tap, channel] W[out, tap, channel] + bias.
//
// An implicit GEMM over channels-last images, with one product for each group. A is the patches
// under the window, read where they lie, and B is W. A block owns 128 pixels by 128 or 64 channels,
// or 64 by 64.
//
// The `elements` kernel packs taps and channels into K with no gaps. A 3 x 3 filter over 3 channels
// is then 27 deep, or two tiles, which costs about as much as writing Y.

#include "product/main_loop.cuh"

template <class Config> DEVICE void conv_forward(const ConvParams &p) {
    const Product &product = p.product;
    const Block block(product);
    multiply<Config>(block, {product.m, product.n, product.k}, product.splits,
                     PatchSource<Major::K>{p.images, p.window, block.batch},
                     MatrixSource<Major::K>{p.matrix, block.batch, product.n}, p.output);
}

#define DECLARE(name, FORMAT)                                                                      \
    PRODUCT_KERNEL(conv_forward_##name##_wide, ConvParams) {                                       \
        conv_forward<Pipelined<FORMAT, TILE_WIDE, TILE_WIDE>>(p);                                  \
    }                                                                                              \
    PRODUCT_KERNEL(conv_forward_##name##_narrow, ConvParams) {                                     \
        conv_forward<Pipelined<FORMAT, TILE_WIDE, TILE_NARROW>>(p);                                \
    }                                                                                              \
    SMALL_KERNEL(conv_forward_##name##_small, ConvParams) { conv_forward<Small<FORMAT>>(p); }
EACH_FORMAT(DECLARE)

PRODUCT_KERNEL(conv_forward_elements, ConvParams) {
    conv_forward<Elements<TILE_WIDE, TILE_NARROW>>(p);
}
