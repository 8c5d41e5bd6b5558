//! What a convolution's three passes share: checks, the workspace, NCHW's copies, and windows.

use super::Gpu;
use super::call::{Call, scratch_bytes};
use super::params::{self, ConvParams, Divisor, MOST_PHASES, PRODUCT_THREADS, PhasedParams};
use super::product::Kernel;
use super::split_sum::Output;
use super::tensor::{Format, Tensor, check_sizes};
use super::tiles::Choice;
use crate::Result;
use crate::backend::checks;
use crate::backend::phase::Phase;
use crate::backend::window::{Axis, Window};
use crate::ops::{Conv2d, Layout};
use crate::tensor::Float;

impl Gpu {
    /// The workspace that any pass of this convolution needs, in bytes.
    pub fn conv2d_workspace<T: Float>(&self, op: &Conv2d) -> usize {
        let format = Format::of::<T>();
        let narrow_weight = if format == Format::F32 { 0 } else { op.weight_len() };
        let copies = match op.layout {
            Layout::Nhwc => 0,
            Layout::Nchw => {
                scratch_bytes(format, op.input_len())
                    + scratch_bytes(Format::F32, op.weight_len())
                    + scratch_bytes(format, op.output_len())
            }
        };
        copies + scratch_bytes(format, narrow_weight)
    }

    /// Checks a pass's lengths and sizes, and starts it.
    pub(super) fn conv_call<T: Float>(
        &mut self,
        name: &str,
        op: &Conv2d,
        lens: [usize; 3],
        bias: Option<usize>,
    ) -> Result<Call<'_>> {
        // An empty batch's geometry must fit too.
        let filled = Conv2d { batch: op.batch.max(1), ..*op };
        let sizes = [
            ("the input's length", filled.input_len()),
            ("the weight's length", filled.weight_len()),
            ("the output's length", filled.output_len()),
        ];
        check_sizes(name, &sizes)?;
        checks::conv2d(name, op, lens, bias)?;
        self.call::<T>(self.conv2d_workspace::<T>(op))
    }
}

/// One of a pass's tensors, and its channels-last form: itself, or a copy in the workspace.
#[derive(Clone, Copy)]
pub struct Staged {
    original: Tensor,
    pub tensor: Tensor,
    /// `[batch, channels, pixels]`, if there is a copy.
    shape: Option<[usize; 3]>,
}

impl Call<'_> {
    /// Makes room for a channels-last copy, if the layout calls for one.
    pub fn stage(&mut self, op: &Conv2d, shape: [usize; 4], original: Tensor) -> Result<Staged> {
        let [batch, channels, height, width] = shape;
        let pixels = height * width;
        if op.layout == Layout::Nhwc || channels == 1 || pixels == 1 {
            return Ok(Staged { original, tensor: original, shape: None });
        }
        let tensor = self.scratch.take(original.format, batch * channels * pixels)?;
        Ok(Staged { original, tensor, shape: Some([batch, channels, pixels]) })
    }

    /// Fills the copy, and gives the channels-last tensor.
    ///
    /// # Safety
    ///
    /// The original is this call's, and has the shape that it was staged with.
    pub unsafe fn bring_in(&mut self, staged: Staged) -> Result<Tensor> {
        if let Some(shape) = staged.shape {
            // SAFETY: passed on to the caller.
            unsafe { self.transpose(shape, staged.original, staged.tensor) }?;
        }
        Ok(staged.tensor)
    }

    /// Stages a tensor that the pass reads, and gives its channels-last form.
    ///
    /// # Safety
    ///
    /// The original is this call's, and has this shape.
    pub unsafe fn channels_last(
        &mut self,
        op: &Conv2d,
        shape: [usize; 4],
        original: Tensor,
    ) -> Result<Tensor> {
        let staged = self.stage(op, shape, original)?;
        // SAFETY: passed on to the caller.
        unsafe { self.bring_in(staged) }
    }

    /// Writes the copy to the original.
    ///
    /// # Safety
    ///
    /// As for [`Self::bring_in`], and the original is an output.
    pub unsafe fn take_out(&mut self, staged: Staged) -> Result<()> {
        staged.shape.map_or(Ok(()), |[batch, channels, pixels]| {
            // SAFETY: passed on to the caller.
            unsafe { self.transpose([batch, pixels, channels], staged.tensor, staged.original) }
        })
    }

    /// Runs a pass's product of the patches under a window and a matrix with these strides.
    ///
    /// # Safety
    ///
    /// The tensors are this call's and hold all that the window and the tiling say. A pipelined
    /// kernel gets only whole, aligned chunks.
    pub unsafe fn multiply_patches(
        &mut self,
        pass: &str,
        Choice { kernel, tiling, splits }: Choice<Kernel>,
        (images, window): (Tensor, Window),
        (matrix, strides): (Tensor, [usize; 2]),
        output: Output,
    ) -> Result<()> {
        // SAFETY: passed on to the caller.
        unsafe {
            self.sum_in_parts(splits, output, |call, splits, output| {
                let params = ConvParams {
                    product: tiling.param(splits),
                    images: images.rounded(call.precision, &[]),
                    window: window.into(),
                    matrix: matrix.matrix(call.precision, strides),
                    output,
                };
                let name = format_args!("conv_{pass}_{kernel}");
                call.launch_as(name, tiling.blocks(splits), PRODUCT_THREADS, &params)
            })
        }
    }

    /// Calls `launch` with `params`, filled with as many phases at a time as they hold.
    pub fn each_launch_of(
        &mut self,
        phases: impl Iterator<Item = Phase>,
        mut params: PhasedParams,
        mut launch: impl FnMut(&mut Self, &PhasedParams) -> Result<()>,
    ) -> Result<()> {
        let mut phases = phases.peekable();
        while let Some(first) = phases.peek() {
            [params.image_step, params.row_step, params.column_step] =
                first.pixel_steps.map(|pixels| pixels as u32);
            let mut count = 0;
            for phase in phases.by_ref().take(MOST_PHASES as usize) {
                params.phases[count] = phase.into();
                count += 1;
            }
            params.phase_count = count as u32;
            launch(self, &params)?;
        }
        Ok(())
    }
}

impl From<Axis> for params::Axis {
    fn from(axis: Axis) -> Self {
        Self {
            size: axis.size as u32,
            step: axis.step as u32,
            tap_step: axis.tap_step as u32,
            origin: axis.origin as i32,
            positions: Divisor::new(axis.positions),
            taps: Divisor::new(axis.taps),
        }
    }
}

impl From<Window> for params::Window {
    fn from(window: Window) -> Self {
        Self {
            down: window.down.into(),
            across: window.across.into(),
            channels: Divisor::new(window.channels),
            pixel_stride: window.pixel_stride as u32,
            rows: window.rows() as u32,
            columns: window.columns() as u32,
        }
    }
}

impl From<Phase> for params::Phase {
    fn from(phase: Phase) -> Self {
        let [tap_down, tap_across] = phase.tap_strides.map(|taps| taps as i32);
        Self {
            window: phase.window.into(),
            first_tap: phase.first_tap as u32,
            tap_down,
            tap_across,
            first_pixel: phase.first_pixel as u32,
        }
    }
}
