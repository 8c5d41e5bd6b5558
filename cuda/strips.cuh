// A pass down a matrix of pixels by channels.
//
// A few threads stand side by side, and the rest of the block repeats that pattern on the rows
// below. So a thread keeps its channels, and holds their numbers in registers. For what is done
// once for each channel, the block's first threads each look after one column of the strip.

#pragma once

#include "access.cuh"

// A number for each column of a block's strip, in shared memory.
struct alignas(16) StripRow {
    float at[STRIP_COLUMNS];
};

// The rows of one part of the matrix.
DEVICE Range rows_of(const Strips &shape, uint32_t split) {
    const uint32_t begin = split * shape.rows_each;
    return {begin, begin + min(shape.rows_each, shape.rows - begin)};
}

// Where a block leaves a column's two numbers, for a second kernel to add up.
DEVICE float2 &partial(const Strips &shape, uint32_t column, uint32_t split) {
    return global<float2>(shape.partials)[uint64_t{column} * shape.splits + split];
}

// Gives a whole warp the f64 totals of `term(split, partial)` over a column's splits.
template <class Term> DEVICE double2 add_partials(const Strips &shape, uint32_t column, Term term) {
    double2 total = {};
    // Enough for the splits of a large GPU to be in flight at once.
    constexpr uint32_t IN_FLIGHT = 9;
#pragma unroll 1
    for (uint32_t first = threadIdx.x % WARP; first < shape.splits; first += IN_FLIGHT * WARP) {
        float2 parts[IN_FLIGHT] = {};
        const auto each = [&](auto body) {
            unrolled<IN_FLIGHT>([&](uint32_t i) {
                if (first + i * WARP < shape.splits) body(first + i * WARP, parts[i]);
            });
        };
        each([&](uint32_t split, float2 &part) { part = partial(shape, column, split); });
        each([&](uint32_t split, float2 &part) {
            const double2 terms = term(split, part);
            total.x += terms.x;
            total.y += terms.y;
        });
    }
    return {warp_sum(total.x), warp_sum(total.y)};
}

template <uint32_t LEN> struct Strip {
    const Strips &shape;
    uint32_t split;
    // The strip's first column, and this thread's first within the strip.
    uint32_t first, within;

    DEVICE explicit Strip(const Strips &shape) : shape(shape), split(blockIdx.x) {
        first = take_digit(split, shape.blocks_across) * width();
        within = (threadIdx.x & (shape.threads_across - 1)) * LEN;
    }

    DEVICE uint32_t width() const { return shape.threads_across * LEN; }
    DEVICE bool has_columns() const { return first + within < shape.columns; }

    // The column that this thread looks after, if it looks after one.
    DEVICE uint32_t charge() const { return first + threadIdx.x; }
    DEVICE bool has_charge() const { return threadIdx.x < width() && charge() < shape.columns; }

    // This thread's columns of a row that those in charge have written.
    DEVICE Channels<LEN> read(const StripRow &row) const {
        Channels<LEN> values = {};
        if (has_columns()) unrolled<LEN>([&](uint32_t i) { values.at[i] = row.at[within + i]; });
        return values;
    }

    // Writes the warp's row of `rows`, from values on which its lanes agree.
    DEVICE void publish(StripRow (&rows)[BLOCK_WARPS], const Channels<LEN> &values) const {
        if (threadIdx.x % WARP >= shape.threads_across) return;
        unrolled<LEN>([&](uint32_t i) { rows[threadIdx.x / WARP].at[within + i] = values.at[i]; });
    }

    // Calls `use(offset, fetch(offset))` for this thread's part of each of its rows, `ROWS` loads
    // at a time. Every thread calls `prepare` once, with its first row already on the way.
    template <uint32_t ROWS, class Fetch, class Prepare, class Use>
    DEVICE void walk(Fetch fetch, Prepare prepare, Use use) const {
        const Range rows = rows_of(shape, split);
        const uint32_t step = BLOCK_THREADS / shape.threads_across;
        const uint32_t end = has_columns() ? rows.end : 0;
        uint32_t row = rows.begin + threadIdx.x / shape.threads_across;
        decltype(fetch(0)) fetched[ROWS] = {};
        const auto each = [&](auto body) {
            unrolled<ROWS>([&](uint32_t i) {
                const uint32_t own = row + i * step;
                if (own < end) body(uint64_t{own} * shape.columns + (first + within), fetched[i]);
            });
        };
        const auto start = [&](uint64_t offset, auto &bits) { bits = fetch(offset); };
        each(start);
        prepare(fetched[0]);
#pragma unroll 1
        while (row < end) {
            each(use);
            row += ROWS * step;
            each(start);
        }
    }
};
