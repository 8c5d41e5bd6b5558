//! The CPU's [`Layers`].

use super::Processor;
use crate::Result;
use crate::backend::{Layers, NormalizedOn};
use crate::ops::{Activation, BatchNorm, Gradients, Pool2d};
use crate::tensor::Float;

impl<F: Float> Layers for Processor<F> {
    fn batch_norm_moments(
        &mut self,
        op: &BatchNorm,
        x: &[Self::Float],
        moments: &mut [f64],
    ) -> Result<()> {
        self.cpu.batch_norm_moments(op, x, moments)
    }

    fn batch_norm_statistics(
        &mut self,
        op: &BatchNorm,
        moments: &[f64],
        running: Option<&mut [f32]>,
        statistics: &mut [f32],
    ) -> Result<()> {
        self.cpu.batch_norm_statistics(op, moments, running, statistics)
    }

    fn batch_norm_local_statistics(
        &mut self,
        op: &BatchNorm,
        x: &[Self::Float],
        running: Option<&mut [f32]>,
        statistics: &mut [f32],
    ) -> Result<()> {
        self.cpu.batch_norm_local_statistics(op, x, running, statistics)
    }

    fn batch_norm_running_statistics(
        &mut self,
        op: &BatchNorm,
        running: &[f32],
        statistics: &mut [f32],
    ) -> Result<()> {
        self.cpu.batch_norm_running_statistics(op, running, statistics)
    }

    fn batch_norm_forward(
        &mut self,
        op: &BatchNorm,
        input: NormalizedOn<'_, Self>,
        addend: Option<&[Self::Float]>,
        y: &mut [Self::Float],
    ) -> Result<()> {
        self.cpu.batch_norm_forward(op, input, addend, y)
    }

    fn batch_norm_sums(
        &mut self,
        op: &BatchNorm,
        input: NormalizedOn<'_, Self>,
        dy: &[Self::Float],
        sums: &mut [f32],
        gradients: Option<Gradients<&mut [f32]>>,
    ) -> Result<()> {
        self.cpu.batch_norm_sums(op, input, dy, sums, gradients)
    }

    fn batch_norm_backward(
        &mut self,
        op: &BatchNorm,
        input: NormalizedOn<'_, Self>,
        dy: &[Self::Float],
        sums: &[f32],
        dx: Option<&mut [Self::Float]>,
        d_addend: Option<&mut [Self::Float]>,
    ) -> Result<()> {
        self.cpu.batch_norm_backward(op, input, dy, sums, dx, d_addend)
    }

    fn pool2d_forward(
        &mut self,
        op: &Pool2d,
        x: &[Self::Float],
        y: &mut [Self::Float],
    ) -> Result<()> {
        self.cpu.pool2d_forward(op, x, y)
    }

    fn pool2d_backward(
        &mut self,
        op: &Pool2d,
        x: &[Self::Float],
        dy: &[Self::Float],
        dx: &mut [Self::Float],
    ) -> Result<()> {
        self.cpu.pool2d_backward(op, x, dy, dx)
    }

    fn add(
        &mut self,
        activation: Option<Activation>,
        a: &[Self::Float],
        b: &[Self::Float],
        y: &mut [Self::Float],
    ) -> Result<()> {
        self.cpu.add(activation, a, b, y)
    }

    fn add_to(&mut self, from: &[Self::Float], to: &mut [Self::Float]) -> Result<()> {
        self.cpu.add_to(from, to)
    }
}
