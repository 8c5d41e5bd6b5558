//! Batch norm's passes over its activations, with the add and the activation that follow it.

use super::call::Call;
use super::params::{self, Access, NormBackwardParams, NormForwardParams, NormSumsParams, Strips};
use super::{Gpu, View, ViewMut};
use crate::Result;
use crate::backend::checks;
use crate::ops::{BatchNorm, Gradients, Normalized, Parameters};
use crate::tensor::Float;

impl<'a, T: Float> From<(View<'a, T>, Parameters<View<'a, f32>>, View<'a, f32>)>
    for Normalized<View<'a, T>, View<'a, f32>>
{
    /// A batch norm's input, parameters and statistics on a GPU.
    fn from(parts: (View<'a, T>, Parameters<View<'a, f32>>, View<'a, f32>)) -> Self {
        let (x, parameters, statistics) = parts;
        Self { x, parameters, statistics, y: None }
    }
}

impl Gpu {
    /// Normalises, adds and activates, with one rounding.
    pub fn batch_norm_forward<T: Float>(
        &mut self,
        op: &BatchNorm,
        input: Normalized<View<'_, T>, View<'_, f32>>,
        addend: Option<View<'_, T>>,
        y: ViewMut<'_, T>,
    ) -> Result<()> {
        const NAME: &str = "batch_norm_forward";
        checks::batch_norm_forward(op, &input, addend.as_ref().map(View::len), y.len())?;
        let mut call = self.call::<T>(0)?;
        let (addend, y) = (call.optional_input(addend)?, call.stream.output(&y)?);
        let mut input = call.normalized(op, Normalized { y: None, ..input })?;
        let access = Access::of::<T>(op.channels, &[input.x, addend, y]);
        input.strips = call.pass_strips(NAME, op, access)?;
        // SAFETY: the lengths are checked.
        unsafe { call.launch(NAME, input.strips.blocks(), &NormForwardParams { input, addend, y }) }
    }

    /// This rank's sums, and its part of the parameters' gradients, as
    /// [on the CPU](crate::Cpu::batch_norm_sums).
    pub fn batch_norm_sums<T: Float>(
        &mut self,
        op: &BatchNorm,
        input: Normalized<View<'_, T>, View<'_, f32>>,
        dy: View<'_, T>,
        sums: ViewMut<'_, f32>,
        gradients: Option<Gradients<ViewMut<'_, f32>>>,
    ) -> Result<()> {
        const NAME: &str = "batch_norm_sums";
        let gradients = gradients.as_ref();
        checks::batch_norm_sums(op, &input, [dy.len(), sums.len()], gradients)?;
        let mut call = self.call::<T>(0)?;
        let (mut input, dy) = (call.normalized(op, input)?, call.stream.input(dy)?);
        let access = Access::of::<T>(op.channels, &[input.x, input.y, dy]);
        input.strips = call.sum_strips(NAME, op, access)?;
        let params = NormSumsParams {
            input,
            dy,
            sums: call.stream.output(&sums)?,
            gradients: [
                call.optional_output(gradients.map(|gradients| &gradients.weight))?,
                call.optional_output(gradients.and_then(|gradients| gradients.bias.as_ref()))?,
            ],
            accumulate: gradients.is_some_and(|gradients| gradients.accumulate).into(),
        };
        // SAFETY: the lengths are checked.
        unsafe { call.launch_sum([NAME, "batch_norm_sums_total"], &input.strips, &params) }
    }

    /// Writes the gradients of the input and of the addend. `sums` are the totals, over all ranks,
    /// of [`Self::batch_norm_sums`].
    pub fn batch_norm_backward<T: Float>(
        &mut self,
        op: &BatchNorm,
        input: Normalized<View<'_, T>, View<'_, f32>>,
        dy: View<'_, T>,
        sums: View<'_, f32>,
        dx: Option<ViewMut<'_, T>>,
        d_addend: Option<ViewMut<'_, T>>,
    ) -> Result<()> {
        const NAME: &str = "batch_norm_backward";
        let (dx, d_addend) = (dx.as_ref(), d_addend.as_ref());
        let lens = [dx, d_addend].map(|result| result.map(ViewMut::len));
        checks::batch_norm_backward(op, &input, [dy.len(), sums.len()], lens)?;
        let mut call = self.call::<T>(0)?;
        let (mut input, dy) = (call.normalized(op, input)?, call.stream.input(dy)?);
        let (dx, d_addend) = (call.optional_output(dx)?, call.optional_output(d_addend)?);
        let access = Access::of::<T>(op.channels, &[input.x, input.y, dy, dx, d_addend]);
        input.strips = call.pass_strips(NAME, op, access)?;
        let params = NormBackwardParams { input, dy, sums: call.stream.input(sums)?, dx, d_addend };
        // SAFETY: the lengths are checked.
        unsafe { call.launch(NAME, input.strips.blocks(), &params) }
    }
}

impl Call<'_> {
    /// All but the strips, which depend on the other operands' alignment too.
    fn normalized<T: Float>(
        &mut self,
        op: &BatchNorm,
        input: Normalized<View<'_, T>, View<'_, f32>>,
    ) -> Result<params::Normalized> {
        Ok(params::Normalized {
            strips: Strips::default(),
            x: self.stream.input(input.x)?,
            y: self.optional_input(input.y.filter(|_| op.needs_output()))?,
            weight: self.stream.input(input.parameters.weight)?,
            bias: self.optional_input(input.parameters.bias)?,
            statistics: self.stream.input(input.statistics)?,
            activation: op.activation.into(),
        })
    }
}
