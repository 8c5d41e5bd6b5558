//! A convolution's forward pass: the patches of X, times Wᵀ.

use std::iter;

use super::call::Call;
use super::params::{TILE_NARROW, TILE_WIDE};
use super::product::{Kernel, Sides};
use super::split_sum::Output;
use super::tensor::Tensor;
use super::{Gpu, View, ViewMut};
use crate::Result;
use crate::backend::phase::Phase;
use crate::backend::window::Window;
use crate::ops::{Conv2d, Parameters};
use crate::tensor::Float;

const SIDES: Sides = [[TILE_WIDE, TILE_NARROW]; 2];

impl Gpu {
    /// Convolves `x`, and adds the bias. Each tensor must have under 2³¹ elements.
    ///
    /// All three passes are fastest in NHWC, when a group's channels fill multiples of 16 bytes.
    pub fn conv2d_forward<T: Float>(
        &mut self,
        op: &Conv2d,
        x: View<'_, T>,
        parameters: Parameters<View<'_, f32>>,
        y: ViewMut<'_, T>,
    ) -> Result<()> {
        let lens = [x.len(), parameters.weight.len(), y.len()];
        let bias_len = parameters.bias.map(|bias| bias.len());
        let mut call = self.conv_call::<T>("conv2d_forward", op, lens, bias_len)?;
        let (x, y) = (call.input(x)?, call.output(&y)?);
        let Parameters { weight, bias } = call.parameters(parameters)?;
        // SAFETY: the lengths and sizes are checked.
        unsafe {
            let x = call.channels_last(op, op.input_shape(), x)?;
            let weight = call.channels_last(op, op.weight_shape(), weight)?;
            let y = call.stage(op, op.output_shape(), y)?;
            call.conv_forward(op, x, Parameters { weight, bias }, y.tensor)?;
            call.take_out(y)
        }
    }
}

impl Call<'_> {
    /// # Safety
    ///
    /// The tensors are this call's, channels-last, and have the operation's checked lengths.
    unsafe fn conv_forward(
        &mut self,
        op: &Conv2d,
        x: Tensor,
        Parameters { mut weight, bias }: Parameters<Tensor>,
        y: Tensor,
    ) -> Result<()> {
        let window = Window::over_input(op);
        let [m, n, k] = [window.rows(), op.out_channels / op.groups, window.columns()];
        if op.is_depthwise() {
            let [height, width] = op.output;
            let whole = Phase {
                window,
                first_tap: 0,
                tap_strides: [op.kernel[1] as isize, 1],
                first_pixel: 0,
                pixel_steps: [height * width, width, 1],
            };
            let output = Output::new(y, [1, m, op.out_channels]).with_bias(bias);
            // SAFETY: passed on to the caller.
            return unsafe { self.depthwise_filter(op, iter::once(whole), [x, weight], output) };
        }

        let mut kernel = Kernel::Elements;
        if self.can_pipeline([x, weight], &[window.channels]) {
            kernel = Kernel::for_channels(self.precision, n);
            // SAFETY: the weight has this length.
            weight = unsafe { self.narrowed(weight, op.weight_len()) }?;
        }
        let output = Output::side_by_side(y, [m, op.out_channels], op.groups).with_bias(bias);
        let choice = self.divide(kernel, ([m, n, k], op.groups), SIDES, output.len());
        // SAFETY: the caller's promise, and the pipelined kernels get only whole, aligned chunks.
        unsafe {
            self.multiply_patches("forward", choice, (x, window), (weight, [k, n * k]), output)
        }
    }
}
