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
        let _ = (op, x, moments);
        Err(crate::Error::runtime("batch_norm_moments: not yet"))
    }

    fn batch_norm_statistics(
        &mut self,
        op: &BatchNorm,
        moments: View<'_, f64>,
        running: Option<ViewMut<'_, f32>>,
        statistics: ViewMut<'_, f32>,
    ) -> Result<()> {
        let _ = (op, moments, running, statistics);
        Err(crate::Error::runtime("batch_norm_statistics: not yet"))
    }

    fn batch_norm_running_statistics(
        &mut self,
        op: &BatchNorm,
        running: View<'_, f32>,
        statistics: ViewMut<'_, f32>,
    ) -> Result<()> {
        let _ = (op, running, statistics);
        Err(crate::Error::runtime("batch_norm_running_statistics: not yet"))
    }

    fn batch_norm_forward(
        &mut self,
        op: &BatchNorm,
        input: NormalizedOn<'_, Self>,
        addend: Option<View<'_, F>>,
        y: ViewMut<'_, F>,
    ) -> Result<()> {
        let _ = (op, input, addend, y);
        Err(crate::Error::runtime("batch_norm_forward: not yet"))
    }

    fn batch_norm_sums(
        &mut self,
        op: &BatchNorm,
        input: NormalizedOn<'_, Self>,
        dy: View<'_, F>,
        sums: ViewMut<'_, f32>,
        gradients: Option<Gradients<ViewMut<'_, f32>>>,
    ) -> Result<()> {
        let _ = (op, input, dy, sums, gradients);
        Err(crate::Error::runtime("batch_norm_sums: not yet"))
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
        let _ = (op, input, dy, sums, dx, d_addend);
        Err(crate::Error::runtime("batch_norm_backward: not yet"))
    }

    fn pool2d_forward(&mut self, op: &Pool2d, x: View<'_, F>, y: ViewMut<'_, F>) -> Result<()> {
        let _ = (op, x, y);
        Err(crate::Error::runtime("pool2d_forward: not yet"))
    }

    fn pool2d_backward(
        &mut self,
        op: &Pool2d,
        x: View<'_, F>,
        dy: View<'_, F>,
        dx: ViewMut<'_, F>,
    ) -> Result<()> {
        let _ = (op, x, dy, dx);
        Err(crate::Error::runtime("pool2d_backward: not yet"))
    }

    fn add(
        &mut self,
        activation: Option<Activation>,
        a: View<'_, F>,
        b: View<'_, F>,
        y: ViewMut<'_, F>,
    ) -> Result<()> {
        let _ = (activation, a, b, y);
        Err(crate::Error::runtime("add: not yet"))
    }

    fn add_to(&mut self, from: View<'_, F>, to: ViewMut<'_, F>) -> Result<()> {
        let _ = (from, to);
        Err(crate::Error::runtime("add_to: not yet"))
    }
}
