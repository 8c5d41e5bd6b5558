//! A layer's tensors, as views of device memory.

use super::{View, ViewMut};
pub use crate::backend::checks::Count;
use crate::backend::checks::Len;
use crate::ops::{Gradients, Parameters, Saved};
use crate::tensor::{Element, Float};

impl<'a> From<View<'a, f32>> for Parameters<View<'a, f32>> {
    /// A weight on a GPU, with no bias.
    fn from(weight: View<'a, f32>) -> Self {
        Self { weight, bias: None }
    }
}

impl<'a> Parameters<View<'a, f32>> {
    /// Adds a bias: one value for each output channel or feature.
    #[must_use]
    pub fn with_bias(self, bias: View<'a, f32>) -> Self {
        Self { bias: Some(bias), ..self }
    }
}

impl<'a> From<ViewMut<'a, f32>> for Gradients<ViewMut<'a, f32>> {
    /// Overwrites `weight`, on a GPU, with the weight's gradient.
    fn from(weight: ViewMut<'a, f32>) -> Self {
        Self { weight, bias: None, accumulate: false }
    }
}

impl<'a> Gradients<ViewMut<'a, f32>> {
    /// Asks for the bias's gradient too.
    #[must_use]
    pub fn with_bias(self, bias: ViewMut<'a, f32>) -> Self {
        Self { bias: Some(bias), ..self }
    }
}

impl<'a, T: Float> From<(View<'a, T>, Parameters<View<'a, f32>>, View<'a, T>)>
    for Saved<View<'a, T>, View<'a, f32>>
{
    /// A forward call's arguments on a GPU, in their order.
    fn from((x, parameters, y): (View<'a, T>, Parameters<View<'a, f32>>, View<'a, T>)) -> Self {
        Self { x, parameters, y }
    }
}

impl<T: Element> Len for View<'_, T> {
    fn len(&self) -> usize {
        View::len(self)
    }
}

impl<T: Element> Len for ViewMut<'_, T> {
    fn len(&self) -> usize {
        ViewMut::len(self)
    }
}
