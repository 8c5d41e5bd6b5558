//! `C = alpha · A · B + beta · C`: the public call, and the choice of a kernel for its shape.

use super::call::Call;
use super::params::{self, GemmParams, PRODUCT_THREADS, THIN_MOST, TILE_NARROW};
use super::product::{Kernel, Tiling};
use super::split_sum::Output;
use super::tensor::{Tensor, check_sizes};
use super::tiles::Choice;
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

    /// The contiguous index of A and of B, as kernels' names give them.
    pub fn orders(&self) -> [char; 2] {
        [if self.op.a.transposed { 'm' } else { 'k' }, if self.op.b.transposed { 'k' } else { 'n' }]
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
        let a_run = if op.a.transposed { op.m } else { op.k };
        let b_run = if op.b.transposed { op.k } else { op.n };
        let counts =
            [a_run, op.a.row_stride, op.a.batch_stride, b_run, op.b.row_stride, op.b.batch_stride];
        let pipelines = self.can_pipeline([a, b], &counts);
        if pipelines {
            // SAFETY: B covers its span.
            b = unsafe { self.narrowed(b, op.b.span) }?;
        }
        let product = Multiplication { b, ..*product };
        if pipelines && let Some(mapped) = self.map_operands(&product) {
            // SAFETY: passed on to the caller.
            return unsafe { self.multiply_hopper(&product, mapped) };
        }

        let kernel = if pipelines { Kernel::Wide(self.precision) } else { Kernel::Elements };
        let Choice { kernel, tiling, splits } =
            self.divide(kernel, (product.sizes(), op.batch), [[TILE_NARROW; 2]; 2], output.len());
        let name = if pipelines { self.precision.name() } else { "elements" };
        let size = if matches!(kernel, Kernel::Small(_)) { "_small" } else { "" };
        let [a_order, b_order] = product.orders();
        // SAFETY: the caller's promise, and the pipelined kernels get only whole, aligned chunks.
        unsafe {
            self.sum_in_parts(splits, output, |call, splits, output| {
                let params = call.gemm_params(&product, (&tiling, splits), output);
                let name = format_args!("gemm_{name}_{a_order}{b_order}{size}");
                call.launch_as(name, tiling.blocks(splits), PRODUCT_THREADS, &params)
            })
        }
    }
}
