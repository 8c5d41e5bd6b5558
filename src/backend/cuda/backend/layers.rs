//! A GPU's [`Layers`].

use super::Cuda;
use crate::Result;
use crate::backend::{Layers, NormalizedOn};
use crate::cuda::{View, ViewMut};
use crate::ops::{Activation, BatchNorm, Gradients, Pool2d};
use crate::tensor::Float;

impl<F: Float> Layers for Cuda<F> {
    fn batch_norm_moments(
        &mut self,
        op: &BatchNorm,
        x: View<'_, F>,
        moments: ViewMut<'_, f64>,
    ) -> Result<()> {
        self.gpu.batch_norm_moments(op, x, moments)
    }

    fn batch_norm_statistics(
        &mut self,
        op: &BatchNorm,
        moments: View<'_, f64>,
        running: Option<ViewMut<'_, f32>>,
        statistics: ViewMut<'_, f32>,
    ) -> Result<()> {
        self.gpu.batch_norm_statistics(op, moments, running, statistics)
    }

    fn batch_norm_local_statistics(
        &mut self,
        op: &BatchNorm,
        x: View<'_, F>,
        running: Option<ViewMut<'_, f32>>,
        statistics: ViewMut<'_, f32>,
    ) -> Result<()> {
        self.gpu.batch_norm_local_statistics(op, x, running, statistics)
    }

    fn batch_norm_running_statistics(
        &mut self,
        op: &BatchNorm,
        running: View<'_, f32>,
        statistics: ViewMut<'_, f32>,
    ) -> Result<()> {
        self.gpu.batch_norm_running_statistics(op, running, statistics)
    }

    fn batch_norm_forward(
        &mut self,
        op: &BatchNorm,
        input: NormalizedOn<'_, Self>,
        addend: Option<View<'_, F>>,
        y: ViewMut<'_, F>,
    ) -> Result<()> {
        self.gpu.batch_norm_forward(op, input, addend, y)
    }

    fn batch_norm_sums(
        &mut self,
        op: &BatchNorm,
        input: NormalizedOn<'_, Self>,
        dy: View<'_, F>,
        sums: ViewMut<'_, f32>,
        gradients: Option<Gradients<ViewMut<'_, f32>>>,
    ) -> Result<()> {
        self.gpu.batch_norm_sums(op, input, dy, sums, gradients)
    }

    fn batch_norm_backward(
        &mut self,
        op: &BatchNorm,
        input: NormalizedOn<'_, Self>,
        dy: View<'_, F>,
        sums: View<'_, f32>,
        dx: Option<ViewMut<'_, F>>,
        d_addend: Option<ViewMut<'_, F>>,
    ) -> Result<()> {
        self.gpu.batch_norm_backward(op, input, dy, sums, dx, d_addend)
    }

    fn pool2d_forward(&mut self, op: &Pool2d, x: View<'_, F>, y: ViewMut<'_, F>) -> Result<()> {
        self.gpu.pool2d_forward(op, x, y)
    }

    fn pool2d_backward(
        &mut self,
        op: &Pool2d,
        x: View<'_, F>,
        dy: View<'_, F>,
        dx: ViewMut<'_, F>,
    ) -> Result<()> {
        self.gpu.pool2d_backward(op, x, dy, dx)
    }

    fn add(
        &mut self,
        activation: Option<Activation>,
        a: View<'_, F>,
        b: View<'_, F>,
        y: ViewMut<'_, F>,
    ) -> Result<()> {
        self.gpu.add(activation, a, b, y)
    }

    fn add_to(&mut self, from: View<'_, F>, to: ViewMut<'_, F>) -> Result<()> {
        self.gpu.add_to(from, to)
    }
}
