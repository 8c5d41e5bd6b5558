//! Two-dimensional pools over channels-last images, as PyTorch defines them.

use std::ops::Range;

use super::conv::{MAX_STEP, as_written};
use super::elements;
use crate::Result;
use crate::error::ensure;

/// The most pixels in one image, so that a lane of a vector can name any of them.
const MAX_PIXELS: usize = i32::MAX as usize;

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

    /// The windows' path down the rows, and across the columns.
    pub(crate) fn axes(&self) -> [PoolAxis; 2] {
        [0, 1].map(|axis| {
            let (input, output) = (self.input[axis], self.output[axis]);
            let (step, span, scale) = match self.kind {
                PoolKind::AdaptiveAverage => (input, input, output),
                _ => (self.stride[axis], self.kernel[axis], 1),
            };
            PoolAxis { input, output, padding: self.padding[axis], step, span, scale }
        })
    }

    /// What every window's sum is divided by, unless that is its own number of pixels.
    pub(crate) fn divisor(&self) -> Option<usize> {
        (self.kind == PoolKind::Average).then(|| self.kernel[0] * self.kernel[1])
    }

    /// Whether a pixel may lie in several windows of a max pool.
    pub(crate) fn overlaps(&self) -> bool {
        self.kernel[0] > self.stride[0] || self.kernel[1] > self.stride[1]
    }

    fn of_single_pixels(kind: PoolKind, input_shape: [usize; 4]) -> Result<Self> {
        let ([batch, channels, height, width], sample) = (input_shape, &input_shape[1..]);
        ensure!(!sample.contains(&0), "the input {sample:?} is empty; no size may be 0");
        ensure!(
            height.saturating_mul(width) <= MAX_PIXELS,
            "a pool's {height}×{width} input is past the limit of 2^31 − 1 pixels; make it smaller"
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

/// Window `at` covers `at · step..at · step + span` of a padded axis, on which a pixel is `scale`
/// long. It takes every pixel that it touches.
#[derive(Clone, Copy, Debug)]
pub(crate) struct PoolAxis {
    pub input: usize,
    pub output: usize,
    pub padding: usize,
    pub step: usize,
    pub span: usize,
    pub scale: usize,
}

impl PoolAxis {
    /// The input's pixels in a window: at least one.
    #[inline]
    pub fn window(&self, at: usize) -> Range<usize> {
        let (start, end) = (at * self.step, at * self.step + self.span);
        let (start, end) = (start / self.scale, end.div_ceil(self.scale));
        start.saturating_sub(self.padding)..(end - self.padding).min(self.input)
    }

    /// The windows that hold any of these pixels: perhaps none.
    #[inline]
    pub fn readers(&self, pixels: Range<usize>) -> Range<usize> {
        let [start, end] = [pixels.start, pixels.end].map(|at| (at + self.padding) * self.scale);
        let first = start.checked_sub(self.span).map_or(0, |before| before / self.step + 1);
        first..end.div_ceil(self.step).min(self.output)
    }

    /// Where windows slide and do not overlap: one of them, and the pixels that follow it unread.
    #[inline]
    pub fn cell(&self, at: usize) -> Range<usize> {
        let start = |at: usize| (at * self.step).saturating_sub(self.padding);
        start(at)..if at + 1 == self.output { self.input } else { start(at + 1) }
    }

    /// The pairs of pixels that cover the input. They start where windows of stride 2 do, so that
    /// few windows touch each.
    #[inline]
    pub fn pairs(&self) -> usize {
        (self.input + self.padding % 2).div_ceil(2)
    }

    /// The one or two pixels of a pair.
    #[inline]
    pub fn pair(&self, at: usize) -> Range<usize> {
        let shift = self.padding % 2;
        (2 * at).saturating_sub(shift)..(2 * at + 2 - shift).min(self.input)
    }
}
