//! `C = alpha · A · B + beta · C`: the public call, and the choice of a kernel for its shape.

use super::call::Call;
use super::params::{self, GemmParams, PRODUCT_THREADS, THIN_MOST, TILE_NARROW};
use super::product::{Kernel, Tiling};
use super::split_sum::Output;
use super::tensor::{Tensor, check_sizes};
use super::{Gpu, View, ViewMut, gemm_outer};
use crate::Result;
use crate::backend::checks;
use crate::ops::Gemm;
use crate::tensor::Float;

impl Gpu {
    /// Multiplies matrices. A view may be longer than its matrices. `m`, `n` and `k` must each be
    /// under 2³¹.
    ///
    /// It is fastest when the stored rows of A and B start and end on multiples of 16 bytes.
    pub fn gemm<T: Float>(
        &mut self,
        op: &Gemm,
        a: View<'_, T>,
        b: View<'_, T>,
        c: ViewMut<'_, T>,
    ) -> Result<()> {
        checks::gemm(op, [a.len(), b.len(), c.len()])?;
        check_sizes("gemm", &[("m", op.m), ("n", op.n), ("k", op.k)])?;
        let mut call = self.call::<T>(0)?;
        let (a, b) = (call.input(a)?, call.input(b)?);
        let product = Multiplication::new(op, a, b, call.output(&c)?);
        // SAFETY: each view covers its operand's span, and the builder refused a C that overlaps.
        unsafe { call.multiply(&product) }
    }

    /// The workspace that [`Self::gemm`] needs, in bytes.
    pub fn gemm_workspace<T: Float>(&self, _op: &Gemm) -> usize {
        0
    }
}

/// A product of plain matrices. B may be `f32` where A is narrower.
pub struct Multiplication {
    pub op: Gemm,
    pub a: Tensor,
    pub b: Tensor,
    pub output: Output,
}

impl Multiplication {
    pub fn new(op: &Gemm, a: Tensor, b: Tensor, c: Tensor) -> Self {
        // As in BLAS, A and B are not read when they cannot matter.
        let mut op = Gemm { k: if op.alpha == 0.0 { 0 } else { op.k }, ..*op };
        if op.batch == 1 {
            // A stride that is never taken must not look misaligned.
            (op.a.batch_stride, op.b.batch_stride, op.c.batch_stride) = (0, 0, 0);
        }
        let mut output = Output::new(c, [op.batch, op.m, op.n]);
        output.strides = [op.c.row_stride, op.c.batch_stride];
        (output.alpha, output.beta) = (op.alpha, op.beta);
        Self { op, a, b, output }
    }

    pub fn sizes(&self) -> [usize; 3] {
        [self.op.m, self.op.n, self.op.k]
    }
}

impl Call<'_> {
    /// Runs a product by the kernel that suits its shape.
    ///
    /// # Safety
    ///
    /// The tensors are this call's and cover their spans, and the sizes are under 2^31.
    pub unsafe fn multiply(&mut self, product: &Multiplication) -> Result<()> {
        let (op, thin) = (&product.op, THIN_MOST as usize);
        // SAFETY: passed on to the caller.
        unsafe {
            if product.output.len() == 0 {
                Ok(())
            } else if op.m <= thin && !op.a.transposed {
                self.multiply_thin(product)
            } else if op.k <= thin && !op.b.transposed && op.n >= gemm_outer::LEAST_COLUMNS {
                self.multiply_outer(product)
            } else {
                self.multiply_tiled(product)
            }
        }
    }

    pub fn gemm_params(
        &self,
        Multiplication { op, a, b, .. }: &Multiplication,
        (tiling, splits): (&Tiling, usize),
        output: params::Output,
    ) -> GemmParams {
        GemmParams {
            product: tiling.param(splits),
            a: a.matrix(self.precision, [op.a.row_stride, op.a.batch_stride]),
            b: b.matrix(self.precision, [op.b.row_stride, op.b.batch_stride]),
            output,
        }
    }

    /// # Safety
    ///
    /// As for [`Self::multiply`].
    unsafe fn multiply_tiled(&mut self, product: &Multiplication) -> Result<()> {
        let Multiplication { op, a, mut b, output } = *product;
        let (a_order, a_run) = if op.a.transposed { ('m', op.m) } else { ('k', op.k) };
        let (b_order, b_run) = if op.b.transposed { ('k', op.k) } else { ('n', op.n) };
        let counts =
            [a_run, op.a.row_stride, op.a.batch_stride, b_run, op.b.row_stride, op.b.batch_stride];
        let (kernel, name) = if self.can_pipeline([a, b], &counts) {
            // SAFETY: B covers its span.
            b = unsafe { self.narrowed(b, op.b.span) }?;
            (Kernel::Wide(self.precision), self.precision.name())
        } else {
            (Kernel::Elements, "elements")
        };
        let product = Multiplication { b, ..*product };
        let tiling = kernel.tiling(product.sizes(), op.batch, [[TILE_NARROW; 2]; 2]);
        // SAFETY: the caller's promise, and the pipelined kernels get only whole, aligned chunks.
        unsafe {
            self.split_sum(tiling.work(), output, |call, splits, output| {
                let params = call.gemm_params(&product, (&tiling, splits), output);
                let name = format_args!("gemm_{name}_{a_order}{b_order}");
                call.launch_as(name, tiling.blocks(splits), PRODUCT_THREADS, &params)
            })
        }
    }
}
