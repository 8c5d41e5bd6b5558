//! Two-dimensional convolution, as PyTorch's `conv2d` defines it.

use super::elements;
use crate::Result;
use crate::error::ensure;

/// The most that a kernel size, stride, padding or dilation may be.
pub(super) const MAX_STEP: usize = 1 << 20;

/// The order of a convolution's tensors in memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Layout {
    /// Images are `[batch, height, width, channels]` and weights `[out, kh, kw, in / groups]`, as
    /// in PyTorch's `channels_last`. This is the fast one.
    #[default]
    Nhwc,
    /// Images are `[batch, channels, height, width]` and weights `[out, in / groups, kh, kw]`.
    /// They are transposed in the workspace.
    Nchw,
}

/// A checked convolution. Pairs are `[height, width]`.
///
/// On the CPU, a 3×3 layer of stride 1 in `f32` may take [Winograd's
/// method](crate::Cpu::uses_winograd), whose bound is 1e-4 in relative L2.
///
/// ```
/// use gradwire::ops::Conv2d;
///
/// // 8 images of 3×32×32, and 16 filters of 3×3.
/// let conv = Conv2d::builder([8, 3, 32, 32], 16, [3, 3]).stride([2, 2]).padding([1, 1]).build()?;
/// assert_eq!(conv.output_shape(), [8, 16, 16, 16]);
/// # Ok::<(), gradwire::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Conv2d {
    pub(crate) batch: usize,
    pub(crate) in_channels: usize,
    pub(crate) out_channels: usize,
    pub(crate) input: [usize; 2],
    pub(crate) output: [usize; 2],
    pub(crate) kernel: [usize; 2],
    pub(crate) stride: [usize; 2],
    pub(crate) padding: [usize; 2],
    pub(crate) dilation: [usize; 2],
    pub(crate) groups: usize,
    pub(crate) layout: Layout,
}

impl Conv2d {
    /// Starts from an input of `[batch, channels, height, width]`, whatever its layout in memory.
    pub fn builder(
        input_shape: [usize; 4],
        out_channels: usize,
        kernel_size: [usize; 2],
    ) -> Conv2dBuilder {
        let [batch, in_channels, height, width] = input_shape;
        Conv2dBuilder(Self {
            batch,
            in_channels,
            out_channels,
            input: [height, width],
            output: [0, 0],
            kernel: kernel_size,
            stride: [1, 1],
            padding: [0, 0],
            dilation: [1, 1],
            groups: 1,
            layout: Layout::Nhwc,
        })
    }

    /// The same convolution over another number of images.
    pub fn with_batch(&self, batch: usize) -> Result<Self> {
        Conv2dBuilder(Self { batch, ..*self }).build()
    }

    /// The input's `[batch, channels, height, width]`.
    pub fn input_shape(&self) -> [usize; 4] {
        [self.batch, self.in_channels, self.input[0], self.input[1]]
    }

    /// The output's `[batch, channels, height, width]`.
    pub fn output_shape(&self) -> [usize; 4] {
        [self.batch, self.out_channels, self.output[0], self.output[1]]
    }

    /// The weight's `[out, in / groups, kh, kw]`.
    pub fn weight_shape(&self) -> [usize; 4] {
        [self.out_channels, self.in_channels / self.groups, self.kernel[0], self.kernel[1]]
    }

    /// The number of elements in the input.
    pub fn input_len(&self) -> usize {
        self.input_shape().iter().product()
    }

    /// The number of elements in the output.
    pub fn output_len(&self) -> usize {
        self.output_shape().iter().product()
    }

    /// The number of elements in the weight.
    pub fn weight_len(&self) -> usize {
        self.weight_shape().iter().product()
    }

    /// Whether each group has one channel, so that a product would use one column of its tile.
    pub(crate) fn is_depthwise(&self) -> bool {
        self.groups > 1 && self.groups == self.in_channels && self.groups == self.out_channels
    }

    /// The multiplications and additions in one pass of a direct convolution, padding included.
    pub fn flops(&self) -> f64 {
        2.0 * self.output_len() as f64 * (self.weight_len() / self.out_channels) as f64
    }
}

/// The settings of a [`Conv2d`], before they are checked. The defaults are PyTorch's.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Conv2dBuilder(Conv2d);

impl Conv2dBuilder {
    /// The step between windows.
    pub fn stride(self, stride: [usize; 2]) -> Self {
        Self(Conv2d { stride, ..self.0 })
    }

    /// The zeros added on each side.
    pub fn padding(self, padding: [usize; 2]) -> Self {
        Self(Conv2d { padding, ..self.0 })
    }

    /// The step between a window's taps.
    pub fn dilation(self, dilation: [usize; 2]) -> Self {
        Self(Conv2d { dilation, ..self.0 })
    }

    /// Splits the channels into this many independent convolutions.
    pub fn groups(self, groups: usize) -> Self {
        Self(Conv2d { groups, ..self.0 })
    }

    /// The order of the tensors in memory.
    pub fn layout(self, layout: Layout) -> Self {
        Self(Conv2d { layout, ..self.0 })
    }

    /// Checks that the sizes fit each other. The batch may be 0.
    pub fn build(self) -> Result<Conv2d> {
        let mut conv = self.0;
        let Conv2d { in_channels, out_channels, groups, kernel, dilation, .. } = conv;
        let sample = &conv.input_shape()[1..];
        ensure!(!sample.contains(&0), "the input {sample:?} is empty; no size may be 0");
        elements("an input", &conv.input_shape())?;
        ensure!(out_channels > 0, "out_channels must be at least 1");
        ensure!(groups > 0, "groups must be at least 1");
        ensure!(
            in_channels % groups == 0 && out_channels % groups == 0,
            "groups {groups} must divide both the {in_channels} input channels and \
             out_channels {out_channels}"
        );
        for (name, pair, least) in [
            ("kernel_size", kernel, 1),
            ("stride", conv.stride, 1),
            ("dilation", dilation, 1),
            ("padding", conv.padding, 0),
        ] {
            ensure!(
                pair.iter().all(|value| (least..=MAX_STEP).contains(value)),
                "{name} {} must be from {least} to {MAX_STEP}",
                as_written(pair)
            );
        }

        let padded = [0, 1].map(|axis| conv.input[axis] + 2 * conv.padding[axis]);
        let window = [0, 1].map(|axis| (kernel[axis] - 1) * dilation[axis] + 1);
        ensure!(
            window[0] <= padded[0] && window[1] <= padded[1],
            "kernel_size {}{} is larger than its padded {}×{} input; shrink it or add padding",
            as_written(kernel),
            match dilation {
                [1, 1] => String::new(),
                _ => format!(" with dilation {}", as_written(dilation)),
            },
            padded[0],
            padded[1]
        );
        conv.output = [0, 1].map(|axis| (padded[axis] - window[axis]) / conv.stride[axis] + 1);
        elements("a padded input", &[conv.batch, in_channels, padded[0], padded[1]])?;
        elements("an output", &conv.output_shape())?;
        elements("a weight", &conv.weight_shape())?;
        Ok(conv)
    }
}

/// A pair as a model file would give it.
pub(super) fn as_written(pair: [usize; 2]) -> String {
    if pair[0] == pair[1] { pair[0].to_string() } else { format!("{pair:?}") }
}
