//! ReLU, LeakyReLU and sigmoid, and their gradients: one vectorised pass each, bound by memory.

use super::math::sigmoid;
use super::{Cpu, Engine};
use crate::Result;
use crate::backend::checks;
use crate::ops::Activation;

impl Cpu<'_> {
    /// Applies an activation to each element of `x`.
    pub fn activation_forward(&mut self, op: Activation, x: &[f32], y: &mut [f32]) -> Result<()> {
        checks::activation_forward([x.len(), y.len()])?;
        let engine = &self.engine;
        match op {
            Activation::Relu => engine.map(x, x, y, |x, _| if x <= 0.0 { 0.0 } else { x }),
            Activation::LeakyRelu(slope) => engine.map(x, x, y, move |x, _| leak(x, x, slope)),
            Activation::Sigmoid => engine.map(
                x,
                x,
                y,
                #[inline(always)]
                |x, _| sigmoid(x),
            ),
        }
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
        checks::activation_backward([x.len(), dy.len(), dx.len()])?;
        self.engine.activation_gradient(op, x, dy, dx);
        Ok(())
    }
}

impl Engine {
    pub fn activation_gradient(&self, op: Activation, x: &[f32], dy: &[f32], dx: &mut [f32]) {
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
    pub fn activation_gradient_at_output(
        &self,
        op: Activation,
        y: &[f32],
        dy: &[f32],
        dx: &mut [f32],
    ) {
        match op {
            Activation::Sigmoid => self.map(y, dy, dx, through_sigmoid),
            // The output is positive exactly where the input is.
            Activation::Relu | Activation::LeakyRelu(_) => self.activation_gradient(op, y, dy, dx),
        }
    }

    pub fn sigmoid_in_place(&self, values: &mut [f32]) {
        let len = values.len();
        self.pool.split(self.stream_parts(len), len, [values], |_, _, [values]| {
            self.isa.vectorize(
                #[inline(always)]
                || {
                    for value in values {
                        *value = sigmoid(*value);
                    }
                },
            );
        });
    }

    /// `out[i] = function(a[i], b[i])`.
    fn map(
        &self,
        a: &[f32],
        b: &[f32],
        out: &mut [f32],
        function: impl Fn(f32, f32) -> f32 + Copy + Sync,
    ) {
        let len = out.len();
        self.pool.split(self.stream_parts(len), len, [out], |_, range, [out]| {
            let (a, b) = (&a[range.clone()], &b[range]);
            self.isa.vectorize(
                #[inline(always)]
                move || {
                    for ((out, &a), &b) in out.iter_mut().zip(a).zip(b) {
                        *out = function(a, b);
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
