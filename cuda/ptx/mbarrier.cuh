// Barriers in shared memory, which count both arrivals and the bytes of copies. Needs sm_90.
//
// A phase ends when all its arrivals have come and all the bytes that they announced have landed.

#pragma once

#include "../common.cuh"

namespace ptx {

constexpr uint32_t MBARRIER_BYTES = 8;

DEVICE void init_barrier(uint32_t barrier, uint32_t arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals)
                 : "memory");
}

DEVICE void arrive(uint32_t barrier) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

DEVICE void arrive_and_expect(uint32_t barrier, uint32_t bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
                 : "memory");
}

// Waits until the current phase's number has another parity than this.
DEVICE void await_phase(uint32_t barrier, uint32_t parity) {
    asm volatile("{\n"
                 ".reg .pred over;\n"
                 "AGAIN:\n"
                 "mbarrier.try_wait.parity.shared::cta.b64 over, [%0], %1;\n"
                 "@!over bra AGAIN;\n"
                 "}" ::"r"(barrier),
                 "r"(parity)
                 : "memory");
}

} // namespace ptx
