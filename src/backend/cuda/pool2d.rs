//! Max and average pools, and their gradients.

use super::call::Call;
use super::params::{self, Access, BLOCK_THREADS, Divisor, PoolParams};
use super::tensor::{WARP, check_sizes};
use super::{Gpu, View, ViewMut};
use crate::Result;
use crate::backend::checks;
use crate::ops::{Pool2d, PoolAxis, PoolKind};
use crate::tensor::Float;

/// The threads that a multiprocessor runs at once.
const RESIDENT_THREADS: usize = 4 * BLOCK_THREADS as usize;
/// The fewest pixels of a window that are worth a thread: as many as it has in flight.
const LEAST_PIXELS: usize = 4;
/// The fewest lanes that read side by side, which take a whole sector of memory.
const LEAST_ACROSS: usize = 2;

impl Gpu {
    /// Pools each window of `x`.
    pub fn pool2d_forward<T: Float>(
        &mut self,
        op: &Pool2d,
        x: View<'_, T>,
        y: ViewMut<'_, T>,
    ) -> Result<()> {
        checks::pool2d_forward(op, [x.len(), y.len()])?;
        let mut call = self.call::<T>(0)?;
        let tensors = [call.stream.input(x)?, 0, call.stream.output(&y)?];
        let mut params = describe::<T>("pool2d_forward", op, |axis| axis.output, tensors)?;
        let mut kernel = "pool_max_forward";
        if op.kind != PoolKind::Max {
            kernel = "pool_average_forward";
            // Lanes share each window while the device has room, and the window has pixels.
            let pixels: usize = op.axes().iter().map(|axis| axis.span / axis.scale).product();
            let room = call.multiprocessors() * RESIDENT_THREADS / (params.items as usize).max(1);
            let team = room.min(pixels / LEAST_PIXELS).clamp(1, WARP / LEAST_ACROSS);
            params.threads_across = WARP as u32 >> team.ilog2();
        }
        // SAFETY: the lengths are checked.
        unsafe { call.pool(kernel, &params) }
    }

    /// Writes the gradient of a pool's input. Only a max pool reads `x`.
    pub fn pool2d_backward<T: Float>(
        &mut self,
        op: &Pool2d,
        x: View<'_, T>,
        dy: View<'_, T>,
        dx: ViewMut<'_, T>,
    ) -> Result<()> {
        checks::pool2d_backward(op, [x.len(), dy.len(), dx.len()])?;
        let (kernel, places): (_, fn(&PoolAxis) -> usize) = match op.kind {
            PoolKind::Max if op.overlaps() => ("pool_max_backward_overlapping", PoolAxis::pairs),
            PoolKind::Max => ("pool_max_backward", |axis| axis.output),
            _ => ("pool_average_backward", |axis| axis.input),
        };
        let mut call = self.call::<T>(0)?;
        let x = call.optional_input((op.kind == PoolKind::Max).then_some(x))?;
        let tensors = [x, call.stream.input(dy)?, call.stream.output(&dx)?];
        let params = describe::<T>("pool2d_backward", op, places, tensors)?;
        // SAFETY: the lengths are checked.
        unsafe { call.pool(kernel, &params) }
    }
}

/// For a kernel with a thread for each item, whose `places` lie along each axis.
fn describe<T: Float>(
    name: &str,
    op: &Pool2d,
    places: fn(&PoolAxis) -> usize,
    tensors @ [x, dy, result]: [u64; 3],
) -> Result<PoolParams> {
    let axes = op.axes();
    // The most that a kernel reaches on its way to a window's edge.
    let reach = |axis: &PoolAxis| (axis.input + 2 * axis.padding + 1) * axis.scale + axis.step;
    check_sizes(
        name,
        &[
            ("the input's length", op.input_len()),
            ("the output's length", op.output_len()),
            ("the product of the input's height and the output's", reach(&axes[0])),
            ("the product of the input's width and the output's", reach(&axes[1])),
        ],
    )?;
    let access = Access::of::<T>(op.channels, &tensors);
    let across = op.channels / access.channels();
    let items = op.batch * places(&axes[0]) * places(&axes[1]) * across;
    let axis = |axis: &PoolAxis| params::PoolAxis {
        input: axis.input as u32,
        output: axis.output as u32,
        padding: axis.padding as u32,
        span: axis.span as u32,
        step: Divisor::new(axis.step),
        scale: Divisor::new(axis.scale),
        places: Divisor::new(places(axis)),
    };
    Ok(PoolParams {
        access,
        down: axis(&axes[0]),
        across: axis(&axes[1]),
        channels: op.channels as u32,
        items: items as u32,
        // An empty batch may have more channels than a divisor can hold.
        items_across: Divisor::new(across.min(items)),
        threads_across: WARP as u32,
        divisor: op.divisor().unwrap_or(0) as f32,
        x,
        dy,
        result,
    })
}

impl Call<'_> {
    /// # Safety
    ///
    /// As for [`Self::launch`].
    unsafe fn pool(&mut self, kernel: &str, params: &PoolParams) -> Result<()> {
        let each = BLOCK_THREADS / WARP as u32 * params.threads_across;
        // SAFETY: passed on to the caller.
        unsafe { self.launch(kernel, params.items.div_ceil(each) as usize, params) }
    }
}
