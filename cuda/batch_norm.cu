// y = activation(z), where z = (x - mean) * scale + bias + addend, and scale = weight / deviation.
//
// Each kernel is one pass over tensors of [pixels, channels], and memory bounds its speed. The way
// back first sums dz * (x - mean) / deviation and dz, where dz = dy * activation'(z), and then
// writes dx. Without an addend it finds the sign of z from x again, and so does not read y.

#include "activation.cuh"
#include "strips.cuh"

// What a block's threads need to know about the channels of its strip.
struct Affine {
    StripRow mean, scale, bias;

    // For a thread in charge of a channel. Returns one over its deviation.
    DEVICE float fill(const Normalized &input, uint32_t channel) {
        const float *statistics = global<const float>(input.statistics);
        const float inverse = statistics[input.strips.columns + channel];
        mean.at[threadIdx.x] = statistics[channel];
        scale.at[threadIdx.x] = global<const float>(input.weight)[channel] * inverse;
        bias.at[threadIdx.x] = input.bias != 0 ? global<const float>(input.bias)[channel] : 0.0f;
        return inverse;
    }
};

// The same for one thread's channels, and the arithmetic that both ways must share bit for bit.
template <class A> struct Norm {
    using Values = typename A::Values;

    // One row of what the way back reads.
    struct Fetched {
        typename A::Bits x, y, dy;
    };

    const Normalized &input;
    A access;
    Values mean, scale, bias;

    DEVICE void read(const Strip<A::LEN> &strip, const Affine &affine) {
        mean = strip.read(affine.mean);
        scale = strip.read(affine.scale);
        bias = strip.read(affine.bias);
    }

    DEVICE Values centered(typename A::Bits bits) const {
        Values x = access.decode(bits);
        unrolled<A::LEN>([&](uint32_t i) { x.at[i] -= mean.at[i]; });
        return x;
    }

    DEVICE Values scaled(Values x) const {
        unrolled<A::LEN>([&](uint32_t i) { x.at[i] = fmaf(x.at[i], scale.at[i], bias.at[i]); });
        return x;
    }

    // `values` times the activation's slope at `z`.
    DEVICE Values rectified(const Values &z, Values values) const {
        if (input.activation.kind == ACTIVATION_NONE) return values;
        unrolled<A::LEN>(
            [&](uint32_t i) { values.at[i] = rectify(input.activation, z.at[i], values.at[i]); });
        return values;
    }

    DEVICE Fetched fetch(uint64_t dy, uint64_t offset) const {
        Fetched row = {access.fetch(input.x, offset), {}, access.fetch(dy, offset)};
        if (input.y != 0) row.y = access.fetch(input.y, offset);
        return row;
    }

    DEVICE Values dz(const Fetched &row, const Values &centered) const {
        const Values z = input.y != 0 ? access.decode(row.y) : scaled(centered);
        return rectified(z, access.decode(row.dy));
    }
};

// It reads a tensor fewer than the others, and so has registers for another block.
KERNEL(batch_norm_forward, NormForwardParams, BLOCK_THREADS, STRIP_BLOCKS + 1) {
    __shared__ Affine affine;
    with_access(p.input.strips.access, [&](auto access) {
        using A = decltype(access);
        const Strip<A::LEN> strip(p.input.strips);
        Norm<A> norm = {p.input, access};
        struct Fetched {
            typename A::Bits x, addend;
        };
        strip.template walk<STRIP_ROWS>(
            [&](uint64_t offset) {
                Fetched row = {access.fetch(p.input.x, offset)};
                if (p.addend != 0) row.addend = access.fetch(p.addend, offset);
                return row;
            },
            [&](const Fetched &) {
                if (strip.has_charge()) affine.fill(p.input, strip.charge());
                __syncthreads();
                norm.read(strip, affine);
            },
            [&](uint64_t offset, const Fetched &row) {
                auto z = norm.scaled(norm.centered(row.x));
                const auto addend = access.decode(row.addend);
                unrolled<A::LEN>([&](uint32_t i) { z.at[i] += addend.at[i]; });
                access.store(p.y, offset, norm.rectified(z, z));
            });
    });
}

DEVICE void write_sums(const NormSumsParams &p, uint32_t channel, float moment, float sum) {
    const uint32_t channels = p.input.strips.columns;
    const float sums[] = {moment * global<const float>(p.input.statistics)[channels + channel],
                          sum};
    unrolled<2>([&](uint32_t i) {
        global<float>(p.sums)[i * channels + channel] = sums[i];
        if (p.gradients[i] == 0) return;
        float &gradient = global<float>(p.gradients[i])[channel];
        gradient = p.accumulate ? __fadd_rn(gradient, sums[i]) : sums[i];
    });
}

KERNEL(batch_norm_sums, NormSumsParams, BLOCK_THREADS, STRIP_BLOCKS) {
    __shared__ Affine affine;
    __shared__ StripRow warp_moments[BLOCK_WARPS], warp_sums[BLOCK_WARPS];
    const Strips &shape = p.input.strips;
    with_access(shape.access, [&](auto access) {
        using A = decltype(access);
        const Strip<A::LEN> strip(shape);
        Norm<A> norm = {p.input, access};
        typename A::Values moments = {}, sums = {};
        strip.template walk<STRIP_ROWS>([&](uint64_t offset) { return norm.fetch(p.dy, offset); },
                                        [&](const auto &) {
                                            if (strip.has_charge())
                                                affine.fill(p.input, strip.charge());
                                            __syncthreads();
                                            norm.read(strip, affine);
                                        },
                                        [&](uint64_t, const auto &row) {
                                            const auto centered = norm.centered(row.x),
                                                       dz = norm.dz(row, centered);
                                            unrolled<A::LEN>([&](uint32_t i) {
                                                moments.at[i] =
                                                    fmaf(dz.at[i], centered.at[i], moments.at[i]);
                                                sums.at[i] += dz.at[i];
                                            });
                                        });
        sum_down_warp(moments, shape.threads_across);
        sum_down_warp(sums, shape.threads_across);
        strip.publish(warp_moments, moments);
        strip.publish(warp_sums, sums);
        __syncthreads();
        if (!strip.has_charge()) return;

        float2 total = {};
        unrolled<BLOCK_WARPS>([&](uint32_t warp) {
            total.x += warp_moments[warp].at[threadIdx.x];
            total.y += warp_sums[warp].at[threadIdx.x];
        });
        if (shape.splits == 1)
            write_sums(p, strip.charge(), total.x, total.y);
        else
            partial(shape, strip.charge(), strip.split) = total;
    });
}

// Adds the blocks' sums. A warp takes a channel, and latency bounds the speed.
KERNEL(batch_norm_sums_total, NormSumsParams, BLOCK_THREADS, 2) {
    const uint32_t channel = blockIdx.x * BLOCK_WARPS + threadIdx.x / WARP;
    if (channel >= p.input.strips.columns) return;
    const double2 total = add_partials(
        p.input.strips, channel, [](uint32_t, float2 part) { return double2{part.x, part.y}; });
    if (threadIdx.x % WARP == 0) write_sums(p, channel, total.x, total.y);
}

// dx = scale * dz - offset - slope * (x - mean). The last two terms flow through the statistics.
KERNEL(batch_norm_backward, NormBackwardParams, BLOCK_THREADS, STRIP_BLOCKS) {
    __shared__ Affine affine;
    __shared__ StripRow slopes, offsets;
    with_access(p.input.strips.access, [&](auto access) {
        using A = decltype(access);
        const Strip<A::LEN> strip(p.input.strips);
        Norm<A> norm = {p.input, access};
        typename A::Values slope, offset;
        strip.template walk<STRIP_ROWS>(
            [&](uint64_t at) { return norm.fetch(p.dy, at); },
            [&](const auto &) {
                if (strip.has_charge()) {
                    const uint32_t channels = p.input.strips.columns;
                    const float *sums = global<const float>(p.sums) + strip.charge();
                    const float share = global<const float>(p.input.statistics)[2 * channels];
                    const float moment = sums[0] * share, sum = sums[channels] * share;
                    const float inverse = affine.fill(p.input, strip.charge());
                    slopes.at[threadIdx.x] = affine.scale.at[threadIdx.x] * (moment * inverse);
                    offsets.at[threadIdx.x] = affine.scale.at[threadIdx.x] * sum;
                }
                __syncthreads();
                norm.read(strip, affine);
                slope = strip.read(slopes);
                offset = strip.read(offsets);
            },
            [&](uint64_t at, const auto &row) {
                const auto centered = norm.centered(row.x), dz = norm.dz(row, centered);
                if (p.d_addend != 0) access.store(p.d_addend, at, dz);
                if (p.dx == 0) return;
                typename A::Values dx;
                unrolled<A::LEN>([&](uint32_t i) {
                    const float through = fmaf(slope.at[i], centered.at[i], offset.at[i]);
                    dx.at[i] = fmaf(norm.scale.at[i], dz.at[i], -through);
                });
                access.store(p.dx, at, dx);
            });
    });
}
