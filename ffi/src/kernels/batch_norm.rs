//! Batch norm, whose statistics may span ranks.

use gradwire::Result;
use gradwire::ops::{BatchNorm, Normalized};
use gradwire::tensor::Float;

use super::activation::gw_activation;
use crate::call::Call;
use crate::device::{Backend, gw_device};
use crate::memory::{Memory, OnHost};
use crate::operand::{gw_gradients, gw_input, gw_output, gw_parameters};
use crate::status::{gw_bool, gw_status};

/// `y = activation(norm(x) * weight + bias + addend)`, over `[pixels, channels]`.
/// `gw_batch_norm_init` makes one.
///
/// For C channels, a rank's moments are 2C + 1 f64s, and the statistics are 2C + 1 f32s. The running
/// statistics are C means and then C variances, and the sums are 2C, in f32.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct gw_batch_norm_desc {
    /// `sizeof(gw_batch_norm_desc)`.
    pub size: usize,
    /// This rank's batch * height * width, which may be 0.
    pub pixels: usize,
    /// The values of each pixel.
    pub channels: usize,
    /// Whether a second tensor is added before the activation.
    pub has_addend: gw_bool,
    /// What is added to the variance under the square root.
    pub eps: f64,
    /// The weight of each batch in the running statistics.
    pub momentum: f64,
    /// None, ReLU, or a LeakyReLU whose slope is not negative.
    pub activation: gw_activation,
}

/// What batch norm's forward call reads. Its backward calls must get the same values.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct gw_normalized {
    /// The input.
    pub x: gw_input,
    /// A weight and a bias for each channel.
    pub parameters: gw_parameters,
    /// From any of the calls that make them.
    pub statistics: gw_input,
    /// The forward call's result. Only the backward calls of a layer with both an addend and an
    /// activation need it.
    pub y: gw_input,
}

size_tagged!(gw_batch_norm_desc);

pub(crate) fn read(call: &Call, desc: *const gw_batch_norm_desc) -> Result<BatchNorm> {
    let it = call.read("desc", desc)?;
    let op =
        BatchNorm::new(it.pixels, it.channels)?.with_eps(it.eps)?.with_momentum(it.momentum)?;
    let op = op.with_addend(it.has_addend != 0);
    it.activation.optional()?.into_iter().try_fold(op, BatchNorm::with_activation)
}

fn saved<M: Memory, T: Float>(
    m: &M,
    it: gw_normalized,
) -> Result<Normalized<M::In<'_, T>, M::In<'_, f32>>> {
    let input = m.normalized(it.x, it.parameters, it.statistics)?;
    Ok(m.optional_input("y", it.y)?.into_iter().fold(input, Normalized::with_output))
}

/// Evaluates a call that has the same types whatever the activations are.
macro_rules! on_either {
    ($device:expr, $call:expr, |$kernels:ident, $m:ident| $body:expr) => {
        match $device.backend()? {
            Backend::Cpu($kernels) => {
                let $m = OnHost($call);
                $body
            }
            #[cfg(feature = "cuda")]
            Backend::Gpu(gpu) => {
                let $m = crate::memory::OnGpu::new($call, gpu.kernels.device());
                let $kernels = &mut gpu.kernels;
                $body
            }
        }
    };
}

/// Writes this rank's moments of `x`, for `gw_all_gather` and then `gw_batch_norm_statistics`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gw_batch_norm_moments(
    device: *mut gw_device,
    desc: *const gw_batch_norm_desc,
    x: gw_input,
    moments: gw_output,
) -> gw_status {
    enter!(device, |device, call| {
        let op = read(call, desc)?;
        launch!(device, call, x, |m, T| batch_norm_moments(
            &op,
            m.input::<T>("x", x)?,
            m.output("moments", moments)?,
        ))
    })
}

/// Joins every rank's moments, which lie end to end, into the statistics of the whole batch. `running`
/// is optional, and takes a step towards them.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gw_batch_norm_statistics(
    device: *mut gw_device,
    desc: *const gw_batch_norm_desc,
    moments: gw_input,
    running: gw_output,
    statistics: gw_output,
) -> gw_status {
    enter!(device, |device, call| {
        let op = read(call, desc)?;
        on_either!(device, call, |kernels, m| kernels.batch_norm_statistics(
            &op,
            m.input("moments", moments)?,
            m.optional_output("running", running)?,
            m.output("statistics", statistics)?,
        ))
    })
}

/// The two calls above in one, where `x` is the whole batch.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gw_batch_norm_local_statistics(
    device: *mut gw_device,
    desc: *const gw_batch_norm_desc,
    x: gw_input,
    running: gw_output,
    statistics: gw_output,
) -> gw_status {
    enter!(device, |device, call| {
        let op = read(call, desc)?;
        launch!(device, call, x, |m, T| batch_norm_local_statistics(
            &op,
            m.input::<T>("x", x)?,
            m.optional_output("running", running)?,
            m.output("statistics", statistics)?,
        ))
    })
}

/// The statistics for evaluation, from the running means and variances.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gw_batch_norm_running_statistics(
    device: *mut gw_device,
    desc: *const gw_batch_norm_desc,
    running: gw_input,
    statistics: gw_output,
) -> gw_status {
    enter!(device, |device, call| {
        let op = read(call, desc)?;
        on_either!(device, call, |kernels, m| kernels.batch_norm_running_statistics(
            &op,
            m.input("running", running)?,
            m.output("statistics", statistics)?,
        ))
    })
}

/// Normalises, adds and activates, with one rounding. `addend` is there if the descriptor says so, and
/// `input.y` is not read.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gw_batch_norm_forward(
    device: *mut gw_device,
    desc: *const gw_batch_norm_desc,
    input: gw_normalized,
    addend: gw_input,
    y: gw_output,
) -> gw_status {
    enter!(device, |device, call| {
        let (op, x) = (read(call, desc)?, input.x);
        launch!(device, call, x, |m, T| batch_norm_forward(
            &op,
            m.normalized::<T>(x, input.parameters, input.statistics)?,
            m.optional_input::<T>("addend", addend)?,
            m.output::<T>("y", y)?,
        ))
    })
}

/// Writes this rank's sums, for `gw_all_reduce` and then `gw_batch_norm_backward`. `gradients` is
/// optional, and gets this rank's part of the parameters' gradients.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gw_batch_norm_sums(
    device: *mut gw_device,
    desc: *const gw_batch_norm_desc,
    input: gw_normalized,
    dy: gw_input,
    sums: gw_output,
    gradients: gw_gradients,
) -> gw_status {
    enter!(device, |device, call| {
        let (op, x) = (read(call, desc)?, input.x);
        launch!(device, call, x, |m, T| batch_norm_sums(
            &op,
            saved::<_, T>(&m, input)?,
            m.input::<T>("dy", dy)?,
            m.output("sums", sums)?,
            m.optional_gradients(gradients)?,
        ))
    })
}

/// Writes the gradients of the input and of the addend, each optional. `sums` are all ranks' totals.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gw_batch_norm_backward(
    device: *mut gw_device,
    desc: *const gw_batch_norm_desc,
    input: gw_normalized,
    dy: gw_input,
    sums: gw_input,
    dx: gw_output,
    d_addend: gw_output,
) -> gw_status {
    enter!(device, |device, call| {
        let (op, x) = (read(call, desc)?, input.x);
        launch!(device, call, x, |m, T| batch_norm_backward(
            &op,
            saved::<_, T>(&m, input)?,
            m.input::<T>("dy", dy)?,
            m.input("sums", sums)?,
            m.optional_output::<T>("dx", dx)?,
            m.optional_output::<T>("d_addend", d_addend)?,
        ))
    })
}

/// The workspace that any call of this batch norm needs.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gw_batch_norm_workspace(
    device: *mut gw_device,
    desc: *const gw_batch_norm_desc,
    bytes: *mut usize,
) -> gw_status {
    enter!(device, |device, call| {
        let op = read(call, desc)?;
        call.out("bytes", bytes)?.set(match device.backend()? {
            Backend::Cpu(cpu) => cpu.batch_norm_workspace(&op) * size_of::<f32>(),
            #[cfg(feature = "cuda")]
            Backend::Gpu(_) => 0,
        });
        Ok(())
    })
}
