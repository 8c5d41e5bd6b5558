// The stages through which tiles pass from the producer to the consumers.
//
//   producer                                 each consumer warp
//   wait until the stage is empty            wait until the stage is full
//   announce its bytes, start the copies     multiply, wait for the product, arrive at `empty`
//
// Each side keeps its own place, from one tile of C to the next, so the producer loads the next
// tile's operands during this one's epilogue.

#pragma once

#include "../ptx/copy_tensor.cuh"
#include "../ptx/mbarrier.cuh"

template <uint32_t STAGE_BYTES> class Ring {
    static constexpr uint32_t STAGES = HOPPER_RING_BYTES / STAGE_BYTES;
    static_assert(STAGES >= 2, "a consumer holds one stage while it waits for the next");

  public:
    static constexpr uint32_t BARRIER_BYTES = 2 * STAGES * ptx::MBARRIER_BYTES;

    DEVICE Ring(uint32_t stages, uint32_t barriers) : stages(stages), barriers(barriers) {}

    // One thread calls this, before a barrier for the whole block.
    DEVICE void init(uint32_t consumer_warps) const {
#pragma unroll
        for (uint32_t stage = 0; stage < STAGES; ++stage) {
            ptx::init_barrier(full_at(stage), 1);
            ptx::init_barrier(empty_at(stage), consumer_warps);
        }
        ptx::publish_shared();
    }

    DEVICE uint32_t stage() const { return stages + index * STAGE_BYTES; }

    // Gives the barrier that the copies into this stage must name. On the first lap it does not
    // wait, since a new barrier acts as if it had just ended an odd phase.
    DEVICE uint32_t begin_filling() const {
        ptx::await_phase(empty_at(index), lap ^ 1);
        ptx::arrive_and_expect(full_at(index), STAGE_BYTES);
        return full_at(index);
    }

    DEVICE void await_full() const { ptx::await_phase(full_at(index), lap); }

    DEVICE void advance() {
        if (++index == STAGES) index = 0, lap ^= 1;
    }

    // Gives back the stage before this one.
    DEVICE void release_last() const {
        if (threadIdx.x % WARP == 0) ptx::arrive(empty_at((index == 0 ? STAGES : index) - 1));
    }

  private:
    DEVICE uint32_t full_at(uint32_t stage) const { return barriers + stage * ptx::MBARRIER_BYTES; }
    DEVICE uint32_t empty_at(uint32_t stage) const { return full_at(STAGES + stage); }

    uint32_t stages, barriers, index = 0, lap = 0;
};
