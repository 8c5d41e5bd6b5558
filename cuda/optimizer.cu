// Adam, AdamW and SGD: one pass over the weights, gradients and state of up to 64 tensors.
//
// A block owns 4096 elements of one tensor, and reads and writes 16 bytes at a time in each array
// that is aligned for it. Memory bounds the speed. The step and the learning rate are read from
// device memory, so every step is the very same launch.

#include "map.cuh"

// The last tensor that starts at or before this block.
DEVICE const Trained &own_tensor(const OptimizerParams &p) {
    uint32_t index = 0;
#pragma unroll
    for (uint32_t step = MOST_TENSORS / 2; step > 0; step /= 2)
        if (index + step < p.count && p.tensors[index + step].first_block <= blockIdx.x)
            index += step;
    return p.tensors[index];
}

DEVICE Tensor array_at(uint64_t address) {
    return {address, FORMAT_F32, FORMAT_F32, address % sizeof(Quad) == 0};
}

// Calls `rule(weight, gradient, first, second)` on each of the block's elements.
template <class Rule> DEVICE void update(const OptimizerParams &p, Rule rule) {
    const Trained &tensor = own_tensor(p);
    const Tensor weights = array_at(tensor.weights), gradients = array_at(tensor.gradients);
    const Tensor firsts = array_at(tensor.first), seconds = array_at(tensor.second);
#pragma unroll 1
    for (uint32_t i = 0; i < QUADS_EACH; ++i) {
        const uint64_t at = quad_offset(blockIdx.x - tensor.first_block, i);
        const uint32_t len = quad_len(at, tensor.len);
        if (len == 0) return;
        const uint32_t first_len = tensor.first != 0 ? len : 0;
        const uint32_t second_len = tensor.second != 0 ? len : 0;
        Quad weight = load_quad(weights, at, len);
        const Quad gradient = load_quad(gradients, at, len);
        Quad first = load_quad(firsts, at, first_len), second = load_quad(seconds, at, second_len);
#pragma unroll
        for (uint32_t j = 0; j < QUAD; ++j)
            rule(weight.at[j], gradient.at[j], first.at[j], second.at[j]);
        store_quad(weights, at, len, weight);
        store_quad(firsts, at, first_len, first);
        store_quad(seconds, at, second_len, second);
    }
}

DEVICE double power(double base, uint64_t exponent) {
    double result = 1.0;
    for (; exponent != 0; exponent /= 2, base *= base)
        if (exponent % 2 != 0) result *= base;
    return result;
}

struct AdamStep {
    float keep[2], take[2], step_size, root_scale, eps, decay, shrink;
};

// In f64, since 1 - beta^step loses digits in f32.
DEVICE AdamStep adam_step(const OptimizerParams &p) {
    const auto number = static_cast<uint64_t>(global<const double>(p.pace)[0]);
    const double lr = global<const double>(p.pace)[1];
    AdamStep step;
    float corrections[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
        step.keep[i] = p.betas[i];
        step.take[i] = 1.0 - p.betas[i];
        corrections[i] = 1.0 - power(p.betas[i], number);
    }
    step.step_size = static_cast<float>(lr) / corrections[0];
    step.root_scale = 1.0f / sqrtf(corrections[1]);
    step.eps = p.eps;
    step.decay = p.coupled_decay;
    step.shrink = 1.0 - lr * p.decoupled_decay;
    return step;
}

KERNEL(optimizer_adam, OptimizerParams, BLOCK_THREADS, 4) {
    // Most GPUs have few f64 units, so one thread works for all.
    __shared__ AdamStep shared;
    if (threadIdx.x == 0) shared = adam_step(p);
    __syncthreads();
    const AdamStep step = shared;
    update(p, [&](float &weight, float gradient, float &mean, float &square) {
        gradient += step.decay * weight;
        mean = step.keep[0] * mean + step.take[0] * gradient;
        square = step.keep[1] * square + step.take[1] * gradient * gradient;
        const float direction = mean / (sqrtf(square) * step.root_scale + step.eps);
        weight = step.shrink * weight - step.step_size * direction;
    });
}

// The velocity starts as zeros, so its first value is the gradient.
KERNEL(optimizer_sgd, OptimizerParams, BLOCK_THREADS, 4) {
    const float lr = global<const double>(p.pace)[1];
    const float momentum = p.betas[0], decay = p.coupled_decay;
    update(p, [&](float &weight, float gradient, float &velocity, float &) {
        velocity = momentum * velocity + (gradient + decay * weight);
        weight -= lr * velocity;
    });
}
