// Reading and writing the channels that one thread takes of a pixel.
//
// A kernel's body is written once, and compiled for 16 bytes of each format, and for one element of
// any format at any address. Fetching is apart from decoding, so that a thread can have many loads
// in flight before it needs the first.

#pragma once

#include "tensor.cuh"

template <uint32_t LEN, class T = float> struct Channels {
    T at[LEN];
};

// Calls `body(i)` for each of `0..N`, written out in full so that arrays stay in registers.
template <uint32_t N, class Body> DEVICE void unrolled(Body body) {
#pragma unroll
    for (uint32_t i = 0; i < N; ++i)
        body(i);
}

template <uint32_t FORMAT> struct WideAccess {
    static constexpr uint32_t BYTES = FORMAT == FORMAT_F32 ? 4 : 2;
    static constexpr uint32_t LEN = sizeof(uint4) / BYTES;
    using Bits = uint4;
    using Values = Channels<LEN>;

    DEVICE Bits fetch(uint64_t tensor, uint64_t offset) const {
        return *global<const uint4>(tensor + offset * BYTES);
    }

    DEVICE Values decode(Bits bits) const {
        const uint32_t words[] = {bits.x, bits.y, bits.z, bits.w};
        Values values;
        unrolled<LEN>([&](uint32_t i) {
            const uint32_t word = words[i * BYTES / 4];
            if constexpr (FORMAT == FORMAT_F32)
                values.at[i] = __uint_as_float(word);
            else if constexpr (FORMAT == FORMAT_BF16)
                values.at[i] = __uint_as_float(i % 2 ? word & 0xffff0000 : word << 16);
            else
                values.at[i] = ptx::from_f16(i % 2 ? word >> 16 : word);
        });
        return values;
    }

    DEVICE void store(uint64_t tensor, uint64_t offset, const Values &values) const {
        const auto word = [&](uint32_t i) -> uint32_t {
            if constexpr (FORMAT == FORMAT_F32)
                return __float_as_uint(values.at[i]);
            else
                return encode_half(FORMAT, values.at[2 * i]) |
                       uint32_t{encode_half(FORMAT, values.at[2 * i + 1])} << 16;
        };
        ptx::store_global(tensor + offset * BYTES, {word(0), word(1), word(2), word(3)});
    }
};

struct SingleAccess {
    static constexpr uint32_t LEN = 1;
    using Bits = uint32_t;
    using Values = Channels<LEN>;

    uint32_t format;

    DEVICE Bits fetch(uint64_t tensor, uint64_t offset) const {
        return ::fetch(at(tensor), offset);
    }

    DEVICE Values decode(Bits bits) const {
        Values values;
        ::decode(at(0), {bits}, values.at);
        return values;
    }

    DEVICE void store(uint64_t tensor, uint64_t offset, const Values &values) const {
        ::store(at(tensor), offset, values.at[0]);
    }

    DEVICE Tensor at(uint64_t address) const { return {address, format, FORMAT_F32, false}; }
};

// Calls `body` with one of the above. The whole grid takes the same branch.
template <class Body> DEVICE void with_access(const Access &access, Body body) {
    if (!access.wide)
        body(SingleAccess{access.format});
    else if (access.format == FORMAT_F32)
        body(WideAccess<FORMAT_F32>{});
    else if (access.format == FORMAT_BF16)
        body(WideAccess<FORMAT_BF16>{});
    else
        body(WideAccess<FORMAT_F16>{});
}

// Gives the lanes that lie a multiple of `across` apart the same sums, in a fixed order.
template <uint32_t LEN> DEVICE void sum_down_warp(Channels<LEN> &values, uint32_t across) {
#pragma unroll 1
    for (uint32_t distance = WARP / 2; distance >= across; distance /= 2)
        unrolled<LEN>([&](uint32_t i) {
            values.at[i] += __shfl_xor_sync(ALL_LANES, values.at[i], distance);
        });
}
