//! Convolutions with one channel in each group.

use super::call::Call;
use super::params::{BLOCK_THREADS, Columns, DepthwiseWgradParams, PhasedParams, Product};
use super::split_sum::Output;
use super::tensor::{QUAD, Tensor};
use crate::Result;
use crate::backend::phase::Phase;
use crate::backend::window::Window;
use crate::ops::Conv2d;

impl Call<'_> {
    /// The forward pass or the input gradient.
    ///
    /// # Safety
    ///
    /// The tensors are this call's, channels-last, and have the operation's checked lengths. The
    /// phases' windows are over `images`, and their lattices cover the output once.
    pub unsafe fn depthwise_filter(
        &mut self,
        op: &Conv2d,
        phases: impl Iterator<Item = Phase> + Clone,
        [images, weight]: [Tensor; 2],
        output: Output,
    ) -> Result<()> {
        let rows = phases.clone().next().map_or(0, |largest| largest.window.rows());
        let blocks = (rows * op.groups.div_ceil(QUAD)).div_ceil(BLOCK_THREADS as usize);
        let params = PhasedParams {
            product: Product {
                n: op.groups as u32,
                tiles_down: blocks as u32,
                ..Product::default()
            },
            images: images.rounded(self.precision, &[op.groups]),
            weight: weight.rounded(self.precision, &[]),
            filter_taps: (op.kernel[0] * op.kernel[1]) as u32,
            output: output.param(),
            ..PhasedParams::default()
        };
        self.each_launch_of(phases, params, |call, params| {
            let blocks = blocks * params.phase_count as usize;
            // SAFETY: passed on to the caller.
            unsafe { call.launch("conv_depthwise_filter", blocks, params) }
        })
    }

    /// # Safety
    ///
    /// The tensors are this call's, channels-last, and have checked lengths that fit the window.
    pub unsafe fn depthwise_wgrad(
        &mut self,
        window: Window,
        [x, dy]: [Tensor; 2],
        output: Output,
    ) -> Result<()> {
        let channels = window.pixel_stride;
        let (columns, work) = Columns::plan([window.rows(), channels], window.columns());
        // SAFETY: passed on to the caller.
        unsafe {
            self.split_sum(work, output, |call, splits, output| {
                let params = DepthwiseWgradParams {
                    columns: Columns { splits: splits as u32, ..columns },
                    images: x.rounded(call.precision, &[channels]),
                    dy: dy.rounded(call.precision, &[channels]),
                    window: window.into(),
                    output,
                };
                call.launch("conv_depthwise_wgrad", work.blocks * splits, &params)
            })
        }
    }
}
