//! Two-dimensional convolutions.

use gradwire::Result;
use gradwire::ops::{Conv2d, Layout};

use crate::call::Call;
use crate::device::gw_device;
use crate::memory::Memory;
use crate::operand::{gw_dtype, gw_gradients, gw_input, gw_output, gw_parameters};
use crate::status::{gw_status, unknown};

/// The order of a convolution's tensors in memory: a `GW_LAYOUT_*`.
pub type gw_layout = i32;
/// Images are `[batch, height, width, channels]`, and weights `[out, kh, kw, in / groups]`. The fast one.
pub const GW_LAYOUT_NHWC: gw_layout = 0;
/// Images are `[batch, channels, height, width]`, and weights `[out, in / groups, kh, kw]`.
pub const GW_LAYOUT_NCHW: gw_layout = 1;

/// A convolution, as PyTorch defines it. Pairs are `[height, width]`. `gw_conv2d_init` makes one.
///
/// On the CPU, a 3x3 layer of stride 1 in f32 may take Winograd's method, whose bound is 1e-4 in
/// relative L2. The environment variable `GRADWIRE_WINOGRAD=0` turns that off.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct gw_conv2d_desc {
    /// `sizeof(gw_conv2d_desc)`.
    pub size: usize,
    /// The order in memory.
    pub layout: gw_layout,
    /// `[batch, channels, height, width]`, whatever the layout.
    pub input_shape: [usize; 4],
    /// The output's channels.
    pub out_channels: usize,
    /// A window's taps.
    pub kernel_size: [usize; 2],
    /// The step between windows.
    pub stride: [usize; 2],
    /// The zeros added on each side.
    pub padding: [usize; 2],
    /// The step between a window's taps.
    pub dilation: [usize; 2],
    /// The independent convolutions that share out the channels.
    pub groups: usize,
}

size_tagged!(gw_conv2d_desc);

pub(crate) fn read(call: &Call, desc: *const gw_conv2d_desc) -> Result<Conv2d> {
    let it = call.read("desc", desc)?;
    let layout = match it.layout {
        GW_LAYOUT_NHWC => Layout::Nhwc,
        GW_LAYOUT_NCHW => Layout::Nchw,
        other => return Err(unknown("desc.layout", other, "GW_LAYOUT_*")),
    };
    Conv2d::builder(it.input_shape, it.out_channels, it.kernel_size)
        .stride(it.stride)
        .padding(it.padding)
        .dilation(it.dilation)
        .groups(it.groups)
        .layout(layout)
        .build()
}

/// Writes four numbers to `shape`: the output's `[batch, channels, height, width]`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gw_conv2d_output_shape(
    device: *mut gw_device,
    desc: *const gw_conv2d_desc,
    shape: *mut usize,
) -> gw_status {
    enter!(device, |_, call| {
        call.out("shape", shape.cast())?.set(read(call, desc)?.output_shape());
        Ok(())
    })
}

/// Convolves `x` into `y`, and adds the bias.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gw_conv2d_forward(
    device: *mut gw_device,
    desc: *const gw_conv2d_desc,
    x: gw_input,
    parameters: gw_parameters,
    y: gw_output,
) -> gw_status {
    enter!(device, |device, call| {
        let op = read(call, desc)?;
        launch!(device, call, x, |m, T| conv2d_forward
            | conv2d_forward_bf16(
                &op,
                m.input::<T>("x", x)?,
                m.parameters(parameters)?,
                m.output::<T>("y", y)?,
            ))
    })
}

/// Writes the gradient of a convolution's input to `dx`, given that of its output.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gw_conv2d_input_gradient(
    device: *mut gw_device,
    desc: *const gw_conv2d_desc,
    dy: gw_input,
    weight: gw_input,
    dx: gw_output,
) -> gw_status {
    enter!(device, |device, call| {
        let op = read(call, desc)?;
        launch!(device, call, dy, |m, T| conv2d_input_gradient
            | conv2d_input_gradient_bf16(
                &op,
                m.input::<T>("dy", dy)?,
                m.input::<f32>("the weight", weight)?,
                m.output::<T>("dx", dx)?,
            ))
    })
}

/// Finds the gradients of a convolution's parameters, given its input and its output's gradient.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gw_conv2d_weight_gradient(
    device: *mut gw_device,
    desc: *const gw_conv2d_desc,
    x: gw_input,
    dy: gw_input,
    gradients: gw_gradients,
) -> gw_status {
    enter!(device, |device, call| {
        let op = read(call, desc)?;
        launch!(device, call, x, |m, T| conv2d_weight_gradient
            | conv2d_weight_gradient_bf16(
                &op,
                m.input::<T>("x", x)?,
                m.input::<T>("dy", dy)?,
                m.gradients(gradients)?,
            ))
    })
}

/// The workspace that any pass of this convolution needs in this type.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gw_conv2d_workspace(
    device: *mut gw_device,
    desc: *const gw_conv2d_desc,
    dtype: gw_dtype,
    bytes: *mut usize,
) -> gw_status {
    enter!(device, |device, call| {
        workspace!(device, call, conv2d_workspace(read(call, desc)?), dtype, bytes)
    })
}
