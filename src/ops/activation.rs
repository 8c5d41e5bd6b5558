//! Element-wise activations.

/// An element-wise function. Each passes NaN through.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Activation {
    /// `max(x, 0)`. The gradient at 0 is 0.
    Relu,
    /// `x` where it is positive, and `x` times this slope elsewhere. The slope may be negative or
    /// above 1, and is the gradient at 0.
    LeakyRelu(f32),
    /// `1 / (1 + exp(-x))`.
    Sigmoid,
}

impl Activation {
    /// Whether the output is enough to find the gradient. A negative slope hides the input's sign.
    pub(crate) fn output_tells_gradient(self) -> bool {
        !matches!(self, Self::LeakyRelu(slope) if slope < 0.0)
    }
}
