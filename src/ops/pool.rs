//! Two-dimensional pools over channels-last images, as PyTorch defines them.

use std::ops::Range;

use super::conv::{MAX_STEP, as_written};
use super::elements;
use crate::Result;
use crate::error::ensure;

/// The most that an image's height or width may be, so that the product of two fits in 64 bits.
const MAX_SIDE: usize = i32::MAX as usize;

/// What a pool makes of a window.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum PoolKind {
    Max,
    Average,
    AdaptiveAverage,
}

/// A checked pool. Pairs are `[height, width]`, and shapes are `[batch, channels, height, width]`.
/// In memory, images are `[batch, height, width, channels]`. The batch may be 0.
///
/// ```
/// use gradwire::{Cpu, ops::Pool2d};
///
/// let pool = Pool2d::max([1, 1, 2, 4], [2, 2], [2, 2], [0, 0])?;
/// assert_eq!(pool.output_shape(), [1, 1, 1, 2]);
/// let mut y = [0.0_f32; 2];
/// Cpu::new(1)?.pool2d_forward(&pool, &[1.0, 2.0, 8.0, 7.0, 4.0, 3.0, 5.0, 6.0], &mut y)?;
/// assert_eq!(y, [4.0, 8.0]);
/// # Ok::<(), gradwire::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pool2d {
    pub(crate) kind: PoolKind,
    pub(crate) batch: usize,
    pub(crate) channels: usize,
    pub(crate) input: [usize; 2],
    pub(crate) output: [usize; 2],
    /// An adaptive pool does not use these three.
    pub(crate) kernel: [usize; 2],
    pub(crate) stride: [usize; 2],
    pub(crate) padding: [usize; 2],
}

impl Pool2d {
    /// Each window's largest value, or NaN if it holds one. Padding never wins. The gradient goes
    /// to the first of equal values, or to the last NaN.
    pub fn max(
        input_shape: [usize; 4],
        kernel_size: [usize; 2],
        stride: [usize; 2],
        padding: [usize; 2],
    ) -> Result<Self> {
        Self::sliding(PoolKind::Max, input_shape, [kernel_size, stride, padding])
    }

    /// Each window's mean, in which padding counts as zeros.
    pub fn average(
        input_shape: [usize; 4],
        kernel_size: [usize; 2],
        stride: [usize; 2],
        padding: [usize; 2],
    ) -> Result<Self> {
        Self::sliding(PoolKind::Average, input_shape, [kernel_size, stride, padding])
    }

    /// The means of windows that cover the input evenly, and overlap where the sizes do not divide.
    pub fn adaptive_average(input_shape: [usize; 4], output_size: [usize; 2]) -> Result<Self> {
        ensure!(
            output_size.iter().all(|size| (1..=MAX_STEP).contains(size)),
            "output_size {} must be from 1 to {MAX_STEP}",
            as_written(output_size)
        );
        let pool = Self::of_single_pixels(PoolKind::AdaptiveAverage, input_shape)?;
        Self { output: output_size, ..pool }.with_batch(pool.batch)
    }

    /// The same pool over another number of images.
    pub fn with_batch(&self, batch: usize) -> Result<Self> {
        let pool = Self { batch, ..*self };
        elements("an input", &pool.input_shape())?;
        elements("an output", &pool.output_shape())?;
        Ok(pool)
    }

    /// The input's `[batch, channels, height, width]`.
    pub fn input_shape(&self) -> [usize; 4] {
        [self.batch, self.channels, self.input[0], self.input[1]]
    }

    /// The output's `[batch, channels, height, width]`.
    pub fn output_shape(&self) -> [usize; 4] {
        [self.batch, self.channels, self.output[0], self.output[1]]
    }

    /// The number of elements in the input.
    pub fn input_len(&self) -> usize {
        self.input_shape().iter().product()
    }

    /// The number of elements in the output.
    pub fn output_len(&self) -> usize {
        self.output_shape().iter().product()
    }

    /// The input's rows (axis 0) or columns (axis 1) that one of the output's reads: at least one.
    #[inline]
    pub(crate) fn window(&self, axis: usize, at: usize) -> Range<usize> {
        let (input, output) = (self.input[axis], self.output[axis]);
        if self.kind == PoolKind::AdaptiveAverage {
            return at * input / output..((at + 1) * input).div_ceil(output);
        }
        let (start, padding) = (at * self.stride[axis], self.padding[axis]);
        start.saturating_sub(padding)..(start + self.kernel[axis] - padding).min(input)
    }

    fn of_single_pixels(kind: PoolKind, input_shape: [usize; 4]) -> Result<Self> {
        let ([batch, channels, height, width], sample) = (input_shape, &input_shape[1..]);
        ensure!(!sample.contains(&0), "the input {sample:?} is empty; no size may be 0");
        ensure!(
            height.max(width) <= MAX_SIDE,
            "a pool's {height}×{width} input is past the limit of 2^31 − 1 a side; make it smaller"
        );
        let (input, kernel, stride, padding) = ([height, width], [1, 1], [1, 1], [0, 0]);
        Ok(Self { kind, batch, channels, input, output: input, kernel, stride, padding })
    }

    fn sliding(
        kind: PoolKind,
        input_shape: [usize; 4],
        [kernel, stride, padding]: [[usize; 2]; 3],
    ) -> Result<Self> {
        let pool = Self::of_single_pixels(kind, input_shape)?;
        for (name, pair) in [("kernel_size", kernel), ("stride", stride)] {
            ensure!(
                pair.iter().all(|value| (1..=MAX_STEP).contains(value)),
                "{name} {} must be from 1 to {MAX_STEP}",
                as_written(pair)
            );
        }
        ensure!(
            padding[0] <= kernel[0] / 2 && padding[1] <= kernel[1] / 2,
            "padding {} must be at most half of kernel_size {}",
            as_written(padding),
            as_written(kernel)
        );
        let padded = [0, 1].map(|axis| pool.input[axis] + 2 * padding[axis]);
        ensure!(
            kernel[0] <= padded[0] && kernel[1] <= padded[1],
            "kernel_size {} is larger than its padded {}×{} input; shrink it or add padding",
            as_written(kernel),
            padded[0],
            padded[1]
        );
        let output = [0, 1].map(|axis| (padded[axis] - kernel[axis]) / stride[axis] + 1);
        Self { output, kernel, stride, padding, ..pool }.with_batch(pool.batch)
    }
}
