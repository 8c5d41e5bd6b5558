//! The sums at the two ends of a residual block: one vectorised pass each, bound by memory.

use super::math::sigmoid;
use super::{Cpu, Engine};
use crate::Result;
use crate::backend::checks;
use crate::ops::Activation;
use crate::tensor::Float;

impl Cpu<'_> {
    /// `y = activation(a + b)`, with one rounding.
    ///
    /// ```
    /// use gradwire::{Cpu, ops::Activation};
    ///
    /// let mut y = [0.0_f32; 2];
    /// Cpu::new(1)?.add(Some(Activation::Relu), &[1.0, 1.0], &[2.0, -2.0], &mut y)?;
    /// assert_eq!(y, [3.0, 0.0]);
    /// # Ok::<(), gradwire::Error>(())
    /// ```
    pub fn add<T: Float>(
        &mut self,
        activation: Option<Activation>,
        a: &[T],
        b: &[T],
        y: &mut [T],
    ) -> Result<()> {
        checks::add([a.len(), b.len(), y.len()])?;
        let engine = &self.engine;
        match activation {
            None => engine.combine([a, b], y, |a, b, _| a + b),
            Some(Activation::Relu) => {
                engine.combine([a, b], y, |a, b, _| if a + b <= 0.0 { 0.0 } else { a + b });
            }
            Some(Activation::LeakyRelu(slope)) => {
                let leak = move |z: f32| if z > 0.0 { z } else { z * slope };
                engine.combine([a, b], y, move |a, b, _| leak(a + b));
            }
            Some(Activation::Sigmoid) => engine.combine(
                [a, b],
                y,
                #[inline(always)]
                |a, b, _| sigmoid(a + b),
            ),
        }
        Ok(())
    }

    /// `to += from`.
    pub fn add_to<T: Float>(&mut self, from: &[T], to: &mut [T]) -> Result<()> {
        checks::add_to([from.len(), to.len()])?;
        self.engine.combine([from, from], to, |from, _, to| to + from);
        Ok(())
    }
}

impl Engine {
    /// `out[i] = function(a[i], b[i], out[i])`.
    fn combine<T: Float>(
        &self,
        [a, b]: [&[T]; 2],
        out: &mut [T],
        function: impl Fn(f32, f32, f32) -> f32 + Copy + Sync,
    ) {
        let len = out.len();
        self.pool.split(self.stream_parts(len), len, [out], |_, range, [out]| {
            let (a, b) = (&a[range.clone()], &b[range]);
            self.isa.vectorize(
                #[inline(always)]
                move || {
                    for ((out, &a), &b) in out.iter_mut().zip(a).zip(b) {
                        *out = T::from_f32(function(a.to_f32(), b.to_f32(), out.to_f32()));
                    }
                },
            );
        });
    }
}
