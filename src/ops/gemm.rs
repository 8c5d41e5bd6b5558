//! Matrix products.

use super::{MAX_ELEMENTS, elements};
use crate::error::ensure;
use crate::{Error, Result};

/// A checked product `C[m,n] = alpha · A[m,k] · B[k,n] + beta · C[m,n]` of row-major matrices.
///
/// ```
/// use gradwire::ops::Gemm;
///
/// // C[4,10] += A[4,128] · B[10,128]ᵀ
/// let gemm = Gemm::builder(4, 10, 128).transpose_b(true).beta(1.0).build()?;
/// # Ok::<(), gradwire::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Gemm {
    pub(crate) m: usize,
    pub(crate) n: usize,
    pub(crate) k: usize,
    pub(crate) batch: usize,
    pub(crate) alpha: f32,
    pub(crate) beta: f32,
    pub(crate) a: Operand,
    pub(crate) b: Operand,
    pub(crate) c: Operand,
}

/// How one of a product's matrices is stored.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Operand {
    pub transposed: bool,
    pub row_stride: usize,
    pub batch_stride: usize,
    /// The elements from the first that is used to the last.
    pub span: usize,
}

impl Gemm {
    /// Starts from one product of tightly packed matrices, with `alpha` 1 and `beta` 0.
    pub fn builder(m: usize, n: usize, k: usize) -> GemmBuilder {
        GemmBuilder {
            sizes: [m, n, k],
            batch: 1,
            alpha: 1.0,
            beta: 0.0,
            transposed: [false; 3],
            row_strides: None,
            batch_strides: None,
        }
    }
}

/// The settings of a [`Gemm`], before they are checked. Strides count elements.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct GemmBuilder {
    sizes: [usize; 3],
    batch: usize,
    alpha: f32,
    beta: f32,
    transposed: [bool; 3],
    row_strides: Option<[usize; 3]>,
    batch_strides: Option<[usize; 3]>,
}

impl GemmBuilder {
    /// Whether A is stored as `[k, m]`.
    pub fn transpose_a(mut self, transposed: bool) -> Self {
        self.transposed[0] = transposed;
        self
    }

    /// Whether B is stored as `[n, k]`.
    pub fn transpose_b(mut self, transposed: bool) -> Self {
        self.transposed[1] = transposed;
        self
    }

    /// The factor of `A · B`.
    pub fn alpha(self, alpha: f32) -> Self {
        Self { alpha, ..self }
    }

    /// The factor of the old C. At 0, C is not read, so it may hold anything.
    pub fn beta(self, beta: f32) -> Self {
        Self { beta, ..self }
    }

    /// The distance between the stored rows of A, B and C: BLAS's leading dimensions.
    pub fn row_strides(self, strides: [usize; 3]) -> Self {
        Self { row_strides: Some(strides), ..self }
    }

    /// The number of independent products. By default, each matrix follows the one before it.
    pub fn batch(self, batch: usize) -> Self {
        Self { batch, ..self }
    }

    /// The distance between a batch's matrices in A, B and C. At 0, all products share one A or B.
    pub fn batch_strides(self, strides: [usize; 3]) -> Self {
        Self { batch_strides: Some(strides), ..self }
    }

    /// Checks that the strides fit the sizes. Any size may be 0.
    pub fn build(self) -> Result<Gemm> {
        let Self { sizes: [m, n, k], batch, alpha, beta, .. } = self;
        let (a, b, c) = (self.operand(0, m, k)?, self.operand(1, k, n)?, self.operand(2, m, n)?);
        if batch > 1 && c.span > 0 {
            let stacked = c.batch_stride >= (m - 1) * c.row_stride + n;
            let side_by_side =
                c.batch_stride >= n && (batch - 1) * c.batch_stride + n <= c.row_stride;
            ensure!(
                stacked || side_by_side,
                "the matrices of C overlap at batch stride {}; use at least {}",
                c.batch_stride,
                (m - 1) * c.row_stride + n
            );
        }
        Ok(Gemm { m, n, k, batch, alpha, beta, a, b, c })
    }

    fn operand(&self, index: usize, rows: usize, columns: usize) -> Result<Operand> {
        let (name, transposed) = (["A", "B", "C"][index], self.transposed[index]);
        let (rows, columns) = if transposed { (columns, rows) } else { (rows, columns) };
        let row_stride = self.row_strides.map_or(columns, |strides| strides[index]);
        ensure!(
            row_stride >= columns,
            "{name}'s row stride {row_stride} is less than its stored row of {columns} elements"
        );
        let whole = elements(name, &[rows, row_stride])?;
        let batch_stride = self.batch_strides.map_or(whole, |strides| strides[index]);
        let span = if elements(name, &[self.batch, rows, columns])? == 0 {
            0
        } else {
            (self.batch - 1)
                .checked_mul(batch_stride)
                .filter(|&last| last <= MAX_ELEMENTS)
                .map(|last| last + (rows - 1) * row_stride + columns)
                .ok_or_else(|| {
                    Error::input(format!("{name}'s batch spans more than 2^48 elements"))
                })?
        };
        // An empty matrix's stride was not checked, and must not be used.
        let batch_stride = if span == 0 { 0 } else { batch_stride };
        Ok(Operand { transposed, row_stride, batch_stride, span })
    }
}
