//! Transposes, which turn channels-first images into channels-last ones and back.

use super::call::Call;
use super::params::{TRANSPOSE_SIDE, TransposeParams};
use super::tensor::{Tensor, check_sizes};
use super::{Gpu, View, ViewMut};
use crate::Result;
use crate::backend::checks;
use crate::error::ensure;
use crate::tensor::Float;

impl Gpu {
    /// Transposes each of the `[rows, columns]` matrices that `from` holds.
    pub fn transpose<T: Float>(
        &mut self,
        [rows, columns]: [usize; 2],
        from: View<'_, T>,
        to: ViewMut<'_, T>,
    ) -> Result<()> {
        checks::lens("transpose", &[("the result", to.len(), from.len())])?;
        check_sizes("transpose", &[("rows", rows), ("columns", columns)])?;
        ensure!(
            from.len().is_multiple_of(rows * columns),
            "transpose: {} elements are not whole matrices of {rows}×{columns}",
            from.len()
        );
        let batch = from.len() / (rows * columns).max(1);
        let mut call = self.call::<T>(0)?;
        let (from, to) = (call.input(from)?, call.output(&to)?);
        // SAFETY: both hold this batch.
        unsafe { call.transpose([batch, rows, columns], from, to) }
    }
}

impl Call<'_> {
    /// # Safety
    ///
    /// Both tensors are this call's and hold the batch, in one format. Sizes are under 2^31.
    pub unsafe fn transpose(
        &mut self,
        [batch, rows, columns]: [usize; 3],
        from: Tensor,
        to: Tensor,
    ) -> Result<()> {
        let [rows, columns] = [rows as u32, columns as u32];
        let [tiles_down, tiles_across] = [rows, columns].map(|side| side.div_ceil(TRANSPOSE_SIDE));
        let (from, to) = (from.param(&[]), to.param(&[]));
        let params = TransposeParams { from, to, rows, columns, tiles_down, tiles_across };
        let blocks = batch * tiles_down as usize * tiles_across as usize;
        // SAFETY: passed on to the caller.
        unsafe { self.launch("transpose", blocks, &params) }
    }
}
