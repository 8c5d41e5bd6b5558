// Writes known words to each peer with the stores that collectives use, and waits for nothing. Peer
// access can be advertised and yet lose them. One block takes each peer.

#include "ptx/global.cuh"

KERNEL(link_probe, ProbeParams, PROBE_WORDS / 4, 1) {
    const uint64_t target = p.targets[blockIdx.x];
    if (target == 0) return;
    const uint32_t word = (p.first + 4 * threadIdx.x) * p.step;
    ptx::store_global(target + 16 * threadIdx.x,
                      {word, word + p.step, word + 2 * p.step, word + 3 * p.step});
}
