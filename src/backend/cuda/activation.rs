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
        const NAME: &str = "activation_forward";
        checks::lens(NAME, &[("y", y.len(), x.len())])?;
        let mut call = self.call::<T>(0)?;
        let tensors = [call.input(x)?, call.output(&y)?];
        let params = MapParams { activation: Some(op).into(), ..MapParams::new(x.len(), tensors) };
        // SAFETY: both have this length.
        unsafe { call.map(NAME, params) }
    }

    /// Writes the gradient of an activation's input to `dx`, given that input and `dy`.
    pub fn activation_backward<T: Float>(
        &mut self,
        op: Activation,
        x: View<'_, T>,
        dy: View<'_, T>,
        dx: ViewMut<'_, T>,
    ) -> Result<()> {
        const NAME: &str = "activation_backward";
        checks::lens(NAME, &[("dy", dy.len(), x.len()), ("dx", dx.len(), x.len())])?;
        let mut call = self.call::<T>(0)?;
        let params = MapParams {
            activation: Some(op).into(),
            dy: call.input(dy)?.param(&[]),
            ..MapParams::new(x.len(), [call.input(x)?, call.output(&dx)?])
        };
        // SAFETY: all three have this length.
        unsafe { call.map(NAME, params) }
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
