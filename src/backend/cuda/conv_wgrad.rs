//! A convolution's weight gradient: dYᵀ, times the patches of X.

use super::call::Call;
use super::params::{TILE_NARROW, TILE_SLIM, TILE_WIDE};
use super::product::{Kernel, Sides};
use super::split_sum::Output;
use super::tensor::Tensor;
use super::{Gpu, View, ViewMut};
use crate::Result;
use crate::backend::window::Window;
use crate::ops::{Conv2d, Gradients};
use crate::tensor::Float;

const SIDES: Sides = [[TILE_NARROW, TILE_WIDE], [TILE_NARROW, TILE_SLIM]];

impl Gpu {
    /// Finds the gradients of a convolution's weight and, if it is asked for, its bias.
    pub fn conv2d_weight_gradient<T: Float>(
        &mut self,
        op: &Conv2d,
        x: View<'_, T>,
        dy: View<'_, T>,
        gradients: Gradients<ViewMut<'_, f32>>,
    ) -> Result<()> {
        let lens = [x.len(), gradients.weight.len(), dy.len()];
        let bias_len = gradients.bias.as_ref().map(ViewMut::len);
        let mut call = self.conv_call::<T>("conv2d_weight_gradient", op, lens, bias_len)?;
        let (x, dy, gradients) = (call.input(x)?, call.input(dy)?, call.gradients(&gradients)?);
        // SAFETY: the lengths and sizes are checked.
        unsafe {
            let x = call.channels_last(op, op.input_shape(), x)?;
            let dy = call.channels_last(op, op.output_shape(), dy)?;
            let dw = call.stage(op, op.weight_shape(), gradients.weight)?;
            if gradients.accumulate {
                call.bring_in(dw)?;
            }
            call.conv_wgrad(op, [x, dy], dw.tensor, gradients.accumulate)?;
            call.take_out(dw)?;
            let shape = [op.output_len() / op.out_channels, op.out_channels];
            call.column_sums(shape, dy, None, gradients.bias_output(op.out_channels))
        }
    }
}

impl Call<'_> {
    /// # Safety
    ///
    /// The tensors are this call's, channels-last, and have the operation's checked lengths.
    unsafe fn conv_wgrad(
        &mut self,
        op: &Conv2d,
        [x, dy]: [Tensor; 2],
        dw: Tensor,
        accumulate: bool,
    ) -> Result<()> {
        let window = Window::over_input(op);
        let [m, n, k] = [op.out_channels / op.groups, window.columns(), window.rows()];
        if op.is_depthwise() {
            let output = Output::new(dw, [1, op.groups, n]).accumulate(accumulate);
            // SAFETY: passed on to the caller.
            return unsafe { self.depthwise_wgrad(window, [x, dy], output) };
        }

        let kernel = if self.can_pipeline([x, dy], &[m, window.channels]) {
            Kernel::for_channels(self.precision, m)
        } else {
            Kernel::Elements
        };
        let output = Output::new(dw, [op.groups, m, n]).accumulate(accumulate);
        let choice = self.divide(kernel, ([m, n, k], op.groups), SIDES, output.len());
        // SAFETY: the caller's promise, and the pipelined kernels get only whole, aligned chunks.
        unsafe {
            self.multiply_patches("wgrad", choice, (x, window), (dy, [op.out_channels, m]), output)
        }
    }
}
