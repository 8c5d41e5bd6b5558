// The root's array flows along a chain of the ranks, so each sends it once at most.

#include "comm/steps.cuh"

COLLECTIVE(broadcast) {
    Steps steps(p);
    const Ranks previous = steps.rank == p.root ? NOBODY : only(steps.behind(1));
    const Ranks next = steps.ahead(1) == p.root ? NOBODY : only(steps.ahead(1));
    steps.for_rounds(1, [&](uint64_t offset) {
        const uint32_t bytes = steps.chunk_at(offset, p.len).bytes;
        const uint64_t data = p.output + offset;
        steps.run(Copy{bytes, data, previous, previous ? data : NOWHERE, next});
    });
}
