// All-reduce up and down two binary trees, in 2 log n steps.
//
// Even blocks use a tree whose nodes are the ranks in heap order, and odd blocks its mirror image.
// A rank with children in one tree is a leaf of the other, so each sends twice the array at most,
// and both ways of every link are busy. Chunks flow up one behind another, and then down.

#include "comm/steps.cuh"

COLLECTIVE(all_reduce_tree) {
    Steps steps(p);
    const uint32_t size = steps.size;
    // From a rank to its node, and back.
    const auto mirror = [=](uint32_t index) { return blockIdx.x % 2 ? size - 1 - index : index; };
    const auto rank_at = [=](uint32_t node) { return node < size ? only(mirror(node)) : NOBODY; };
    const auto if_inner = [=](uint32_t node) {
        return 2 * node + 1 < size ? rank_at(node) : NOBODY;
    };

    const uint32_t node = mirror(steps.rank), left = 2 * node + 1, right = left + 1;
    const Ranks parent = node > 0 ? rank_at((node - 1) / 2) : NOBODY;
    const Ranks children = rank_at(left) | rank_at(right);
    const Ranks partial = if_inner(left) | if_inner(right);

    steps.for_rounds(1, [&](uint64_t offset) {
        const uint32_t bytes = steps.chunk_at(offset, p.len).bytes;
        const uint64_t data = p.output + offset;
        if (children == NOBODY)
            steps.run(Copy{bytes, data, NOBODY, NOWHERE, parent});
        else
            steps.run(Reduce{bytes, data, children, partial, parent ? NOWHERE : data, parent});
    });
    steps.for_rounds(1, [&](uint64_t offset) {
        const uint32_t bytes = steps.chunk_at(offset, p.len).bytes;
        const uint64_t data = p.output + offset;
        steps.run(Copy{bytes, data, parent, parent ? data : NOWHERE, children});
    });
}
