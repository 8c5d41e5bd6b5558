//! Linear layers, and their fused update.

use gradwire::Result;
use gradwire::ops::{Factors, Linear, LinearUpdate, Optimizer, Saved, Trainable};
use gradwire::tensor::Float;

use super::activation::gw_activation;
use super::optimizer::{self, gw_optimizer_desc, state};
use crate::call::Call;
use crate::device::{Backend, gw_device};
use crate::memory::{Memory, OnHost};
use crate::operand::{dtype_of, gw_dtype, gw_gradients, gw_input, gw_output, gw_parameters};
use crate::status::gw_status;

/// `y[rows, out] = activation(x[rows, in] * transpose(weight[out, in]) + bias)`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct gw_linear_desc {
    /// `sizeof(gw_linear_desc)`.
    pub size: usize,
    /// The samples.
    pub rows: usize,
    /// The columns of `x`.
    pub in_features: usize,
    /// The columns of `y`.
    pub out_features: usize,
    /// It may be none.
    pub activation: gw_activation,
}

/// A linear layer's update from the two factors of its gradient, `x[rows, in]` and `dz[rows, out]`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct gw_linear_update_desc {
    /// `sizeof(gw_linear_update_desc)`.
    pub size: usize,
    /// The samples, usually of all ranks. With none, the gradient is zeros.
    pub rows: usize,
    /// The columns of `x`.
    pub in_features: usize,
    /// The columns of `dz`.
    pub out_features: usize,
    /// The first row of the factors that `dx` has. Its length says how many follow.
    pub first_dx_row: usize,
}

/// A linear layer's parameters and their optimizer's state, in f32.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct gw_trainable {
    /// `[out, in]`.
    pub weight: gw_output,
    /// Optional, if the optimizer has none.
    pub weight_state: gw_output,
    /// Optional. Its gradient is the sum of the rows of `dz`.
    pub bias: gw_output,
    /// Optional, if there is no bias or the optimizer has no state.
    pub bias_state: gw_output,
}

size_tagged!(gw_linear_desc, gw_linear_update_desc);

fn read(call: &Call, desc: *const gw_linear_desc) -> Result<Linear> {
    let it = call.read("desc", desc)?;
    let op = Linear::new(it.rows, it.in_features, it.out_features)?;
    Ok(it.activation.optional()?.into_iter().fold(op, Linear::with_activation))
}

/// `dx_len` is none if `dx` is not wanted.
fn read_update(
    call: &Call,
    desc: *const gw_linear_update_desc,
    rule: Optimizer,
    dx_len: Option<usize>,
) -> Result<LinearUpdate> {
    let it = call.read("desc", desc)?;
    let op = LinearUpdate::new(it.rows, it.in_features, it.out_features, rule)?;
    let Some(rows) = dx_len.map(|len| len / it.in_features.max(1)) else { return Ok(op) };
    op.with_dx_rows(it.first_dx_row..it.first_dx_row.saturating_add(rows))
}

fn factors<M: Memory, T: Float>(m: &M, x: gw_input, dz: gw_input) -> Result<Factors<M::In<'_, T>>> {
    Ok(Factors::new(m.input("x", x)?, m.input("dz", dz)?))
}

fn trainable<M: Memory>(m: &M, it: gw_trainable) -> Result<Trainable<M::Out<'_, f32>>> {
    let weight = m.output("the weight", it.weight)?;
    let layer = Trainable::new(weight, state(m, "the weight's state", it.weight_state)?);
    if !it.bias.is_given() && !it.bias_state.is_given() {
        return Ok(layer);
    }
    Ok(layer
        .with_bias(m.output("the bias", it.bias)?, state(m, "the bias's state", it.bias_state)?))
}

/// Applies a linear layer and its activation.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gw_linear_forward(
    device: *mut gw_device,
    desc: *const gw_linear_desc,
    x: gw_input,
    parameters: gw_parameters,
    y: gw_output,
) -> gw_status {
    enter!(device, |device, call| {
        let op = read(call, desc)?;
        launch!(device, call, x, |m, T| linear_forward
            | linear_forward_bf16(
                &op,
                m.input::<T>("x", x)?,
                m.parameters(parameters)?,
                m.output::<T>("y", y)?,
            ))
    })
}

/// Finds a linear layer's gradients, through its activation. `x`, `parameters` and `y` are those of the
/// forward call. `dx` and `gradients` are each optional.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gw_linear_backward(
    device: *mut gw_device,
    desc: *const gw_linear_desc,
    x: gw_input,
    parameters: gw_parameters,
    y: gw_input,
    dy: gw_input,
    dx: gw_output,
    gradients: gw_gradients,
) -> gw_status {
    enter!(device, |device, call| {
        let op = read(call, desc)?;
        launch!(device, call, x, |m, T| linear_backward
            | linear_backward_bf16(
                &op,
                Saved::from((
                    m.input::<T>("x", x)?,
                    m.parameters(parameters)?,
                    m.input::<T>("y", y)?
                )),
                m.input::<T>("dy", dy)?,
                m.optional_output::<T>("dx", dx)?,
                m.optional_gradients(gradients)?,
            ))
    })
}

/// The workspace that either pass of this layer needs in this type.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gw_linear_workspace(
    device: *mut gw_device,
    desc: *const gw_linear_desc,
    dtype: gw_dtype,
    bytes: *mut usize,
) -> gw_status {
    enter!(device, |device, call| {
        workspace!(device, call, linear_workspace(read(call, desc)?), dtype, bytes)
    })
}

/// A linear layer's backward pass and its optimizer's step at once, with no weight gradient in memory.
/// `dz` is the gradient before any activation. `dx` is optional, and comes from the old weights.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gw_linear_update(
    device: *mut gw_device,
    desc: *const gw_linear_update_desc,
    optimizer: *const gw_optimizer_desc,
    x: gw_input,
    dz: gw_input,
    layer: gw_trainable,
    dx: gw_output,
) -> gw_status {
    enter!(device, |device, call| {
        let (rule, step, lr) = optimizer::read(call, optimizer)?;
        let op = read_update(call, desc, rule, dx.is_given().then_some(dx.len))?;
        let dtype = dtype_of("x", x.dtype)?;
        match device.backend()? {
            Backend::Cpu(cpu) => {
                let m = OnHost(call);
                on_cpu!(cpu, dtype, |T| linear_update
                    | linear_update_bf16(
                        &op,
                        step,
                        lr,
                        factors::<_, T>(&m, x, dz)?,
                        trainable(&m, layer)?,
                        m.optional_output::<T>("dx", dx)?,
                    ))
            }
            #[cfg(feature = "cuda")]
            Backend::Gpu(gpu) => {
                let m = crate::memory::OnGpu::new(call, gpu.kernels.device());
                let (layer, (gpu, pace)) = (trainable(&m, layer)?, gpu.paced(step, lr)?);
                with_type!(dtype, floats, |T| {
                    let dx = m.optional_output::<T>("dx", dx)?;
                    gpu.linear_update(&op, pace, factors::<_, T>(&m, x, dz)?, layer, dx)
                })
            }
        }
    })
}

/// The workspace that `gw_linear_update` needs in this type.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gw_linear_update_workspace(
    device: *mut gw_device,
    desc: *const gw_linear_update_desc,
    optimizer: *const gw_optimizer_desc,
    dtype: gw_dtype,
    bytes: *mut usize,
) -> gw_status {
    enter!(device, |device, call| {
        let op = read_update(call, desc, optimizer::read(call, optimizer)?.0, None)?;
        workspace!(device, call, linear_update_workspace(op), dtype, bytes)
    })
}
