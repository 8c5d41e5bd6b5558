// Copies a tensor into another format, rounding to nearest: one pass, bound by memory.

#include "map.cuh"

KERNEL(convert, MapParams, BLOCK_THREADS, 4) {
    map<false>(p, [](const Quad &from, const Quad &) { return from; });
}
