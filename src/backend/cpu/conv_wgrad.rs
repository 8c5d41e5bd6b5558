//! `dW[out, tap, in] = Σ dY[pixel, out] · X[pixel's window, tap, in]`, and `db = Σ dY[pixel]`.
//!
//! An implicit GEMM for each group, whose depth is the pixels: A is dYᵀ, and B is the window over X,
//! packed a cache-sized block at a time, or with few output channels read where it lies. Where dW is
//! small, threads share the pixels.

use super::Cpu;
use super::conv::Pass;
use super::product::{Epilogue, Lhs, Operand, Output, Product, Rhs, Rows};
use crate::Result;
use crate::backend::window::Window;
use crate::ops::{Conv2d, Gradients};
use crate::tensor::Float;

impl Cpu<'_> {
    /// Finds the gradients of a convolution's weight and bias, given its input and the gradient of
    /// its output.
    ///
    /// ```
    /// use gradwire::Cpu;
    /// use gradwire::ops::{Conv2d, Gradients};
    ///
    /// let op = Conv2d::builder([1, 1, 1, 3], 1, [1, 2]).build()?;
    /// let (mut dw, mut db) = ([0.0; 2], [0.0]);
    /// let gradients = Gradients::new(&mut dw).with_bias(&mut db);
    /// Cpu::new(1)?.conv2d_weight_gradient(&op, &[1.0, 2.0, 3.0], &[1.0, 1.0], gradients)?;
    /// assert_eq!((dw, db), ([3.0, 5.0], [2.0]));
    /// # Ok::<(), gradwire::Error>(())
    /// ```
    pub fn conv2d_weight_gradient(
        &mut self,
        op: &Conv2d,
        x: &[f32],
        dy: &[f32],
        gradients: Gradients<&mut [f32]>,
    ) -> Result<()> {
        self.conv2d_weight_gradient_as(op, x, dy, gradients)
    }

    pub(crate) fn conv2d_weight_gradient_as<T: Float>(
        &mut self,
        op: &Conv2d,
        x: &[T],
        dy: &[T],
        gradients: Gradients<&mut [f32]>,
    ) -> Result<()> {
        let Gradients { weight: dw, bias, accumulate } = gradients;
        let (lens, bias_len) = ([x.len(), dw.len(), dy.len()], bias.as_deref().map(<[_]>::len));
        let (mut pass, staged) = self.prepare_conv("conv2d_weight_gradient", op, lens, bias_len)?;
        match staged {
            None => pass.weight_gradient(x, dy, Gradients { weight: dw, bias, accumulate }),
            Some(staged) => {
                pass.engine.to_channels_last(op.input_shape(), x, staged.input);
                pass.engine.to_channels_last(op.output_shape(), dy, staged.output);
                if accumulate {
                    pass.engine.to_channels_last(op.weight_shape(), dw, staged.weight);
                }
                let gradients = Gradients { weight: &mut *staged.weight, bias, accumulate };
                pass.weight_gradient(staged.input, staged.output, gradients);
                pass.engine.to_channels_first(op.weight_shape(), staged.weight, dw);
            }
        }
        Ok(())
    }
}

impl Pass<'_> {
    fn weight_gradient<T: Float>(&mut self, x: &[T], dy: &[T], gradients: Gradients<&mut [f32]>) {
        let (op, Gradients { weight: dw, bias, accumulate }) = (self.op, gradients);
        if let Some(db) = bias {
            self.engine.column_sums(dy, db, accumulate, self.scratch);
        }
        if op.is_depthwise() {
            return self.depthwise_weight_gradient(x, dy, dw, accumulate);
        }
        if let Some(form) = self.winograd::<T>() {
            let flows = [x, dy].map(bytemuck::cast_slice);
            return self.winograd_weight_gradient(form, flows, dw, accumulate);
        }
        let window = Window::over_input(&op);
        let (m, n) = (op.out_channels / op.groups, window.columns());
        let product = Product {
            batch: op.groups,
            m,
            n,
            k: window.rows(),
            a: Operand { data: dy.as_ptr(), batch_stride: m, form: Lhs::Columns(op.out_channels) },
            b: Operand {
                data: x.as_ptr(),
                batch_stride: window.channels,
                form: Rhs::Window(window),
            },
            c: Output { data: dw.as_mut_ptr(), batch_stride: m * n, rows: Rows::Strided(n) },
            epilogue: Epilogue::scaling(1.0, f32::from(accumulate)),
        };
        // SAFETY: the slices have the operation's lengths, and each group has its own rows of dW.
        unsafe { product.run(self.engine, self.scratch) };
    }
}
