//! Products with a depth of at most 8, which stream C once.

use super::call::Call;
use super::gemm::Multiplication;
use super::params::{BLOCK_THREADS, OUTER_ROWS, OuterParams, THIN_MOST};
use super::product::Tiling;
use super::tensor::QUAD;
use crate::Result;

/// With fewer columns, more than three quarters of a block's threads would have none.
pub const LEAST_COLUMNS: usize = BLOCK_THREADS as usize;

impl Call<'_> {
    /// # Safety
    ///
    /// As for [`Self::multiply`]. K is at most [`THIN_MOST`], and B is not transposed.
    pub unsafe fn multiply_outer(&mut self, product: &Multiplication) -> Result<()> {
        let tile = [OUTER_ROWS, BLOCK_THREADS * QUAD as u32, THIN_MOST];
        let tiling = Tiling { sizes: product.sizes(), batch: product.op.batch, tile, resident: 1 };
        let params = OuterParams {
            gemm: self.gemm_params(product, (&tiling, 1), product.output.param()),
            a_is_transposed: product.op.a.transposed.into(),
        };
        // SAFETY: passed on to the caller.
        unsafe { self.launch("gemm_outer", tiling.blocks(1), &params) }
    }
}
