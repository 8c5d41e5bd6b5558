// Taking a warp's 16 rows of sums to C, a band of 64 columns at a time, through a patch of shared
// memory that is the warp's own. Both ways do the same arithmetic.

#pragma once

#include "../output.cuh"
#include "../ptx/shared.cuh"
#include "tile.cuh"

constexpr uint32_t PATCH_BYTES = HOPPER_STORE_ROWS * HOPPER_BOX * sizeof(float);
// A lane's sums in one band.
constexpr int BAND_SUMS = HOPPER_STORE_ROWS * HOPPER_BOX / WARP;

// For a C in the operands' format that is only written. Each band is finished in registers, and the
// copy engine stores it from one half of the patch while the warp goes on with the other.
template <int FORMAT, int N>
DEVICE void store_boxes(const HopperParams &p, const float (&sums)[N], uint32_t patch,
                        ptx::Corner corner) {
    static_assert(N / BAND_SUMS % 2 == 0, "each tile must start in the same half");
    const Output &output = p.output;
    const uint32_t lane = threadIdx.x % WARP, n = p.product.n;
    const float *biases = global<const float>(output.bias) + uint64_t{corner.matrix} * n;
    // Only the part that names the sums' registers is unrolled, or the code would outgrow its
    // cache.
#pragma unroll 1
    for (int band = 0; band < N / BAND_SUMS; ++band, corner.column += HOPPER_BOX) {
        float bias[BAND_SUMS / 2] = {}, values[BAND_SUMS] = {};
        if (output.bias != 0) {
#pragma unroll
            for (int i = 0; i < BAND_SUMS / 2; ++i)
                bias[i] =
                    __ldg(biases + min(corner.column + i / 2 * 8 + lane % 4 * 2 + i % 2, n - 1));
        }
#pragma unroll
        for (int other = 0; other < N / BAND_SUMS; ++other) {
            if (other != band) continue;
#pragma unroll
            for (int i = 0; i < BAND_SUMS; ++i)
                values[i] =
                    fmaf(output.alpha, sums[other * BAND_SUMS + i], bias[i / 4 * 2 + i % 2]);
        }
        activate_all(output.activation, values);

        const uint32_t box = patch + band % 2 * (PATCH_BYTES / 2), row = lane % HOPPER_STORE_ROWS;
        if (lane == 0) ptx::wait_for_stores<1>();
        __syncwarp();
#pragma unroll
        for (int i = 0; i < BAND_SUMS; i += 8) {
            uint32_t pairs[4];
#pragma unroll
            for (int j = 0; j < 4; ++j)
                pairs[j] = ptx::pack<FORMAT>(values[i + 2 * j], values[i + 2 * j + 1]);
            const uint32_t chunk = i / 4 + lane / HOPPER_STORE_ROWS;
            ptx::store_matrices(box + row * BOX_ROW_BYTES + (chunk ^ row % 8) * CHUNK_BYTES, pairs);
        }
        ptx::publish_shared();
        __syncwarp();
        if (lane == 0) ptx::store_box(p.c, corner, box);
    }
}

// For any other C. The patch holds a band's f32 sums, so that each lane writes four neighbouring
// columns, as in the other products.
template <int N>
DEVICE void store_quads(const HopperParams &p, const float (&sums)[N], uint32_t patch,
                        ptx::Corner corner, uint32_t split) {
    constexpr uint32_t LANES_ACROSS = HOPPER_BOX / QUAD;
    const uint32_t lane = threadIdx.x % WARP, m = p.product.m, n = p.product.n;
    // Four rows are written together, 32 bytes of each, and the swizzle spreads them over the
    // banks.
    const auto address = [=](uint32_t row, uint32_t column) -> uint32_t {
        return patch + (row * HOPPER_BOX + (column ^ row % 4 * 8)) * sizeof(float);
    };
    const uint32_t rows = min(m - min(corner.row, m), HOPPER_STORE_ROWS);
    // Only the part that names registers is unrolled.
#pragma unroll 1
    for (uint32_t left = 0; left < 2 * N && corner.column + left < n; left += HOPPER_BOX) {
#pragma unroll
        for (int band = 0; band < N / BAND_SUMS; ++band) {
            if (band * HOPPER_BOX != left) continue;
#pragma unroll
            for (int i = 0; i < BAND_SUMS; i += 2)
                ptx::store_shared(address(lane / 4 + i % 4 * 4, i / 4 * 8 + lane % 4 * 2),
                                  sums[band * BAND_SUMS + i], sums[band * BAND_SUMS + i + 1]);
        }
        __syncwarp();
        const uint32_t own = lane % LANES_ACROSS * QUAD, column = corner.column + left + own;
        const ColumnWriter writer(p.output, corner.matrix, split, n, column, quad_len(column, n));
#pragma unroll 2
        for (uint32_t row = lane / LANES_ACROSS; row < rows; row += WARP / LANES_ACROSS) {
            Quad quad;
            ptx::load_shared(address(row, own), quad.at);
            writer.write(corner.row + row, quad);
        }
        __syncwarp();
    }
}
