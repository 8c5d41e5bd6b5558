//! `Y[pixel, out] = Σ X[pixel's window, tap, in] · W[out, tap, in] + bias[out]`.
//!
//! An implicit GEMM for each group: A is the window over X, read in place, and B is W.

use bytemuck::{cast_slice, cast_slice_mut};

use super::Cpu;
use super::conv::Pass;
use super::product::{Epilogue, Lhs, Operand, Output, Product, Rhs, Rows};
use crate::Result;
use crate::backend::window::Window;
use crate::ops::{Conv2d, Parameters};
use crate::tensor::Float;

impl Cpu<'_> {
    /// Convolves `x` into `y`.
    ///
    /// ```
    /// use gradwire::Cpu;
    /// use gradwire::ops::{Conv2d, Parameters};
    ///
    /// // One image of 1×1×3, and one filter of 1×2.
    /// let op = Conv2d::builder([1, 1, 1, 3], 1, [1, 2]).build()?;
    /// let parameters = Parameters::new(&[1.0, 10.0]).with_bias(&[0.5]);
    /// let mut y = [0.0; 2];
    /// Cpu::new(1)?.conv2d_forward(&op, &[1.0, 2.0, 3.0], parameters, &mut y)?;
    /// assert_eq!(y, [21.5, 32.5]);
    /// # Ok::<(), gradwire::Error>(())
    /// ```
    pub fn conv2d_forward(
        &mut self,
        op: &Conv2d,
        x: &[f32],
        parameters: Parameters<&[f32]>,
        y: &mut [f32],
    ) -> Result<()> {
        self.conv2d_forward_as(op, x, parameters, y)
    }

    pub(crate) fn conv2d_forward_as<T: Float>(
        &mut self,
        op: &Conv2d,
        x: &[T],
        parameters: Parameters<&[f32]>,
        y: &mut [T],
    ) -> Result<()> {
        let Parameters { weight, bias } = parameters;
        let lens = [x.len(), weight.len(), y.len()];
        let (mut pass, staged) =
            self.prepare_conv("conv2d_forward", op, lens, bias.map(<[_]>::len))?;
        match staged {
            None => pass.forward(x, parameters, y),
            Some(staged) => {
                pass.engine.to_channels_last(op.input_shape(), x, staged.input);
                pass.engine.to_channels_last(op.weight_shape(), weight, staged.weight);
                pass.forward(
                    staged.input,
                    Parameters { weight: staged.weight, bias },
                    staged.output,
                );
                pass.engine.to_channels_first(op.output_shape(), staged.output, y);
            }
        }
        Ok(())
    }
}

impl Pass<'_> {
    fn forward<T: Float>(&mut self, x: &[T], parameters: Parameters<&[f32]>, y: &mut [T]) {
        let (op, Parameters { weight, bias }) = (self.op, parameters);
        if op.is_depthwise() {
            return self.depthwise_forward(x, parameters, y);
        }
        if let Some(form) = self.winograd::<T>() {
            return self.winograd_forward(form, cast_slice(x), parameters, cast_slice_mut(y));
        }
        let window = Window::over_input(&op);
        let (n, k) = (op.out_channels / op.groups, window.columns());
        let product = Product {
            batch: op.groups,
            m: window.rows(),
            n,
            k,
            a: Operand {
                data: x.as_ptr(),
                batch_stride: window.channels,
                form: Lhs::Window(window),
            },
            b: Operand { data: weight.as_ptr(), batch_stride: n * k, form: Rhs::Columns(k) },
            c: Output {
                data: y.as_mut_ptr(),
                batch_stride: n,
                rows: Rows::Strided(op.out_channels),
            },
            epilogue: Epilogue { bias: bias.map(<[_]>::as_ptr), ..Epilogue::scaling(1.0, 0.0) },
        };
        // SAFETY: the slices have the operation's lengths, and each group has its own columns of Y.
        unsafe { product.run(self.engine, self.scratch) };
    }
}
