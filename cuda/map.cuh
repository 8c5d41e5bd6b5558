// The loop of an element-wise kernel.

#pragma once

#include "tensor.cuh"

constexpr uint32_t QUADS_EACH = BLOCK_ELEMENTS / BLOCK_THREADS / QUAD;

// The offset of this thread's quad `i`, within the `BLOCK_ELEMENTS` of block `block`.
DEVICE uint64_t quad_offset(uint32_t block, uint32_t i) {
    return uint64_t{block} * BLOCK_ELEMENTS + (i * BLOCK_THREADS + threadIdx.x) * QUAD;
}

// Writes `function(from, dy)`. All of a thread's loads are issued before it uses the first.
template <bool READS_DY, class Function> DEVICE void map(const MapParams &p, Function function) {
    uint4 from[QUADS_EACH], dy[QUADS_EACH] = {};
#pragma unroll
    for (uint32_t i = 0; i < QUADS_EACH; ++i) {
        const uint64_t offset = quad_offset(blockIdx.x, i);
        from[i] = fetch_quad(p.from, offset, quad_len(offset, p.len));
        if (READS_DY) dy[i] = fetch_quad(p.dy, offset, quad_len(offset, p.len));
    }
#pragma unroll
    for (uint32_t i = 0; i < QUADS_EACH; ++i) {
        const uint64_t offset = quad_offset(blockIdx.x, i);
        const Quad to = function(decode_quad(p.from, from[i]), decode_quad(p.dy, dy[i]));
        store_quad(p.to, offset, quad_len(offset, p.len), to);
    }
}
