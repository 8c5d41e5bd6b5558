//! ReLU, LeakyReLU and sigmoid, and their gradients: one vectorised pass each, bound by memory.

use super::math::sigmoid;
use super::{Cpu, Engine};
use crate::Result;
use crate::backend::checks;
use crate::ops::Activation;
use crate::tensor::Float;

impl Cpu<'_> {
    /// Applies an activation to each element of `x`.
    pub fn activation_forward(&mut self, op: Activation, x: &[f32], y: &mut [f32]) -> Result<()> {
        self.activation_forward_as(Some(op), x, y)
    }

    /// With no activation, it only converts.
    pub(crate) fn activation_forward_as(
        &mut self,
        op: Option<Activation>,
        x: &[impl Float],
        y: &mut [impl Float],
    ) -> Result<()> {
        checks::activation_forward([x.len(), y.len()])?;
        self.engine.activate(op, x, y);
        Ok(())
    }

    /// Writes the gradient of an activation's input to `dx`, given that input and `dy`.
    ///
    /// ```
    /// use gradwire::{Cpu, ops::Activation};
    ///
    /// let mut dx = [0.0; 3];
    /// Cpu::new(1)?.activation_backward(Activation::Relu, &[-1.0, 0.0, 2.0], &[5.0; 3], &mut dx)?;
    /// assert_eq!(dx, [0.0, 0.0, 5.0]);
    /// # Ok::<(), gradwire::Error>(())
    /// ```
    pub fn activation_backward(
        &mut self,
        op: Activation,
        x: &[f32],
        dy: &[f32],
        dx: &mut [f32],
    ) -> Result<()> {
        self.activation_backward_as(op, x, dy, dx)
    }

    pub(crate) fn activation_backward_as<T: Float>(
        &mut self,
        op: Activation,
        x: &[T],
        dy: &[T],
        dx: &mut [T],
    ) -> Result<()> {
        checks::activation_backward([x.len(), dy.len(), dx.len()])?;
        self.engine.activation_gradient(op, x, dy, dx);
        Ok(())
    }
}

impl Engine {
    pub fn activate(&self, op: Option<Activation>, x: &[impl Float], y: &mut [impl Float]) {
        match op {
            None => self.map(x, x, y, |x, _| x),
            Some(Activation::Relu) => self.map(x, x, y, |x, _| if x <= 0.0 { 0.0 } else { x }),
            Some(Activation::LeakyRelu(slope)) => self.map(x, x, y, move |x, _| leak(x, x, slope)),
            Some(Activation::Sigmoid) => self.map(
                x,
                x,
                y,
                #[inline(always)]
                |x, _| sigmoid(x),
            ),
        }
    }

    pub fn activation_gradient<T: Float>(
        &self,
        op: Activation,
        x: &[impl Float],
        dy: &[T],
        dx: &mut [T],
    ) {
        match op {
            Activation::Relu => self.map(x, dy, dx, |x, dy| if x <= 0.0 { 0.0 } else { dy }),
            Activation::LeakyRelu(slope) => self.map(x, dy, dx, move |x, dy| leak(x, dy, slope)),
            Activation::Sigmoid => {
                self.map(
                    x,
                    dy,
                    dx,
                    #[inline(always)]
                    |x, dy| through_sigmoid(sigmoid(x), dy),
                );
            }
        }
    }

    /// The same from the activation's output, where [`Activation::output_tells_gradient`].
    pub fn activation_gradient_at_output<T: Float>(
        &self,
        op: Activation,
        y: &[T],
        dy: &[T],
        dx: &mut [T],
    ) {
        match op {
            Activation::Sigmoid => self.map(y, dy, dx, through_sigmoid),
            // The output is positive exactly where the input is.
            Activation::Relu | Activation::LeakyRelu(_) => self.activation_gradient(op, y, dy, dx),
        }
    }

    pub fn sigmoid_in_place<T: Float>(&self, values: &mut [T]) {
        let len = values.len();
        self.pool.split(self.stream_parts(len), len, [values], |_, _, [values]| {
            self.isa.vectorize(
                #[inline(always)]
                || {
                    for value in values {
                        *value = T::from_f32(sigmoid(value.to_f32()));
                    }
                },
            );
        });
    }

    /// `out[i] = function(a[i], b[i])`.
    fn map<U: Float>(
        &self,
        a: &[impl Float],
        b: &[impl Float],
        out: &mut [U],
        function: impl Fn(f32, f32) -> f32 + Copy + Sync,
    ) {
        let len = out.len();
        self.pool.split(self.stream_parts(len), len, [out], |_, range, [out]| {
            let (a, b) = (&a[range.clone()], &b[range]);
            self.isa.vectorize(
                #[inline(always)]
                move || {
                    for ((out, &a), &b) in out.iter_mut().zip(a).zip(b) {
                        *out = U::from_f32(function(a.to_f32(), b.to_f32()));
                    }
                },
            );
        });
    }
}

#[inline(always)]
fn leak(x: f32, value: f32, slope: f32) -> f32 {
    if x > 0.0 { value } else { value * slope }
}

/// From the rounded output, as in PyTorch: BCE's gradient divides by this same `y(1−y)`.
#[inline(always)]
fn through_sigmoid(y: f32, dy: f32) -> f32 {
    dy * (1.0 - y) * y
}
