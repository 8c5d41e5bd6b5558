//! `C = alpha · A · B + beta · C`: the public call, and the choice of a path for its shape.

use super::product::{Epilogue, Lhs, Operand, Output, Product, Rhs, Rows};
use super::{Cpu, Engine, gemm_thin};
use crate::Result;
use crate::backend::checks;
use crate::ops::Gemm;
use crate::tensor::Float;

impl Cpu<'_> {
    /// Multiplies matrices. A slice may be longer than its matrices, as a view into a larger one is.
    ///
    /// ```
    /// use gradwire::{Cpu, ops::Gemm};
    ///
    /// let (a, b) = ([1.0, 2.0, 3.0, 4.0], [5.0, 6.0]);
    /// let mut c = [0.0; 2];
    /// Cpu::new(1)?.gemm(&Gemm::builder(2, 1, 2).build()?, &a, &b, &mut c)?;
    /// assert_eq!(c, [17.0, 39.0]);
    /// # Ok::<(), gradwire::Error>(())
    /// ```
    pub fn gemm(&mut self, op: &Gemm, a: &[f32], b: &[f32], c: &mut [f32]) -> Result<()> {
        self.gemm_as(op, a, b, c)
    }

    pub(crate) fn gemm_as<T: Float>(
        &mut self,
        op: &Gemm,
        a: &[T],
        b: &[T],
        c: &mut [T],
    ) -> Result<()> {
        checks::gemm(op, [a.len(), b.len(), c.len()])?;
        let (engine, scratch, _) = self.prepare(0)?;
        let product = Product {
            batch: op.batch,
            m: op.m,
            n: op.n,
            // As in BLAS, A and B are not read when they cannot matter.
            k: if op.alpha == 0.0 { 0 } else { op.k },
            a: Operand {
                data: a.as_ptr(),
                batch_stride: op.a.batch_stride,
                form: (if op.a.transposed { Lhs::Columns } else { Lhs::Rows })(op.a.row_stride),
            },
            b: Operand {
                data: b.as_ptr(),
                batch_stride: op.b.batch_stride,
                form: (if op.b.transposed { Rhs::Columns } else { Rhs::Rows })(op.b.row_stride),
            },
            c: Output {
                data: c.as_mut_ptr(),
                batch_stride: op.c.batch_stride,
                rows: Rows::Strided(op.c.row_stride),
            },
            epilogue: Epilogue::scaling(op.alpha, op.beta),
        };
        // SAFETY: each slice covers its operand's span, and the builder refused a C that overlaps.
        unsafe { engine.multiply(&product, scratch) };
        Ok(())
    }

    /// The workspace that [`Self::gemm`] needs, in elements.
    pub fn gemm_workspace(&self, _op: &Gemm) -> usize {
        self.workspace_len(0)
    }
}

impl Engine {
    /// Runs a product of plain matrices by the path that suits its shape.
    ///
    /// # Safety
    ///
    /// As for [`Product::run`].
    pub unsafe fn multiply(
        &self,
        product: &Product<impl Float, impl Float, impl Float>,
        scratch: &mut [f32],
    ) {
        // SAFETY: passed on to the caller.
        unsafe {
            match gemm_thin::Path::of(product) {
                Some(path) => path.run(self, product, scratch),
                None => product.run(self, scratch),
            }
        }
    }
}
