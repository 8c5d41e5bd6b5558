//! The shapes that the CPU's and the GPU's benches share.

use gradwire::ops::Pool2d;

/// The discriminator's layers and a depthwise one, as `[inputs, side, outputs, stride, groups]`.
pub const CONVS: [[usize; 5]; 9] = [
    [3, 256, 64, 1, 1],
    [64, 256, 64, 2, 1],
    [64, 128, 128, 1, 1],
    [128, 128, 128, 2, 1],
    [128, 64, 256, 1, 1],
    [256, 64, 256, 2, 1],
    [256, 32, 512, 1, 1],
    [512, 32, 512, 2, 1],
    [128, 64, 128, 1, 128],
];

/// ResNets' batch norms as `[batch, channels, side]`: CIFAR's stages, and ImageNet's first and last.
pub const NORMS: [[usize; 3]; 6] =
    [[128, 64, 32], [128, 256, 8], [128, 512, 4], [128, 512, 2], [32, 64, 112], [32, 2048, 7]];

/// VGG's and ResNets' pools, each with whether its way back reads the input. `shrink` divides the
/// batch and the channels.
pub fn pools(shrink: usize) -> [(&'static str, Pool2d, bool); 4] {
    let shape = |batch: usize, channels: usize, side| {
        [batch.div_ceil(shrink), channels.div_ceil(shrink), side, side]
    };
    [
        ("max_2_of_128x64x32x32", Pool2d::max(shape(128, 64, 32), [2; 2], [2; 2], [0; 2]), true),
        ("max_3_of_32x64x112x112", Pool2d::max(shape(32, 64, 112), [3; 2], [2; 2], [1; 2]), true),
        ("mean_of_128x512x4x4", Pool2d::average(shape(128, 512, 4), [4; 2], [4; 2], [0; 2]), false),
        ("mean_of_32x2048x7x7", Pool2d::adaptive_average(shape(32, 2048, 7), [1; 2]), false),
    ]
    .map(|(name, op, reads_x)| (name, op.unwrap(), reads_x))
}
