// One block's links to the block of the same number on every other GPU.
//
// Each rank has an inbox, in its own memory or the host's. For each block and peer it holds SLOTS
// slots and two counters, all written by that peer alone: how many messages the peer has posted
// here, and how many of this rank's it has taken. So data only ever crosses a link as stores, and
// every spin is on the spinner's own inbox. Counters only grow, from call to call too.
//
//   sender                                    receiver
//   acquire taken > sent - SLOTS              acquire posted > received
//   barrier, fill the slot, barrier           barrier, read the slot, barrier
//   release posted = ++sent                   release taken = ++received
//
// One watching thread acquires and releases for the block, and the barriers pass that on to the
// rest. Thread r watches the messages from rank r, and thread MOST_GPUS + r those to it.
// tests/flag_protocol model-checks these steps.

#pragma once

#include "../ptx/flag.cuh"

// A set of ranks, with one bit for each.
using Ranks = uint32_t;
constexpr Ranks NOBODY = 0;

DEVICE Ranks only(uint32_t rank) { return 1u << rank; }

constexpr uint32_t WATCHERS = 2 * MOST_GPUS;
static_assert(WATCHERS <= WARP, "one warp's vote tells whether any watcher gave up");
// A look at the host's memory takes microseconds, so a wait makes one only once it has grown long.
constexpr uint32_t POLLS_PER_LOOK = 1024;

struct LinkShared {
    // By watcher, the slot of the message in hand.
    uint64_t slots[WATCHERS];
    bool broken;
};

class Link {
  public:
    DEVICE Link(const Links &links, LinkShared &shared) : links(links), shared(shared) {
        broken = ledger()[WATCHERS] != 0;
        if (threadIdx.x < WATCHERS) count = ledger()[threadIdx.x];
    }

    DEVICE ~Link() {
        if (threadIdx.x < WATCHERS) ledger()[threadIdx.x] = count;
    }

    // Waits for a message from each of `from`, and for a free slot at each of `to`. Returns false
    // if the host has aborted the wait. Then the block sends nothing more, in later calls either,
    // so no peer can take a wrong message for a right one.
    DEVICE bool begin(Ranks from, Ranks to) {
        if (broken) return false;
        watching = threadIdx.x < WATCHERS && ((from | to << MOST_GPUS) >> threadIdx.x & 1);
        if (threadIdx.x < WARP) {
            bool gave_up = false;
            if (watching) {
                gave_up = !await();
                const uint64_t slots = sends() ? at_peer(links.slots, SLOTS * SLOT_BYTES)
                                               : at_home(links.slots, SLOTS * SLOT_BYTES);
                shared.slots[threadIdx.x] = slots + count % SLOTS * SLOT_BYTES;
            }
            gave_up = __any_sync(ALL_LANES, gave_up);
            if (threadIdx.x == 0) shared.broken = gave_up;
        }
        __syncthreads();
        broken = shared.broken;
        if (broken && threadIdx.x == 0) ledger()[WATCHERS] = 1;
        return !broken;
    }

    DEVICE uint64_t slot_from(uint32_t rank) const { return shared.slots[rank]; }
    DEVICE uint64_t slot_to(uint32_t rank) const { return shared.slots[MOST_GPUS + rank]; }

    // Posts the messages that were written, and frees the slots that were read.
    DEVICE void end() {
        __syncthreads();
        if (watching) ptx::store_release(counter(at_peer(links.counters, PAIR), sends()), ++count);
    }

  private:
    static constexpr uint32_t PAIR = 2 * COUNTER_BYTES;

    const Links &links;
    LinkShared &shared;
    // A watcher's messages so far, and what it last acquired of the peer's count.
    uint64_t count = 0, seen = 0;
    bool watching, broken;

    DEVICE static bool sends() { return threadIdx.x >= MOST_GPUS; }
    DEVICE static uint32_t peer() { return threadIdx.x % MOST_GPUS; }

    DEVICE uint64_t *ledger() const {
        return global<uint64_t>(links.ledger) + blockIdx.x * LEDGER_WORDS;
    }

    // This block's `bytes` in the area of `owner`'s inbox at `start`, which `writer` writes.
    DEVICE uint64_t place(uint32_t owner, uint32_t writer, uint64_t start, uint32_t bytes) const {
        const uint32_t channel = blockIdx.x * (links.size - 1) + writer - (writer > owner);
        return links.inboxes[owner] + start + uint64_t{channel} * bytes;
    }

    DEVICE uint64_t at_home(uint64_t start, uint32_t bytes) const {
        return place(links.rank, peer(), start, bytes);
    }

    DEVICE uint64_t at_peer(uint64_t start, uint32_t bytes) const {
        return place(peer(), links.rank, start, bytes);
    }

    DEVICE static uint64_t counter(uint64_t pair, bool posted) {
        return pair + (posted ? 0 : COUNTER_BYTES);
    }

    DEVICE bool await() {
        const uint64_t lead = sends() ? SLOTS : 0;
        if (seen + lead > count) return true;
        const uint64_t flag = counter(at_home(links.counters, PAIR), !sends());
        const uint64_t stall =
            links.signals + 8 * (FIRST_STALL + blockIdx.x * WATCHERS + threadIdx.x);
        bool stalled = false;
        // An acquire empties the multiprocessor's cache, which other kernels share, so only the
        // last load is one.
        for (uint32_t polls = 1; ptx::load_relaxed(flag) + lead <= count; ++polls) {
            if (polls % POLLS_PER_LOOK != 0) continue;
            const bool aborted = ptx::load_relaxed(links.signals) != 0;
            ptx::store_relaxed(stall, aborted ? STALL_ABANDONED : count + 1);
            if (aborted) return false;
            stalled = true;
        }
        if (stalled) ptx::store_relaxed(stall, 0);
        seen = ptx::load_acquire(flag);
        return true;
    }
};
