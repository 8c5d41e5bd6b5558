//! Small cases with worked answers, each a fault that another library has had.

use super::Layer;
use crate::Result;
use crate::doctor::job::{Call, Job};
use crate::doctor::maker::Maker;
use crate::doctor::worked::{Answer, Given};
use crate::ops::{Activation, BatchNorm, Pool2d};
use crate::tensor::DType::{F32, F64};

const NAN: f32 = f32::NAN;
const INFINITY: f32 = f32::INFINITY;

fn job(layer: Layer, inputs: &[Given<'_>], answers: &[Answer<'_>]) -> Job {
    crate::doctor::worked::job(Call::Layer(layer), inputs, answers)
}

/// Ties go to the first pixel, even in a window of −∞, padding never wins, and NaN always does.
pub fn max_pool_winners(maker: &mut Maker<'_>) -> Result<Vec<Job>> {
    let t = maker.arithmetic.dtype;
    let mut jobs = Vec::new();
    // Each of these has one window, which holds the whole image.
    for [kernel, stride, padding] in [[2, 2, 0], [2, 1, 0], [3, 2, 1], [4, 4, 1]] {
        let op = Pool2d::max([1, 1, 2, 2], [kernel; 2], [stride; 2], [padding; 2])?;
        for (x, y, dx) in [
            ([-INFINITY; 4], -INFINITY, [1.0, 0.0, 0.0, 0.0]),
            ([-3.0, -2.0, -2.0, -2.0], -2.0, [0.0, 1.0, 0.0, 0.0]),
            ([1.0, NAN, INFINITY, 2.0], NAN, [0.0, 1.0, 0.0, 0.0]),
        ] {
            jobs.push(job(Layer::PoolForward(op), &[("x", t, &x)], &[("y", t, &[], &[y])]));
            let inputs: [Given<'_>; 2] = [("x", t, &x), ("dy", t, &[1.0])];
            jobs.push(job(Layer::PoolBackward(op), &inputs, &[("dx", t, &[], &dx)]));
        }
    }
    Ok(jobs)
}

/// Padding counts in a sliding mean, and an adaptive pool's windows overlap.
pub fn pool_means(maker: &mut Maker<'_>) -> Result<Vec<Job>> {
    let t = maker.arithmetic.dtype;
    let padded = Pool2d::average([1, 1, 1, 3], [1, 2], [1, 2], [0, 1])?;
    let adaptive = Pool2d::adaptive_average([1, 1, 1, 3], [1, 2])?;
    let inputs: [Given<'_>; 2] = [("x", t, &[2.0, 4.0, 8.0]), ("dy", t, &[2.0, 4.0])];
    let answers = [(padded, [1.0, 6.0], [1.0, 2.0, 2.0]), (adaptive, [3.0, 6.0], [1.0, 3.0, 2.0])];
    let both = |(op, y, dx): (Pool2d, [f32; 2], [f32; 3])| {
        [
            job(Layer::PoolForward(op), &inputs[..1], &[("y", t, &[], &y)]),
            job(Layer::PoolBackward(op), &inputs, &[("dx", t, &[], &dx)]),
        ]
    };
    Ok(answers.into_iter().flat_map(both).collect())
}

/// The variance of `[30000, 30002]` is 1, the running one is unbiased, and ranks that hold `[]`, `[1]`
/// and `[3]` have the statistics of `[1, 3]`.
pub fn variances(_: &mut Maker<'_>) -> Result<Vec<Job>> {
    let op = BatchNorm::new(2, 1)?.with_eps(0.0)?;
    let moments = |x: &[f32], moments: &[f32]| {
        let call = Layer::Moments(op.with_pixels(x.len())?);
        Result::Ok(job(call, &[("x", F32, x)], &[("moments", F64, &[], moments)]))
    };
    let ranks = [[0.0; 3], [1.0, 1.0, 0.0], [1.0, 3.0, 0.0]];
    let answers: [Answer<'_>; 2] =
        [("running", F32, &[0.0, 1.0], &[0.2, 1.1]), ("statistics", F32, &[], &[2.0, 1.0, 0.5])];
    Ok(vec![
        moments(&[30_000.0, 30_002.0], &[2.0, 30_001.0, 2.0])?,
        moments(&[1.0, NAN], &[2.0, NAN, NAN])?,
        moments(&[], &ranks[0])?,
        moments(&[1.0], &ranks[1])?,
        moments(&[3.0], &ranks[2])?,
        job(Layer::Statistics(op), &[("moments", F64, ranks.as_flattened())], &answers),
        job(Layer::LocalStatistics(op), &[("x", F32, &[1.0, 3.0])], &answers),
    ])
}

/// NaN passes through a fused ReLU, whose gradient is 0 at 0 and below, even for an infinite `dy`.
pub fn fused_relu(maker: &mut Maker<'_>) -> Result<Vec<Job>> {
    let t = maker.arithmetic.dtype;
    let relu = Activation::Relu;
    let op = BatchNorm::new(4, 1)?.with_addend(true).with_activation(relu)?;
    let x: Given<'_> = ("x", t, &[NAN, -INFINITY, 1.0, 2.0]);
    let addend: Given<'_> = ("addend", t, &[-1.0; 4]);
    let y = [NAN, 0.0, 0.0, 1.0];
    let input =
        [x, ("weight", F32, &[1.0]), ("bias", F32, &[0.0]), ("statistics", F32, &[0.0, 1.0, 0.0])];
    let back: [Given<'_>; 3] =
        [("y", t, &y), ("dy", t, &[1.0, INFINITY, 3.0, 4.0]), ("sums", F32, &[0.0; 2])];
    let gradients: [Answer<'_>; 2] =
        [("dx", t, &[], &[]), ("d_addend", t, &[], &[1.0, 0.0, 0.0, 4.0])];
    Ok(vec![
        job(Layer::Add(Some(relu)), &[x, addend], &[("y", t, &[], &y)]),
        job(Layer::NormForward(op), &[&input[..], &[addend]].concat(), &[("y", t, &[], &y)]),
        job(Layer::NormBackward(op), &[&input[..], &back].concat(), &gradients),
    ])
}
