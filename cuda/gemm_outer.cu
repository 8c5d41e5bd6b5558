// C[m,n] = activation(alpha * A[m,k] B[k,n] + beta * C + bias), for k up to 8 and N contiguous in
// B.
//
// This is a linear layer's weight gradient at a small batch. A block owns 32 rows by 1024 columns,
// and keeps its part of A in shared memory. A thread keeps four columns of B in registers. Writing
// C bounds the speed.

#include "block.cuh"
#include "output.cuh"

KERNEL(gemm_outer, OuterParams, BLOCK_THREADS, 2) {
    const auto &[product, a, b, output] = p.gemm;
    const Block block(product);
    const uint32_t top = block.tile_down * OUTER_ROWS, rows = min(product.m - top, OUTER_ROWS);
    const uint32_t column = (block.tile_across * BLOCK_THREADS + threadIdx.x) * QUAD;
    const uint32_t columns = quad_len(column, product.n);

    static_assert(OUTER_ROWS * THIN_MOST == BLOCK_THREADS, "each thread loads one element of A");
    __shared__ float left[THIN_MOST][OUTER_ROWS];
    if (const uint32_t row = threadIdx.x % OUTER_ROWS, k = threadIdx.x / OUTER_ROWS;
        row < rows && k < product.k) {
        const uint64_t offset =
            p.a_is_transposed ? k * a.row_stride + top + row : (top + row) * a.row_stride + k;
        left[k][row] = load(a.tensor, block.batch * a.batch_stride + offset);
    }
    Quad right[THIN_MOST];
#pragma unroll
    for (uint32_t k = 0; k < THIN_MOST; ++k) {
        const uint64_t offset = block.batch * b.batch_stride + k * b.row_stride + column;
        right[k] = load_quad(b.tensor, offset, k < product.k ? columns : 0);
    }
    __syncthreads();

    if (columns == 0) return;
    const ColumnWriter writer(output, block.batch, 0, product.n, column, columns);
#pragma unroll 1
    for (uint32_t row = 0; row < rows; ++row) {
        Quad sums = {};
#pragma unroll
        for (uint32_t k = 0; k < THIN_MOST; ++k)
            if (k < product.k) add_product(sums, left[k][row], right[k]);
        writer.write(top + row, sums);
    }
}
