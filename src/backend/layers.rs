//! What the trainer asks of a device for batch norm, pools and residual blocks.

use super::Backend;
use crate::Result;
use crate::ops::{Activation, BatchNorm, Gradients, Normalized, Pool2d};

/// A batch norm's operands on a back end.
pub(crate) type NormalizedOn<'a, B> =
    Normalized<<B as Backend>::View<'a, <B as Backend>::Float>, <B as Backend>::View<'a, f32>>;

/// Each call means what its namesake on [`crate::Cpu`] does, and runs on the compute stream. None
/// needs more workspace than the smallest linear layer does.
pub(crate) trait Layers: Backend {
    fn batch_norm_moments(
        &mut self,
        op: &BatchNorm,
        x: Self::View<'_, Self::Float>,
        moments: Self::ViewMut<'_, f64>,
    ) -> Result<()>;
    /// `moments` are every rank's, end to end. `running` holds the means, then the variances.
    fn batch_norm_statistics(
        &mut self,
        op: &BatchNorm,
        moments: Self::View<'_, f64>,
        running: Option<Self::ViewMut<'_, f32>>,
        statistics: Self::ViewMut<'_, f32>,
    ) -> Result<()>;
    /// The two calls above in one, for a rank that is alone.
    fn batch_norm_local_statistics(
        &mut self,
        op: &BatchNorm,
        x: Self::View<'_, Self::Float>,
        running: Option<Self::ViewMut<'_, f32>>,
        statistics: Self::ViewMut<'_, f32>,
    ) -> Result<()>;
    fn batch_norm_running_statistics(
        &mut self,
        op: &BatchNorm,
        running: Self::View<'_, f32>,
        statistics: Self::ViewMut<'_, f32>,
    ) -> Result<()>;
    fn batch_norm_forward(
        &mut self,
        op: &BatchNorm,
        input: NormalizedOn<'_, Self>,
        addend: Option<Self::View<'_, Self::Float>>,
        y: Self::ViewMut<'_, Self::Float>,
    ) -> Result<()>;
    /// `sums` has two elements for each channel.
    fn batch_norm_sums(
        &mut self,
        op: &BatchNorm,
        input: NormalizedOn<'_, Self>,
        dy: Self::View<'_, Self::Float>,
        sums: Self::ViewMut<'_, f32>,
        gradients: Option<Gradients<Self::ViewMut<'_, f32>>>,
    ) -> Result<()>;
    /// `sums` are the totals over all ranks.
    fn batch_norm_backward(
        &mut self,
        op: &BatchNorm,
        input: NormalizedOn<'_, Self>,
        dy: Self::View<'_, Self::Float>,
        sums: Self::View<'_, f32>,
        dx: Option<Self::ViewMut<'_, Self::Float>>,
        d_addend: Option<Self::ViewMut<'_, Self::Float>>,
    ) -> Result<()>;
    fn pool2d_forward(
        &mut self,
        op: &Pool2d,
        x: Self::View<'_, Self::Float>,
        y: Self::ViewMut<'_, Self::Float>,
    ) -> Result<()>;
    fn pool2d_backward(
        &mut self,
        op: &Pool2d,
        x: Self::View<'_, Self::Float>,
        dy: Self::View<'_, Self::Float>,
        dx: Self::ViewMut<'_, Self::Float>,
    ) -> Result<()>;
    /// `y = activation(a + b)`.
    fn add(
        &mut self,
        activation: Option<Activation>,
        a: Self::View<'_, Self::Float>,
        b: Self::View<'_, Self::Float>,
        y: Self::ViewMut<'_, Self::Float>,
    ) -> Result<()>;
    /// `to += from`.
    fn add_to(
        &mut self,
        from: Self::View<'_, Self::Float>,
        to: Self::ViewMut<'_, Self::Float>,
    ) -> Result<()>;
}
