//! Batch norm over channels-last images, with the add and the activation that follow it.

use super::{Activation, Parameters, elements};
use crate::Result;
use crate::error::ensure;

/// A checked `y = activation((x − mean) / √(variance + eps) · weight + bias + addend)`, for each
/// channel of `x[pixels, channels]`.
///
/// Each way takes several calls, so that ranks can share their statistics in between:
///
/// | way | each rank's own | between ranks | then |
/// |---|---|---|---|
/// | forward | `batch_norm_moments` | all-gather | `batch_norm_statistics`, `batch_norm_forward` |
/// | backward | `batch_norm_sums` | all-reduce | `batch_norm_backward` |
///
/// With no other ranks, `batch_norm_local_statistics` does the work of the first two calls.
///
/// ```
/// use gradwire::Cpu;
/// use gradwire::ops::{BatchNorm, Normalized, Parameters};
///
/// let (mut cpu, op) = (Cpu::new(1)?, BatchNorm::new(2, 1)?.with_eps(0.0)?);
/// let x = [1.0_f32, 3.0];
/// let (mut moments, mut statistics) = (vec![0.0; op.moments_len()], vec![0.0; op.statistics_len()]);
/// let (mut running, mut y) = ([0.0, 1.0], [0.0; 2]);
/// cpu.batch_norm_moments(&op, &x, &mut moments)?;
/// cpu.batch_norm_statistics(&op, &moments, Some(&mut running), &mut statistics)?;
/// let input = Normalized::new(&x, Parameters::new(&[1.0]), &statistics);
/// cpu.batch_norm_forward(&op, input, None, &mut y)?;
/// assert_eq!((y, running), ([-1.0, 1.0], [0.2, 1.1]));
/// # Ok::<(), gradwire::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct BatchNorm {
    pub(crate) pixels: usize,
    pub(crate) channels: usize,
    pub(crate) eps: f64,
    pub(crate) momentum: f64,
    pub(crate) adds: bool,
    pub(crate) activation: Option<Activation>,
}

impl BatchNorm {
    /// Over this rank's `batch · height · width` pixels, which may be none. It starts with
    /// PyTorch's `eps` of 1e-5 and `momentum` of 0.1, no addend and no activation.
    pub fn new(pixels: usize, channels: usize) -> Result<Self> {
        ensure!(channels > 0, "batch norm needs at least 1 channel");
        elements("an input", &[pixels, channels])?;
        Ok(Self { pixels, channels, eps: 1e-5, momentum: 0.1, adds: false, activation: None })
    }

    /// What is added to the variance under the square root.
    pub fn with_eps(self, eps: f64) -> Result<Self> {
        ensure!(eps.is_finite() && eps >= 0.0, "eps must be 0 or more, not {eps}");
        Ok(Self { eps, ..self })
    }

    /// The weight of each batch in the running statistics.
    pub fn with_momentum(self, momentum: f64) -> Result<Self> {
        ensure!((0.0..=1.0).contains(&momentum), "momentum must be from 0 to 1, not {momentum}");
        Ok(Self { momentum, ..self })
    }

    /// Whether a second tensor is added before the activation, as at the end of a residual block.
    #[must_use]
    pub fn with_addend(self, adds: bool) -> Self {
        Self { adds, ..self }
    }

    /// Ends with ReLU, or with a LeakyReLU whose slope is not negative.
    pub fn with_activation(self, activation: Activation) -> Result<Self> {
        ensure!(
            Self::fuses(activation),
            "batch norm can end with ReLU, or LeakyReLU with a slope of 0 or more, but not with \
             {activation:?}; apply that in a call of its own"
        );
        Ok(Self { activation: Some(activation), ..self })
    }

    /// The same layer over another number of pixels.
    pub fn with_pixels(&self, pixels: usize) -> Result<Self> {
        elements("an input", &[pixels, self.channels])?;
        Ok(Self { pixels, ..*self })
    }

    /// The length of one rank's moments: its number of pixels, then each channel's mean, then each
    /// channel's sum of squared deviations from that mean.
    pub fn moments_len(&self) -> usize {
        1 + 2 * self.channels
    }

    /// The length of the statistics: each channel's mean, then each channel's
    /// `1 / √(variance + eps)`, then each pixel's share in them. That is 1 over all ranks' pixels,
    /// or 0 for running statistics, through which no gradient flows.
    pub fn statistics_len(&self) -> usize {
        2 * self.channels + 1
    }

    /// Whether [`Self::with_activation`] takes this one.
    pub(crate) fn fuses(activation: Activation) -> bool {
        activation != Activation::Sigmoid && activation.output_tells_gradient()
    }

    /// The elements in the input, and in the output.
    pub(crate) fn len(&self) -> usize {
        self.pixels * self.channels
    }

    /// Whether the backward calls read the output. Otherwise they find its sign again from the
    /// input, which they read anyway.
    pub(crate) fn needs_output(&self) -> bool {
        self.adds && self.activation.is_some()
    }
}

/// A batch norm's input, and all that scales and shifts it. `T` and `W` are views of memory.
#[derive(Clone, Copy, Debug)]
pub struct Normalized<T, W> {
    pub(crate) x: T,
    pub(crate) parameters: Parameters<W>,
    pub(crate) statistics: W,
    pub(crate) y: Option<T>,
}

impl<'a, T> Normalized<&'a [T], &'a [f32]> {
    /// The backward calls must get the same values as the forward call did.
    pub fn new(x: &'a [T], parameters: Parameters<&'a [f32]>, statistics: &'a [f32]) -> Self {
        Self { x, parameters, statistics, y: None }
    }
}

impl<T, W> Normalized<T, W> {
    /// Adds the forward call's result. The backward calls need it only if the layer has both an
    /// addend and an activation.
    #[must_use]
    pub fn with_output(self, y: T) -> Self {
        Self { y: Some(y), ..self }
    }
}
