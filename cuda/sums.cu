// The two ends of a sum that NCCL adds up, so that it is rounded as gradwire's own kernels round.
//
// `start_sums` widens 16-bit numbers to f32. `finish_sums` divides, and rounds once to the
// elements' format; for f32 and f64 it may work in place. `len` counts the elements' bytes. A
// thread takes one unit, and memory bounds the speed.

#include "comm/unit.cuh"

struct Span {
    uint64_t offset;
    uint32_t bytes;
};

DEVICE Span own_unit(uint64_t len) {
    const uint64_t offset = (uint64_t{blockIdx.x} * BLOCK_THREADS + threadIdx.x) * UNIT;
    return {offset, offset < len ? static_cast<uint32_t>(min(len - offset, uint64_t{UNIT})) : 0};
}

// One of the two units of f32 that a unit of 16-bit numbers fills.
DEVICE Span widened(Span unit, uint32_t which) {
    const uint32_t before = min(2 * unit.bytes, which * UNIT);
    return {2 * unit.offset + before, min(2 * unit.bytes - before, UNIT)};
}

KERNEL(start_sums, CollectiveParams, BLOCK_THREADS, 4) {
    const Span unit = own_unit(p.len);
    if (unit.bytes == 0) return;
    const Sum sum = as_sum(p.format, load_unit(p.input + unit.offset, unit.bytes));
    const Span low = widened(unit, 0), high = widened(unit, 1);
    store_unit(p.output + low.offset, low.bytes, sum.low);
    store_unit(p.output + high.offset, high.bytes, sum.high);
}

KERNEL(finish_sums, CollectiveParams, BLOCK_THREADS, 4) {
    const Span unit = own_unit(p.len);
    if (unit.bytes == 0) return;
    const auto load = [&](Span span) { return load_unit(p.input + span.offset, span.bytes); };
    const Sum sum = is_half(p.format) ? Sum{load(widened(unit, 0)), load(widened(unit, 1))}
                                      : Sum{load(unit), {}};
    store_unit(p.output + unit.offset, unit.bytes, finish_sum(p.format, sum, p.divisor));
}
