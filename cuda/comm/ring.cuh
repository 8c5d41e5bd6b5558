// The two halves of a ring, for one round of each rank's share. Every rank sends only to the next.

#pragma once

#include "steps.cuh"

// Each share starts at the rank after its owner, and gains every rank's values on its way home.
// The owner stores it at `home`, and sends it on to `onward`.
DEVICE void reduce_round_the_ring(Steps &steps, const CollectiveParams &p, uint64_t offset,
                                  uint64_t home, Ranks onward) {
    const Ranks previous = only(steps.behind(1)), next = only(steps.ahead(1));
    steps.for_slices(p.input_shares, steps.behind(1), offset, [&](Chunk chunk) {
        steps.run(Copy{chunk.bytes, p.input + chunk.offset, NOBODY, NOWHERE, next});
    });
#pragma unroll 1
    for (uint32_t hops = 2; hops <= steps.size; ++hops) {
        const bool is_home = hops == steps.size;
        steps.for_slices(p.input_shares, steps.behind(hops), offset, [&](Chunk chunk) {
            const uint64_t target = home + (chunk.offset - p.input_shares[steps.rank]);
            steps.run(Reduce{chunk.bytes, p.input + chunk.offset, previous,
                             hops > 2 ? previous : NOBODY, is_home ? target : NOWHERE,
                             is_home ? onward : next});
        });
    }
}

// Stores the other ranks' shares, which their owners have sent, and passes each on until all have
// it.
DEVICE void gather_round_the_ring(Steps &steps, const CollectiveParams &p, uint64_t offset) {
    const Ranks previous = only(steps.behind(1)), next = only(steps.ahead(1));
#pragma unroll 1
    for (uint32_t hops = 1; hops < steps.size; ++hops) {
        const Ranks onward = hops + 1 < steps.size ? next : NOBODY;
        steps.for_slices(p.output_shares, steps.behind(hops), offset, [&](Chunk chunk) {
            steps.run(Copy{chunk.bytes, NOWHERE, previous, p.output + chunk.offset, onward});
        });
    }
}
