//! Two-dimensional pools.

use gradwire::Result;
use gradwire::ops::Pool2d;

use crate::call::Call;
use crate::device::gw_device;
use crate::memory::Memory;
use crate::operand::{gw_input, gw_output};
use crate::status::{gw_status, unknown};

/// A `GW_POOL_*`.
pub type gw_pool_kind = i32;
/// Each window's largest value.
pub const GW_POOL_MAX: gw_pool_kind = 0;
/// Each window's mean, in which padding counts as zeros.
pub const GW_POOL_AVERAGE: gw_pool_kind = 1;
/// The means of windows that cover the input evenly.
pub const GW_POOL_ADAPTIVE_AVERAGE: gw_pool_kind = 2;

/// A pool, as PyTorch defines it, over `[batch, height, width, channels]`. Pairs are `[height, width]`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct gw_pool2d_desc {
    /// `sizeof(gw_pool2d_desc)`.
    pub size: usize,
    /// Which.
    pub kind: gw_pool_kind,
    /// `[batch, channels, height, width]`, though the channels are last in memory.
    pub input_shape: [usize; 4],
    /// A window's pixels. An adaptive pool does not read this or the next two.
    pub kernel_size: [usize; 2],
    /// The step between windows.
    pub stride: [usize; 2],
    /// What is added on each side.
    pub padding: [usize; 2],
    /// Only an adaptive pool reads this.
    pub output_size: [usize; 2],
}

size_tagged!(gw_pool2d_desc);

fn read(call: &Call, desc: *const gw_pool2d_desc) -> Result<Pool2d> {
    let it = call.read("desc", desc)?;
    match it.kind {
        GW_POOL_MAX => Pool2d::max(it.input_shape, it.kernel_size, it.stride, it.padding),
        GW_POOL_AVERAGE => Pool2d::average(it.input_shape, it.kernel_size, it.stride, it.padding),
        GW_POOL_ADAPTIVE_AVERAGE => Pool2d::adaptive_average(it.input_shape, it.output_size),
        other => Err(unknown("desc.kind", other, "GW_POOL_*")),
    }
}

/// Writes four numbers to `shape`: the output's `[batch, channels, height, width]`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gw_pool2d_output_shape(
    device: *mut gw_device,
    desc: *const gw_pool2d_desc,
    shape: *mut usize,
) -> gw_status {
    enter!(device, |_, call| {
        call.out("shape", shape.cast())?.set(read(call, desc)?.output_shape());
        Ok(())
    })
}

/// Pools each window of `x`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gw_pool2d_forward(
    device: *mut gw_device,
    desc: *const gw_pool2d_desc,
    x: gw_input,
    y: gw_output,
) -> gw_status {
    enter!(device, |device, call| {
        let op = read(call, desc)?;
        launch!(device, call, x, |m, T| pool2d_forward(
            &op,
            m.input::<T>("x", x)?,
            m.output::<T>("y", y)?,
        ))
    })
}

/// Writes the gradient of a pool's input to `dx`, given that input and `dy`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gw_pool2d_backward(
    device: *mut gw_device,
    desc: *const gw_pool2d_desc,
    x: gw_input,
    dy: gw_input,
    dx: gw_output,
) -> gw_status {
    enter!(device, |device, call| {
        let op = read(call, desc)?;
        launch!(device, call, x, |m, T| pool2d_backward(
            &op,
            m.input::<T>("x", x)?,
            m.input::<T>("dy", dy)?,
            m.output::<T>("dx", dx)?,
        ))
    })
}
