//! The public calls on `bf16` activations. They are not generic, so their kernels are compiled once,
//! here, and not again in each program.

use super::Cpu;
use crate::Result;
use crate::ops::{
    Activation, Conv2d, Factors, Gemm, Gradients, Linear, LinearUpdate, Objective, Parameters,
    Saved, Score, Targets, Trainable,
};
use crate::tensor::{Float, bf16};

/// The same calls for activations and gradients in `bf16`, with the same workspaces.
///
/// Parameters stay `f32`, and a product rounds weights to `bf16` as it reads them. Sums are `f32`,
/// and a result is rounded once, after its bias and activation.
impl Cpu<'_> {
    /// Whether products in `bf16` use AVX-512 BF16, which rounds its sums unlike the other sets.
    pub fn uses_avx512_bf16(&self) -> bool {
        self.engine.isa.pairs::<bf16>()
    }

    /// Whether most of them use Intel's AMX instead: all but thin ones, and the fused update's dW.
    /// Setting the environment variable `GRADWIRE_AMX` to 0 turns that off.
    pub fn uses_amx(&self) -> bool {
        self.engine.isa.amx::<bf16>()
    }

    /// [`Self::gemm`] in `bf16`.
    ///
    /// ```
    /// use gradwire::{Cpu, ops::Gemm, tensor::bf16};
    ///
    /// // 256 + 1 would round to 256, but the sum is not rounded until it is whole.
    /// let (a, b) = ([256.0, 1.0, 1.0].map(bf16::from_f32), [bf16::ONE; 3]);
    /// let mut c = [bf16::ZERO];
    /// Cpu::new(1)?.gemm_bf16(&Gemm::builder(1, 1, 3).build()?, &a, &b, &mut c)?;
    /// assert_eq!(c[0].to_f32(), 258.0);
    /// # Ok::<(), gradwire::Error>(())
    /// ```
    pub fn gemm_bf16(&mut self, op: &Gemm, a: &[bf16], b: &[bf16], c: &mut [bf16]) -> Result<()> {
        self.gemm_as(op, a, b, c)
    }

    /// [`Self::conv2d_forward`] in `bf16`.
    pub fn conv2d_forward_bf16(
        &mut self,
        op: &Conv2d,
        x: &[bf16],
        parameters: Parameters<&[f32]>,
        y: &mut [bf16],
    ) -> Result<()> {
        self.conv2d_forward_as(op, x, parameters, y)
    }

    /// [`Self::conv2d_input_gradient`] in `bf16`.
    pub fn conv2d_input_gradient_bf16(
        &mut self,
        op: &Conv2d,
        dy: &[bf16],
        weight: &[f32],
        dx: &mut [bf16],
    ) -> Result<()> {
        self.conv2d_input_gradient_as(op, dy, weight, dx)
    }

    /// [`Self::conv2d_weight_gradient`] in `bf16`.
    pub fn conv2d_weight_gradient_bf16(
        &mut self,
        op: &Conv2d,
        x: &[bf16],
        dy: &[bf16],
        gradients: Gradients<&mut [f32]>,
    ) -> Result<()> {
        self.conv2d_weight_gradient_as(op, x, dy, gradients)
    }

    /// [`Self::linear_forward`] in `bf16`.
    pub fn linear_forward_bf16(
        &mut self,
        op: &Linear,
        x: &[bf16],
        parameters: Parameters<&[f32]>,
        y: &mut [bf16],
    ) -> Result<()> {
        self.linear_forward_as(op, x, parameters, y)
    }

    /// [`Self::linear_backward`] in `bf16`.
    ///
    /// ```
    /// use gradwire::ops::{Linear, Parameters, Saved};
    /// use gradwire::{Cpu, tensor::bf16};
    ///
    /// let (mut cpu, op) = (Cpu::new(1)?, Linear::new(1, 1, 1)?);
    /// let (x, parameters) = ([bf16::ONE], Parameters::new(&[257.0]));
    /// let (mut y, mut dx) = ([bf16::ZERO], [bf16::ZERO]);
    /// cpu.linear_forward_bf16(&op, &x, parameters, &mut y)?;
    /// let saved = Saved::from((&x[..], parameters, &y[..]));
    /// cpu.linear_backward_bf16(&op, saved, &[bf16::from_f32(3.0)], Some(&mut dx), None)?;
    /// // The weight counts as 256. Unrounded, it would give 772.
    /// assert_eq!(dx[0].to_f32(), 768.0);
    /// # Ok::<(), gradwire::Error>(())
    /// ```
    pub fn linear_backward_bf16(
        &mut self,
        op: &Linear,
        saved: Saved<&[bf16], &[f32]>,
        dy: &[bf16],
        dx: Option<&mut [bf16]>,
        gradients: Option<Gradients<&mut [f32]>>,
    ) -> Result<()> {
        self.linear_backward_as(op, saved, dy, dx, gradients)
    }

    /// [`Self::linear_update`] in `bf16`. AVX2 and AVX-512 give the same new weights, unless the
    /// latter [uses AVX-512 BF16](Self::uses_avx512_bf16).
    pub fn linear_update_bf16(
        &mut self,
        op: &LinearUpdate,
        step: u64,
        lr: f64,
        factors: Factors<&[bf16]>,
        layer: Trainable<&mut [f32]>,
        dx: Option<&mut [bf16]>,
    ) -> Result<()> {
        self.linear_update_as(op, step, lr, factors, layer, dx)
    }

    /// [`Self::activation_forward`] in `bf16`.
    pub fn activation_forward_bf16(
        &mut self,
        op: Activation,
        x: &[bf16],
        y: &mut [bf16],
    ) -> Result<()> {
        self.activation_forward_as(Some(op), x, y)
    }

    /// [`Self::activation_backward`] in `bf16`.
    pub fn activation_backward_bf16(
        &mut self,
        op: Activation,
        x: &[bf16],
        dy: &[bf16],
        dx: &mut [bf16],
    ) -> Result<()> {
        self.activation_backward_as(op, x, dy, dx)
    }

    /// [`Self::loss`] in `bf16`.
    pub fn loss_bf16(
        &mut self,
        op: &Objective,
        outputs: &[bf16],
        targets: Targets<'_>,
        gradient: Option<&mut [bf16]>,
    ) -> Result<Score> {
        self.loss_as(op, outputs, targets, gradient)
    }
}

impl<'a, T: Float> From<(&'a [T], Parameters<&'a [f32]>, &'a [T])> for Saved<&'a [T], &'a [f32]> {
    /// A forward call's arguments in any type, in their order.
    fn from((x, parameters, y): (&'a [T], Parameters<&'a [f32]>, &'a [T])) -> Self {
        Self { x, parameters, y }
    }
}
