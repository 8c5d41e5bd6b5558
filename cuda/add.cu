// to = activation(from + dy): one pass, bound by memory. `to` may be one of the other two.

#include "activation.cuh"
#include "map.cuh"

KERNEL(add, MapParams, BLOCK_THREADS, 3) {
    map<true>(p, [&](Quad a, const Quad &b) {
        a += b;
        return activate(p.activation, a);
    });
}
