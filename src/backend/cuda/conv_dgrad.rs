//! A convolution's input gradient: one product for each [`Phase`] of the stride.

use super::call::Call;
use super::params::{PRODUCT_THREADS, PhasedParams, TILE_NARROW, TILE_SLIM, TILE_WIDE};
use super::product::{Kernel, Sides, Tiling};
use super::split_sum::Output;
use super::tensor::Tensor;
use super::tiles::Choice;
use super::{Gpu, View, ViewMut};
use crate::Result;
use crate::backend::phase::Phase;
use crate::ops::Conv2d;
use crate::tensor::Float;

const SIDES: Sides = [[TILE_WIDE, TILE_NARROW], [TILE_WIDE, TILE_SLIM]];

impl Gpu {
    /// Overwrites `dx` with the gradient of a convolution's input.
    pub fn conv2d_input_gradient<T: Float>(
        &mut self,
        op: &Conv2d,
        dy: View<'_, T>,
        weight: View<'_, f32>,
        dx: ViewMut<'_, T>,
    ) -> Result<()> {
        let lens = [dx.len(), weight.len(), dy.len()];
        let mut call = self.conv_call::<T>("conv2d_input_gradient", op, lens, None)?;
        let (dy, weight, dx) = (call.input(dy)?, call.input(weight)?, call.output(&dx)?);
        // SAFETY: the lengths and sizes are checked.
        unsafe {
            let dy = call.channels_last(op, op.output_shape(), dy)?;
            let weight = call.channels_last(op, op.weight_shape(), weight)?;
            let dx = call.stage(op, op.input_shape(), dx)?;
            call.conv_dgrad(op, [dy, weight], dx.tensor)?;
            call.take_out(dx)
        }
    }
}

impl Call<'_> {
    /// # Safety
    ///
    /// The tensors are this call's, channels-last, and have the operation's checked lengths.
    unsafe fn conv_dgrad(
        &mut self,
        op: &Conv2d,
        [dy, mut weight]: [Tensor; 2],
        dx: Tensor,
    ) -> Result<()> {
        let (phases, pixels) = (Phase::all(*op), op.input_len() / op.in_channels);
        if op.is_depthwise() {
            let output = Output::new(dx, [1, pixels, op.in_channels]);
            // SAFETY: passed on to the caller.
            return unsafe { self.depthwise_filter(op, phases, [dy, weight], output) };
        }

        let (n, outs) = (op.in_channels / op.groups, op.out_channels / op.groups);
        let mut kernel = Kernel::Elements;
        if self.can_pipeline([dy, weight], &[n, outs]) {
            kernel = Kernel::for_channels(self.precision, n);
            // SAFETY: the weight has this length.
            weight = unsafe { self.narrowed(weight, op.weight_len()) }?;
        }
        let (count, m, k) =
            phases.clone().fold((0, 0, 0), |(count, m, k), Phase { window, .. }| {
                (count + 1, window.rows().max(m), window.columns().max(k))
            });
        let output = Output::side_by_side(dx, [pixels, op.in_channels], op.groups);
        let Choice { kernel, tiling, splits } =
            self.divide(kernel, ([m, n, k], op.groups * count), SIDES, output.len());
        // SAFETY: the caller's promise. The phases cover dX once, and their taps are the filter's.
        unsafe {
            self.sum_in_parts(splits, output, |call, splits, output| {
                let params = PhasedParams {
                    product: tiling.param(splits),
                    images: dy.rounded(call.precision, &[]),
                    weight: weight.rounded(call.precision, &[]),
                    filter_taps: (op.kernel[0] * op.kernel[1]) as u32,
                    output,
                    ..PhasedParams::default()
                };
                call.each_launch_of(phases, params, |call, params| {
                    let batch = op.groups * params.phase_count as usize;
                    let blocks = Tiling { batch, ..tiling }.blocks(splits);
                    call.launch_as(
                        format_args!("conv_dgrad_{kernel}"),
                        blocks,
                        PRODUCT_THREADS,
                        params,
                    )
                })
            })
        }
    }
}
