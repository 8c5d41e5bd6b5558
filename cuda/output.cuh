// The end of every product: C = activation(alpha * sum + beta * C + bias), rounded once.

#pragma once

#include "activation.cuh"

// Writes up to four neighbouring columns of one matrix of C, a row at a time.
class ColumnWriter {
  public:
    // `len` of the columns from `column` exist, in a matrix of `n`.
    DEVICE ColumnWriter(const Output &output, uint32_t batch, uint32_t split, uint32_t n,
                        uint32_t column, uint32_t len)
        : output(output), len(len),
          first(split * output.split_stride + batch * output.c.batch_stride + column) {
        const float *biases = global<const float>(output.bias) + (uint64_t{batch} * n + column);
#pragma unroll
        for (uint32_t i = 0; i < QUAD; ++i)
            bias.at[i] = output.bias != 0 && i < len ? biases[i] : 0.0f;
    }

    DEVICE void write(uint32_t row, Quad sums) const {
        const uint64_t offset = first + row * output.c.row_stride;
#pragma unroll
        for (uint32_t i = 0; i < QUAD; ++i)
            sums.at[i] = fmaf(output.alpha, sums.at[i], bias.at[i]);
        if (output.beta != 0.0f) {
            // Saying so lets the compiler leave the other roundings out.
            Tensor unrounded = output.c.tensor;
            unrounded.rounding = FORMAT_F32;
            add_product(sums, output.beta, load_quad(unrounded, offset, len));
        }
        store_quad(output.c.tensor, offset, len, activate(output.activation, sums));
    }

  private:
    const Output &output;
    uint32_t len;
    uint64_t first;
    Quad bias;
};
