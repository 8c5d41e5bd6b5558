//! Copies that change the type.

use super::call::Call;
use super::params::{BLOCK_ELEMENTS, MapParams};
use super::tensor::Tensor;
use super::{Gpu, View, ViewMut};
use crate::Result;
use crate::backend::checks;
use crate::tensor::Float;

impl Gpu {
    /// Copies each element to the nearest value of another type, with ties to even.
    pub fn convert<A: Float, B: Float>(
        &mut self,
        from: View<'_, A>,
        to: ViewMut<'_, B>,
    ) -> Result<()> {
        checks::lens("convert", &[("the result", to.len(), from.len())])?;
        self.supports::<B>()?;
        let mut call = self.call::<A>(0)?;
        let tensors = [call.input(from)?, call.output(&to)?];
        // SAFETY: both have this length.
        unsafe { call.map("convert", MapParams::new(from.len(), tensors)) }
    }
}

impl MapParams {
    pub fn new(len: usize, [from, to]: [Tensor; 2]) -> Self {
        Self { len: len as u64, from: from.param(&[]), to: to.param(&[]), ..Self::default() }
    }
}

impl Call<'_> {
    /// Runs an element-wise kernel.
    ///
    /// # Safety
    ///
    /// As for [`Self::launch`].
    pub unsafe fn map(&mut self, name: &str, params: MapParams) -> Result<()> {
        // SAFETY: passed on to the caller.
        unsafe { self.launch(name, params.len.div_ceil(BLOCK_ELEMENTS.into()) as usize, &params) }
    }

    /// Weights in the type that the pipelined kernels read. A copy is made in what is left of the
    /// workspace, and lasts until that is next used.
    ///
    /// # Safety
    ///
    /// `weights` is this call's, and has `len` elements.
    pub unsafe fn narrowed(&mut self, weights: Tensor, len: usize) -> Result<Tensor> {
        if !self.is_too_wide(weights) {
            return Ok(weights);
        }
        let mut rest = self.scratch;
        let copy = rest.take(self.precision, len)?;
        // SAFETY: both have this length.
        unsafe { self.map("convert", MapParams::new(len, [weights, copy])) }?;
        Ok(copy)
    }
}
