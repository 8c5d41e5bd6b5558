//! Learns XOR on a GPU with the kernels alone: two fused linear layers, a loss and Adam.
//!
//! `cargo run --features cuda --example cuda`

use gradwire::Result;
use gradwire::cuda::{Buffer, Device, Gpu, Targets, Update};
use gradwire::ops::{
    Activation, Adam, Gradients, Linear, Loss, Objective, Optimizer, Parameters, Saved,
};

const HIDDEN: usize = 8;
const STEPS: usize = 200;

fn upload(gpu: &mut Gpu, values: &[f32]) -> Result<Buffer<f32>> {
    let mut buffer = gpu.device().zeros(values.len())?;
    gpu.stream().upload(values, buffer.view_mut())?;
    Ok(buffer)
}

fn main() -> Result<()> {
    let device = Device::open(0)?;
    let mut gpu = Gpu::new(&device)?;
    let first = Linear::new(4, 2, HIDDEN)?.with_activation(Activation::LeakyRelu(0.2));
    let second = Linear::new(4, HIDDEN, 1)?;
    let objective = Objective::new(Loss::BceWithLogits, 4, 1)?;
    let adam = Optimizer::adam(Adam::default())?;

    let x = upload(&mut gpu, &[0.0, 0.0, 0.0, 1.0, 1.0, 0.0, 1.0, 1.0])?;
    let y = upload(&mut gpu, &[0.0, 1.0, 1.0, 0.0])?;
    // One flat buffer holds the first layer's weight and bias, and the second's weight.
    let start: Vec<f32> = (0..4 * HIDDEN).map(|index| (index as f32 * 2.4).sin()).collect();
    let mut weights = upload(&mut gpu, &start)?;
    let mut gradients = device.zeros(start.len())?;
    let mut state = device.zeros(adam.state_len(start.len()))?;
    let (mut hidden, mut d_hidden) = (device.zeros(4 * HIDDEN)?, device.zeros(4 * HIDDEN)?);
    let (mut logits, mut d_logits) = (device.zeros(4)?, device.zeros(4)?);

    // Each step's number and rate, and its loss and count of right answers, stay on the GPU. So the
    // host queues the whole run without waiting.
    let schedule: Vec<f64> = (1..=STEPS).flat_map(|step| [step as f64, 0.05]).collect();
    let (mut paces, mut tallies) = (device.zeros(2 * STEPS)?, device.zeros(2 * STEPS)?);
    gpu.stream().upload(&schedule, paces.view_mut())?;

    for step in 0..STEPS {
        let all = weights.view();
        let inner = Parameters::from(all.slice(..2 * HIDDEN)?);
        let inner = inner.with_bias(all.slice(2 * HIDDEN..3 * HIDDEN)?);
        let outer = Parameters::from(all.slice(3 * HIDDEN..)?);
        gpu.linear_forward(&first, x.view(), inner, hidden.view_mut())?;
        gpu.linear_forward(&second, hidden.view(), outer, logits.view_mut())?;
        let pair = 2 * step..2 * step + 2;
        let (targets, tally) = (Targets::Values(y.view()), tallies.view_mut().slice(pair.clone())?);
        gpu.loss(&objective, logits.view(), targets, Some(d_logits.view_mut()), tally)?;

        let (d_weight, rest) = gradients.view_mut().split_at(2 * HIDDEN)?;
        let (d_bias, d_outer) = rest.split_at(HIDDEN)?;
        let saved = Saved::from((hidden.view(), outer, logits.view()));
        let (dx, d_outer) = (Some(d_hidden.view_mut()), Some(Gradients::from(d_outer)));
        gpu.linear_backward(&second, saved, d_logits.view(), dx, d_outer)?;
        let saved = Saved::from((x.view(), inner, hidden.view()));
        let d_inner = Some(Gradients::from(d_weight).with_bias(d_bias));
        gpu.linear_backward(&first, saved, d_hidden.view(), None, d_inner)?;
        let update = Update::new(weights.view_mut(), gradients.view(), state.view_mut());
        gpu.update(&adam, paces.view().slice(pair)?, [update])?;
    }

    let mut scores = [[0.0; 2]; STEPS];
    gpu.stream().download(tallies.view(), scores.as_flattened_mut())?;
    for (step, [loss, correct]) in (1..).zip(scores).filter(|(step, _)| step % 50 == 0) {
        println!("step {step} on {}: loss {loss:.4}, {correct} of 4 right", device.name());
    }
    assert_eq!(scores[STEPS - 1][1], 4.0);
    Ok(())
}
