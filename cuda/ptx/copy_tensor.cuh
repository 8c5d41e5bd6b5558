// The tensor memory accelerator, which copies a box of a tensor at one thread's word. Needs sm_90.
//
// What lies outside the tensor is loaded as zeros, and is not stored.

#pragma once

#include "../common.cuh"

namespace ptx {

// A box's first element.
struct Corner {
    uint32_t column, row, matrix;
};

DEVICE void prefetch_map(const TensorMap &map) {
    asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// The barrier counts the whole box's bytes as they land.
DEVICE void load_box(uint32_t to, const TensorMap &map, Corner at, uint32_t barrier) {
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%2, %3, %4}], [%5];" ::"r"(to),
                 "l"(&map), "r"(at.column), "r"(at.row), "r"(at.matrix), "r"(barrier)
                 : "memory");
}

// The box is a group of its own.
DEVICE void store_box(const TensorMap &map, Corner at, uint32_t from) {
    asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];\n"
                 "cp.async.bulk.commit_group;" ::"l"(&map),
                 "r"(at.column), "r"(at.row), "r"(at.matrix), "r"(from)
                 : "memory");
}

// Waits until all but this thread's `NEWEST` stores have read their shared memory.
template <int NEWEST> DEVICE void wait_for_stores() {
    asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(NEWEST) : "memory");
}

// Lets copies and tensor cores see what this thread has stored in shared memory.
DEVICE void publish_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

} // namespace ptx
