// Some of gradwire's collectives, and a kernel that lays out their parameters for the test.

#include "all_reduce_one_shot.cu"
#include "all_reduce_ring.cu"
#include "all_reduce_tree.cu"
#include "broadcast.cu"

// A sum of `bytes` of f32 in place, in chunks that give each slot several messages.
extern "C" __global__ void prepare(CollectiveParams *out, const uint64_t *inboxes, uint64_t slots,
                                   uint64_t ledger, uint64_t signals, uint64_t data, uint64_t bytes,
                                   uint64_t rank, uint64_t size, uint64_t is_shared_out) {
    CollectiveParams &p = *out;
    for (uint32_t peer = 0; peer < size; ++peer) {
        p.links.inboxes[peer] = inboxes[peer];
        p.input_shares[peer + 1] = p.output_shares[peer + 1] = bytes / size * (peer + 1);
    }
    p.links.slots = slots;
    p.links.ledger = ledger;
    p.links.signals = signals;
    p.links.rank = rank;
    p.links.size = size;
    p.input = p.output = data;
    p.len = is_shared_out ? bytes / size : bytes;
    p.chunk = 1024;
    p.format = FORMAT_F32;
    p.divisor = 1;
}
