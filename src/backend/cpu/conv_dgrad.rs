//! `dX[pixel, in] = Σ dY[windows over that pixel, out] · W[out, tap, in]`.
//!
//! It is one product for each [`Phase`] of the stride.

use bytemuck::{cast_slice, cast_slice_mut};

use super::Cpu;
use super::conv::Pass;
use super::product::{Epilogue, Lhs, Operand, Output, Product, Rhs, Rows};
use crate::Result;
use crate::backend::phase::Phase;
use crate::ops::Conv2d;
use crate::tensor::Float;

impl Cpu<'_> {
    /// Writes the gradient of a convolution's input to `dx`, given that of its output.
    ///
    /// ```
    /// use gradwire::{Cpu, ops::Conv2d};
    ///
    /// let op = Conv2d::builder([1, 1, 1, 3], 1, [1, 2]).build()?;
    /// let mut dx = [0.0; 3];
    /// Cpu::new(1)?.conv2d_input_gradient(&op, &[1.0, 1.0], &[1.0, 10.0], &mut dx)?;
    /// assert_eq!(dx, [1.0, 11.0, 10.0]);
    /// # Ok::<(), gradwire::Error>(())
    /// ```
    pub fn conv2d_input_gradient(
        &mut self,
        op: &Conv2d,
        dy: &[f32],
        weight: &[f32],
        dx: &mut [f32],
    ) -> Result<()> {
        self.conv2d_input_gradient_as(op, dy, weight, dx)
    }

    pub(crate) fn conv2d_input_gradient_as<T: Float>(
        &mut self,
        op: &Conv2d,
        dy: &[T],
        weight: &[f32],
        dx: &mut [T],
    ) -> Result<()> {
        let lens = [dx.len(), weight.len(), dy.len()];
        let (mut pass, staged) = self.prepare_conv("conv2d_input_gradient", op, lens, None)?;
        match staged {
            None => pass.input_gradient(dy, weight, dx),
            Some(staged) => {
                pass.engine.to_channels_last(op.output_shape(), dy, staged.output);
                pass.engine.to_channels_last(op.weight_shape(), weight, staged.weight);
                pass.input_gradient(staged.output, staged.weight, staged.input);
                pass.engine.to_channels_first(op.input_shape(), staged.input, dx);
            }
        }
        Ok(())
    }
}

impl Pass<'_> {
    fn input_gradient<T: Float>(&mut self, dy: &[T], weight: &[f32], dx: &mut [T]) {
        let op = self.op;
        if op.is_depthwise() {
            return self.depthwise_input_gradient(dy, weight, dx);
        }
        if let Some(form) = self.winograd::<T>() {
            return self.winograd_input_gradient(form, cast_slice(dy), weight, cast_slice_mut(dx));
        }
        let (n, outs) = (op.in_channels / op.groups, op.out_channels / op.groups);
        let filter_len = op.weight_len() / op.out_channels;
        for phase in Phase::all(op) {
            let window = phase.window;
            let product = Product {
                batch: op.groups,
                m: window.rows(),
                n,
                k: window.columns(),
                a: Operand { data: dy.as_ptr(), batch_stride: outs, form: Lhs::Window(window) },
                b: Operand {
                    data: weight[phase.first_tap * n..].as_ptr(),
                    batch_stride: outs * filter_len,
                    form: Rhs::Taps {
                        window,
                        tap_strides: phase.tap_strides.map(|taps| taps * n as isize),
                        channel_stride: filter_len,
                    },
                },
                c: Output {
                    data: dx.as_mut_ptr().wrapping_add(phase.first_pixel * op.in_channels),
                    batch_stride: n,
                    rows: lattice(&op, &phase),
                },
                epilogue: Epilogue::scaling(1.0, 0.0),
            };
            // SAFETY: the slices have the operation's lengths, a phase's taps are the filter's, and
            // its lattice is inside dX.
            unsafe { product.run(self.engine, self.scratch) };
        }
    }
}

/// The rows of dX that a phase writes, from its first.
pub fn lattice(op: &Conv2d, phase: &Phase) -> Rows {
    let strides = phase.pixel_steps.map(|pixels| pixels * op.in_channels);
    Rows::Pixels { grid: phase.window.grid(), strides }
}
