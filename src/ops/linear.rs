//! A linear layer, with its activation.

use super::{Activation, elements};
use crate::Result;
use crate::error::ensure;

/// A checked `y[batch,out] = activation(x[batch,in] · weight[out,in]ᵀ + bias[out])`.
///
/// ```
/// use gradwire::ops::{Activation, Linear};
///
/// let layer = Linear::new(32, 784, 128)?.with_activation(Activation::LeakyRelu(0.2));
/// # Ok::<(), gradwire::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Linear {
    pub(crate) batch: usize,
    pub(crate) in_features: usize,
    pub(crate) out_features: usize,
    pub(crate) activation: Option<Activation>,
}

impl Linear {
    /// A layer with no activation. The batch may be 0.
    pub fn new(batch: usize, in_features: usize, out_features: usize) -> Result<Self> {
        ensure!(in_features > 0, "in_features must be at least 1");
        ensure!(out_features > 0, "out_features must be at least 1");
        elements("an input", &[batch, in_features])?;
        elements("an output", &[batch, out_features])?;
        elements("a weight", &[out_features, in_features])?;
        Ok(Self { batch, in_features, out_features, activation: None })
    }

    /// The same layer, with an activation applied to its result.
    #[must_use]
    pub fn with_activation(self, activation: Activation) -> Self {
        Self { activation: Some(activation), ..self }
    }

    /// The same layer over another number of samples.
    pub fn with_batch(&self, batch: usize) -> Result<Self> {
        let resized = Self::new(batch, self.in_features, self.out_features)?;
        Ok(Self { activation: self.activation, ..resized })
    }
}
