//! A layer's tensors, grouped so that calls stay short. `T` is a view of memory, such as a slice.

/// A layer's weight, and its bias if it has one.
#[derive(Clone, Copy, Debug)]
pub struct Parameters<T> {
    pub(crate) weight: T,
    pub(crate) bias: Option<T>,
}

impl<'a> Parameters<&'a [f32]> {
    /// A weight with no bias.
    pub fn new(weight: &'a [f32]) -> Self {
        Self { weight, bias: None }
    }

    /// Adds a bias: one value for each output channel or feature.
    #[must_use]
    pub fn with_bias(self, bias: &'a [f32]) -> Self {
        Self { bias: Some(bias), ..self }
    }
}

/// Where the gradients of a layer's [`Parameters`] go.
#[derive(Debug)]
pub struct Gradients<T> {
    pub(crate) weight: T,
    pub(crate) bias: Option<T>,
    pub(crate) accumulate: bool,
}

impl<'a> Gradients<&'a mut [f32]> {
    /// Overwrites `weight` with the weight's gradient.
    pub fn new(weight: &'a mut [f32]) -> Self {
        Self { weight, bias: None, accumulate: false }
    }

    /// Asks for the bias's gradient too.
    #[must_use]
    pub fn with_bias(self, bias: &'a mut [f32]) -> Self {
        Self { bias: Some(bias), ..self }
    }
}

impl<T> Gradients<T> {
    /// Whether the gradients are added to what is there, instead of replacing it.
    #[must_use]
    pub fn accumulate(self, accumulate: bool) -> Self {
        Self { accumulate, ..self }
    }
}

/// What a forward call was given and what it made, which its backward call needs again. `W`
/// differs from `T` where activations have a narrower type than weights.
#[derive(Clone, Copy, Debug)]
pub struct Saved<T, W = T> {
    pub(crate) x: T,
    pub(crate) parameters: Parameters<W>,
    pub(crate) y: T,
}

impl<'a> Saved<&'a [f32]> {
    /// The forward call's arguments, in their order.
    pub fn new(x: &'a [f32], parameters: Parameters<&'a [f32]>, y: &'a [f32]) -> Self {
        Self { x, parameters, y }
    }
}
