// Each rank sends each other its share directly. They start with different peers, so that no GPU is
// sent everything at once.

#include "comm/steps.cuh"

COLLECTIVE(all_to_all) {
    Steps steps(p);
    const uint64_t own = p.output + (p.output_shares[steps.rank] - p.input_shares[steps.rank]);
    steps.for_rounds(SLICES, [&](uint64_t offset) {
#pragma unroll 1
        for (uint32_t hops = 1; hops <= steps.size; ++hops) {
            const uint32_t to = steps.ahead(hops);
            steps.for_slices(p.input_shares, to, offset, [&](Chunk chunk) {
                const uint64_t target = to == steps.rank ? own + chunk.offset : NOWHERE;
                const Ranks peer = only(to) & steps.peers();
                steps.run(Copy{chunk.bytes, p.input + chunk.offset, NOBODY, target, peer});
            });
        }
#pragma unroll 1
        for (uint32_t hops = 1; hops < steps.size; ++hops) {
            const uint32_t from = steps.behind(hops);
            steps.for_slices(p.output_shares, from, offset, [&](Chunk chunk) {
                steps.run(Copy{chunk.bytes, NOWHERE, only(from), p.output + chunk.offset, NOBODY});
            });
        }
    });
}
