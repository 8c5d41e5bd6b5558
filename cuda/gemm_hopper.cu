// C[m,n] = activation(alpha * A[m,k] B[k,n] + beta * C + bias) in f16 or bf16, for sm_90a alone.
//
// Names give the orders as in gemm.cu. Each multiprocessor runs one block, which takes tiles of
// 128 x 256 or 128 x 128 in turn until none is left. One thread of its first four warps has the
// copy engine fill a ring of stages. Each other four warps own 64 rows, which tensor cores multiply
// straight from the ring. Those cores bound the speed, and stand idle during an epilogue.

#include "block.cuh"
#include "hopper/epilogue.cuh"
#include "hopper/ring.cuh"

constexpr uint32_t CONSUMERS = HOPPER_ROWS / ptx::WGMMA_ROWS;
constexpr uint32_t CONSUMER_WARPS = CONSUMERS * ptx::WARPGROUP / WARP;
static_assert(HOPPER_THREADS == (1 + CONSUMERS) * ptx::WARPGROUP);
// Each thread starts with 168 registers. A consumer needs 128 for its sums alone.
constexpr int PRODUCER_REGISTERS = 40, CONSUMER_REGISTERS = 232;
static_assert(PRODUCER_REGISTERS + CONSUMERS * CONSUMER_REGISTERS <= (1 + CONSUMERS) * 168);

// The scheduler. Both roles call `work(block, depths)` for the same tiles in the same order, which
// only the sizes decide.
template <class Work> DEVICE void each_tile(const HopperParams &p, Work work) {
#pragma unroll 1
    for (uint32_t tile = blockIdx.x; tile < p.tiles; tile += gridDim.x) {
        const Block block(p.product, tile);
        work(block, share(p.product.k, HOPPER_BOX, p.product.splits, block.split));
    }
}

template <int FORMAT, int COLUMNS, Major A, Major B> struct Roles {
    using TileA = BoxedTile<HOPPER_ROWS, A>;
    using TileB = BoxedTile<COLUMNS, B>;
    using Stages = Ring<TileA::BYTES + TileB::BYTES>;

    static DEVICE void produce(const HopperParams &p, Stages ring) {
        ptx::prefetch_map(p.a);
        ptx::prefetch_map(p.b);
        each_tile(p, [&](const Block &block, Range depths) {
#pragma unroll 1
            for (uint32_t k = depths.begin; k < depths.end; k += HOPPER_BOX, ring.advance()) {
                const uint32_t full = ring.begin_filling();
                TileA::load(ring.stage(), p.a, block.batch * p.a_step,
                            block.tile_down * HOPPER_ROWS, k, full);
                TileB::load(ring.stage() + TileA::BYTES, p.b, block.batch * p.b_step,
                            block.tile_across * COLUMNS, k, full);
            }
        });
    }

    // One stage's products are still running when the next stage's start. `depths` is not empty.
    static DEVICE void sum(float (&sums)[COLUMNS / 2], Stages &ring, uint32_t row, Range depths) {
        ptx::pin(sums);
#pragma unroll 1
        for (uint32_t k = depths.begin; k < depths.end; k += HOPPER_BOX, ring.advance()) {
            ring.await_full();
            ptx::begin_products();
#pragma unroll
            for (uint32_t step = 0; step < HOPPER_BOX; step += ptx::WGMMA_DEPTH)
                ptx::start_product<FORMAT, TileA::BY_LINE, TileB::BY_LINE>(
                    sums, TileA::describe(ring.stage(), row, step),
                    TileB::describe(ring.stage() + TileA::BYTES, 0, step));
            ptx::commit_products();
            ptx::wait_for_products<1>();
            if (k != depths.begin) ring.release_last();
        }
        ptx::wait_for_products<0>();
        ptx::pin(sums);
        ring.release_last();
    }

    // `warp` counts from the first consumer's first.
    static DEVICE void consume(const HopperParams &p, Stages ring, uint32_t warp, uint32_t patch) {
        const uint32_t own_row = warp * HOPPER_STORE_ROWS;
        each_tile(p, [&](const Block &block, Range depths) {
            float sums[COLUMNS / 2] = {};
            sum(sums, ring, own_row / ptx::WGMMA_ROWS * ptx::WGMMA_ROWS, depths);
            const ptx::Corner corner = {block.tile_across * COLUMNS,
                                        block.tile_down * HOPPER_ROWS + own_row, block.batch};
            if (p.c_is_mapped)
                store_boxes<FORMAT>(p, sums, patch, corner);
            else
                store_quads(p, sums, patch, corner, block.split);
        });
        // The patch must outlast the stores that read it.
        if (threadIdx.x % WARP == 0) ptx::wait_for_stores<0>();
    }

    static DEVICE void run(const HopperParams &p) {
        constexpr uint32_t TO_BARRIERS = HOPPER_RING_BYTES + CONSUMER_WARPS * PATCH_BYTES;
        static_assert(SWIZZLE_BYTES + TO_BARRIERS + Stages::BARRIER_BYTES <= HOPPER_SHARED_BYTES);
        extern __shared__ uint8_t shared[];
        const uint32_t start = (ptx::shared_address(shared) + SWIZZLE_BYTES - 1) & -SWIZZLE_BYTES;
        const Stages ring(start, start + TO_BARRIERS);
        if (threadIdx.x == 0) ring.init(CONSUMER_WARPS);
        __syncthreads();

        // The shuffle shows the assembler that all lanes agree, so it keeps descriptors in the
        // warp's own registers, where tensor cores want them.
        const uint32_t warp = __shfl_sync(ALL_LANES, threadIdx.x / WARP, 0);
        if (warp < ptx::WARPGROUP / WARP) {
            ptx::shrink_registers<PRODUCER_REGISTERS>();
            if (warp == 0 && ptx::elect()) produce(p, ring);
        } else {
            ptx::grow_registers<CONSUMER_REGISTERS>();
            const uint32_t own = warp - ptx::WARPGROUP / WARP;
            consume(p, ring, own, start + HOPPER_RING_BYTES + own * PATCH_BYTES);
        }
    }
};

#define EACH_TILE(name, FORMAT, ...)                                                               \
    KERNEL(name##_wide, HopperParams, HOPPER_THREADS, 1) {                                         \
        Roles<FORMAT, HOPPER_WIDE, __VA_ARGS__>::run(p);                                           \
    }                                                                                              \
    KERNEL(name##_narrow, HopperParams, HOPPER_THREADS, 1) {                                       \
        Roles<FORMAT, HOPPER_NARROW, __VA_ARGS__>::run(p);                                         \
    }

#define EACH_ORDER(name, FORMAT)                                                                   \
    EACH_TILE(name##_kk, FORMAT, Major::K, Major::K)                                               \
    EACH_TILE(name##_kn, FORMAT, Major::K, Major::LINE)                                            \
    EACH_TILE(name##_mk, FORMAT, Major::LINE, Major::K)                                            \
    EACH_TILE(name##_mn, FORMAT, Major::LINE, Major::LINE)

EACH_ORDER(gemm_hopper_f16, FORMAT_F16)
EACH_ORDER(gemm_hopper_bf16, FORMAT_BF16)
