// The second half of the ring: each rank's input goes round, and a rank sends all shares but one.

#include "comm/ring.cuh"

COLLECTIVE(all_gather) {
    Steps steps(p);
    const Ranks next = only(steps.ahead(1));
    steps.for_rounds(SLICES, [&](uint64_t offset) {
        steps.for_slices(p.output_shares, steps.rank, offset, [&](Chunk chunk) {
            const uint64_t source = p.input + (chunk.offset - p.output_shares[steps.rank]);
            steps.run(Copy{chunk.bytes, source, NOBODY, p.output + chunk.offset, next});
        });
        gather_round_the_ring(steps, p, offset);
    });
}
