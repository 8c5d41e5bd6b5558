// The first half of the ring: each rank gets the sum of its own share, and sends all the others.

#include "comm/ring.cuh"

COLLECTIVE(reduce_scatter) {
    Steps steps(p);
    steps.for_rounds(SLICES, [&](uint64_t offset) {
        reduce_round_the_ring(steps, p, offset, p.output, NOBODY);
    });
}
