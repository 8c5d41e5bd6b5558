// The two steps that every collective is made of. Each takes one chunk, with the whole block.
//
// A step whose chunk is empty does nothing, on both sides. Links bound their speed, as long as
// enough loads are in flight.

#pragma once

#include "link.cuh"
#include "unit.cuh"

// Declares a collective. A block may take a whole multiprocessor, and leaves the others to compute.
#define COLLECTIVE(name) KERNEL(name, CollectiveParams, LINK_THREADS, 1)

// The units that a thread loads before it uses the first.
constexpr uint32_t UNITS_EACH = 4;
// An address for a step that does not read, or does not write, this rank's own arrays.
constexpr uint64_t NOWHERE = 0;

// Up to `p.chunk` bytes, at `offset` in an array.
struct Chunk {
    uint64_t offset;
    uint32_t bytes;
};

// Takes a chunk from `source` or else from the one rank in `from`, and gives it to `target` and to
// all of `to`.
struct Copy {
    uint32_t bytes;
    uint64_t source;
    Ranks from;
    uint64_t target;
    Ranks to;
};

// Adds a chunk at `source` and one from each of `from`, in order of rank. Those in `partial` have
// sent partial sums and the rest elements. With a `target`, the sum is whole: it is finished,
// stored, and sent to all of `to`. Without, it is sent as it is.
struct Reduce {
    uint32_t bytes;
    uint64_t source;
    Ranks from, partial;
    uint64_t target;
    Ranks to;
};

template <class Each> DEVICE void for_ranks(Ranks ranks, Each each) {
#pragma unroll 1
    for (; ranks != NOBODY; ranks &= ranks - 1)
        each(__ffs(ranks) - 1);
}

// This thread's units in one pass of the block over a chunk.
struct Pass {
    uint32_t first, bytes;

    // Calls `each(i, offset, bytes)` for each.
    template <class Each> DEVICE void operator()(Each each) const {
#pragma unroll
        for (uint32_t i = 0; i < UNITS_EACH; ++i) {
            const uint32_t offset = first + i * blockDim.x * UNIT;
            if (offset >= bytes) break;
            each(i, offset, min(bytes - offset, UNIT));
        }
    }
};

template <class Each> DEVICE void for_passes(uint32_t bytes, Each each) {
#pragma unroll 1
    for (uint32_t first = threadIdx.x * UNIT; first < bytes;
         first += UNITS_EACH * blockDim.x * UNIT)
        each(Pass{first, bytes});
}

// One block's part in a collective.
class Steps {
  public:
    const uint32_t rank, size;

    DEVICE explicit Steps(const CollectiveParams &p)
        : rank(p.links.rank), size(p.links.size), p(p), link(p.links, shared()) {}

    DEVICE uint32_t ahead(uint32_t hops) const { return (rank + hops) % size; }
    DEVICE uint32_t behind(uint32_t hops) const { return ahead(size - hops); }
    DEVICE Ranks peers() const { return (only(size) - 1) ^ only(rank); }

    // Calls `each(offset)` for this block's runs of `chunks` chunks in `p.len`. Blocks take turns.
    template <class Each> DEVICE void for_rounds(uint32_t chunks, Each each) const {
        const uint64_t round = chunks * p.chunk;
#pragma unroll 1
        for (uint64_t offset = blockIdx.x * round; offset < p.len; offset += gridDim.x * round)
            each(offset);
    }

    // Calls `each(chunk)` for the slices of the round at `offset` in a rank's share.
    template <class Each>
    DEVICE void for_slices(const uint64_t *shares, uint32_t owner, uint64_t offset,
                           Each each) const {
#pragma unroll 1
        for (uint32_t slice = 0; slice < SLICES; ++slice)
            each(chunk_at(shares[owner] + offset + slice * p.chunk, shares[owner + 1]));
    }

    DEVICE Chunk chunk_at(uint64_t offset, uint64_t end) const {
        return {offset,
                static_cast<uint32_t>(offset < end ? min(end - offset, uint64_t{p.chunk}) : 0)};
    }

    DEVICE void run(const Copy step) {
        if (step.bytes == 0 || !link.begin(step.from, step.to)) return;
        for_passes(step.bytes, [&](Pass pass) {
            uint4 units[UNITS_EACH];
            if (step.from == NOBODY)
                load(pass, step.source, units);
            else
                receive(pass, link.slot_from(__ffs(step.from) - 1), units);
            deliver(pass, units, step.target, step.to);
        });
        link.end();
    }

    DEVICE void run(const Reduce step) {
        if (step.bytes == 0 || !link.begin(step.from, step.to)) return;
        const uint32_t format = p.format;
        const Ranks terms = step.from | only(rank), widened = is_half(format) ? step.partial : 0;
        for_passes(step.bytes, [&](Pass pass) {
            Sum sums[UNITS_EACH];
#pragma unroll
            for (Sum &sum : sums)
                sum = empty_sum(format);
            uint4 low[UNITS_EACH], high[UNITS_EACH];
            for_ranks(terms, [&](uint32_t term) {
                if (term == rank)
                    load(pass, step.source, low);
                else
                    receive(pass, link.slot_from(term), low);
                const bool is_wide = widened & only(term);
                if (is_wide) receive(pass, link.slot_from(term) + HIGH, high);
                pass([&](uint32_t i, uint32_t, uint32_t) {
                    const Sum sum = is_wide ? Sum{low[i], high[i]} : as_sum(format, low[i]);
                    sums[i] = add(format, sums[i], sum);
                });
            });
            const bool is_whole = step.target != NOWHERE;
            pass([&](uint32_t i, uint32_t, uint32_t) {
                low[i] = is_whole ? finish_sum(format, sums[i], p.divisor) : sums[i].low;
                high[i] = sums[i].high;
            });
            deliver(pass, low, step.target, step.to);
            if (!is_whole && is_half(format)) send(pass, high, step.to, HIGH);
        });
        link.end();
    }

  private:
    // Where the upper halves of 16-bit numbers' partial sums start in a slot. Their chunks are
    // that long at most.
    static constexpr uint32_t HIGH = SLOT_BYTES / 2;
    using Units = uint4[UNITS_EACH];

    const CollectiveParams &p;
    Link link;

    DEVICE static LinkShared &shared() {
        __shared__ LinkShared memory;
        return memory;
    }

    DEVICE static void load(Pass pass, uint64_t source, Units &units) {
        pass([&](uint32_t i, uint32_t at, uint32_t bytes) {
            units[i] = load_unit(source + at, bytes);
        });
    }

    DEVICE static void receive(Pass pass, uint64_t slot, Units &units) {
        pass([&](uint32_t i, uint32_t at, uint32_t) { units[i] = ptx::load_volatile(slot + at); });
    }

    DEVICE void send(Pass pass, const Units &units, Ranks to, uint32_t start) const {
        for_ranks(to, [&](uint32_t peer) {
            const uint64_t slot = link.slot_to(peer) + start;
            pass(
                [&](uint32_t i, uint32_t at, uint32_t) { ptx::store_global(slot + at, units[i]); });
        });
    }

    DEVICE void deliver(Pass pass, const Units &units, uint64_t target, Ranks to) const {
        send(pass, units, to, 0);
        if (target == NOWHERE) return;
        pass([&](uint32_t i, uint32_t at, uint32_t bytes) {
            store_unit(target + at, bytes, units[i]);
        });
    }
};
