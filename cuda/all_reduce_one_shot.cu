// All-reduce in one step: each rank sends its whole array to every other, and adds them all in
// order of rank. It sends n-1 times the array, so it suits small ones, and any between two GPUs.

#include "comm/steps.cuh"

COLLECTIVE(all_reduce_one_shot) {
    Steps steps(p);
    const uint64_t whole[] = {0, p.len};
    steps.for_rounds(SLICES, [&](uint64_t offset) {
        steps.for_slices(whole, 0, offset, [&](Chunk chunk) {
            steps.run(Copy{chunk.bytes, p.output + chunk.offset, NOBODY, NOWHERE, steps.peers()});
        });
        steps.for_slices(whole, 0, offset, [&](Chunk chunk) {
            const uint64_t data = p.output + chunk.offset;
            steps.run(Reduce{chunk.bytes, data, steps.peers(), NOBODY, data, NOBODY});
        });
    });
}
