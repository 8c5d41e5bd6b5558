//! The sums at the two ends of a residual block.

use super::params::MapParams;
use super::{Gpu, View, ViewMut};
use crate::Result;
use crate::backend::checks;
use crate::ops::Activation;
use crate::tensor::Float;

impl Gpu {
    /// `y = activation(a + b)`, with one rounding.
    pub fn add<T: Float>(
        &mut self,
        activation: Option<Activation>,
        a: View<'_, T>,
        b: View<'_, T>,
        y: ViewMut<'_, T>,
    ) -> Result<()> {
        checks::add([a.len(), b.len(), y.len()])?;
        let mut call = self.call::<T>(0)?;
        let params = MapParams {
            activation: activation.into(),
            dy: call.input(b)?.param(&[]),
            ..MapParams::new(a.len(), [call.input(a)?, call.output(&y)?])
        };
        // SAFETY: all three have this length.
        unsafe { call.map("add", params) }
    }

    /// `to += from`.
    pub fn add_to<T: Float>(&mut self, from: View<'_, T>, to: ViewMut<'_, T>) -> Result<()> {
        checks::add_to([from.len(), to.len()])?;
        let mut call = self.call::<T>(0)?;
        let sum = call.output(&to)?;
        let params = MapParams {
            dy: sum.param(&[]),
            ..MapParams::new(from.len(), [call.input(from)?, sum])
        };
        // SAFETY: both have this length, and a thread reads each element before it writes it.
        unsafe { call.map("add", params) }
    }
}
