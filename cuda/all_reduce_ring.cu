// All-reduce round a ring: each rank finishes one share, which then goes round again.
//
// A rank sends 2(n-1)/n of the array, the least possible, in 2(n-1) steps for each round. Blocks
// take turns along the shares, and keep SLICES chunks on the way.

#include "comm/ring.cuh"

COLLECTIVE(all_reduce_ring) {
    Steps steps(p);
    const uint64_t home = p.output + p.output_shares[steps.rank];
    steps.for_rounds(SLICES, [&](uint64_t offset) {
        reduce_round_the_ring(steps, p, offset, home, only(steps.ahead(1)));
        gather_round_the_ring(steps, p, offset);
    });
}
