// Sums down the columns of a matrix that is never stored.
//
// Some threads stand side by side, each with four columns, and the rest of the block repeats that
// pattern on the rows below. Blocks share the columns, and parts of the rows.

#pragma once

#include "tensor.cuh"

struct ColumnBlock {
    const Columns &shape;
    // This thread's columns, the block's part of the rows, and what is left of the block's index.
    uint32_t column, len, split, rest;

    DEVICE explicit ColumnBlock(const Columns &shape) : shape(shape), rest(blockIdx.x) {
        const uint32_t across = shape.threads_across;
        column = (take_digit(rest, shape.blocks_across) * across + threadIdx.x % across) * QUAD;
        len = quad_len(column, shape.columns);
        split = take_digit(rest, shape.splits);
    }

    // Adds up `term(row)` over the block's rows, in a fixed order. Returns whether this thread is
    // one of those that are given a `total`.
    template <class Term> DEVICE bool sum(Quad &total, Term term) const {
        const uint32_t across = shape.threads_across, step = BLOCK_THREADS / across;
        const auto [begin, end] = share(shape.rows, step, shape.splits, split);
        total = {};
#pragma unroll 1
        for (uint32_t row = begin + threadIdx.x / across; row < end; row += step)
            total += term(row);

        __shared__ Quad sums[BLOCK_THREADS];
        for (uint32_t half = BLOCK_THREADS / 2; half >= across; half /= 2) {
            if (threadIdx.x >= half && threadIdx.x < 2 * half) sums[threadIdx.x] = total;
            __syncthreads();
            if (threadIdx.x < half) total += sums[threadIdx.x + half];
        }
        return threadIdx.x < across;
    }
};
