// Copies from global to shared memory that pass through no register. They need sm_80.

#pragma once

#include "../common.cuh"

namespace ptx {

// Starts a copy of 16 bytes. Unless `wanted`, it reads nothing and writes zeros.
DEVICE void copy_async(uint32_t to, uint64_t from, bool wanted) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
                 "r"(wanted ? 16 : 0));
}

// Closes a group of this thread's copies.
DEVICE void commit_copies() { asm volatile("cp.async.commit_group;"); }

// Waits until only the newest `PENDING` of this thread's groups may be unfinished.
template <int PENDING> DEVICE void wait_for_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

} // namespace ptx
