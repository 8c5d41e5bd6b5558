//! Small cases with worked answers, each a fault that another library has had. They do not depend
//! on the reference, so a mistake that both back ends share still shows.

use super::job::{Call, Expected, Job, Tensor};
use super::maker::Maker;
use crate::Result;
use crate::ops::{Activation, Adam, Conv2d, Linear, Loss, Objective, Optimizer, Sgd};
use crate::tensor::DType::{self, F32, F64, U32};

const NAN: f32 = f32::NAN;
const INFINITY: f32 = f32::INFINITY;

/// An input's name, type and values.
pub type Given<'a> = (&'static str, DType, &'a [f32]);
/// An output's name, type, and values before and after. With none before, it is poisoned.
pub type Answer<'a> = (&'static str, DType, &'a [f32], &'a [f32]);

/// Each answer may be off by two units in the last place of an `f32`, so a 0 must be exact.
pub fn job(call: Call, inputs: &[Given<'_>], answers: &[Answer<'_>]) -> Job {
    let tensor = |&(name, dtype, values): &Given<'_>| Tensor::new(name, dtype, values.to_vec());
    let before = |&(name, dtype, before, after): &Answer<'_>| match before {
        [] => Tensor::poisoned(name, dtype, after.len()),
        _ => tensor(&(name, dtype, before)),
    };
    let after = |answer: &Answer<'_>| {
        Expected::within(answer.3.to_vec(), |_, value| 2.0 * f32::EPSILON * value.abs())
    };
    Job {
        call,
        inputs: inputs.iter().map(tensor).collect(),
        outputs: answers.iter().map(before).collect(),
        expected: answers.iter().map(after).collect(),
    }
}

/// No window reaches the last column, whose gradient must still be written.
pub fn stride_remainder(maker: &mut Maker<'_>) -> Result<Vec<Job>> {
    let t = maker.arithmetic.dtype;
    let op = Conv2d::builder([1, 1, 3, 4], 1, [3, 3]).stride([2, 2]).build()?;
    let inputs: [Given<'_>; 2] = [("dy", t, &[1.0]), ("weight", F32, &[1.0; 9])];
    let dx = [1.0, 1.0, 1.0, 0.0].repeat(3);
    Ok(vec![job(Call::ConvInputGradient(op), &inputs, &[("dx", t, &[], &dx)])])
}

pub fn oblong_kernel(maker: &mut Maker<'_>) -> Result<Vec<Job>> {
    let t = maker.arithmetic.dtype;
    let op = Conv2d::builder([1, 1, 2, 3], 1, [1, 2]).build()?;
    Ok(vec![job(
        Call::ConvWeightGradient { op, accumulate: false },
        &[("x", t, &[1.0, 2.0, 3.0, 4.0, 5.0, 6.0]), ("dy", t, &[1.0; 4])],
        &[("dw", F32, &[], &[12.0, 16.0]), ("db", F32, &[], &[4.0])],
    )])
}

/// NaN passes through ReLU, alone and fused into thin and tiled products, and −∞ is cut to 0.
pub fn nan_through_relu(maker: &mut Maker<'_>) -> Result<Vec<Job>> {
    let t = maker.arithmetic.dtype;
    let mut jobs = vec![job(
        Call::ActivationForward(Activation::Relu),
        &[("x", t, &[NAN, -INFINITY, INFINITY, -1.0])],
        &[("y", t, &[], &[NAN, 0.0, INFINITY, 0.0])],
    )];
    for [pairs, ins, outs] in [[1, 1, 1], [1, 64, 1], [10, 64, 16]] {
        let op = Linear::new(2 * pairs, ins, outs)?.with_activation(Activation::Relu);
        let x = [vec![NAN; ins], vec![-INFINITY; ins]].concat().repeat(pairs);
        let y = [vec![NAN; outs], vec![0.0; outs]].concat().repeat(pairs);
        let weight = vec![1.0; outs * ins];
        let inputs: [Given<'_>; 3] = [("x", t, &x), ("weight", F32, &weight), ("bias", F32, &[])];
        jobs.push(job(Call::LinearForward(op), &inputs, &[("y", t, &[], &y)]));
    }
    Ok(jobs)
}

pub fn slope_at_zero(maker: &mut Maker<'_>) -> Result<Vec<Job>> {
    let t = maker.arithmetic.dtype;
    let inputs: [Given<'_>; 2] = [("x", t, &[-1.0, 0.0, 1.0]), ("dy", t, &[1.0; 3])];
    let jobs = [0.25, -0.5, 3.0].map(|slope| {
        let call = Call::ActivationBackward(Activation::LeakyRelu(slope));
        job(call, &inputs, &[("dx", t, &[], &[slope, slope, 1.0])])
    });
    Ok(jobs.into())
}

/// Logits of ±200 and ±1000, and probabilities of 0 and 1, whose logs are clamped at −100.
pub fn saturated_losses(maker: &mut Maker<'_>) -> Result<Vec<Job>> {
    let t = maker.arithmetic.dtype;
    let score = |op, x: &[f32], (labels, y): (DType, &[f32]), gradient: &[f32], tally: [f32; 2]| {
        let answers: [Answer<'_>; 2] =
            [("gradient", t, &[], gradient), ("tally", F64, &[0.0; 2], &tally)];
        job(Call::Loss(op), &[("outputs", t, x), ("targets", labels, y)], &answers)
    };
    let (logits, bce) =
        (Objective::new(Loss::BceWithLogits, 2, 1)?, Objective::new(Loss::Bce, 2, 1)?);
    let softmax = Objective::new(Loss::CrossEntropy, 1, 3)?;
    Ok(vec![
        score(logits, &[200.0, -200.0], (F32, &[0.0, 1.0]), &[0.5, -0.5], [200.0, 0.0]),
        score(logits, &[200.0, -200.0], (F32, &[1.0, 0.0]), &[0.0, 0.0], [0.0, 2.0]),
        score(bce, &[0.0, 1.0], (F32, &[1.0, 0.0]), &[-5e11, 5e11], [100.0, 0.0]),
        score(bce, &[0.0, 1.0], (F32, &[0.0, 1.0]), &[0.0, 0.0], [0.0, 2.0]),
        score(softmax, &[1e3, -1e3, -INFINITY], (U32, &[1.0]), &[1.0, -1.0, 0.0], [2e3, 0.0]),
    ])
}

/// A NaN, or a probability outside `[0, 1]`, must reach the loss, where the trainer looks for it.
pub fn nan_through_losses(maker: &mut Maker<'_>) -> Result<Vec<Job>> {
    let t = maker.arithmetic.dtype;
    let cases = [
        (Loss::BceWithLogits, NAN),
        (Loss::Bce, NAN),
        (Loss::Bce, -0.5),
        (Loss::Bce, 1.5),
        (Loss::Mse, NAN),
        (Loss::CrossEntropy, NAN),
    ];
    let jobs = cases.into_iter().map(|(loss, x)| {
        let inputs: [Given<'_>; 2] = [("outputs", t, &[0.25, x]), ("targets", F32, &[0.0, 1.0])];
        // The count of right answers means nothing here, so it starts as NaN.
        let answers: [Answer<'_>; 2] =
            [("gradient", t, &[], &[]), ("tally", F64, &[0.0, NAN], &[NAN; 2])];
        Ok(job(Call::Loss(Objective::new(loss, 1, 2)?), &inputs, &answers))
    });
    jobs.collect()
}

/// Adam's ε is outside the root, SGD's first momentum is the gradient, and denormals count as 0.
pub fn optimizer_conventions(_: &mut Maker<'_>) -> Result<Vec<Job>> {
    let adam = Call::Update(Optimizer::adam(Adam::default())?);
    let sgd = Call::Update(Optimizer::sgd(Sgd { momentum: 0.9, weight_decay: 0.0 })?);
    let step = |call, pace: [f32; 2], gradient: f32, weight: f32, [before, after]: [&[f32]; 2]| {
        let inputs: [Given<'_>; 2] = [("pace", F64, &pace), ("gradients", F32, &[gradient])];
        job(call, &inputs, &[("weights", F32, &[1.0], &[weight]), ("state", F32, before, after)])
    };
    let mut jobs = vec![
        step(adam, [1.0, 0.1], 1e-8, 0.95, [&[0.0; 2], &[1e-9, 1e-19]]),
        step(sgd, [1.0, 0.25], 3.0, 0.25, [&[0.0], &[3.0]]),
    ];
    // Elsewhere the CPU back end does not set the processor's mode.
    if cfg!(any(target_arch = "x86_64", target_arch = "aarch64")) {
        jobs.push(step(adam, [900.0, 0.1], 0.0, 1.0, [&[1e-40; 2], &[0.0; 2]]));
    }
    Ok(jobs)
}
