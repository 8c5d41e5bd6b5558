//! The CPU's [`Layers`].

use super::Cpu;
use crate::Result;
use crate::backend::{Layers, NormalizedOn};
use crate::ops::{Activation, BatchNorm, Gradients, Pool2d};

impl Layers for Cpu<'static> {
    fn batch_norm_moments(
        &mut self,
        op: &BatchNorm,
        x: &[Self::Float],
        moments: &mut [f64],
    ) -> Result<()> {
        let _ = (op, x, moments);
        Err(crate::Error::runtime("batch_norm_moments: not yet"))
    }

    fn batch_norm_statistics(
        &mut self,
        op: &BatchNorm,
        moments: &[f64],
        running: Option<&mut [f32]>,
        statistics: &mut [f32],
    ) -> Result<()> {
        let _ = (op, moments, running, statistics);
        Err(crate::Error::runtime("batch_norm_statistics: not yet"))
    }

    fn batch_norm_running_statistics(
        &mut self,
        op: &BatchNorm,
        running: &[f32],
        statistics: &mut [f32],
    ) -> Result<()> {
        let _ = (op, running, statistics);
        Err(crate::Error::runtime("batch_norm_running_statistics: not yet"))
    }

    fn batch_norm_forward(
        &mut self,
        op: &BatchNorm,
        input: NormalizedOn<'_, Self>,
        addend: Option<&[Self::Float]>,
        y: &mut [Self::Float],
    ) -> Result<()> {
        let _ = (op, input, addend, y);
        Err(crate::Error::runtime("batch_norm_forward: not yet"))
    }

    fn batch_norm_sums(
        &mut self,
        op: &BatchNorm,
        input: NormalizedOn<'_, Self>,
        dy: &[Self::Float],
        sums: &mut [f32],
        gradients: Option<Gradients<&mut [f32]>>,
    ) -> Result<()> {
        let _ = (op, input, dy, sums, gradients);
        Err(crate::Error::runtime("batch_norm_sums: not yet"))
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
        let _ = (op, input, dy, sums, dx, d_addend);
        Err(crate::Error::runtime("batch_norm_backward: not yet"))
    }

    fn pool2d_forward(
        &mut self,
        op: &Pool2d,
        x: &[Self::Float],
        y: &mut [Self::Float],
    ) -> Result<()> {
        let _ = (op, x, y);
        Err(crate::Error::runtime("pool2d_forward: not yet"))
    }

    fn pool2d_backward(
        &mut self,
        op: &Pool2d,
        x: &[Self::Float],
        dy: &[Self::Float],
        dx: &mut [Self::Float],
    ) -> Result<()> {
        let _ = (op, x, dy, dx);
        Err(crate::Error::runtime("pool2d_backward: not yet"))
    }

    fn add(
        &mut self,
        activation: Option<Activation>,
        a: &[Self::Float],
        b: &[Self::Float],
        y: &mut [Self::Float],
    ) -> Result<()> {
        let _ = (activation, a, b, y);
        Err(crate::Error::runtime("add: not yet"))
    }

    fn add_to(&mut self, from: &[Self::Float], to: &mut [Self::Float]) -> Result<()> {
        let _ = (from, to);
        Err(crate::Error::runtime("add_to: not yet"))
    }
}
