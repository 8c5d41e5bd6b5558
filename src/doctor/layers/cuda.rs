//! The layers' jobs on a GPU.

use super::Layer;
use crate::Result;
use crate::cuda::{Gpu, View};
use crate::doctor::cuda::{Twin, parameters};
use crate::ops::{Gradients, Normalized};
use crate::tensor::Float;

pub fn queue<T: Float>(
    gpu: &mut Gpu,
    layer: Layer,
    inputs: &[Twin],
    outputs: &mut [Twin],
) -> Result<()> {
    match (layer, inputs, outputs) {
        (Layer::Moments(op), [x], [moments]) => {
            gpu.batch_norm_moments::<T>(&op, x.get()?, moments.get_mut()?)
        }
        (Layer::Statistics(op), [moments], [running, statistics]) => {
            gpu.batch_norm_statistics(&op, moments.get()?, running.wanted()?, statistics.get_mut()?)
        }
        (Layer::LocalStatistics(op), [x], [running, to]) => {
            gpu.batch_norm_local_statistics::<T>(&op, x.get()?, running.wanted()?, to.get_mut()?)
        }
        (Layer::RunningStatistics(op), [running], [statistics]) => {
            gpu.batch_norm_running_statistics(&op, running.get()?, statistics.get_mut()?)
        }
        (Layer::NormForward(op), [.., addend], [y]) => {
            let addend = op.adds.then(|| addend.get()).transpose()?;
            gpu.batch_norm_forward::<T>(&op, normalized(inputs, false)?, addend, y.get_mut()?)
        }
        (Layer::NormSums { op, accumulate }, [.., dy], [sums, dw, db]) => {
            let (input, bias) = (normalized(inputs, op.needs_output())?, db.wanted()?);
            let gradients = dw.wanted()?.map(|weight| Gradients { weight, bias, accumulate });
            gpu.batch_norm_sums::<T>(&op, input, dy.get()?, sums.get_mut()?, gradients)
        }
        (Layer::NormBackward(op), [.., dy, sums], [dx, d_addend]) => {
            let (input, d_addend) = (normalized(inputs, op.needs_output())?, d_addend.wanted()?);
            gpu.batch_norm_backward::<T>(&op, input, dy.get()?, sums.get()?, dx.wanted()?, d_addend)
        }
        (Layer::PoolForward(op), [x], [y]) => gpu.pool2d_forward::<T>(&op, x.get()?, y.get_mut()?),
        (Layer::PoolBackward(op), [x, dy], [dx]) => {
            gpu.pool2d_backward::<T>(&op, x.get()?, dy.get()?, dx.get_mut()?)
        }
        (Layer::Add(op), [a, b], [y]) => gpu.add::<T>(op, a.get()?, b.get()?, y.get_mut()?),
        (Layer::AddTo, [from], [to]) => gpu.add_to::<T>(from.get()?, to.get_mut()?),
        _ => unreachable!("{layer:?} was given another call's tensors"),
    }
}

/// From a job's first four inputs, and its fifth if that is `y`.
fn normalized<T: Float>(
    inputs: &[Twin],
    has_y: bool,
) -> Result<Normalized<View<'_, T>, View<'_, f32>>> {
    let input =
        Normalized::from((inputs[0].get()?, parameters(&inputs[1], &inputs[2])?, inputs[3].get()?));
    Ok(if has_y { input.with_output(inputs[4].get()?) } else { input })
}
