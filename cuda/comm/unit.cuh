// The 16 bytes that a thread moves at once, and the sums of the numbers in them.
//
// Slots hold whole, aligned units. A caller's array may start and end anywhere.

#pragma once

#include "../ptx/convert.cuh"
#include "../ptx/global.cuh"

constexpr uint32_t UNIT = 16;

// Calls `each(i)` for the pieces of type `Piece` in the first `bytes` of a unit.
template <class Piece, class Each> DEVICE void for_pieces(uint32_t bytes, Each each) {
#pragma unroll
    for (uint32_t i = 0; i < UNIT / sizeof(Piece); ++i)
        if (i * sizeof(Piece) < bytes) each(i);
}

// The first `bytes` of a unit, and then zeros.
DEVICE uint4 load_unit(uint64_t address, uint32_t bytes) {
    if (bytes == UNIT && address % UNIT == 0) return ptx::load_global(address);
    uint32_t words[4] = {};
    if ((address | bytes) % 4 == 0)
        for_pieces<uint32_t>(bytes, [&](uint32_t i) { words[i] = global<uint32_t>(address)[i]; });
    else
        for_pieces<uint8_t>(bytes, [&](uint32_t i) {
            words[i / 4] |= uint32_t{global<uint8_t>(address)[i]} << i % 4 * 8;
        });
    return {words[0], words[1], words[2], words[3]};
}

DEVICE void store_unit(uint64_t address, uint32_t bytes, uint4 bits) {
    const uint32_t words[4] = {bits.x, bits.y, bits.z, bits.w};
    if (bytes == UNIT && address % UNIT == 0)
        ptx::store_global(address, bits);
    else if ((address | bytes) % 4 == 0)
        for_pieces<uint32_t>(bytes, [&](uint32_t i) { global<uint32_t>(address)[i] = words[i]; });
    else
        for_pieces<uint8_t>(
            bytes, [&](uint32_t i) { global<uint8_t>(address)[i] = words[i / 4] >> i % 4 * 8; });
}

// A unit's partial sums, as they travel. Those of 16-bit numbers are f32, so they fill `high` too.
struct Sum {
    uint4 low, high;
};

DEVICE bool is_half(uint32_t format) { return format == FORMAT_F16 || format == FORMAT_BF16; }

// Two words of 16-bit numbers as four of f32, and back.
DEVICE uint4 widen(uint32_t format, uint32_t first, uint32_t second) {
    const auto all = [=](auto convert) {
        const auto one = [=](uint32_t half) { return __float_as_uint(convert(half)); };
        return uint4{one(first), one(first >> 16), one(second), one(second >> 16)};
    };
    return format == FORMAT_F16 ? all([](uint16_t half) { return ptx::from_f16(half); })
                                : all([](uint16_t half) { return ptx::from_bf16(half); });
}

DEVICE uint2 narrow(uint32_t format, uint4 wide) {
    const auto all = [=](auto convert) {
        const auto one = [=](uint32_t word) { return uint32_t{convert(__uint_as_float(word))}; };
        return uint2{one(wide.x) | one(wide.y) << 16, one(wide.z) | one(wide.w) << 16};
    };
    return format == FORMAT_F16 ? all([](float value) { return ptx::to_f16(value); })
                                : all([](float value) { return ptx::to_bf16(value); });
}

// Applies `operation` to each pair of numbers in two units of f32 or f64.
template <class Operation>
DEVICE uint4 zip(uint32_t format, uint4 a, uint4 b, Operation operation) {
    if (format == FORMAT_F64) {
        const double x = operation(__hiloint2double(a.y, a.x), __hiloint2double(b.y, b.x));
        const double y = operation(__hiloint2double(a.w, a.z), __hiloint2double(b.w, b.z));
        return make_uint4(__double2loint(x), __double2hiint(x), __double2loint(y),
                          __double2hiint(y));
    }
    const auto one = [=](uint32_t x, uint32_t y) {
        return __float_as_uint(operation(__uint_as_float(x), __uint_as_float(y)));
    };
    return {one(a.x, b.x), one(a.y, b.y), one(a.z, b.z), one(a.w, b.w)};
}

// Minus zero, which alone leaves every number as it is.
DEVICE Sum empty_sum(uint32_t format) {
    const uint32_t sign = 1u << 31, low_word = format == FORMAT_F64 ? 0 : sign;
    return {{low_word, sign, low_word, sign}, {sign, sign, sign, sign}};
}

// The sum of one term, which is a unit of elements.
DEVICE Sum as_sum(uint32_t format, uint4 bits) {
    if (!is_half(format)) return {bits, {}};
    return {widen(format, bits.x, bits.y), widen(format, bits.z, bits.w)};
}

DEVICE Sum add(uint32_t format, Sum a, Sum b) {
    const auto plus = [](auto x, auto y) { return x + y; };
    a.low = zip(format, a.low, b.low, plus);
    if (is_half(format)) a.high = zip(FORMAT_F32, a.high, b.high, plus);
    return a;
}

// A whole sum as elements: divided, and rounded once.
DEVICE uint4 finish_sum(uint32_t format, Sum sum, uint32_t divisor) {
    if (divisor != 1) {
        const auto over = [=](auto x, auto) { return x / static_cast<decltype(x)>(divisor); };
        sum.low = zip(format, sum.low, {}, over);
        if (is_half(format)) sum.high = zip(FORMAT_F32, sum.high, {}, over);
    }
    if (!is_half(format)) return sum.low;
    const uint2 low = narrow(format, sum.low), high = narrow(format, sum.high);
    return {low.x, low.y, high.x, high.y};
}
