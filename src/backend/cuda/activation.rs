//! ReLU, LeakyReLU and sigmoid, and their gradients.

use super::params::{self, MapParams};
use super::{Gpu, View, ViewMut};
use crate::Result;
use crate::backend::checks;
use crate::ops::Activation;
use crate::tensor::Float;

impl Gpu {
    /// Applies an activation to each element of `x`.
    pub fn activation_forward<T: Float>(
        &mut self,
        op: Activation,
        x: View<'_, T>,
        y: ViewMut<'_, T>,
    ) -> Result<()> {
        checks::activation_forward([x.len(), y.len()])?;
        let mut call = self.call::<T>(0)?;
        let tensors = [call.input(x)?, call.output(&y)?];
        let params = MapParams { activation: Some(op).into(), ..MapParams::new(x.len(), tensors) };
        // SAFETY: both have this length.
        unsafe { call.map("activation_forward", params) }
    }

    /// Writes the gradient of an activation's input to `dx`, given that input and `dy`.
    pub fn activation_backward<T: Float>(
        &mut self,
        op: Activation,
        x: View<'_, T>,
        dy: View<'_, T>,
        dx: ViewMut<'_, T>,
    ) -> Result<()> {
        checks::activation_backward([x.len(), dy.len(), dx.len()])?;
        let mut call = self.call::<T>(0)?;
        let params = MapParams {
            activation: Some(op).into(),
            dy: call.input(dy)?.param(&[]),
            ..MapParams::new(x.len(), [call.input(x)?, call.output(&dx)?])
        };
        // SAFETY: all three have this length.
        unsafe { call.map("activation_backward", params) }
    }
}

impl From<Option<Activation>> for params::Activation {
    fn from(activation: Option<Activation>) -> Self {
        let (kind, slope) = match activation {
            None => (params::ACTIVATION_NONE, 0.0),
            Some(Activation::Relu) => (params::ACTIVATION_RELU, 0.0),
            Some(Activation::LeakyRelu(slope)) => (params::ACTIVATION_LEAKY_RELU, slope),
            Some(Activation::Sigmoid) => (params::ACTIVATION_SIGMOID, 0.0),
        };
        Self { kind, slope }
    }
}
