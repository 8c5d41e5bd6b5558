// Reading and writing tensors whose format is known only at run time.
//
// Kernels that memory bounds have instructions to spare, so one of them serves every format and
// alignment, by branches that a whole warp takes together. A thread takes a quad of four elements,
// which is one access where the tensor is aligned. Fetching is apart from decoding, so that a
// thread can have many loads in flight before it needs the first.

#pragma once

#include "ptx/convert.cuh"
#include "ptx/global.cuh"

constexpr uint32_t QUAD = 4;

struct alignas(16) Quad {
    float at[QUAD];
};

DEVICE void operator+=(Quad &sum, const Quad term) {
#pragma unroll
    for (uint32_t i = 0; i < QUAD; ++i)
        sum.at[i] += term.at[i];
}

DEVICE void add_product(Quad &sum, float factor, const Quad &term) {
#pragma unroll
    for (uint32_t i = 0; i < QUAD; ++i)
        sum.at[i] = fmaf(factor, term.at[i], sum.at[i]);
}

DEVICE void add_product(Quad &sum, const Quad &factors, const Quad &term) {
#pragma unroll
    for (uint32_t i = 0; i < QUAD; ++i)
        sum.at[i] = fmaf(factors.at[i], term.at[i], sum.at[i]);
}

// How many of the quad that starts at `index` are before `end`.
template <class Index> DEVICE uint32_t quad_len(Index index, Index end) {
    return index < end ? static_cast<uint32_t>(min(end - index, Index{QUAD})) : 0;
}

DEVICE float round_to(uint32_t format, float value) {
    if (format == FORMAT_F32) return value;
    if (format == FORMAT_TF32) return __uint_as_float(ptx::to_tf32(value));
    if (format == FORMAT_F16) return ptx::from_f16(ptx::to_f16(value));
    return ptx::from_bf16(ptx::to_bf16(value));
}

DEVICE uint32_t fetch(const Tensor &tensor, uint64_t offset) {
    if (tensor.format == FORMAT_F32) return global<const uint32_t>(tensor.data)[offset];
    return global<const uint16_t>(tensor.data)[offset];
}

// Decodes several elements under one branch. Each is in the low bits of its word.
template <int N>
DEVICE void decode(const Tensor &tensor, const uint32_t (&bits)[N], float (&values)[N]) {
    const auto all = [&](auto convert) {
#pragma unroll
        for (int i = 0; i < N; ++i)
            values[i] = convert(bits[i]);
    };
    const auto rounded = [&](uint32_t format) {
        all([=](uint32_t word) { return round_to(format, __uint_as_float(word)); });
    };
    if (tensor.format == FORMAT_BF16)
        all([](uint32_t word) { return ptx::from_bf16(word); });
    else if (tensor.format == FORMAT_F16)
        all([](uint32_t word) { return ptx::from_f16(word); });
    else if (tensor.rounding == FORMAT_F32)
        rounded(FORMAT_F32);
    else if (tensor.rounding == FORMAT_TF32)
        rounded(FORMAT_TF32);
    else if (tensor.rounding == FORMAT_BF16)
        rounded(FORMAT_BF16);
    else
        rounded(FORMAT_F16);
}

DEVICE float load(const Tensor &tensor, uint64_t offset) {
    const uint32_t bits[1] = {fetch(tensor, offset)};
    float value[1];
    decode(tensor, bits, value);
    return value[0];
}

DEVICE uint16_t encode_half(uint32_t format, float value) {
    return format == FORMAT_F16 ? ptx::to_f16(value) : ptx::to_bf16(value);
}

DEVICE void store(const Tensor &tensor, uint64_t offset, float value) {
    if (tensor.format == FORMAT_F32)
        global<float>(tensor.data)[offset] = value;
    else
        global<uint16_t>(tensor.data)[offset] = encode_half(tensor.format, value);
}

// The bytes of `len` elements as they lie in memory, and then zeros.
DEVICE uint4 fetch_quad(const Tensor &tensor, uint64_t offset, uint32_t len) {
    const bool whole = tensor.aligned && len == QUAD;
    uint4 bits = {};
    if (tensor.format == FORMAT_F32) {
        const uint32_t *from = global<const uint32_t>(tensor.data) + offset;
        if (whole) return *reinterpret_cast<const uint4 *>(from);
        if (len > 0) bits.x = from[0];
        if (len > 1) bits.y = from[1];
        if (len > 2) bits.z = from[2];
        if (len > 3) bits.w = from[3];
    } else if (const uint16_t *from = global<const uint16_t>(tensor.data) + offset; whole) {
        const uint2 pairs = *reinterpret_cast<const uint2 *>(from);
        bits.x = pairs.x;
        bits.y = pairs.y;
    } else {
        if (len > 0) bits.x = from[0];
        if (len > 1) bits.x |= uint32_t{from[1]} << 16;
        if (len > 2) bits.y = from[2];
        if (len > 3) bits.y |= uint32_t{from[3]} << 16;
    }
    return bits;
}

DEVICE Quad decode_quad(const Tensor &tensor, uint4 bits) {
    const bool words = tensor.format == FORMAT_F32;
    const uint32_t elements[QUAD] = {bits.x, words ? bits.y : bits.x >> 16, words ? bits.z : bits.y,
                                     words ? bits.w : bits.y >> 16};
    Quad quad;
    decode(tensor, elements, quad.at);
    return quad;
}

DEVICE Quad load_quad(const Tensor &tensor, uint64_t offset, uint32_t len) {
    return decode_quad(tensor, fetch_quad(tensor, offset, len));
}

DEVICE void store_quad(const Tensor &tensor, uint64_t offset, uint32_t len, const Quad &quad) {
    const bool whole = tensor.aligned && len == QUAD;
    const auto each = [&](auto *to, const auto(&values)[QUAD]) {
#pragma unroll
        for (uint32_t i = 0; i < QUAD; ++i)
            if (i < len) to[i] = values[i];
    };
    if (tensor.format == FORMAT_F32) {
        float *to = global<float>(tensor.data) + offset;
        if (whole)
            ptx::store_global(to, quad.at);
        else
            each(to, quad.at);
        return;
    }
    uint16_t halves[QUAD];
#pragma unroll
    for (uint32_t i = 0; i < QUAD; ++i)
        halves[i] = encode_half(tensor.format, quad.at[i]);
    uint16_t *to = global<uint16_t>(tensor.data) + offset;
    if (whole)
        ptx::store_global(to, halves);
    else
        each(to, halves);
}
