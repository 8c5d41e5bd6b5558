//! The shapes that the CPU's and the GPU's benches share.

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
