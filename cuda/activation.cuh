// The activations and their gradients. Each passes NaN through.

#pragma once

#include "tensor.cuh"

// From e^-|x|, so that nothing overflows.
DEVICE float sigmoid(float x) {
    const float e = expf(-fabsf(x));
    return __fdividef(x >= 0.0f ? 1.0f : e, 1.0f + e);
}

// `value` times a rectifier's slope at `x`.
DEVICE float rectify(const Activation &activation, float x, float value) {
    if (activation.kind == ACTIVATION_RELU) return x <= 0.0f ? 0.0f : value;
    return x > 0.0f ? value : value * activation.slope;
}

template <int N> DEVICE void activate_all(const Activation &activation, float (&values)[N]) {
    if (activation.kind == ACTIVATION_SIGMOID) {
#pragma unroll
        for (float &value : values)
            value = sigmoid(value);
    } else if (activation.kind != ACTIVATION_NONE) {
#pragma unroll
        for (float &value : values)
            value = rectify(activation, value, value);
    }
}

DEVICE Quad activate(const Activation &activation, Quad x) {
    activate_all(activation, x.at);
    return x;
}

// The gradient of an activation's input. `y` is its result, or for a rectifier, anything with its
// input's sign.
DEVICE Quad through(const Activation &activation, const Quad &y, Quad dy) {
#pragma unroll
    for (uint32_t i = 0; i < QUAD; ++i)
        dy.at[i] = activation.kind == ACTIVATION_SIGMOID ? dy.at[i] * (1.0f - y.at[i]) * y.at[i]
                                                         : rectify(activation, y.at[i], dy.at[i]);
    return dy;
}
