//! The layers' jobs on the CPU back end.

use super::Layer;
use crate::doctor::memory::Block;
use crate::ops::{Gradients, Normalized, Parameters};
use crate::tensor::{Element, Float};
use crate::{Cpu, Result};

pub fn run<T: Float>(
    cpu: &mut Cpu<'_>,
    layer: Layer,
    inputs: &[Block],
    outputs: &mut [Block],
) -> Result<()> {
    match (layer, inputs, outputs) {
        (Layer::Moments(op), [x], [moments]) => {
            cpu.batch_norm_moments::<T>(&op, x.get(), moments.get_mut())
        }
        (Layer::Statistics(op), [moments], [running, statistics]) => {
            cpu.batch_norm_statistics(&op, moments.get(), running.wanted(), statistics.get_mut())
        }
        (Layer::LocalStatistics(op), [x], [running, to]) => {
            cpu.batch_norm_local_statistics::<T>(&op, x.get(), running.wanted(), to.get_mut())
        }
        (Layer::RunningStatistics(op), [running], [statistics]) => {
            cpu.batch_norm_running_statistics(&op, running.get(), statistics.get_mut())
        }
        (Layer::NormForward(op), [.., addend], [y]) => {
            let addend = op.adds.then(|| addend.get());
            cpu.batch_norm_forward::<T>(&op, normalized(inputs, false), addend, y.get_mut())
        }
        (Layer::NormSums { op, accumulate }, [.., dy], [sums, dw, db]) => {
            let (input, bias) = (normalized(inputs, op.needs_output()), db.wanted());
            let gradients = dw.wanted().map(|weight| Gradients { weight, bias, accumulate });
            cpu.batch_norm_sums::<T>(&op, input, dy.get(), sums.get_mut(), gradients)
        }
        (Layer::NormBackward(op), [.., dy, sums], [dx, d_addend]) => {
            let (input, d_addend) = (normalized(inputs, op.needs_output()), d_addend.wanted());
            cpu.batch_norm_backward::<T>(&op, input, dy.get(), sums.get(), dx.wanted(), d_addend)
        }
        (Layer::PoolForward(op), [x], [y]) => cpu.pool2d_forward::<T>(&op, x.get(), y.get_mut()),
        (Layer::PoolBackward(op), [x, dy], [dx]) => {
            cpu.pool2d_backward::<T>(&op, x.get(), dy.get(), dx.get_mut())
        }
        (Layer::Add(op), [a, b], [y]) => cpu.add::<T>(op, a.get(), b.get(), y.get_mut()),
        (Layer::AddTo, [from], [to]) => cpu.add_to::<T>(from.get(), to.get_mut()),
        _ => unreachable!("{layer:?} was given another call's tensors"),
    }
}

/// From a job's first four inputs, and its fifth if that is `y`.
fn normalized<T: Element>(inputs: &[Block], has_y: bool) -> Normalized<&[T], &[f32]> {
    let bias = (!inputs[2].span.is_empty()).then(|| inputs[2].get());
    let parameters = Parameters { weight: inputs[1].get(), bias };
    let input = Normalized::new(inputs[0].get(), parameters, inputs[3].get());
    if has_y { input.with_output(inputs[4].get()) } else { input }
}
