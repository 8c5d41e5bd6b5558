// Each channel's mean and sum of squared deviations, and the statistics that follow from them.
//
// One pass over x[pixels, channels], bound by memory. Nothing subtracts the square of a large mean:
// a thread measures its rows from the first of them, and threads, warps and blocks join their
// moments by the distances between their means. Means are kept as distances from the channel's
// first pixel until the end, which is in f64.

#include "strips.cuh"

struct Moments {
    double count, mean, squares;
};

DEVICE void write_statistics(const Statistics &to, uint32_t channel, double mean, double variance,
                             double share) {
    float *statistics = global<float>(to.statistics);
    statistics[channel] = mean;
    statistics[to.channels + channel] = 1.0 / sqrt(variance + to.eps);
    if (channel == 0) statistics[2 * to.channels] = share;
}

// The statistics of a whole batch, and their part in the running ones.
DEVICE void conclude(const Statistics &to, uint32_t channel, const Moments &moments) {
    const auto [count, mean, squares] = moments;
    const double share = count > 0.0 ? 1.0 / count : 0.0;
    write_statistics(to, channel, mean, squares * share, share);
    if (to.running == 0) return;
    const auto track = [&](uint32_t at, double value) {
        float &running = global<float>(to.running)[at];
        running = fma(to.momentum, value, (1.0 - to.momentum) * running);
    };
    if (count > 0.0) track(channel, mean);
    if (count > 1.0) track(to.channels + channel, squares / (count - 1.0));
}

// A channel's first pixel.
DEVICE float origin(const MomentsParams &p, uint32_t channel) {
    const SingleAccess access = {p.strips.access.format};
    return p.strips.rows > 0 ? access.decode(access.fetch(p.x, channel)).at[0] : 0.0f;
}

DEVICE void finish(const MomentsParams &p, uint32_t channel, double mean, double squares) {
    const double count = p.strips.rows;
    // Rounding may leave the squares just under 0. NaN stays.
    squares = squares < 0.0 ? 0.0 : squares;
    if (p.moments == 0) return conclude(p.to, channel, {count, mean, squares});
    double *moments = global<double>(p.moments);
    if (channel == 0) moments[0] = count;
    moments[1 + channel] = mean;
    moments[1 + p.strips.columns + channel] = squares;
}

KERNEL(batch_norm_moments, MomentsParams, BLOCK_THREADS, STRIP_BLOCKS) {
    __shared__ StripRow warp_means[BLOCK_WARPS], warp_squares[BLOCK_WARPS];
    __shared__ float warp_counts[BLOCK_WARPS];
    const uint32_t across = p.strips.threads_across;
    uint32_t channel, split;
    bool has_charge;
    float first_pixel = 0.0f;

    with_access(p.strips.access, [&](auto access) {
        using A = decltype(access);
        const Strip<A::LEN> strip(p.strips);
        channel = strip.charge(), split = strip.split, has_charge = strip.has_charge();
        if (has_charge) first_pixel = origin(p, channel);
        typename A::Bits origins = {};
        if (strip.has_columns() && p.strips.rows > 0)
            origins = access.fetch(p.x, strip.first + strip.within);

        typename A::Values shift, sums = {}, squares = {};
        float count = 0.0f;
        // With one tensor to read, there is room for twice the rows.
        strip.template walk<2 * STRIP_ROWS>(
            [&](uint64_t offset) { return access.fetch(p.x, offset); },
            [&](const auto &first) { shift = access.decode(first); },
            [&](uint64_t, const auto &bits) {
                const auto x = access.decode(bits);
                count += 1.0f;
                unrolled<A::LEN>([&](uint32_t i) {
                    const float distance = x.at[i] - shift.at[i];
                    sums.at[i] += distance;
                    squares.at[i] = fmaf(distance, distance, squares.at[i]);
                });
            });

        const auto from = access.decode(origins);
        const float share = 1.0f / fmaxf(count, 1.0f);
        typename A::Values own, means;
        unrolled<A::LEN>([&](uint32_t i) {
            const float mean = sums.at[i] * share;
            squares.at[i] = fmaf(-mean, sums.at[i], squares.at[i]);
            own.at[i] = count > 0.0f ? shift.at[i] - from.at[i] + mean : 0.0f;
            means.at[i] = count * own.at[i];
        });
        Channels<1> warp_count = {count};
        sum_down_warp(warp_count, across);
        sum_down_warp(means, across);
        const float warp_share = 1.0f / fmaxf(warp_count.at[0], 1.0f);
        unrolled<A::LEN>([&](uint32_t i) {
            means.at[i] *= warp_share;
            const float distance = own.at[i] - means.at[i];
            squares.at[i] = fmaf(count * distance, distance, squares.at[i]);
        });
        sum_down_warp(squares, across);
        strip.publish(warp_means, means);
        strip.publish(warp_squares, squares);
        if (threadIdx.x % WARP == 0) warp_counts[threadIdx.x / WARP] = warp_count.at[0];
    });
    __syncthreads();
    if (!has_charge) return;

    float count = 0.0f, mean = 0.0f, squares = 0.0f;
    unrolled<BLOCK_WARPS>([&](uint32_t warp) {
        count += warp_counts[warp];
        mean = fmaf(warp_counts[warp], warp_means[warp].at[threadIdx.x], mean);
    });
    mean /= fmaxf(count, 1.0f);
    unrolled<BLOCK_WARPS>([&](uint32_t warp) {
        const float distance = warp_means[warp].at[threadIdx.x] - mean;
        squares += fmaf(warp_counts[warp] * distance, distance, warp_squares[warp].at[threadIdx.x]);
    });
    if (p.strips.splits == 1)
        finish(p, channel, double{first_pixel} + mean, squares);
    else
        partial(p.strips, channel, split) = {mean, squares};
}

// Joins the blocks' moments. A warp takes a channel, and latency bounds the speed.
KERNEL(batch_norm_moments_total, MomentsParams, BLOCK_THREADS, 2) {
    const uint32_t channel = blockIdx.x * BLOCK_WARPS + threadIdx.x / WARP;
    if (channel >= p.strips.columns) return;
    const float first_pixel = origin(p, channel);
    const double2 total = add_partials(p.strips, channel, [&](uint32_t split, float2 part) {
        const Range rows = rows_of(p.strips, split);
        const double sum = static_cast<double>(rows.end - rows.begin) * part.x;
        return double2{sum, part.y + sum * part.x};
    });
    const double mean = total.x / p.strips.rows;
    if (threadIdx.x % WARP == 0) finish(p, channel, first_pixel + mean, total.y - mean * total.x);
}

// Joins the ranks' moments in their order, or reads the running statistics. A thread takes a
// channel.
KERNEL(batch_norm_statistics, StatisticsParams, BLOCK_THREADS, 2) {
    const uint32_t channel = blockIdx.x * BLOCK_THREADS + threadIdx.x, channels = p.to.channels;
    if (channel >= channels) return;
    if (p.ranks == 0) {
        const float *running = global<const float>(p.to.running);
        return write_statistics(p.to, channel, running[channel], running[channels + channel], 0.0);
    }
    Moments all = {};
    const double *moments = global<const double>(p.moments);
#pragma unroll 1
    for (uint32_t rank = 0; rank < p.ranks; ++rank, moments += 1 + 2 * channels) {
        const Moments own = {moments[0], moments[1 + channel], moments[1 + channels + channel]};
        if (own.count == 0.0) continue;
        const double distance = own.mean - all.mean, share = own.count / (all.count + own.count);
        all.squares += own.squares + distance * distance * all.count * share;
        all.mean += distance * share;
        all.count += own.count;
    }
    conclude(p.to, channel, all);
}
