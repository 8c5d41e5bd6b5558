/*
 * gradwire's C ABI. scripts/bindings makes this file from the crate in ffi/, so do not edit it.
 * docs/c.md is the manual. Every function keeps these rules:
 *
 * Handles. gw_X_new makes one, and gw_X_free frees it. A call that takes one returns a gw_status,
 * and gw_X_error of its first argument then tells why it failed, on any thread. Nothing unwinds
 * into the caller. A null pointer, a wrong size or an unknown constant is an error, but a pointer
 * that is not null must be what its argument says.
 *
 * Threads. A handle may move between threads, and takes one call at a time: a second gets
 * GW_ERROR_BUSY. Different handles may be used at once. No handle lasts across fork.
 *
 * Structs. One whose first field is `size` may grow in later versions, so set that to its sizeof,
 * whether the call reads it or fills it in. The others never change.
 *
 * Strings. They end with a zero, and all but paths are UTF-8. One from a handle lasts until the
 * handle's next call ends, not counting gw_X_error. No call keeps a pointer unless it says so.
 *
 * Kernels. Arrays are the caller's, tightly packed and row-major, in the memory of the call's
 * device. Activations and their gradients share one type: f32 or bf16, or on a GPU f16. Parameters
 * and their gradients are f32. On a GPU a call queues its work on the device's stream and returns,
 * so keep the arrays until that is done. Each call makes the GPU's primary context current, and
 * then restores the thread's own.
 *
 * Collectives. Every rank makes the same calls in the same order. Arrays are in host memory if
 * `device` is null or the processor. Otherwise they are in that GPU's, the work is queued on its
 * stream, and the lane stays with that GPU. Counts have an element for each rank. A call that
 * fails, even for its arguments, fails the group, so that no rank waits for ever.
 */

#ifndef GRADWIRE_H
#define GRADWIRE_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/**
 * The version of this header, as `gw_version` gives it.
 */
#define GW_VERSION 1000

/**
 * The library can use NVIDIA GPUs.
 */
#define GW_FEATURE_CUDA 1

/**
 * The library can use MPI between hosts.
 */
#define GW_FEATURE_MPI 2

/**
 * The most bytes that a group's id takes, with the zero that ends it.
 */
#define GW_ID_BYTES 4096

/**
 * An observer's reply: go on.
 */
#define GW_CONTINUE 0

/**
 * An observer's reply: all ranks end training after the same step, and write a checkpoint if they
 * have a folder for one. A prediction or a plan goes on.
 */
#define GW_STOP 1

/**
 * An observer's reply, as is any other number: fail the run on all ranks.
 */
#define GW_FAIL 2

/**
 * Host memory that peers read in place. It may outlive its group.
 */
typedef struct gw_buffer gw_buffer;

/**
 * One rank's lane in a group. Join a group before any other use.
 */
typedef struct gw_comm gw_comm;

/**
 * Runs kernels: on threads of its own, or on a stream of one GPU. Open it before any other use.
 */
typedef struct gw_device gw_device;

/**
 * Plans layers that you describe, from figures that you give. Add them in the order of the forward
 * pass.
 */
typedef struct gw_planner gw_planner;

/**
 * Finds why a run is slow, from all its ranks' spans. It reads no clock, and its memory does not
 * grow with the steps. Start it before any other use.
 */
typedef struct gw_profile gw_profile;

/**
 * A model and options, for what the command `gradwire` does. Each rank has its own.
 */
typedef struct gw_trainer gw_trainer;

/**
 * How a call went: `GW_OK` or a `GW_ERROR_*`.
 */
typedef int32_t gw_status;

/**
 * 0 for false, and anything else for true.
 */
typedef int32_t gw_bool;

/**
 * A `GW_ACTIVATION_*`.
 */
typedef int32_t gw_activation_kind;

/**
 * A function of each element.
 */
typedef struct gw_activation {
    /**
     * Which.
     */
    gw_activation_kind kind;
    /**
     * LeakyReLU's. It may be negative or above 1.
     */
    float slope;
} gw_activation;

/**
 * The type of an array's elements: a `GW_DTYPE_*`.
 */
typedef int32_t gw_dtype;

/**
 * An array that a call reads, in the memory of the call's device.
 */
typedef struct gw_input {
    /**
     * Aligned to one element. It may be null if there are none.
     */
    const void *data;
    /**
     * In elements.
     */
    size_t len;
    /**
     * Their type.
     */
    gw_dtype dtype;
} gw_input;

/**
 * An array that a call writes, and may read first. It overlaps no other operand.
 */
typedef struct gw_output {
    /**
     * Aligned to one element. It may be null if there are none.
     */
    void *data;
    /**
     * In elements.
     */
    size_t len;
    /**
     * Their type.
     */
    gw_dtype dtype;
} gw_output;

/**
 * `C = alpha * A * B + beta * C`, for each of a batch of row-major matrices. `gw_gemm_init` makes
 * one.
 */
typedef struct gw_gemm_desc {
    /**
     * `sizeof(gw_gemm_desc)`.
     */
    size_t size;
    /**
     * The rows of A and C.
     */
    size_t m;
    /**
     * The columns of B and C.
     */
    size_t n;
    /**
     * The columns of A, and the rows of B.
     */
    size_t k;
    /**
     * The number of independent products.
     */
    size_t batch;
    /**
     * The elements between the stored rows of A, B and C, or `GW_PACKED`: BLAS's leading
     * dimensions.
     */
    size_t row_strides[3];
    /**
     * The elements between a batch's matrices, or `GW_PACKED`. At 0, all products share one A or B.
     */
    size_t batch_strides[3];
    /**
     * Whether A is stored as `[k, m]`.
     */
    gw_bool transpose_a;
    /**
     * Whether B is stored as `[n, k]`.
     */
    gw_bool transpose_b;
    /**
     * The factor of `A * B`.
     */
    float alpha;
    /**
     * The factor of the old C. At 0, C is not read.
     */
    float beta;
} gw_gemm_desc;

/**
 * The order of a convolution's tensors in memory: a `GW_LAYOUT_*`.
 */
typedef int32_t gw_layout;

/**
 * A convolution, as PyTorch defines it. Pairs are `[height, width]`. `gw_conv2d_init` makes one.
 *
 * On the CPU, a 3x3 layer of stride 1 in f32 may take Winograd's method, whose bound is 1e-4 in
 * relative L2. The environment variable `GRADWIRE_WINOGRAD=0` turns that off.
 */
typedef struct gw_conv2d_desc {
    /**
     * `sizeof(gw_conv2d_desc)`.
     */
    size_t size;
    /**
     * The order in memory.
     */
    gw_layout layout;
    /**
     * `[batch, channels, height, width]`, whatever the layout.
     */
    size_t input_shape[4];
    /**
     * The output's channels.
     */
    size_t out_channels;
    /**
     * A window's taps.
     */
    size_t kernel_size[2];
    /**
     * The step between windows.
     */
    size_t stride[2];
    /**
     * The zeros added on each side.
     */
    size_t padding[2];
    /**
     * The step between a window's taps.
     */
    size_t dilation[2];
    /**
     * The independent convolutions that share out the channels.
     */
    size_t groups;
} gw_conv2d_desc;

/**
 * A layer's parameters, in f32.
 */
typedef struct gw_parameters {
    /**
     * In the shape that the layer's descriptor says.
     */
    struct gw_input weight;
    /**
     * Optional: a value for each output channel or feature.
     */
    struct gw_input bias;
} gw_parameters;

/**
 * Where the gradients of a layer's parameters go, in f32.
 */
typedef struct gw_gradients {
    /**
     * In the weight's shape.
     */
    struct gw_output weight;
    /**
     * Optional.
     */
    struct gw_output bias;
    /**
     * Whether they are added to what is there, instead of replacing it.
     */
    gw_bool accumulate;
} gw_gradients;

/**
 * A `GW_OPTIMIZER_*`.
 */
typedef int32_t gw_optimizer_kind;

/**
 * One step of an optimizer, as PyTorch defines it. `gw_optimizer_init` makes one.
 *
 * A tensor's state is in f32, and starts as zeros. It is all of Adam's first moments and then all
 * of its second, or SGD's momentum. SGD without momentum has none.
 */
typedef struct gw_optimizer_desc {
    /**
     * `sizeof(gw_optimizer_desc)`.
     */
    size_t size;
    /**
     * Which.
     */
    gw_optimizer_kind kind;
    /**
     * The step's number, counted from 1.
     */
    uint64_t step;
    /**
     * The learning rate.
     */
    double lr;
    /**
     * The decay of Adam's moments.
     */
    double betas[2];
    /**
     * Adam's epsilon.
     */
    double eps;
    /**
     * SGD's momentum.
     */
    double momentum;
    /**
     * As the kind defines it.
     */
    double weight_decay;
} gw_optimizer_desc;

/**
 * One tensor of a step, in f32.
 */
typedef struct gw_trained {
    /**
     * What the step moves.
     */
    struct gw_output weights;
    /**
     * As long as the weights.
     */
    struct gw_input gradients;
    /**
     * Optional, if the optimizer has none.
     */
    struct gw_output state;
} gw_trained;

/**
 * `y[rows, out] = activation(x[rows, in] * transpose(weight[out, in]) + bias)`.
 */
typedef struct gw_linear_desc {
    /**
     * `sizeof(gw_linear_desc)`.
     */
    size_t size;
    /**
     * The samples.
     */
    size_t rows;
    /**
     * The columns of `x`.
     */
    size_t in_features;
    /**
     * The columns of `y`.
     */
    size_t out_features;
    /**
     * It may be none.
     */
    struct gw_activation activation;
} gw_linear_desc;

/**
 * A linear layer's update from the two factors of its gradient, `x[rows, in]` and `dz[rows, out]`.
 */
typedef struct gw_linear_update_desc {
    /**
     * `sizeof(gw_linear_update_desc)`.
     */
    size_t size;
    /**
     * The samples, usually of all ranks. With none, the gradient is zeros.
     */
    size_t rows;
    /**
     * The columns of `x`.
     */
    size_t in_features;
    /**
     * The columns of `dz`.
     */
    size_t out_features;
    /**
     * The first row of the factors that `dx` has. Its length says how many follow.
     */
    size_t first_dx_row;
} gw_linear_update_desc;

/**
 * A linear layer's parameters and their optimizer's state, in f32.
 */
typedef struct gw_trainable {
    /**
     * `[out, in]`.
     */
    struct gw_output weight;
    /**
     * Optional, if the optimizer has none.
     */
    struct gw_output weight_state;
    /**
     * Optional. Its gradient is the sum of the rows of `dz`.
     */
    struct gw_output bias;
    /**
     * Optional, if there is no bias or the optimizer has no state.
     */
    struct gw_output bias_state;
} gw_trainable;

/**
 * A `GW_LOSS_*`.
 */
typedef int32_t gw_loss_kind;

/**
 * A loss's mean over a batch, or a part of that mean.
 */
typedef struct gw_loss_desc {
    /**
     * `sizeof(gw_loss_desc)`.
     */
    size_t size;
    /**
     * Which.
     */
    gw_loss_kind kind;
    /**
     * The rows of the outputs.
     */
    size_t samples;
    /**
     * The outputs of each sample.
     */
    size_t outputs;
    /**
     * The samples of the whole batch over all ranks, or 0 if these are all of it.
     */
    size_t total_samples;
} gw_loss_desc;

/**
 * `y = activation(norm(x) * weight + bias + addend)`, over `[pixels, channels]`.
 * `gw_batch_norm_init` makes one.
 *
 * For C channels, a rank's moments are 2C + 1 f64s, and the statistics are 2C + 1 f32s. The running
 * statistics are C means and then C variances, and the sums are 2C, in f32.
 */
typedef struct gw_batch_norm_desc {
    /**
     * `sizeof(gw_batch_norm_desc)`.
     */
    size_t size;
    /**
     * This rank's batch * height * width, which may be 0.
     */
    size_t pixels;
    /**
     * The values of each pixel.
     */
    size_t channels;
    /**
     * Whether a second tensor is added before the activation.
     */
    gw_bool has_addend;
    /**
     * What is added to the variance under the square root.
     */
    double eps;
    /**
     * The weight of each batch in the running statistics.
     */
    double momentum;
    /**
     * None, ReLU, or a LeakyReLU whose slope is not negative.
     */
    struct gw_activation activation;
} gw_batch_norm_desc;

/**
 * What batch norm's forward call reads. Its backward calls must get the same values.
 */
typedef struct gw_normalized {
    /**
     * The input.
     */
    struct gw_input x;
    /**
     * A weight and a bias for each channel.
     */
    struct gw_parameters parameters;
    /**
     * From any of the calls that make them.
     */
    struct gw_input statistics;
    /**
     * The forward call's result. Only the backward calls of a layer with both an addend and an
     * activation need it.
     */
    struct gw_input y;
} gw_normalized;

/**
 * A `GW_POOL_*`.
 */
typedef int32_t gw_pool_kind;

/**
 * A pool, as PyTorch defines it, over `[batch, height, width, channels]`. Pairs are `[height,
 * width]`.
 */
typedef struct gw_pool2d_desc {
    /**
     * `sizeof(gw_pool2d_desc)`.
     */
    size_t size;
    /**
     * Which.
     */
    gw_pool_kind kind;
    /**
     * `[batch, channels, height, width]`, though the channels are last in memory.
     */
    size_t input_shape[4];
    /**
     * A window's pixels. An adaptive pool does not read this or the next two.
     */
    size_t kernel_size[2];
    /**
     * The step between windows.
     */
    size_t stride[2];
    /**
     * What is added on each side.
     */
    size_t padding[2];
    /**
     * Only an adaptive pool reads this.
     */
    size_t output_size[2];
} gw_pool2d_desc;

/**
 * How an all-reduce moves its data: a `GW_ALGORITHM_*`.
 */
typedef int32_t gw_algorithm;

/**
 * What carries data between ranks: a `GW_TRANSPORT_*`.
 */
typedef int32_t gw_transport;

/**
 * A group's settings. Zeros are the defaults.
 */
typedef struct gw_comm_config {
    /**
     * `sizeof(gw_comm_config)`.
     */
    size_t size;
    /**
     * The same on every rank.
     */
    gw_algorithm algorithm;
    /**
     * The same on every rank.
     */
    gw_transport transport;
    /**
     * How long to wait for a rank that is alive but late, or 0 for ten minutes.
     */
    double timeout_seconds;
} gw_comm_config;

/**
 * A lane as it is now.
 */
typedef struct gw_comm_info {
    /**
     * `sizeof(gw_comm_info)`, which the caller sets.
     */
    size_t size;
    /**
     * This rank's number, from 0.
     */
    size_t rank;
    /**
     * The ranks in the group.
     */
    size_t ranks;
    /**
     * This rank's number on its host, which is the GPU for it to open.
     */
    size_t local_rank;
    /**
     * The payload that peers have taken from this rank.
     */
    uint64_t sent_bytes;
    /**
     * The time spent waiting for late ranks to enter calls.
     */
    double waited_seconds;
    /**
     * What carries the host's data, or the GPU's once a call has used one.
     */
    gw_transport transport;
    /**
     * Why, for a person to read.
     */
    const char *reason;
} gw_comm_info;

/**
 * A `GW_REDUCE_*`. A GPU has only sums and averages of floating-point types.
 */
typedef int32_t gw_reduction;

/**
 * How a layer's replicas are kept in step: a `GW_SYNC_*`.
 */
typedef int32_t gw_sync;

/**
 * A step, and the machine that takes it.
 */
typedef struct gw_plan_desc {
    /**
     * `sizeof(gw_plan_desc)`.
     */
    size_t size;
    /**
     * The ranks.
     */
    size_t ranks;
    /**
     * The rows of a step over all ranks: its samples, times their length if they are sequences.
     */
    size_t batch;
    /**
     * The parts that a batch is cut into, with one update after the last. 0 is 1.
     */
    size_t accumulate;
    /**
     * The mode of every linear layer, or `GW_SYNC_AUTO` for the fastest for each.
     */
    gw_sync sync;
    /**
     * Whether dense gradients are exchanged while the backward pass goes on, as on a GPU.
     */
    gw_bool overlaps;
    /**
     * A rank's arithmetic.
     */
    double flops_per_second;
    /**
     * A rank's memory.
     */
    double memory_bytes_per_second;
    /**
     * A rank's link, one way, or 0 for one as fast as its memory.
     */
    double link_bytes_per_second;
    /**
     * The time for a message to reach a waiting peer, or 0 for that of shared memory.
     */
    double link_latency_seconds;
} gw_plan_desc;

/**
 * A prediction of one step.
 */
typedef struct gw_forecast {
    /**
     * `sizeof(gw_forecast)`, which the caller sets.
     */
    size_t size;
    /**
     * The whole step, under the plan.
     */
    double step_seconds;
    /**
     * The part that is spent on the link, and that no computation hides.
     */
    double communication_seconds;
    /**
     * The whole step, if every gradient were all-reduced.
     */
    double plain_step_seconds;
    /**
     * What the busiest rank sends.
     */
    uint64_t sent_bytes;
    /**
     * The tensors of the rank that holds most.
     */
    uint64_t memory_bytes;
    /**
     * The layers that have parameters, and so a `gw_layer_plan`.
     */
    size_t layers;
} gw_forecast;

/**
 * One layer's part of a plan.
 */
typedef struct gw_layer_plan {
    /**
     * `sizeof(gw_layer_plan)`, which the caller sets.
     */
    size_t size;
    /**
     * Its name.
     */
    const char *layer;
    /**
     * Its mode.
     */
    gw_sync sync;
    /**
     * What the busiest rank sends for it in a step.
     */
    uint64_t bytes;
    /**
     * Its predicted computation, exchange and update in a step, or NaN.
     */
    double seconds;
} gw_layer_plan;

/**
 * Whom findings' cures are worded for: a `GW_AUDIENCE_*`.
 */
typedef int32_t gw_audience;

/**
 * A layer for spans to name.
 */
typedef struct gw_profile_layer {
    /**
     * `sizeof(gw_profile_layer)`.
     */
    size_t size;
    /**
     * As findings show it.
     */
    const char *name;
    /**
     * Its mode. `GW_SYNC_AUTO` is dense.
     */
    gw_sync sync;
    /**
     * A mode for findings to recommend, or `GW_SYNC_AUTO` for none.
     */
    gw_sync cheaper;
    /**
     * What that mode would send in a step.
     */
    uint64_t cheaper_bytes;
} gw_profile_layer;

/**
 * A layer or a bucket of a profile, or 0 for none.
 */
typedef uint32_t gw_label;

/**
 * What a span's time goes to: a `GW_PHASE_*`.
 */
typedef int32_t gw_phase;

/**
 * A stretch of one rank's time, in nanoseconds of its own clock.
 */
typedef struct gw_span {
    /**
     * When it began.
     */
    uint64_t start;
    /**
     * When it ended.
     */
    uint64_t end;
    /**
     * What this rank sent in it.
     */
    uint64_t bytes;
    /**
     * What it was for.
     */
    gw_label label;
    /**
     * What it did.
     */
    gw_phase phase;
    /**
     * Whether it was on a second stream or thread, and so costs only what no other span hides.
     */
    gw_bool is_background;
} gw_span;

/**
 * One step as one rank saw it.
 */
typedef struct gw_rank_step {
    /**
     * When it began.
     */
    uint64_t start;
    /**
     * When it ended.
     */
    uint64_t end;
    /**
     * The samples that this rank took, or 0 if that is not known.
     */
    size_t samples;
    /**
     * In the order of their starts. Every rank lists the same collectives in the same order.
     */
    const struct gw_span *spans;
    /**
     * Their number.
     */
    size_t span_count;
} gw_rank_step;

/**
 * A run's mean step, in seconds, as the mean over ranks. The first steps are set apart.
 */
typedef struct gw_analysis {
    /**
     * `sizeof(gw_analysis)`, which the caller sets.
     */
    size_t size;
    /**
     * The very first step, and any slow ones right after it.
     */
    uint64_t first_steps;
    /**
     * The other steps.
     */
    uint64_t steps;
    /**
     * The whole step.
     */
    double step;
    /**
     * Waiting for the loader.
     */
    double data;
    /**
     * The forward pass, the loss and the backward pass.
     */
    double compute;
    /**
     * The optimizer.
     */
    double update;
    /**
     * Moving and summing bytes.
     */
    double communication;
    /**
     * Waiting for later ranks to reach a collective.
     */
    double waiting;
    /**
     * What no span covers.
     */
    double untimed;
    /**
     * The number of findings.
     */
    size_t findings;
} gw_analysis;

/**
 * Something that slows a run. Later versions may add kinds.
 */
typedef struct gw_finding {
    /**
     * `sizeof(gw_finding)`, which the caller sets.
     */
    size_t size;
    /**
     * "communication", "straggler", "data", "periodic_spike" or "replication".
     */
    const char *kind;
    /**
     * What happens and what to change, for a person to read.
     */
    const char *message;
    /**
     * What it takes of the mean step, from 0 to 1.
     */
    double share;
    /**
     * For communication, the layer that takes most, or null.
     */
    const char *layer;
    /**
     * For communication, whether it goes to small collectives, which more bandwidth would not help.
     */
    gw_bool is_latency_bound;
    /**
     * For a straggler, the late rank, or -1 if it varies.
     */
    int64_t rank;
    /**
     * For a periodic spike, its period in steps.
     */
    uint64_t period;
    /**
     * For a periodic spike, the phase that grows, or null.
     */
    const char *phase;
    /**
     * For replication, what is sent in a step.
     */
    uint64_t bytes;
} gw_finding;

/**
 * A `GW_EVENT_*`. Later versions may add kinds, which a caller should pass over.
 */
typedef int32_t gw_event_kind;

/**
 * Its kind says which fields count. The others are 0, NaN or "".
 */
typedef struct gw_event {
    /**
     * `sizeof(gw_event)` in the library. A later one's may be larger.
     */
    size_t size;
    /**
     * Which.
     */
    gw_event_kind kind;
    /**
     * Counted from 1.
     */
    uint64_t step;
    /**
     * Over all ranks.
     */
    size_t samples;
    /**
     * The mean over the batch or the set.
     */
    double loss;
    /**
     * From 0 to 1.
     */
    double accuracy;
    /**
     * The step's learning rate.
     */
    double lr;
    /**
     * What it took.
     */
    double seconds;
    /**
     * It lasts until the observer returns.
     */
    const char *text;
} gw_event;

/**
 * Hears of each event, on the thread of the call, and gives a reply. It must not throw or
 * `longjmp`.
 */
typedef int32_t (*gw_observer)(void *context, const struct gw_event *event);

/**
 * How a run of training went.
 */
typedef struct gw_summary {
    /**
     * `sizeof(gw_summary)`, which the caller sets.
     */
    size_t size;
    /**
     * The updates made, those before a checkpoint included.
     */
    uint64_t steps;
    /**
     * Over all ranks.
     */
    double samples_per_second;
    /**
     * What peers took from the busiest rank.
     */
    uint64_t sent_bytes_per_step;
    /**
     * The most memory that any rank's process had resident.
     */
    uint64_t peak_resident_bytes;
    /**
     * The last evaluation's, or NaN.
     */
    double evaluation_loss;
    /**
     * The last evaluation's, or NaN.
     */
    double evaluation_accuracy;
    /**
     * Whether `GW_STOP` ended it before its time.
     */
    gw_bool is_stopped;
    /**
     * The layers that have parameters, and so a `gw_layer_plan`.
     */
    size_t layers;
    /**
     * Whether one more rank would help, and why. It is "" if the run was too short to tell.
     */
    const char *verdict;
} gw_summary;

/**
 * No array: an optional operand that is left out. Its other fields are 0 too.
 */
#define GW_DTYPE_NONE 0

/**
 * `float`.
 */
#define GW_DTYPE_F32 1

/**
 * `double`.
 */
#define GW_DTYPE_F64 2

/**
 * IEEE half precision.
 */
#define GW_DTYPE_F16 3

/**
 * bfloat16.
 */
#define GW_DTYPE_BF16 4

/**
 * `int8_t`.
 */
#define GW_DTYPE_I8 5

/**
 * `int16_t`.
 */
#define GW_DTYPE_I16 6

/**
 * `int32_t`.
 */
#define GW_DTYPE_I32 7

/**
 * `int64_t`.
 */
#define GW_DTYPE_I64 8

/**
 * `uint8_t`.
 */
#define GW_DTYPE_U8 9

/**
 * `uint32_t`.
 */
#define GW_DTYPE_U32 10

/**
 * `uint64_t`.
 */
#define GW_DTYPE_U64 11

/**
 * It succeeded.
 */
#define GW_OK 0

/**
 * An argument or a file is wrong. The same call will fail again until it is corrected.
 */
#define GW_ERROR_INPUT 1

/**
 * Something failed while running, such as a full disk or the GPU.
 */
#define GW_ERROR_RUNTIME 2

/**
 * Another rank died, left or stopped answering.
 */
#define GW_ERROR_PEER 3

/**
 * The handle is null, or of another type. It has no message.
 */
#define GW_ERROR_HANDLE 4

/**
 * Another call is using the handle. Nothing was done, and its message is unchanged.
 */
#define GW_ERROR_BUSY 5

/**
 * A fault in gradwire. The handle now only gives its message, and can be freed.
 */
#define GW_ERROR_INTERNAL 6

/**
 * The value as it is.
 */
#define GW_ACTIVATION_NONE 0

/**
 * `max(x, 0)`. The gradient at 0 is 0.
 */
#define GW_ACTIVATION_RELU 1

/**
 * `x` where it is positive, and `x` times the slope elsewhere.
 */
#define GW_ACTIVATION_LEAKY_RELU 2

/**
 * `1 / (1 + exp(-x))`.
 */
#define GW_ACTIVATION_SIGMOID 3

/**
 * Images are `[batch, height, width, channels]`, and weights `[out, kh, kw, in / groups]`. The fast
 * one.
 */
#define GW_LAYOUT_NHWC 0

/**
 * Images are `[batch, channels, height, width]`, and weights `[out, in / groups, kh, kw]`.
 */
#define GW_LAYOUT_NCHW 1

/**
 * Adam, whose weight decay joins the gradient.
 */
#define GW_OPTIMIZER_ADAM 0

/**
 * AdamW, whose weight decay shrinks the weight directly.
 */
#define GW_OPTIMIZER_ADAMW 1

/**
 * Stochastic gradient descent.
 */
#define GW_OPTIMIZER_SGD 2

/**
 * Binary cross-entropy of logits.
 */
#define GW_LOSS_BCE_WITH_LOGITS 0

/**
 * Binary cross-entropy of probabilities. Each log is clamped at -100.
 */
#define GW_LOSS_BCE 1

/**
 * Cross-entropy of logits, against class numbers or class probabilities.
 */
#define GW_LOSS_CROSS_ENTROPY 2

/**
 * Squared error.
 */
#define GW_LOSS_MSE 3

/**
 * Each window's largest value.
 */
#define GW_POOL_MAX 0

/**
 * Each window's mean, in which padding counts as zeros.
 */
#define GW_POOL_AVERAGE 1

/**
 * The means of windows that cover the input evenly.
 */
#define GW_POOL_ADAPTIVE_AVERAGE 2

/**
 * The one predicted to be fastest.
 */
#define GW_ALGORITHM_AUTO 0

/**
 * Each rank reduces a share and passes it round. It moves the fewest bytes.
 */
#define GW_ALGORITHM_RING 1

/**
 * Up a binary tree and down again. It takes few steps at many ranks.
 */
#define GW_ALGORITHM_TREE 2

/**
 * Each rank reads all the others. It suits small messages.
 */
#define GW_ALGORITHM_ONE_SHOT 3

/**
 * The fastest that works.
 */
#define GW_TRANSPORT_AUTO 0

/**
 * One host's shared memory.
 */
#define GW_TRANSPORT_SHM 1

/**
 * GPUs of one host write to each other's memory.
 */
#define GW_TRANSPORT_PEER 2

/**
 * NVIDIA's library, for GPUs on any number of hosts.
 */
#define GW_TRANSPORT_NCCL 3

/**
 * MPI between hosts. It needs `GW_FEATURE_MPI`.
 */
#define GW_TRANSPORT_MPI 4

/**
 * The sum. Integers wrap.
 */
#define GW_REDUCE_SUM 0

/**
 * The sum over the number of ranks. Integers are refused.
 */
#define GW_REDUCE_AVERAGE 1

/**
 * The least value, or NaN if any is NaN.
 */
#define GW_REDUCE_MIN 2

/**
 * The greatest value, or NaN if any is NaN.
 */
#define GW_REDUCE_MAX 3

/**
 * The product. Integers wrap.
 */
#define GW_REDUCE_PRODUCT 4

/**
 * No choice is made.
 */
#define GW_SYNC_AUTO 0

/**
 * Its gradient is summed over the ranks.
 */
#define GW_SYNC_DENSE 1

/**
 * Every rank gathers the two factors of a linear layer's gradient, and makes the update for itself.
 */
#define GW_SYNC_FACTORS 2

/**
 * Each rank holds a slice of a linear layer, and runs it over every rank's samples.
 */
#define GW_SYNC_SHARD 3

/**
 * Waiting for the loader, and copying its batch.
 */
#define GW_PHASE_DATA 0

/**
 * The forward pass, the loss and the backward pass.
 */
#define GW_PHASE_COMPUTE 1

/**
 * The optimizer.
 */
#define GW_PHASE_UPDATE 2

/**
 * A whole collective. Its wait for late ranks is told apart later.
 */
#define GW_PHASE_COMMUNICATION 3

/**
 * Waiting for other ranks.
 */
#define GW_PHASE_WAITING 4

/**
 * Writing weights or a checkpoint.
 */
#define GW_PHASE_SAVE 5

/**
 * Communication that copies weights to devices where they do not stay between steps.
 */
#define GW_PHASE_REPLICATION 6

/**
 * They name the trainer's options.
 */
#define GW_AUDIENCE_TRAINER 0

/**
 * They name calls of PyTorch and of `gradwire.torch`.
 */
#define GW_AUDIENCE_PYTORCH 1

/**
 * Something to know that does not stop the run, in `text`.
 */
#define GW_EVENT_WARNING 0

/**
 * Work begins. `step` is the last one to come, `samples` are the data's, and `text` names the
 * kernels.
 */
#define GW_EVENT_START 1

/**
 * A training step ended: `step`, `samples`, `loss`, `lr` and `seconds`.
 */
#define GW_EVENT_STEP 2

/**
 * The evaluation set was scored: `step`, `loss`, and `accuracy` if the targets are classes.
 */
#define GW_EVENT_EVALUATION 3

/**
 * So many `samples` have been predicted so far.
 */
#define GW_EVENT_PREDICTED 4

/**
 * A checkpoint is safe at the path in `text`: `step` and `seconds`.
 */
#define GW_EVENT_CHECKPOINT 5

/**
 * The weights of the best evaluation so far are safe at the path in `text`: `step` and `seconds`.
 */
#define GW_EVENT_BEST 6

/**
 * The library's version: major * 1000000 + minor * 1000 + patch.
 */
uint32_t gw_version(void);

/**
 * The sum of the `GW_FEATURE_*` that the library was built with.
 */
uint32_t gw_features(void);

/**
 * A few words on any status. They last as long as the library.
 */
const char *gw_status_text(gw_status status);

/**
 * Makes a handle. It is never null.
 */
struct gw_device *gw_device_new(void);

/**
 * Frees a handle, or does nothing for null. It waits for queued work that uses its workspace.
 */
gw_status gw_device_free(struct gw_device *device);

/**
 * Why the handle's last call failed, or "" if it did not.
 */
const char *gw_device_error(const struct gw_device *device);

/**
 * Runs on the processor, in host memory, with this many threads. The caller's is one of them.
 */
gw_status gw_device_open_cpu(struct gw_device *device, size_t threads);

/**
 * Runs on the GPU of this number, in memory of its primary context, which the CUDA runtime uses
 * too. Work is queued on the default stream, until `gw_device_set_stream` names another.
 */
gw_status gw_device_open_cuda(struct gw_device *device, size_t ordinal);

/**
 * Queues later work on this `CUstream` or `cudaStream_t`, or on the default stream for null. The
 * stream must last until another replaces it or the device is freed. `CU_STREAM_PER_THREAD` is
 * refused, since a handle may move between threads. The processor takes only null.
 */
gw_status gw_device_set_stream(struct gw_device *device, void *stream);

/**
 * Says whether f32 products round their operands to tf32 and run on tensor cores. It starts off,
 * needs compute capability 8.0, and changes nothing on the processor.
 */
gw_status gw_device_set_tf32(struct gw_device *device, gw_bool tf32);

/**
 * Gives kernels this scratch memory of the device's, in place of what they would allocate. It is
 * aligned to 4 bytes, and is the device's alone until another replaces it or the device is freed. A
 * call for which it is too short is an error: the `gw_*_workspace` calls tell the sizes.
 */
gw_status gw_device_set_workspace(struct gw_device *device, void *data, size_t bytes);

/**
 * Waits for all work on the device's stream. The processor's calls have ended when they return.
 */
gw_status gw_device_synchronize(struct gw_device *device);

/**
 * `y = activation(x)`.
 */
gw_status gw_activation_forward(struct gw_device *device, struct gw_activation activation,
                                struct gw_input x, struct gw_output y);

/**
 * Writes the gradient of an activation's input to `dx`, given that input and `dy`.
 */
gw_status gw_activation_backward(struct gw_device *device, struct gw_activation activation,
                                 struct gw_input x, struct gw_input dy, struct gw_output dx);

/**
 * `y = activation(a + b)`, with one rounding.
 */
gw_status gw_add(struct gw_device *device, struct gw_activation activation, struct gw_input a,
                 struct gw_input b, struct gw_output y);

/**
 * `y += x`.
 */
gw_status gw_add_to(struct gw_device *device, struct gw_input x, struct gw_output y);

/**
 * Multiplies matrices. An array may be longer than its matrices.
 */
gw_status gw_gemm(struct gw_device *device, const struct gw_gemm_desc *desc, struct gw_input a,
                  struct gw_input b, struct gw_output c);

/**
 * The workspace that `gw_gemm` needs in this type.
 */
gw_status gw_gemm_workspace(struct gw_device *device, const struct gw_gemm_desc *desc,
                            gw_dtype dtype, size_t *bytes);

/**
 * Writes four numbers to `shape`: the output's `[batch, channels, height, width]`.
 */
gw_status gw_conv2d_output_shape(struct gw_device *device, const struct gw_conv2d_desc *desc,
                                 size_t *shape);

/**
 * Convolves `x` into `y`, and adds the bias.
 */
gw_status gw_conv2d_forward(struct gw_device *device, const struct gw_conv2d_desc *desc,
                            struct gw_input x, struct gw_parameters parameters, struct gw_output y);

/**
 * Writes the gradient of a convolution's input to `dx`, given that of its output.
 */
gw_status gw_conv2d_input_gradient(struct gw_device *device, const struct gw_conv2d_desc *desc,
                                   struct gw_input dy, struct gw_input weight, struct gw_output dx);

/**
 * Finds the gradients of a convolution's parameters, given its input and its output's gradient.
 */
gw_status gw_conv2d_weight_gradient(struct gw_device *device, const struct gw_conv2d_desc *desc,
                                    struct gw_input x, struct gw_input dy,
                                    struct gw_gradients gradients);

/**
 * The workspace that any pass of this convolution needs in this type.
 */
gw_status gw_conv2d_workspace(struct gw_device *device, const struct gw_conv2d_desc *desc,
                              gw_dtype dtype, size_t *bytes);

/**
 * Takes one step for each of `count` tensors. A GPU takes 64 in one launch.
 */
gw_status gw_update(struct gw_device *device, const struct gw_optimizer_desc *optimizer,
                    const struct gw_trained *tensors, size_t count);

/**
 * Applies a linear layer and its activation.
 */
gw_status gw_linear_forward(struct gw_device *device, const struct gw_linear_desc *desc,
                            struct gw_input x, struct gw_parameters parameters, struct gw_output y);

/**
 * Finds a linear layer's gradients, through its activation. `x`, `parameters` and `y` are those of
 * the forward call. `dx` and `gradients` are each optional.
 */
gw_status gw_linear_backward(struct gw_device *device, const struct gw_linear_desc *desc,
                             struct gw_input x, struct gw_parameters parameters, struct gw_input y,
                             struct gw_input dy, struct gw_output dx,
                             struct gw_gradients gradients);

/**
 * The workspace that either pass of this layer needs in this type.
 */
gw_status gw_linear_workspace(struct gw_device *device, const struct gw_linear_desc *desc,
                              gw_dtype dtype, size_t *bytes);

/**
 * A linear layer's backward pass and its optimizer's step at once, with no weight gradient in
 * memory. `dz` is the gradient before any activation. `dx` is optional, and comes from the old
 * weights.
 */
gw_status gw_linear_update(struct gw_device *device, const struct gw_linear_update_desc *desc,
                           const struct gw_optimizer_desc *optimizer, struct gw_input x,
                           struct gw_input dz, struct gw_trainable layer, struct gw_output dx);

/**
 * The workspace that `gw_linear_update` needs in this type.
 */
gw_status gw_linear_update_workspace(struct gw_device *device,
                                     const struct gw_linear_update_desc *desc,
                                     const struct gw_optimizer_desc *optimizer, gw_dtype dtype,
                                     size_t *bytes);

/**
 * Scores `outputs` against `targets`: an f32 for each output, or for cross-entropy a u32 class for
 * each sample. `gradient` is optional. `tally` is two f64s in the device's memory, to which the
 * call adds the loss and the number of samples that were classed rightly.
 */
gw_status gw_loss(struct gw_device *device, const struct gw_loss_desc *desc,
                  struct gw_input outputs, struct gw_input targets, struct gw_output gradient,
                  struct gw_output tally);

/**
 * Writes this rank's moments of `x`, for `gw_all_gather` and then `gw_batch_norm_statistics`.
 */
gw_status gw_batch_norm_moments(struct gw_device *device, const struct gw_batch_norm_desc *desc,
                                struct gw_input x, struct gw_output moments);

/**
 * Joins every rank's moments, which lie end to end, into the statistics of the whole batch.
 * `running` is optional, and takes a step towards them.
 */
gw_status gw_batch_norm_statistics(struct gw_device *device, const struct gw_batch_norm_desc *desc,
                                   struct gw_input moments, struct gw_output running,
                                   struct gw_output statistics);

/**
 * The two calls above in one, where `x` is the whole batch.
 */
gw_status gw_batch_norm_local_statistics(struct gw_device *device,
                                         const struct gw_batch_norm_desc *desc, struct gw_input x,
                                         struct gw_output running, struct gw_output statistics);

/**
 * The statistics for evaluation, from the running means and variances.
 */
gw_status gw_batch_norm_running_statistics(struct gw_device *device,
                                           const struct gw_batch_norm_desc *desc,
                                           struct gw_input running, struct gw_output statistics);

/**
 * Normalises, adds and activates, with one rounding. `addend` is there if the descriptor says so,
 * and `input.y` is not read.
 */
gw_status gw_batch_norm_forward(struct gw_device *device, const struct gw_batch_norm_desc *desc,
                                struct gw_normalized input, struct gw_input addend,
                                struct gw_output y);

/**
 * Writes this rank's sums, for `gw_all_reduce` and then `gw_batch_norm_backward`. `gradients` is
 * optional, and gets this rank's part of the parameters' gradients.
 */
gw_status gw_batch_norm_sums(struct gw_device *device, const struct gw_batch_norm_desc *desc,
                             struct gw_normalized input, struct gw_input dy, struct gw_output sums,
                             struct gw_gradients gradients);

/**
 * Writes the gradients of the input and of the addend, each optional. `sums` are all ranks' totals.
 */
gw_status gw_batch_norm_backward(struct gw_device *device, const struct gw_batch_norm_desc *desc,
                                 struct gw_normalized input, struct gw_input dy,
                                 struct gw_input sums, struct gw_output dx,
                                 struct gw_output d_addend);

/**
 * The workspace that any call of this batch norm needs.
 */
gw_status gw_batch_norm_workspace(struct gw_device *device, const struct gw_batch_norm_desc *desc,
                                  size_t *bytes);

/**
 * Writes four numbers to `shape`: the output's `[batch, channels, height, width]`.
 */
gw_status gw_pool2d_output_shape(struct gw_device *device, const struct gw_pool2d_desc *desc,
                                 size_t *shape);

/**
 * Pools each window of `x`.
 */
gw_status gw_pool2d_forward(struct gw_device *device, const struct gw_pool2d_desc *desc,
                            struct gw_input x, struct gw_output y);

/**
 * Writes the gradient of a pool's input to `dx`, given that input and `dy`.
 */
gw_status gw_pool2d_backward(struct gw_device *device, const struct gw_pool2d_desc *desc,
                             struct gw_input x, struct gw_input dy, struct gw_output dx);

/**
 * Copies each element of `x` to the nearest value of the type of `y`, with ties to even. Each is
 * f32, bf16 or f16.
 */
gw_status gw_convert(struct gw_device *device, struct gw_input x, struct gw_output y);

/**
 * Transposes each of the `[rows, columns]` matrices that `x` holds, as from NCHW to NHWC or back.
 */
gw_status gw_transpose(struct gw_device *device, size_t rows, size_t columns, struct gw_input x,
                       struct gw_output y);

/**
 * Makes a handle. It is never null.
 */
struct gw_comm *gw_comm_new(void);

/**
 * Leaves the group and frees the handle, or does nothing for null.
 */
gw_status gw_comm_free(struct gw_comm *comm);

/**
 * Why the handle's last call failed, or "" if it did not.
 */
const char *gw_comm_error(const struct gw_comm *comm);

/**
 * Writes a random id for one group, as a string, to the `GW_ID_BYTES` at `id`. Send it to every
 * rank by any means. With `spans_hosts`, ranks may be on several hosts, and rank 0 must be on this
 * one.
 */
gw_status gw_comm_make_id(struct gw_comm *comm, gw_bool spans_hosts, char *id);

/**
 * Joins the group `id` as `rank` of `ranks`, and waits for the others. They are processes or
 * threads of one user. `config` may be null.
 */
gw_status gw_comm_join(struct gw_comm *comm, const char *id, size_t rank, size_t ranks,
                       const struct gw_comm_config *config);

/**
 * Joins the group of the torchrun, mpirun or srun that started this process, or else a group of
 * one. `config` may be null.
 */
gw_status gw_comm_join_launcher(struct gw_comm *comm, const struct gw_comm_config *config);

/**
 * Makes the new handle `lane` another lane between the same ranks, for another thread. This is a
 * collective. Each lane has its own order of calls, and all fail together.
 */
gw_status gw_comm_duplicate(struct gw_comm *comm, struct gw_comm *lane);

/**
 * Fills in `info`.
 */
gw_status gw_comm_describe(struct gw_comm *comm, struct gw_comm_info *info);

/**
 * Fails the group: every rank's current or next call, on every lane, returns an error with this
 * reason. To end a call that another thread is in, abort a duplicate.
 */
gw_status gw_comm_abort(struct gw_comm *comm, const char *reason);

/**
 * Allocates zeros, aligned to 64 bytes, on any part of which collectives skip a copy. This is a
 * collective, in which `bytes` may differ between ranks. It sets `data`, and `buffer`, which owns
 * that.
 */
gw_status gw_comm_alloc(struct gw_comm *comm, size_t bytes, struct gw_buffer **buffer, void **data);

/**
 * Frees a buffer that no call is using, or does nothing for null. This is no collective.
 */
gw_status gw_buffer_free(struct gw_buffer *buffer);

/**
 * Replaces `data` with its reduction over all ranks, which has the same bits on each.
 */
gw_status gw_all_reduce(struct gw_comm *comm, struct gw_device *device, struct gw_output data,
                        gw_reduction reduction);

/**
 * Reduces `input` over all ranks, and gives each its share: rank 0 gets the first `counts[0]`
 * elements, rank 1 the next `counts[1]`, and so on. Null `counts` are equal shares.
 */
gw_status gw_reduce_scatter(struct gw_comm *comm, struct gw_device *device, struct gw_input input,
                            struct gw_output output, const size_t *counts, gw_reduction reduction);

/**
 * Lays every rank's `input` end to end in `output`. `counts` has their lengths, or is null if they
 * are equal.
 */
gw_status gw_all_gather(struct gw_comm *comm, struct gw_device *device, struct gw_input input,
                        struct gw_output output, const size_t *counts);

/**
 * Sends each rank `r` the next `send_counts[r]` elements of `input`, and fills `output` with
 * `receive_counts[r]` elements from each. Null counts are equal shares.
 */
gw_status gw_all_to_all(struct gw_comm *comm, struct gw_device *device, struct gw_input input,
                        struct gw_output output, const size_t *send_counts,
                        const size_t *receive_counts);

/**
 * Replaces every rank's `data` with that of rank `root`.
 */
gw_status gw_broadcast(struct gw_comm *comm, struct gw_device *device, struct gw_output data,
                       size_t root);

/**
 * Returns once every rank has called it. It does not wait for a GPU.
 */
gw_status gw_barrier(struct gw_comm *comm);

/**
 * Makes a handle, with no layers. It is never null.
 */
struct gw_planner *gw_planner_new(void);

/**
 * Frees a handle, or does nothing for null.
 */
gw_status gw_planner_free(struct gw_planner *planner);

/**
 * Why the handle's last call failed, or "" if it did not.
 */
const char *gw_planner_error(const struct gw_planner *planner);

/**
 * Adds a linear layer, which is the only kind that has a choice of mode.
 */
gw_status gw_planner_add_linear(struct gw_planner *planner, const char *name, size_t in_features,
                                size_t out_features, gw_bool has_bias);

/**
 * Adds a convolution. The batch of `desc` does not matter.
 */
gw_status gw_planner_add_conv2d(struct gw_planner *planner, const char *name,
                                const struct gw_conv2d_desc *desc, gw_bool has_bias);

/**
 * Adds a batch norm whose statistics span all ranks. The pixels of `desc` are those of one sample.
 */
gw_status gw_planner_add_batch_norm(struct gw_planner *planner, const char *name,
                                    const struct gw_batch_norm_desc *desc);

/**
 * Adds any layer whose work is a pass each way over the `len` elements of a row's result.
 */
gw_status gw_planner_add_elementwise(struct gw_planner *planner, const char *name,
                                     size_t parameters, size_t len);

/**
 * Makes the plan with the shortest predicted step, and fills in `forecast`. It measures nothing,
 * and the optimizer's step and rate do not matter.
 */
gw_status gw_planner_plan(struct gw_planner *planner, const struct gw_plan_desc *desc,
                          const struct gw_optimizer_desc *optimizer, struct gw_forecast *forecast);

/**
 * Fills in one layer of the last plan, counted from 0.
 */
gw_status gw_planner_layer(struct gw_planner *planner, size_t index, struct gw_layer_plan *layer);

/**
 * Makes a handle. It is never null.
 */
struct gw_profile *gw_profile_new(void);

/**
 * Frees a handle, or does nothing for null.
 */
gw_status gw_profile_free(struct gw_profile *profile);

/**
 * Why the handle's last call failed, or "" if it did not.
 */
const char *gw_profile_error(const struct gw_profile *profile);

/**
 * Starts a recording of this many ranks, in place of any before it.
 */
gw_status gw_profile_start(struct gw_profile *profile, size_t ranks, gw_audience audience);

/**
 * Adds a layer, and sets `label`.
 */
gw_status gw_profile_add_layer(struct gw_profile *profile, const struct gw_profile_layer *layer,
                               gw_label *label);

/**
 * Adds a bucket, and sets `label`. Its `count` layers are sent or updated together, and share its
 * costs by their `sizes`.
 */
gw_status gw_profile_add_bucket(struct gw_profile *profile, const gw_label *layers,
                                const uint64_t *sizes, size_t count, gw_label *label);

/**
 * Adds the next step, as each of the `count` ranks saw it. `number` is only shown, and `loss` may
 * be NaN for none. An error changes nothing.
 */
gw_status gw_profile_add_step(struct gw_profile *profile, uint64_t number, double loss,
                              const struct gw_rank_step *ranks, size_t count);

/**
 * Analyses the steps so far, and fills in `analysis`.
 */
gw_status gw_profile_analyze(struct gw_profile *profile, struct gw_analysis *analysis);

/**
 * Fills in one finding of the last analysis, counted from 0, which is the largest.
 */
gw_status gw_profile_finding(struct gw_profile *profile, size_t index, struct gw_finding *finding);

/**
 * Sets `html` to a page with the findings and plots. `subtitle` and `warning` may be null. All
 * words are shown as text.
 */
gw_status gw_profile_report(struct gw_profile *profile, const char *title, const char *subtitle,
                            const char *warning, const char **html);

/**
 * Sets `json` to the first and the last steps' spans in the Trace Event format, which Perfetto
 * opens.
 */
gw_status gw_profile_trace(struct gw_profile *profile, const char **json);

/**
 * Makes a handle. It is never null.
 */
struct gw_trainer *gw_trainer_new(void);

/**
 * Frees a handle, or does nothing for null.
 */
gw_status gw_trainer_free(struct gw_trainer *trainer);

/**
 * Why the handle's last call failed, or "" if it did not.
 */
const char *gw_trainer_error(const struct gw_trainer *trainer);

/**
 * Takes the built-in model of this name, or else the model file at this path.
 */
gw_status gw_trainer_open_model(struct gw_trainer *trainer, const char *name_or_path);

/**
 * Takes the text of a model file. Errors name `origin` as the file.
 */
gw_status gw_trainer_parse_model(struct gw_trainer *trainer, const char *text, const char *origin);

/**
 * Sets the option that the command's flag `name` sets, or clears it for a null `value`. Numbers are
 * read in no locale, and switches are "true" or "false". The device is "cpu" unless it is set.
 *
 * - Files: data, eval, init, save, save-best, checkpoint, checkpoint-every, resume, plan, profile,
 * out
 * - The run: steps, epochs, batch, accumulate, seed, no-shuffle, sync, threads, device, dtype
 * - The optimizer: optimizer, lr, betas, eps, momentum, weight-decay, schedule, warmup
 * - Only for a plan: ranks, link-bandwidth (bytes a second), link-latency (seconds), measure
 */
gw_status gw_trainer_set(struct gw_trainer *trainer, const char *name, const char *value);

/**
 * Tells `observer` of later runs' events, with `context` as it is given. Null tells nobody.
 */
gw_status gw_trainer_observe(struct gw_trainer *trainer, gw_observer observer, void *context);

/**
 * Trains the model, and fills in `summary`. Every rank of `comm` calls it, and null is a group of
 * one. Rank 0 writes the files. A rank that fails, fails the group.
 */
gw_status gw_trainer_train(struct gw_trainer *trainer, struct gw_comm *comm,
                           struct gw_summary *summary);

/**
 * Runs the model with the weights `init` over `data`, writes the results to `out`, and sets the
 * number of `samples`. `comm` is as for training.
 */
gw_status gw_trainer_predict(struct gw_trainer *trainer, struct gw_comm *comm, size_t *samples);

/**
 * Plans a run of the model on any number of ranks, and fills in `forecast`. The ranks of `comm`
 * measure the machine, unless its figures are cached. It writes the plan to `out`, if that is set.
 */
gw_status gw_trainer_plan(struct gw_trainer *trainer, struct gw_comm *comm,
                          struct gw_forecast *forecast);

/**
 * Fills in one layer of the last plan or run of training, counted from 0.
 */
gw_status gw_trainer_layer(struct gw_trainer *trainer, size_t index, struct gw_layer_plan *layer);

/**
 * Fills in where the time of the last run of training went.
 */
gw_status gw_trainer_analysis(struct gw_trainer *trainer, struct gw_analysis *analysis);

/**
 * Fills in one finding of the last run of training, counted from 0, which is the largest.
 */
gw_status gw_trainer_finding(struct gw_trainer *trainer, size_t index, struct gw_finding *finding);

/* Conveniences, which are not in the library. */

/** A stride that leaves no gap. */
#define GW_PACKED SIZE_MAX

/** Initialises a struct with zeros and its size: `gw_summary summary = GW_INIT(gw_summary);` */
#ifdef __cplusplus
#define GW_INIT(type)                                                                              \
    [] {                                                                                           \
        type made{};                                                                               \
        made.size = sizeof made;                                                                   \
        return made;                                                                               \
    }()
#else
#define GW_INIT(type) {.size = sizeof(type)}
#endif

/** An array to read. `gw_in(NULL, 0, GW_DTYPE_NONE)` leaves out an optional one. */
static inline gw_input gw_in(const void *data, size_t len, gw_dtype dtype) {
    gw_input array = {data, len, dtype};
    return array;
}

/** An array to write. `gw_out(NULL, 0, GW_DTYPE_NONE)` leaves out an optional one. */
static inline gw_output gw_out(void *data, size_t len, gw_dtype dtype) {
    gw_output array = {data, len, dtype};
    return array;
}

/** One product of tightly packed matrices, with `alpha` 1 and `beta` 0. */
static inline gw_gemm_desc gw_gemm_init(size_t m, size_t n, size_t k) {
    gw_gemm_desc desc = GW_INIT(gw_gemm_desc);
    desc.m = m;
    desc.n = n;
    desc.k = k;
    desc.batch = 1;
    desc.alpha = 1;
    for (int matrix = 0; matrix < 3; matrix++) {
        desc.row_strides[matrix] = desc.batch_strides[matrix] = GW_PACKED;
    }
    return desc;
}

/** A square convolution in NHWC, with a stride, a dilation and groups of 1, and no padding. */
static inline gw_conv2d_desc gw_conv2d_init(const size_t input_shape[4], size_t out_channels,
                                            size_t kernel_size) {
    gw_conv2d_desc desc = GW_INIT(gw_conv2d_desc);
    desc.out_channels = out_channels;
    desc.groups = 1;
    for (int axis = 0; axis < 4; axis++) {
        desc.input_shape[axis] = input_shape[axis];
    }
    for (int axis = 0; axis < 2; axis++) {
        desc.kernel_size[axis] = kernel_size;
        desc.stride[axis] = desc.dilation[axis] = 1;
    }
    return desc;
}

/** A batch norm with PyTorch's defaults, no addend and no activation. */
static inline gw_batch_norm_desc gw_batch_norm_init(size_t pixels, size_t channels) {
    gw_batch_norm_desc desc = GW_INIT(gw_batch_norm_desc);
    desc.pixels = pixels;
    desc.channels = channels;
    desc.eps = 1e-5;
    desc.momentum = 0.1;
    return desc;
}

/** An optimizer's first step, with PyTorch's defaults. */
static inline gw_optimizer_desc gw_optimizer_init(gw_optimizer_kind kind) {
    gw_optimizer_desc desc = GW_INIT(gw_optimizer_desc);
    desc.kind = kind;
    desc.step = 1;
    desc.lr = 1e-3;
    desc.betas[0] = 0.9;
    desc.betas[1] = 0.999;
    desc.eps = 1e-8;
    desc.weight_decay = kind == GW_OPTIMIZER_ADAMW ? 0.01 : 0;
    return desc;
}

#ifdef __cplusplus
}
#endif

#endif
