//! Jobs on the CPU back end.

use super::job::Call;
use super::judge::Machine;
use super::memory::{Block, Room};
use crate::ops::{Activation, Factors, Gradients, Parameters, Saved, Slices, Targets, Trainable};
use crate::tensor::{DType, Float, bf16};
use crate::{Cpu, Result};

impl Machine for Cpu<'static> {
    fn allow_winograd(&mut self, allowed: bool) {
        self.set_winograd(allowed);
    }

    fn run(
        &mut self,
        call: &Call,
        inputs: &[Block],
        outputs: &mut [Block],
        room: Room,
    ) -> Result<()> {
        let workspace = match call {
            _ if room == Room::Guarded => return run(self, call, inputs, outputs),
            Call::Gemm(op) => self.gemm_workspace(op),
            Call::ConvForward(op)
            | Call::ConvInputGradient(op)
            | Call::ConvWeightGradient { op, .. } => self.conv2d_workspace(op),
            Call::LinearForward(op) | Call::LinearBackward { op, .. } => self.linear_workspace(op),
            Call::LinearUpdate(op) => self.linear_update_workspace(op),
            Call::Layer(layer) => layer.summing().map_or(0, |op| self.batch_norm_workspace(op)),
            _ => 0,
        };
        run(&mut self.with_workspace(&mut vec![f32::NAN; workspace]), call, inputs, outputs)
    }
}

fn run(cpu: &mut Cpu<'_>, call: &Call, inputs: &[Block], outputs: &mut [Block]) -> Result<()> {
    match inputs.iter().chain(&*outputs).any(|block| block.dtype == DType::Bf16) {
        true => run_as::<bf16>(cpu, call, inputs, outputs),
        false => run_as::<f32>(cpu, call, inputs, outputs),
    }
}

fn run_as<T: Float>(
    cpu: &mut Cpu<'_>,
    call: &Call,
    inputs: &[Block],
    outputs: &mut [Block],
) -> Result<()> {
    match (*call, inputs, outputs) {
        (Call::Gemm(op), [a, b], [c]) => cpu.gemm_as::<T>(&op, a.get(), b.get(), c.get_mut()),
        (Call::ConvForward(op), [x, weight, bias], [y]) => {
            cpu.conv2d_forward_as::<T>(&op, x.get(), parameters(weight, bias), y.get_mut())
        }
        (Call::ConvInputGradient(op), [dy, weight], [dx]) => {
            cpu.conv2d_input_gradient_as::<T>(&op, dy.get(), weight.get(), dx.get_mut())
        }
        (Call::ConvWeightGradient { op, accumulate }, [x, dy], [dw, db]) => {
            let gradients = Gradients { weight: dw.get_mut(), bias: db.wanted(), accumulate };
            cpu.conv2d_weight_gradient_as::<T>(&op, x.get(), dy.get(), gradients)
        }
        (Call::LinearForward(op), [x, weight, bias], [y]) if y.dtype != T::DTYPE => {
            cpu.linear_forward_as::<T, f32>(&op, x.get(), parameters(weight, bias), y.get_mut())
        }
        (Call::LinearInputGradient(op), [dz, weight], [dx]) if dx.dtype != T::DTYPE => {
            cpu.linear_input_gradient_as(&op, dz.get::<T>(), weight.get(), dx.get_mut::<f32>())
        }
        (Call::LinearInputGradient(op), [dz, weight], [dx]) => {
            cpu.linear_input_gradient_as(&op, dz.get::<T>(), weight.get(), dx.get_mut::<T>())
        }
        (Call::LinearForward(op), [x, weight, bias], [y]) => {
            cpu.linear_forward_as::<T, T>(&op, x.get(), parameters(weight, bias), y.get_mut())
        }
        (Call::LinearBackward { op, accumulate }, [x, weight, bias, y, dy], [dx, dw, db]) => {
            let saved = Saved { x: x.get(), parameters: parameters(weight, bias), y: y.get() };
            let bias = db.wanted();
            let gradients = dw.wanted().map(|weight| Gradients { weight, bias, accumulate });
            cpu.linear_backward_as::<T>(&op, saved, dy.get(), dx.wanted(), gradients)
        }
        (Call::LinearUpdate(op), [pace, x, dz], [weight, state, bias, bias_state, dx]) => {
            let (step, lr) = step_and_rate(pace)?;
            let bias = bias.wanted().map(|bias| [bias, bias_state.get_mut()]);
            let layer = Trainable { weight: weight.get_mut(), state: state.get_mut(), bias };
            let factors = Factors::new(x.get(), dz.get());
            if dx.dtype == T::DTYPE {
                cpu.linear_update_as::<T, T>(&op, step, lr, factors, layer, dx.wanted())
            } else {
                cpu.linear_update_as::<T, f32>(&op, step, lr, factors, layer, dx.wanted())
            }
        }
        (Call::ActivationForward(op) | Call::ActivateAndRound(Some(op)), [x], [y]) => {
            cpu.activation_forward_as(Some(op), x.get::<T>(), y.get_mut::<T>())
        }
        (Call::ActivationBackward(op), [x, dy], [dx]) => {
            cpu.activation_backward_as::<T>(op, x.get(), dy.get(), dx.get_mut())
        }
        (Call::Loss(op), [outputs, targets], [gradient, tally]) => {
            let targets = match targets.dtype {
                DType::U32 => Targets::Classes(targets.get()),
                _ => Targets::Values(targets.get()),
            };
            // The CPU returns its score, so the tally is this adapter's to check.
            let len = tally.get::<f64>().len();
            crate::error::ensure!(len == 2, "the tally has {len} elements, but must have 2");
            let score = cpu.loss_as::<T>(&op, outputs.get(), targets, gradient.wanted())?;
            let sums = tally.get_mut::<f64>().iter_mut();
            sums.zip([score.loss, score.correct]).for_each(|(sum, part)| *sum += part);
            Ok(())
        }
        (Call::Update(op), [pace, gradients @ ..], outputs) => {
            let (step, lr) = step_and_rate(pace)?;
            let mut tensors = gradients.iter().zip(outputs.as_chunks_mut().0);
            tensors.try_for_each(|(gradients, [weights, state])| {
                let (weights, state) = (weights.get_mut(), state.get_mut());
                cpu.update(&op, step, lr, weights, gradients.get(), state)
            })
        }
        (Call::Layer(layer), inputs, outputs) => {
            super::layers::cpu::run::<T>(cpu, layer, inputs, outputs)
        }
        // `Cpu` has no such calls, so the rest serve only as a GPU's reference.
        (Call::Convert | Call::ActivateAndRound(None), [from], [to]) => {
            to.get_mut::<f32>().copy_from_slice(from.get());
            Ok(())
        }
        (Call::Transpose([rows, columns]), [from], [to]) => {
            for (at, &value) in from.get::<f32>().iter().enumerate() {
                let (row, column) = (at / columns % rows, at % columns);
                to.get_mut()[at - row * columns - column + column * rows + row] = value;
            }
            Ok(())
        }
        (Call::ActivationGradientAtOutput(Activation::Sigmoid), [y, dy], [dz]) => {
            let terms = y.get::<f32>().iter().zip(dy.get::<f32>());
            dz.get_mut().iter_mut().zip(terms).for_each(|(dz, (y, dy))| *dz = dy * (1.0 - y) * y);
            Ok(())
        }
        // A rectifier's result has the sign of its input.
        (Call::ActivationGradientAtOutput(op), [y, dy], [dz]) => {
            cpu.activation_backward(op, y.get(), dy.get(), dz.get_mut())
        }
        (Call::SplitColumns(slices), [from], [to]) => {
            let (from, to) = (from.get::<f32>(), to.get_mut());
            to.iter_mut().zip(sliced(slices, from.len())).for_each(|(to, at)| *to = from[at]);
            Ok(())
        }
        (Call::JoinColumns(slices), [from], [to]) => {
            let (from, to) = (from.get::<f32>(), to.get_mut());
            from.iter().zip(sliced(slices, from.len())).for_each(|(&from, at)| to[at] = from);
            Ok(())
        }
        _ => unreachable!("{call:?} was given another call's tensors"),
    }
}

fn step_and_rate(pace: &Block) -> Result<(u64, f64)> {
    match *pace.get::<f64>() {
        [step, lr] => Ok((step as u64, lr)),
        _ => Err(crate::Error::input("the pace must be a step and a rate")),
    }
}

/// The places in a matrix of `len` elements, in the order of its slices.
fn sliced(slices: Slices, len: usize) -> impl Iterator<Item = usize> {
    (0..slices.width.div_ceil(slices.len)).flat_map(move |rank| {
        let rows = (0..len).step_by(slices.width);
        rows.flat_map(move |first| slices.of(rank).map(move |column| first + column))
    })
}

fn parameters<'a>(weight: &'a Block, bias: &'a Block) -> Parameters<&'a [f32]> {
    Parameters { weight: weight.get(), bias: (!bias.span.is_empty()).then(|| bias.get()) }
}
