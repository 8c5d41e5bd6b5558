//! Activations and sums, element by element.

use gradwire::Result;
use gradwire::ops::Activation;

use crate::device::gw_device;
use crate::memory::Memory;
use crate::operand::{gw_input, gw_output};
use crate::status::{gw_status, refusal, unknown};

/// A `GW_ACTIVATION_*`.
pub type gw_activation_kind = i32;
/// The value as it is.
pub const GW_ACTIVATION_NONE: gw_activation_kind = 0;
/// `max(x, 0)`. The gradient at 0 is 0.
pub const GW_ACTIVATION_RELU: gw_activation_kind = 1;
/// `x` where it is positive, and `x` times the slope elsewhere.
pub const GW_ACTIVATION_LEAKY_RELU: gw_activation_kind = 2;
/// `1 / (1 + exp(-x))`.
pub const GW_ACTIVATION_SIGMOID: gw_activation_kind = 3;

/// A function of each element.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct gw_activation {
    /// Which.
    pub kind: gw_activation_kind,
    /// LeakyReLU's. It may be negative or above 1.
    pub slope: f32,
}

impl gw_activation {
    pub(crate) fn optional(self) -> Result<Option<Activation>> {
        match self.kind {
            GW_ACTIVATION_NONE => Ok(None),
            GW_ACTIVATION_RELU => Ok(Some(Activation::Relu)),
            GW_ACTIVATION_LEAKY_RELU => Ok(Some(Activation::LeakyRelu(self.slope))),
            GW_ACTIVATION_SIGMOID => Ok(Some(Activation::Sigmoid)),
            other => Err(unknown("the activation's kind", other, "GW_ACTIVATION_*")),
        }
    }

    fn needed(self) -> Result<Activation> {
        self.optional()?
            .ok_or_else(|| refusal("this call needs an activation, but its kind is none"))
    }
}

/// `y = activation(x)`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gw_activation_forward(
    device: *mut gw_device,
    activation: gw_activation,
    x: gw_input,
    y: gw_output,
) -> gw_status {
    enter!(device, |device, call| {
        launch!(device, call, x, |m, T| activation_forward
            | activation_forward_bf16(
                activation.needed()?,
                m.input::<T>("x", x)?,
                m.output::<T>("y", y)?,
            ))
    })
}

/// Writes the gradient of an activation's input to `dx`, given that input and `dy`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gw_activation_backward(
    device: *mut gw_device,
    activation: gw_activation,
    x: gw_input,
    dy: gw_input,
    dx: gw_output,
) -> gw_status {
    enter!(device, |device, call| {
        launch!(device, call, x, |m, T| activation_backward
            | activation_backward_bf16(
                activation.needed()?,
                m.input::<T>("x", x)?,
                m.input::<T>("dy", dy)?,
                m.output::<T>("dx", dx)?,
            ))
    })
}

/// `y = activation(a + b)`, with one rounding.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gw_add(
    device: *mut gw_device,
    activation: gw_activation,
    a: gw_input,
    b: gw_input,
    y: gw_output,
) -> gw_status {
    enter!(device, |device, call| {
        launch!(device, call, a, |m, T| add(
            activation.optional()?,
            m.input::<T>("a", a)?,
            m.input::<T>("b", b)?,
            m.output::<T>("y", y)?,
        ))
    })
}

/// `y += x`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gw_add_to(device: *mut gw_device, x: gw_input, y: gw_output) -> gw_status {
    enter!(device, |device, call| {
        launch!(device, call, x, |m, T| add_to(m.input::<T>("x", x)?, m.output::<T>("y", y)?))
    })
}
