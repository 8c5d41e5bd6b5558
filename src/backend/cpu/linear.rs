//! `Y = activation(X · Wᵀ + bias)`, and its gradients.
//!
//! Forward is one product, whose epilogue adds the bias and applies ReLU or LeakyReLU in registers.
//! Backward forms `dZ = dY · activation′` once, and then `dX = dZ · W` and `dW = dZᵀ · X`.

use super::product::{Epilogue, Lhs, Operand, Output, Product, Rectifier, Rhs, Rows};
use super::source::{is_narrow, room_for};
use super::{Cpu, Engine};
use crate::Result;
use crate::backend::checks::{self, Count};
use crate::ops::{Activation, Gradients, Linear, Parameters, Saved};
use crate::tensor::Float;

impl Cpu<'_> {
    /// Applies a linear layer and its activation.
    ///
    /// ```
    /// use gradwire::Cpu;
    /// use gradwire::ops::{Activation, Gradients, Linear, Parameters, Saved};
    ///
    /// let mut cpu = Cpu::new(1)?;
    /// let op = Linear::new(1, 2, 1)?.with_activation(Activation::LeakyRelu(0.5));
    /// let (x, parameters) = ([1.0, 2.0], Parameters::new(&[-3.0, -1.0]).with_bias(&[1.0]));
    /// let mut y = [0.0];
    /// cpu.linear_forward(&op, &x, parameters, &mut y)?;
    /// assert_eq!(y, [-2.0]);
    ///
    /// let (mut dx, mut dw) = ([0.0; 2], [0.0; 2]);
    /// let saved = Saved::new(&x, parameters, &y);
    /// cpu.linear_backward(&op, saved, &[1.0], Some(&mut dx), Some(Gradients::new(&mut dw)))?;
    /// assert_eq!((dx, dw), ([-1.5, -0.5], [0.5, 1.0]));
    /// # Ok::<(), gradwire::Error>(())
    /// ```
    pub fn linear_forward(
        &mut self,
        op: &Linear,
        x: &[f32],
        parameters: Parameters<&[f32]>,
        y: &mut [f32],
    ) -> Result<()> {
        self.linear_forward_as(op, x, parameters, y)
    }

    pub(crate) fn linear_forward_as<T: Float, U: Float>(
        &mut self,
        op: &Linear,
        x: &[T],
        parameters: Parameters<&[f32]>,
        y: &mut [U],
    ) -> Result<()> {
        let (x_len, y_len) = (Count(x.len()), Count(y.len()));
        checks::linear("linear_forward", op, Saved { x: x_len, parameters, y: y_len })?;
        // Sigmoid is not fused, and its input must not be rounded.
        if const { is_narrow::<U>() } && op.activation == Some(Activation::Sigmoid) {
            let (engine, scratch, z) = self.prepare(y.len())?;
            forward(engine, scratch, &Linear { activation: None, ..*op }, (x, parameters), z);
            engine.activate(op.activation, z, y);
        } else {
            let (engine, scratch, _) = self.prepare(0)?;
            forward(engine, scratch, op, (x, parameters), y);
        }
        Ok(())
    }

    /// Finds a linear layer's gradients, through its activation: `dx`, the parameters', or both.
    ///
    /// A negative slope costs one more product, since `y` then hides which inputs were positive.
    pub fn linear_backward(
        &mut self,
        op: &Linear,
        saved: Saved<&[f32]>,
        dy: &[f32],
        dx: Option<&mut [f32]>,
        gradients: Option<Gradients<&mut [f32]>>,
    ) -> Result<()> {
        self.linear_backward_as(op, saved, dy, dx, gradients)
    }

    pub(crate) fn linear_backward_as<T: Float>(
        &mut self,
        op: &Linear,
        saved: Saved<&[T], &[f32]>,
        dy: &[T],
        dx: Option<&mut [T]>,
        gradients: Option<Gradients<&mut [f32]>>,
    ) -> Result<()> {
        let Saved { x, parameters, y } = saved;
        let Linear { batch, in_features: ins, out_features: outs, activation } = *op;
        checks::linear_backward(op, saved, dy, dx.as_ref(), gradients.as_ref())?;

        let (engine, scratch, extra) = self.prepare(backward_len(op))?;
        let dz = match activation {
            None => dy,
            Some(activation) if activation.output_tells_gradient() => {
                let dz = room_for(extra, y.len());
                engine.activation_gradient_at_output(activation, y, dy, dz);
                dz
            }
            Some(activation) => {
                let (z, dz) = extra.split_at_mut(y.len());
                let dz = room_for(dz, y.len());
                forward(engine, scratch, &Linear { activation: None, ..*op }, (x, parameters), z);
                engine.activation_gradient(activation, z, dy, dz);
                dz
            }
        };
        if let Some(dx) = dx {
            let (a, b) = ((dz, Lhs::Rows(outs)), (parameters.weight, Rhs::Rows(ins)));
            // SAFETY: dZ is [batch, outs], W is [outs, ins] and dX is [batch, ins], as checked.
            unsafe { engine.multiply(&product([batch, ins, outs], a, b, dx), scratch) };
        }
        if let Some(Gradients { weight: dw, bias, accumulate }) = gradients {
            let (a, b) = ((dz, Lhs::Columns(outs)), (x, Rhs::Rows(ins)));
            let mut product = product([outs, ins, batch], a, b, dw);
            product.epilogue.beta = f32::from(accumulate);
            // SAFETY: dZ is [batch, outs], X is [batch, ins] and dW is [outs, ins], as checked.
            unsafe { engine.multiply(&product, scratch) };
            if let Some(db) = bias {
                engine.column_sums(dz, db, accumulate, scratch);
            }
        }
        Ok(())
    }

    /// `dx = dz · weight`, whatever the layer's activation.
    pub(crate) fn linear_input_gradient_as(
        &mut self,
        op: &Linear,
        dz: &[impl Float],
        weight: &[f32],
        dx: &mut [impl Float],
    ) -> Result<()> {
        let (x, parameters, y) = (Count(dx.len()), Parameters::new(weight), Count(dz.len()));
        checks::linear("linear_input_gradient", op, Saved { x, parameters, y })?;
        let Linear { batch, in_features: ins, out_features: outs, .. } = *op;
        let (engine, scratch, _) = self.prepare(0)?;
        let (a, b) = ((dz, Lhs::Rows(outs)), (weight, Rhs::Rows(ins)));
        // SAFETY: dZ is [batch, outs], W is [outs, ins] and dX is [batch, ins], as checked.
        unsafe { engine.multiply(&product([batch, ins, outs], a, b, dx), scratch) };
        Ok(())
    }

    /// The workspace that either pass of this layer needs, in elements.
    pub fn linear_workspace(&self, op: &Linear) -> usize {
        self.workspace_len(backward_len(op))
    }
}

/// Room for dZ, and for Z where it must be computed again.
fn backward_len(op: &Linear) -> usize {
    let copies = op.activation.map_or(0, |it| if it.output_tells_gradient() { 1 } else { 2 });
    copies * op.batch * op.out_features
}

/// The forward pass, over slices that `checks::linear` has passed.
fn forward(
    engine: &Engine,
    scratch: &mut [f32],
    op: &Linear,
    (x, Parameters { weight, bias }): (&[impl Float], Parameters<&[f32]>),
    y: &mut [impl Float],
) {
    let Linear { batch, in_features: ins, out_features: outs, activation } = *op;
    let mut product =
        product([batch, outs, ins], (x, Lhs::Rows(ins)), (weight, Rhs::Columns(ins)), y);
    product.epilogue.bias = bias.map(<[_]>::as_ptr);
    product.epilogue.activation = activation.and_then(Rectifier::of);
    // SAFETY: X is [batch, ins], W is [outs, ins], the bias [outs] and Y [batch, outs], as checked.
    unsafe { engine.multiply(&product, scratch) };
    if activation == Some(Activation::Sigmoid) {
        engine.sigmoid_in_place(y);
    }
}

/// One plain product into a tightly packed C.
pub fn product<T: Float, W: Float, U: Float>(
    [m, n, k]: [usize; 3],
    a: (&[T], Lhs),
    b: (&[W], Rhs),
    c: &mut [U],
) -> Product<T, W, U> {
    Product {
        batch: 1,
        m,
        n,
        k,
        a: Operand { data: a.0.as_ptr(), batch_stride: 0, form: a.1 },
        b: Operand { data: b.0.as_ptr(), batch_stride: 0, form: b.1 },
        c: Output { data: c.as_mut_ptr(), batch_stride: 0, rows: Rows::Strided(n) },
        epilogue: Epilogue::scaling(1.0, 0.0),
    }
}
