// C[m,n] = activation(alpha * A[m,k] B[k,n] + beta * C + bias), for a batch of matrices.
//
// The last two letters of a kernel's name are the contiguous index of A and of B. A linear layer is
// `kk`, its input gradient `kn` and its weight gradient `mn`. A block owns a 128 x 128 tile of C,
// or 64 x 64 in the small kernels and where operands are loaded element by element. See
// product/main_loop.cuh.

#include "product/main_loop.cuh"

template <class Config, Major A, Major B> DEVICE void gemm(const GemmParams &p) {
    const Product &product = p.product;
    const Block block(product);
    multiply<Config>(block, {product.m, product.n, product.k}, product.splits,
                     MatrixSource<A>{p.a, block.batch, product.m},
                     MatrixSource<B>{p.b, block.batch, product.n}, p.output);
}

#define EACH_ORDER(KIND, name, size, ...)                                                          \
    KIND(name##_kk##size, GemmParams) { gemm<__VA_ARGS__, Major::K, Major::K>(p); }                \
    KIND(name##_kn##size, GemmParams) { gemm<__VA_ARGS__, Major::K, Major::LINE>(p); }             \
    KIND(name##_mk##size, GemmParams) { gemm<__VA_ARGS__, Major::LINE, Major::K>(p); }             \
    KIND(name##_mn##size, GemmParams) { gemm<__VA_ARGS__, Major::LINE, Major::LINE>(p); }

#define DECLARE(name, FORMAT)                                                                      \
    EACH_ORDER(PRODUCT_KERNEL, gemm_##name, , Pipelined<FORMAT, TILE_WIDE, TILE_WIDE>)             \
    EACH_ORDER(SMALL_KERNEL, gemm_##name, _small, Small<FORMAT>)
EACH_FORMAT(DECLARE)
EACH_ORDER(PRODUCT_KERNEL, gemm_elements, , Elements<TILE_NARROW, TILE_NARROW>)
