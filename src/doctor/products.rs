//! Jobs for GEMM, conv and linear layers, and how far their sums may be off.
//!
//! The reference multiplies operands that are already rounded, so the two sides differ only in how
//! they add. A second run on absolute values gives S, the summed sizes of each element's k terms.
//! Tensor cores truncate where other units round, so an addition may lose a whole ε = 2⁻²³ of the
//! running sum, and always in one direction. No running sum exceeds S, so the error is under k·ε·S.
//! With independent signs a running sum is nearer S/√k, and 4√k·ε·S covers one that stays more than
//! four standard deviations out while every addition loses the most that it can.
//!
//! That bound reaches the size of one term near k = 16,000. So long sums use exact data, and get no
//! tolerance at all.

use super::job::{Call, Expected, Job, Tensor, stored};
use super::maker::Maker;
use crate::Result;
use crate::backend::cpu::winograd_time_share;
use crate::error::ensure;
use crate::ops::{Activation, Conv2d, Gemm, Linear};
use crate::tensor::DType;

/// The roundings that do not grow with k: the reference's last few, the scaling, and the bias.
const FIXED_ROUNDINGS: f32 = 4.0;
/// Of the root of a result's mean square. With each element inside it, so is the whole in L2.
const WINOGRAD_BOUND: f32 = 1e-4;
/// A sigmoid's own error, in ε: an exponential, a sum and a quotient on each side.
pub const SIGMOID_ROUNDINGS: f32 = 8.0;

/// Which gradients a backward pass is asked for.
#[derive(Clone, Copy, Debug)]
pub struct Wanted {
    pub input: bool,
    pub weight: bool,
    /// Whether the layer has a bias.
    pub bias: bool,
    pub accumulate: bool,
}

impl Wanted {
    pub const ALL: Self = Self { input: true, weight: true, bias: true, accumulate: false };
}

impl Maker<'_> {
    /// The reference's outputs, for a call in which output `i` sums `depths[i]` terms.
    pub fn sums(
        &mut self,
        call: Call,
        inputs: &[Tensor],
        outputs: &[Tensor],
        depths: &[usize],
    ) -> Result<Vec<Expected>> {
        let values = self.answer(call, inputs, outputs)?;
        if self.exact {
            return Ok(values.into_iter().map(Expected::exactly).collect());
        }
        let (call, gain) = match call {
            Call::Gemm(op) => {
                (Call::Gemm(Gemm { alpha: op.alpha.abs(), beta: op.beta.abs(), ..op }), 1.0)
            }
            Call::LinearForward(op) => {
                let gain = match op.activation {
                    Some(Activation::LeakyRelu(slope)) => slope.abs().max(1.0),
                    _ => 1.0,
                };
                (Call::LinearForward(Linear { activation: None, ..op }), gain)
            }
            _ => (call, 1.0),
        };
        let [inputs, outputs] = [inputs, outputs]
            .map(|tensors| tensors.iter().map(|tensor| tensor.map(f32::abs)).collect::<Vec<_>>());
        let sizes = self.answer(call, &inputs, &outputs)?;
        let expected = values.into_iter().zip(sizes).zip(depths).map(|((values, sizes), &k)| {
            let roundings = FIXED_ROUNDINGS + (k as f32).min(4.0 * (k as f32).sqrt());
            Expected::within(values, |at, _| gain * roundings * f32::EPSILON * sizes[at])
        });
        Ok(expected.collect())
    }

    /// A call of one output, whose first two inputs are the factors.
    pub fn product(
        &mut self,
        call: Call,
        inputs: Vec<Tensor>,
        out: Tensor,
        k: usize,
    ) -> Result<Job> {
        let mut seen = inputs.clone();
        seen[..2].iter_mut().for_each(|tensor| *tensor = self.factor(tensor));
        let outputs = vec![out];
        Ok(Job { expected: self.sums(call, &seen, &outputs, &[k])?, call, inputs, outputs })
    }

    pub fn gemm(&mut self, op: Gemm) -> Result<Vec<Job>> {
        let shapes = [(op.a, [op.m, op.k]), (op.b, [op.k, op.n]), (op.c, [op.m, op.n])];
        let [in_a, in_b, in_c] = shapes.map(|(operand, [rows, columns])| {
            let [rows, len] = if operand.transposed { [columns, rows] } else { [rows, columns] };
            let mut used = vec![false; operand.span];
            for row in (0..op.batch * rows).filter(|_| len > 0) {
                let start = row / rows * operand.batch_stride + row % rows * operand.row_stride;
                used[start..start + len].fill(true);
            }
            used
        });
        // What must not be read is NaN: the gaps in A and B, and whatever is multiplied by 0.
        let mut matrix = |name, used: &[bool], is_read: &dyn Fn(bool) -> bool| {
            let values = self.values(used.len()).zip(used);
            let values = values.map(|(value, &used)| if is_read(used) { value } else { f32::NAN });
            Tensor::new(name, self.arithmetic.dtype, values)
        };
        let a = matrix("A", &in_a, &|used| used && op.alpha != 0.0);
        let b = matrix("B", &in_b, &|used| used && op.alpha != 0.0);
        let c = matrix("C", &in_c, &|used| !used || op.beta != 0.0);
        Ok(vec![self.product(Call::Gemm(op), vec![a, b], c, op.k)?])
    }

    /// The forward pass, and the gradients that are wanted.
    pub fn conv(&mut self, op: Conv2d, wanted: Wanted) -> Result<Vec<Job>> {
        let Wanted { accumulate, .. } = wanted;
        let bias_len = if wanted.bias { op.out_channels } else { 0 };
        let (x, dy) =
            (self.activation("x", op.input_len()), self.activation("dy", op.output_len()));
        let (weight, bias) =
            (self.parameter("weight", op.weight_len()), self.parameter("bias", bias_len));

        let (inputs, y) =
            (vec![x.clone(), weight.clone(), bias], self.result("y", op.output_len()));
        let k = op.weight_len() / op.out_channels;
        let mut jobs = vec![self.product(Call::ConvForward(op), inputs, y, k)?];
        if wanted.input {
            let (dx, k) = (self.result("dx", op.input_len()), op.weight_len() / op.in_channels);
            jobs.push(self.product(
                Call::ConvInputGradient(op),
                vec![dy.clone(), weight],
                dx,
                k,
            )?);
        }
        if wanted.weight {
            let call = Call::ConvWeightGradient { op, accumulate };
            let outputs = vec![
                self.gradient("dw", op.weight_len(), accumulate),
                self.gradient("db", bias_len, accumulate),
            ];
            let depths = [op.output_len() / op.out_channels; 2];
            let (seen, inputs) = ([self.factor(&x), self.factor(&dy)], vec![x, dy]);
            let expected = self.gradients(call, [&seen, &inputs], &outputs, &depths)?;
            jobs.push(Job { call, inputs, outputs, expected });
        }
        Ok(jobs)
    }

    /// The same under the bound of Winograd's method, whose errors follow no one element's terms.
    pub fn winograd(&mut self, op: Conv2d) -> Result<Vec<Job>> {
        ensure!(winograd_time_share(&op) < 1.0, "Winograd's method does not take this layer");
        let mut jobs = self.conv(op, Wanted::ALL)?;
        for Expected { values, bounds } in jobs.iter_mut().map(|job| &mut job.expected[0]) {
            let squares: f64 = values.iter().map(|&value| f64::from(value).powi(2)).sum();
            bounds.fill(WINOGRAD_BOUND * (squares / values.len() as f64).sqrt() as f32);
        }
        Ok(jobs)
    }

    /// The last output is a bias's gradient. That is no product, so tf32 does not round its terms.
    pub fn gradients(
        &mut self,
        call: Call,
        [factors, unrounded]: [&[Tensor]; 2],
        outputs: &[Tensor],
        depths: &[usize],
    ) -> Result<Vec<Expected>> {
        let mut expected = self.sums(call, factors, outputs, depths)?;
        if self.arithmetic.tf32 && !self.exact {
            expected.pop();
            expected.extend(self.sums(call, unrounded, outputs, depths)?.pop());
        }
        Ok(expected)
    }

    /// Both passes. A negative slope needs exact data, or rounding could change an input's sign.
    pub fn linear(&mut self, op: Linear, wanted: Wanted) -> Result<Vec<Job>> {
        let Linear { batch, in_features: ins, out_features: outs, activation } = op;
        let Wanted { accumulate, .. } = wanted;
        let bias_len = if wanted.bias { outs } else { 0 };
        let (x, weight) = (self.activation("x", batch * ins), self.parameter("weight", outs * ins));
        let mut inputs = vec![x, weight, self.parameter("bias", bias_len)];
        let y = self.result("y", batch * outs);
        let mut forward = self.product(Call::LinearForward(op), inputs.clone(), y.clone(), ins)?;

        let mut y = Tensor::new("y", y.dtype, forward.expected[0].values.iter().copied());
        let mut dy = self.activation("dy", batch * outs);
        if activation == Some(Activation::Sigmoid) {
            let Expected { values, bounds } = &mut forward.expected[0];
            let own = values.iter().map(|y| SIGMOID_ROUNDINGS * f32::EPSILON * y);
            bounds.iter_mut().zip(own).for_each(|(bound, own)| *bound += own + f32::MIN_POSITIVE);
            // With few bits in each factor, dy·y·(1 − y) is exact, and rounds alike on both sides.
            y = y.map(|y| (y * 16.0).round() / 16.0);
            dy = dy.map(|dy| stored(DType::F16, dy));
        }
        let dz = self.before_activation(op, &inputs, &y, &dy)?;

        let outputs = vec![
            self.result("dx", if wanted.input { batch * ins } else { 0 }),
            self.gradient("dw", if wanted.weight { outs * ins } else { 0 }, accumulate),
            self.gradient("db", if wanted.weight { bias_len } else { 0 }, accumulate),
        ];
        inputs.extend([y, dz]);
        let seen: Vec<_> = inputs.iter().map(|tensor| self.factor(tensor)).collect();
        let plain = Call::LinearBackward { op: Linear { activation: None, ..op }, accumulate };
        let expected = self.gradients(plain, [&seen, &inputs], &outputs, &[outs, batch, batch])?;
        inputs[4] = dy;
        let call = Call::LinearBackward { op, accumulate };
        Ok(vec![forward, Job { call, inputs, outputs, expected }])
    }

    /// dz, the gradient at the activation's input, which is rounded to the activations' type.
    fn before_activation(
        &mut self,
        op: Linear,
        inputs: &[Tensor],
        y: &Tensor,
        dy: &Tensor,
    ) -> Result<Tensor> {
        let (out, terms) = ([self.result("z", y.values.len())], y.values.iter().zip(&dy.values));
        let values = match op.activation {
            None => dy.values.clone(),
            Some(Activation::Sigmoid) => terms.map(|(y, dy)| dy * (1.0 - y) * y).collect(),
            Some(activation) => {
                let mut signs = y.clone();
                if !activation.output_tells_gradient() {
                    let plain = Call::LinearForward(Linear { activation: None, ..op });
                    signs.values = self.answer(plain, inputs, &out)?.concat();
                }
                let call = Call::ActivationBackward(activation);
                self.answer(call, &[signs, dy.clone()], &out)?.concat()
            }
        };
        Ok(Tensor::new("dz", dy.dtype, values))
    }
}
