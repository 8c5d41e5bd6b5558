// Each loss with its gradient and accuracy, in one launch.
//
// Terms are found in f32 and summed in f64, in a fixed order. A small batch is one block, which
// adds to the tally itself. Otherwise `loss_total` adds the blocks' sums. At the usual sizes, the
// launch costs more than the work.

#include "tensor.cuh"

// PyTorch's floor under each log of BCE, and under the divisor of its gradient.
constexpr float LEAST_LOG = -100.0f, LEAST_VARIANCE = 1e-12f;

// A sum of losses, and of right answers.
struct Score {
    double loss, correct;
};

// Only the first thread's result is the block's.
DEVICE Score block_sum(Score own) {
    __shared__ Score warps[BLOCK_WARPS];
    own = {warp_sum(own.loss), warp_sum(own.correct)};
    if (threadIdx.x % WARP == 0) warps[threadIdx.x / WARP] = own;
    __syncthreads();
    if (threadIdx.x == 0)
        for (uint32_t warp = 1; warp < BLOCK_WARPS; ++warp)
            own = {own.loss + warps[warp].loss, own.correct + warps[warp].correct};
    return own;
}

DEVICE void add_to(const Tally &tally, Score score) {
    global<double>(tally.address)[0] += score.loss / tally.terms[0];
    global<double>(tally.address)[1] += score.correct / tally.terms[1];
}

DEVICE void report(const LossParams &p, Score own) {
    const Score score = block_sum(own);
    if (threadIdx.x != 0) return;
    if (gridDim.x == 1)
        add_to(p.tally, score);
    else
        global<Score>(p.partials)[blockIdx.x] = score;
}

// Unlike fmaxf, this keeps a NaN.
DEVICE float at_least(float least, float value) { return value < least ? least : value; }

struct Term {
    float loss, slope;
};

DEVICE Term term_of(uint32_t kind, float x, float y) {
    if (kind == LOSS_MSE) return {(x - y) * (x - y), 2.0f * (x - y)};
    if (kind == LOSS_BCE)
        return {(y - 1.0f) * at_least(LEAST_LOG, log1pf(-x)) - y * at_least(LEAST_LOG, logf(x)),
                (x - y) / at_least(LEAST_VARIANCE, x * (1.0f - x))};
    // From e^-|x|, so that nothing overflows or cancels.
    const float e = expf(-fabsf(x)), unlikely = e / (1.0f + e);
    const float miss = x >= 0.0f ? 1.0f - y : -y;
    return {x * miss + log1pf(e), x >= 0.0f ? miss - unlikely : miss + unlikely};
}

// BCE and MSE, which have a term for each element.
KERNEL(loss_elementwise, LossParams, BLOCK_THREADS, 4) {
    const float cut = p.kind == LOSS_BCE_WITH_LOGITS ? 0.0f : 0.5f;
    const uint64_t end = p.samples * p.width, step = gridDim.x * BLOCK_THREADS * QUAD;
    Score score = {};
#pragma unroll 1
    for (uint64_t at = (blockIdx.x * BLOCK_THREADS + threadIdx.x) * QUAD; at < end; at += step) {
        const uint32_t len = quad_len(at, end);
        const uint4 targets = fetch_quad(p.values, at, len);
        const Quad x = load_quad(p.outputs, at, len), y = decode_quad(p.values, targets);
        Quad gradient;
        float loss = 0.0f;
        uint32_t correct = 0;
#pragma unroll
        for (uint32_t i = 0; i < QUAD; ++i) {
            const Term term = term_of(p.kind, x.at[i], y.at[i]);
            gradient.at[i] = term.slope * p.scale;
            loss += i < len ? term.loss : 0.0f;
            correct += i < len && (x.at[i] > cut) == (y.at[i] > 0.5f);
        }
        score = {score.loss + loss, score.correct + correct};
        if (p.gradient.data != 0) store_quad(p.gradient, at, len, gradient);
    }
    report(p, score);
}

struct Largest {
    float value;
    uint32_t index;
};

// A row's largest value, or the first if they tie, for the whole warp. NaN is passed over.
DEVICE Largest first_largest(const Tensor &tensor, uint64_t row, uint32_t width) {
    Largest best = {-__builtin_huge_valf(), width};
    const auto consider = [&](float value, uint32_t index) {
        if (value > best.value || (value == best.value && index < best.index))
            best = {value, index};
    };
#pragma unroll 1
    for (uint32_t i = threadIdx.x % WARP; i < width; i += WARP)
        consider(load(tensor, row + i), i);
#pragma unroll
    for (uint32_t distance = WARP / 2; distance > 0; distance /= 2)
        consider(__shfl_xor_sync(ALL_LANES, best.value, distance),
                 __shfl_xor_sync(ALL_LANES, best.index, distance));
    return {best.value, best.index == width ? 0 : best.index};
}

// One sample of cross-entropy, for a warp. Its logits come from cache after the first reading.
DEVICE Score cross_entropy(const LossParams &p, uint64_t sample) {
    const uint64_t row = sample * p.width;
    const uint32_t lane = threadIdx.x % WARP;
    const bool has_classes = p.classes != 0;
    const Largest best = first_largest(p.outputs, row, p.width);
    const uint32_t label = has_classes ? global<const uint32_t>(p.classes)[sample]
                                       : first_largest(p.values, row, p.width).index;
    const auto share_of = [&](uint32_t i) {
        return has_classes ? static_cast<float>(i == label) : load(p.values, row + i);
    };

    double total = 0.0, mass = 0.0, shortfall = 0.0;
#pragma unroll 1
    for (uint32_t i = lane; i < p.width; i += WARP) {
        const float logit = load(p.outputs, row + i), share = share_of(i);
        total += expf(logit - best.value);
        mass += share;
        // A class that is ruled out by a logit of minus infinity costs nothing unless it is the
        // label.
        if (!has_classes || i == label) shortfall += share * (double{best.value} - logit);
    }
    total = warp_sum(total);
    // A label that names no output spoils the loss and the gradient, where it cannot be missed.
    mass = label < p.width ? warp_sum(mass) : __builtin_nan("");

    if (p.gradient.data != 0) {
        const double factor = mass / total;
#pragma unroll 1
        for (uint32_t i = lane; i < p.width; i += WARP) {
            const float e = expf(load(p.outputs, row + i) - best.value);
            store(p.gradient, row + i, static_cast<float>(e * factor - share_of(i)) * p.scale);
        }
    }
    if (lane != 0) return {shortfall, 0.0};
    // The largest logit's term is exactly 1.
    const double log_total = log1pf(static_cast<float>(total - 1.0));
    return {shortfall + mass * log_total, static_cast<double>(label == best.index)};
}

KERNEL(loss_cross_entropy, LossParams, BLOCK_THREADS, 2) {
    Score score = {};
#pragma unroll 1
    for (uint64_t sample = blockIdx.x * BLOCK_WARPS + threadIdx.x / WARP; sample < p.samples;
         sample += gridDim.x * BLOCK_WARPS) {
        const Score own = cross_entropy(p, sample);
        score = {score.loss + own.loss, score.correct + own.correct};
    }
    report(p, score);
}

KERNEL(loss_total, LossTotalParams, BLOCK_THREADS, 1) {
    Score score = {};
#pragma unroll 1
    for (uint32_t block = threadIdx.x; block < p.count; block += BLOCK_THREADS) {
        const Score part = global<const Score>(p.partials)[block];
        score = {score.loss + part.loss, score.correct + part.correct};
    }
    score = block_sum(score);
    if (threadIdx.x == 0) add_to(p.tally, score);
}
