// db[column] = sum over rows of dZ[row, column], where dZ = dY * activation'(Z).
//
// The start of a linear layer's backward pass: one pass takes dY through the activation, writes dZ
// for the two products, and sums the bias's gradient. With no activation it only sums, as a
// convolution needs. Memory bounds the speed.

#include "columns.cuh"
#include "output.cuh"

KERNEL(column_sums, ColumnSumsParams, BLOCK_THREADS, 4) {
    const ColumnBlock block(p.columns);
    Quad total;
    const bool has_total = block.sum(total, [&](uint32_t row) {
        const uint64_t offset = uint64_t{row} * p.columns.columns + block.column;
        if (p.activation.kind == ACTIVATION_NONE) return load_quad(p.dy, offset, block.len);
        const uint4 dy = fetch_quad(p.dy, offset, block.len);
        const Quad y = load_quad(p.y, offset, block.len);
        Quad dz = through(p.activation, y, decode_quad(p.dy, dy));
        store_quad(p.dz, offset, block.len, dz);
        // The bias sees the same dZ as the products.
#pragma unroll
        for (float &value : dz.at)
            value = round_to(p.dz.format, value);
        return dz;
    });
    if (has_total && p.output.c.tensor.data != 0)
        ColumnWriter(p.output, 0, block.split, 0, block.column, block.len).write(0, total);
}
