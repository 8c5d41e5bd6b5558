// C[m,n] = activation(alpha * A[m,k] B[k,n] + beta * C + bias), for m of 1 to 8.
//
// B is read once, straight into registers, and that bounds the speed. A is small, has K contiguous,
// and stays in cache. An f32 B is rounded as it is read, so a linear layer needs no narrow copy of
// its weights. `dots` is for a B with K contiguous, and `rows` for one with N contiguous.

#include "block.cuh"
#include "output.cuh"

// A thread has this many quads of B in flight, and uses each quad of A on all of them.
constexpr uint32_t LOADS = 4;
static_assert(DOTS_COLUMNS == LOADS && LOADS == QUAD && THIN_MOST * LOADS == WARP);

// Calls `use(row, left, right)` with each row's quad of A at depth `k`, and the quads of B that
// are on their way in `bits`. A's loads join those, so a trip waits for memory only once.
template <class Use>
DEVICE void each_row(const GemmParams &p, uint32_t batch, uint32_t k, uint32_t len,
                     const uint4 (&bits)[LOADS], Use use) {
    const uint64_t first = batch * p.a.batch_stride + k;
    uint4 rows[THIN_MOST] = {};
#pragma unroll
    for (uint32_t row = 0; row < THIN_MOST; ++row)
        if (row < p.product.m)
            rows[row] = fetch_quad(p.a.tensor, first + row * p.a.row_stride, len);
    Quad right[LOADS];
#pragma unroll
    for (uint32_t i = 0; i < LOADS; ++i)
        right[i] = decode_quad(p.b.tensor, bits[i]);
#pragma unroll
    for (uint32_t row = 0; row < THIN_MOST; ++row)
        if (row < p.product.m) use(row, decode_quad(p.a.tensor, rows[row]), right);
}

// Lane `i` gets the warp's total of `values[i]`. Each exchange halves the values that a lane keeps.
template <uint32_t KEPT = WARP / 2> DEVICE float sum_across(float (&values)[WARP]) {
    const bool upper = (threadIdx.x & KEPT) != 0;
#pragma unroll
    for (uint32_t i = 0; i < KEPT; ++i) {
        const float low = values[i], high = values[i + KEPT];
        values[i] = (upper ? high : low) + __shfl_xor_sync(ALL_LANES, upper ? low : high, KEPT);
    }
    if constexpr (KEPT > 1) sum_across<KEPT / 2>(values);
    return values[0];
}

// A team of warps owns four columns of C, and its lanes lie along K.
KERNEL(gemm_thin_dots, DotsParams, BLOCK_THREADS, 2) {
    const auto &[product, a, b, output] = p.gemm;
    const Block block(product);
    const uint32_t warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
    const uint32_t member = warp % p.team;
    const uint32_t column = (block.tile_across * BLOCK_WARPS + warp - member) / p.team * LOADS;
    const uint32_t columns = quad_len(column, product.n), step = p.team * WARP * QUAD;
    const auto [begin, end] = share(product.k, step, product.splits, block.split);
    const uint64_t first = block.batch * b.batch_stride + column * b.row_stride;

    float sums[WARP] = {};
    for (uint32_t k = begin + (member * WARP + lane) * QUAD; k < end; k += step) {
        const uint32_t len = quad_len(k, end);
        uint4 bits[LOADS];
#pragma unroll
        for (uint32_t j = 0; j < LOADS; ++j)
            bits[j] = fetch_quad(b.tensor, first + j * b.row_stride + k, j < columns ? len : 0);
        each_row(p.gemm, block.batch, k, len, bits,
                 [&](uint32_t row, Quad left, const Quad *right) {
#pragma unroll
                     for (uint32_t j = 0; j < LOADS; ++j)
#pragma unroll
                         for (uint32_t i = 0; i < QUAD; ++i)
                             sums[row * LOADS + j] =
                                 fmaf(left.at[i], right[j].at[i], sums[row * LOADS + j]);
                 });
    }

    __shared__ Quad parts[BLOCK_WARPS][THIN_MOST];
    parts[warp][lane / LOADS].at[lane % LOADS] = sum_across(sums);
    __syncthreads();
    if (member != 0 || lane >= product.m) return;
    Quad total = {};
    for (uint32_t other = warp; other < warp + p.team; ++other)
        total += parts[other][lane];
    ColumnWriter(output, block.batch, block.split, product.n, column, columns).write(lane, total);
}

// A block owns 128 columns of C. Its lanes lie along N, and its warps share K.
KERNEL(gemm_thin_rows, GemmParams, BLOCK_THREADS, 2) {
    const auto &[product, a, b, output] = p;
    const Block block(product);
    const uint32_t warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
    const uint32_t column = (block.tile_across * WARP + lane) * QUAD;
    const uint32_t columns = quad_len(column, product.n), step = BLOCK_WARPS * LOADS;
    const auto [begin, end] = share(product.k, step, product.splits, block.split);
    const uint64_t first = block.batch * b.batch_stride + column;

    Quad sums[THIN_MOST] = {};
    for (uint32_t k = begin + warp * LOADS; k < end; k += step) {
        const uint32_t len = quad_len(k, end);
        uint4 bits[LOADS];
#pragma unroll
        for (uint32_t i = 0; i < LOADS; ++i)
            bits[i] = fetch_quad(b.tensor, first + (k + i) * b.row_stride, i < len ? columns : 0);
        each_row(p, block.batch, k, len, bits, [&](uint32_t row, Quad left, const Quad *right) {
#pragma unroll
            for (uint32_t i = 0; i < LOADS; ++i)
                add_product(sums[row], left.at[i], right[i]);
        });
    }

    static_assert(BLOCK_WARPS == THIN_MOST, "each warp finishes one row");
    __shared__ Quad parts[BLOCK_WARPS][THIN_MOST][WARP];
#pragma unroll
    for (uint32_t row = 0; row < THIN_MOST; ++row)
        if (row < product.m) parts[warp][row][lane] = sums[row];
    __syncthreads();
    if (warp >= product.m) return;
    Quad total = {};
#pragma unroll
    for (uint32_t other = 0; other < BLOCK_WARPS; ++other)
        total += parts[other][warp][lane];
    ColumnWriter(output, block.batch, block.split, product.n, column, columns).write(warp, total);
}
