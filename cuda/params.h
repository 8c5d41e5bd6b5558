// Every kernel's parameters, and the sizes that a kernel and its launcher must agree on.
// `scripts/bindings` makes the Rust side from this file, so it is plain C.
//
// Addresses are device addresses. Offsets and strides count elements.

#ifndef GRADWIRE_PARAMS_H
#define GRADWIRE_PARAMS_H

#include <stdint.h>

// How a number is stored, or what it is rounded to. tf32 is only ever a rounding.
#define FORMAT_F32 0
#define FORMAT_TF32 1
#define FORMAT_F16 2
#define FORMAT_BF16 3
// Only collectives take it.
#define FORMAT_F64 4

#define ACTIVATION_NONE 0
#define ACTIVATION_RELU 1
#define ACTIVATION_LEAKY_RELU 2
#define ACTIVATION_SIGMOID 3

#define LOSS_BCE_WITH_LOGITS 0
#define LOSS_BCE 1
#define LOSS_MSE 2

// A block of the tiled product: four warps, one for each scheduler of a multiprocessor.
#define PRODUCT_THREADS 128
// The bytes of K in one tile. Three stages of a 128 x 128 tile then fill the 48 KB of shared memory
// that every GPU gives a block.
#define TILE_DEPTH_BYTES 64
// The sides that a tile of C may have.
#define TILE_WIDE 128
#define TILE_NARROW 64
#define TILE_SLIM 32

// A block of the GEMM for sm_90a: four warps that load, and eight that multiply.
#define HOPPER_THREADS 384
// The rows of its tile of C, and the columns that it may have. Wider, the sums would not fit in
// registers.
#define HOPPER_ROWS 128
#define HOPPER_WIDE 256
#define HOPPER_NARROW 128
// The 16-bit elements in a row of any box that it copies: the most that a swizzle spans.
#define HOPPER_BOX 64
// The rows of a box of C, which are one warp's.
#define HOPPER_STORE_ROWS 16
// Four stages of the wide tile, or six of the narrow one.
#define HOPPER_RING_BYTES (192 << 10)
// The ring, 32 KB for the epilogue, the barriers, and room to align them.
#define HOPPER_SHARED_BYTES (226 << 10)

// A block of any other kernel.
#define BLOCK_THREADS 256
// The elements that a block of an element-wise kernel takes: enough loads in flight to hide
// latency.
#define BLOCK_ELEMENTS 4096
// The most rows of a thin product, and the most depth of an outer one: what registers hold.
#define THIN_MOST 8
// The columns that a warp of `gemm_thin_dots` takes, which share each load of A.
#define DOTS_COLUMNS 4
// The rows that a block of `gemm_outer` writes from one load of B.
#define OUTER_ROWS 32
// The rows of W that a thread of `linear_update_thin` has in flight, each with its state.
#define UPDATE_ROWS 2
// The most columns that a block of batch norm takes: a cache line of a 16-bit type.
#define STRIP_COLUMNS 64
// The rows that a thread of batch norm has in flight.
#define STRIP_ROWS 4
// The blocks of batch norm that share a multiprocessor. With up to three tensors in flight, and
// five numbers for each of eight channels, a thread needs over 80 registers.
#define STRIP_BLOCKS 2
#define TRANSPOSE_SIDE 32
// The units that a thread of `slices` has in flight.
#define SLICES_UNITS 4
// The stride phases in one launch: all of stride 2 or 3.
#define MOST_PHASES 9
// The tensors in one launch of an optimizer, whose parameters may take 4 KB.
#define MOST_TENSORS 64

// The most ranks of a collective. Each has two watching threads in a block's first warp.
#define MOST_GPUS 8
// The most threads in a collective's block.
#define LINK_THREADS 512
// The most bytes in one message: about what a block moves while three flags cross the link.
#define SLOT_BYTES (128 << 10)
// The messages that a block sends before it needs an answer. One travels while the next is written.
#define SLICES 2
// The messages that may be unread. In a ring, a rank writes its next slices while these wait.
#define SLOTS (2 * SLICES)
// Each counter has a cache line to itself.
#define COUNTER_BYTES 128
// What `link_probe` writes to each peer.
#define PROBE_WORDS 1024
// A block's words in the ledger: a count for each watching thread, and whether it has given up.
#define LEDGER_WORDS (2 * MOST_GPUS + 1)
// The signals are the abort flag and then, from here, a word for each watching thread of each
// block.
#define FIRST_STALL 16
// That word is 0, or the count that the thread has long waited for, or this once it has given up.
#define STALL_ABANDONED 0x7fffffffffffffff

// Divides a number under 2^31 by `value`, with a multiplication and a shift.
typedef struct {
    uint32_t value, multiplier, shift;
} Divisor;

typedef struct {
    uint64_t data;
    uint32_t format;
    // The format to which f32 elements are rounded as they are read.
    uint32_t rounding;
    // Whether every run of four that the kernel takes is aligned for one access.
    uint32_t aligned;
} Tensor;

// A batch of matrices, each with contiguous rows.
typedef struct {
    Tensor tensor;
    uint64_t row_stride, batch_stride;
} Matrix;

typedef struct {
    uint32_t kind;
    float slope;
} Activation;

// Where sums go: C = activation(alpha * sum + beta * C + bias).
typedef struct {
    Matrix c;
    // Each part of a split sum writes a C of its own, this far after the last.
    uint64_t split_stride;
    // One f32 for each column of each matrix of the batch, or 0 for none.
    uint64_t bias;
    float alpha, beta;
    Activation activation;
} Output;

// A product C[m,n] = A[m,k] B[k,n], and how its blocks share it: by tile, part of K, and batch.
typedef struct {
    uint32_t m, n, k;
    uint32_t tiles_down, tiles_across, splits;
} Product;

typedef struct {
    Product product;
    Matrix a, b;
    Output output;
} GemmParams;

// The driver's description of a tensor and of the box in which it is copied.
typedef struct __attribute__((aligned(64))) {
    uint64_t opaque[16];
} TensorMap;

typedef struct {
    TensorMap a, b, c;
    Product product;
    Output output;
    // Of all parts of K and all matrices.
    uint32_t tiles;
    // 1, or 0 for an operand that the whole batch shares.
    uint32_t a_step, b_step;
    // Whether `c` describes the output.
    uint32_t c_is_mapped;
} HopperParams;

typedef struct {
    GemmParams gemm;
    // The warps that share each column's K: a power of two.
    uint32_t team;
} DotsParams;

typedef struct {
    GemmParams gemm;
    uint32_t a_is_transposed;
} OuterParams;

// Adds up f32 `partials[splits][batch][m][n]`.
typedef struct {
    Tensor partials;
    uint32_t splits;
    // The warps that share each sum's parts: a power of two.
    uint32_t team;
    Divisor m, quads_across;
    uint32_t n, quads;
    uint64_t split_stride;
    Output output;
} SplitSumParams;

// A window's path along one axis: position `p` has tap `t` on pixel `origin + p*step + t*tap_step`.
typedef struct {
    uint32_t size, step, tap_step;
    int32_t origin;
    Divisor positions, taps;
} Axis;

// Channels-last images, seen as a matrix with a row for each position of a window, and a column for
// each tap and channel of a group.
typedef struct {
    Axis down, across;
    Divisor channels;
    uint32_t pixel_stride, rows, columns;
} Window;

// The forward pass, where `matrix` is W, and the weight gradient, where it is dY.
typedef struct {
    Product product;
    Tensor images;
    Window window;
    Matrix matrix;
    Output output;
} ConvParams;

// Output pixels that lie on one lattice, and share their taps of the filter.
typedef struct {
    Window window;
    // The filter's tap under the window's first, and how that moves with the window's others.
    uint32_t first_tap;
    int32_t tap_down, tap_across;
    uint32_t first_pixel;
} Phase;

// The input gradient, and both depthwise filters. `product` has the largest phase's sizes.
typedef struct {
    Product product;
    Tensor images, weight;
    uint32_t filter_taps;
    // The pixels of the output between images, and between a phase's rows and its columns.
    uint32_t image_step, row_step, column_step;
    Output output;
    uint32_t phase_count;
    Phase phases[MOST_PHASES];
} PhasedParams;

// How blocks share the sums of a matrix's columns. A thread takes four columns.
typedef struct {
    uint32_t rows, columns;
    // The threads side by side in a block: a power of two, up to a warp.
    uint32_t threads_across;
    uint32_t blocks_across, splits;
} Columns;

// Sums dY's columns. With an activation, it first finds and writes dZ, and sums that.
typedef struct {
    Columns columns;
    Tensor dy;
    Activation activation;
    // The activation's result, or for a rectifier its input.
    Tensor y;
    Tensor dz;
    // Its address is 0 if no sums are wanted.
    Output output;
} ColumnSumsParams;

typedef struct {
    Columns columns;
    Tensor images, dy;
    Window window;
    Output output;
} DepthwiseWgradParams;

// `to = f(from)`, or `to = dy * f'(from)`.
typedef struct {
    uint64_t len;
    Tensor from, dy, to;
    Activation activation;
    // For a gradient: whether `from` is the activation's result, and not its input.
    uint32_t from_is_result;
} MapParams;

typedef struct {
    Tensor from, to;
    uint32_t rows, columns, tiles_down, tiles_across;
} TransposeParams;

// A matrix, and the slices of its columns end to end. Sizes count units of 2, 4 or 16 bytes.
typedef struct {
    uint64_t whole, sliced;
    uint32_t unit_bytes, rows;
    // Of the matrix, and of every slice but the last.
    Divisor width, slice_width;
    // Whether it is `whole` that is written.
    uint32_t joins;
} SlicesParams;

// How a kernel reads and writes activations that all have one format.
typedef struct {
    uint32_t format;
    // Whether a thread takes 16 bytes of channels at once, and not one channel.
    uint32_t wide;
} Access;

// How blocks share a matrix of pixels by channels: by strips of columns, and then by rows.
typedef struct {
    Access access;
    uint32_t rows, columns;
    // The threads side by side in a block: a power of two, up to a warp.
    uint32_t threads_across;
    uint32_t blocks_across, splits, rows_each;
    // Where the blocks of a sum with several splits leave two f32 numbers: `[columns][splits][2]`.
    uint64_t partials;
} Strips;

// Where a batch norm's statistics go, as f32. `running` is 0 if there are no running ones.
typedef struct {
    uint64_t statistics, running;
    double eps, momentum;
    uint32_t channels;
} Statistics;

typedef struct {
    Strips strips;
    uint64_t x;
    // Where the f64 moments go. If this is 0, they become statistics at once.
    uint64_t moments;
    Statistics to;
} MomentsParams;

typedef struct {
    // With no ranks, the statistics come from the running ones.
    uint64_t moments;
    uint32_t ranks;
    Statistics to;
} StatisticsParams;

// What every pass of a batch norm reads. `bias` may be 0. So is `y`, unless the way back needs it.
typedef struct {
    Strips strips;
    uint64_t x, y, weight, bias, statistics;
    Activation activation;
} Normalized;

typedef struct {
    Normalized input;
    // `addend` may be 0.
    uint64_t addend, y;
} NormForwardParams;

typedef struct {
    Normalized input;
    uint64_t dy, sums;
    // The weight's and the bias's. Each may be 0.
    uint64_t gradients[2];
    uint32_t accumulate;
} NormSumsParams;

typedef struct {
    Normalized input;
    uint64_t dy, sums;
    // Either may be 0.
    uint64_t dx, d_addend;
} NormBackwardParams;

// Window `at` covers `at*step..at*step + span` of a padded axis, on which a pixel is `scale` long.
typedef struct {
    uint32_t input, output, padding, span;
    Divisor step, scale;
    // What the kernel's threads count along this axis: windows, pixels or pairs of pixels.
    Divisor places;
} PoolAxis;

// An item is one place in an image, and as many channels as a thread takes.
typedef struct {
    Access access;
    PoolAxis down, across;
    uint32_t channels, items;
    Divisor items_across;
    // The lanes of a warp that have items of their own: a power of two. The rest share their sums.
    uint32_t threads_across;
    // What a mean's sum is divided by, or 0 for the pixels in its window.
    float divisor;
    // `result` is y, or dx.
    uint64_t x, dy, result;
} PoolParams;

// Two f64 numbers at `address`. Each gains a sum divided by its `terms`.
typedef struct {
    uint64_t address;
    double terms[2];
} Tally;

typedef struct {
    uint64_t samples;
    uint32_t width, kind;
    // `gradient` has address 0 if none is wanted. So has either `values` or `classes`.
    Tensor outputs, values, gradient;
    uint64_t classes;
    float scale;
    // A lone block adds to the tally. Several each write two f64 sums here, for `loss_total`.
    uint64_t partials;
    Tally tally;
} LossParams;

typedef struct {
    uint64_t partials;
    uint32_t count;
    Tally tally;
} LossTotalParams;

// One f32 tensor and its state. An optimizer that keeps less state has address 0 for the rest.
typedef struct {
    uint64_t values, first, second;
} Weights;

typedef struct {
    // Two f64 numbers: the step, from 1, and the learning rate.
    uint64_t pace;
    // Adam's betas. The first is also SGD's momentum.
    double betas[2];
    double eps;
    // The decay that joins the gradient, and the one that shrinks the weight directly.
    double coupled_decay, decoupled_decay;
    uint32_t is_adam;
} Rule;

typedef struct {
    Weights weights;
    uint64_t gradients, len;
    uint32_t first_block;
} Trained;

typedef struct {
    Rule rule;
    uint32_t count;
    Trained tensors[MOST_TENSORS];
} OptimizerParams;

// `gemm` is the weight gradient. Its output takes only the parts of a split sum.
typedef struct {
    GemmParams gemm;
    Rule rule;
    Weights weights;
} UpdateParams;

typedef struct {
    // Of W.
    Columns columns;
    // The factors' rows, and those of them that `dx` has.
    uint32_t samples, dx_first, dx_rows;
    // `x.rounding` holds for every operand of the products.
    Tensor x, dz;
    Rule rule;
    // A layer with no bias has address 0 for it.
    Weights weights, bias;
    Output dx;
} ThinUpdateParams;

// A rank's links to its peers, which comm/link.cuh describes. Offsets count bytes.
typedef struct {
    // Where this GPU sees each rank's inbox.
    uint64_t inboxes[MOST_GPUS];
    // Where an inbox's counters and its slots start.
    uint64_t counters, slots;
    // 64-bit words in this GPU's memory, and in the host's.
    uint64_t ledger, signals;
    uint32_t rank, size;
} Links;

// Offsets and lengths count bytes.
typedef struct {
    Links links;
    // The same address in a call that works in place.
    uint64_t input, output;
    // Where each rank's share starts in the input and in the output, and then where the last ends.
    uint64_t input_shares[MOST_GPUS + 1], output_shares[MOST_GPUS + 1];
    // The whole array's length if it is not shared out, and otherwise the longest share's.
    uint64_t len;
    // A message's elements. It is a multiple of 16.
    uint32_t chunk;
    uint32_t format;
    // What a finished sum is divided by.
    uint32_t divisor;
    uint32_t root;
} CollectiveParams;

typedef struct {
    // Where the words for each peer go, or 0.
    uint64_t targets[MOST_GPUS];
    // Word `i` is `(first + i) * step`.
    uint32_t first, step;
} ProbeParams;

#endif
