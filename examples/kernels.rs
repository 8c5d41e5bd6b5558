//! Learns XOR with the kernels alone: two fused linear layers, a loss and Adam, on plain slices.

use gradwire::ops::{
    Activation, Adam, Gradients, Linear, Loss, Objective, Optimizer, Parameters, Saved, Targets,
};
use gradwire::{Cpu, Result};

const HIDDEN: usize = 8;

fn main() -> Result<()> {
    let (x, y) = ([0.0, 0.0, 0.0, 1.0, 1.0, 0.0, 1.0, 1.0], [0.0, 1.0, 1.0, 0.0]);
    let mut cpu = Cpu::new(1)?;
    let first = Linear::new(4, 2, HIDDEN)?.with_activation(Activation::LeakyRelu(0.2));
    let second = Linear::new(4, HIDDEN, 1)?;
    let objective = Objective::new(Loss::BceWithLogits, 4, 1)?;
    let adam = Optimizer::adam(Adam::default())?;

    // One flat buffer holds the first layer's weight and bias, and the second's weight.
    let mut weights: Vec<f32> = (0..4 * HIDDEN).map(|index| (index as f32 * 2.4).sin()).collect();
    let (mut gradients, mut state) =
        (vec![0.0; weights.len()], vec![0.0; adam.state_len(weights.len())]);
    let (mut hidden, mut d_hidden) = ([0.0; 4 * HIDDEN], [0.0; 4 * HIDDEN]);
    let (mut logits, mut d_logits) = ([0.0; 4], [0.0; 4]);

    for step in 1..=200 {
        let inner =
            Parameters::new(&weights[..2 * HIDDEN]).with_bias(&weights[2 * HIDDEN..3 * HIDDEN]);
        let outer = Parameters::new(&weights[3 * HIDDEN..]);
        cpu.linear_forward(&first, &x, inner, &mut hidden)?;
        cpu.linear_forward(&second, &hidden, outer, &mut logits)?;
        let score = cpu.loss(&objective, &logits, Targets::Values(&y), Some(&mut d_logits))?;

        let (d_weight, rest) = gradients.split_at_mut(2 * HIDDEN);
        let (d_bias, d_outer) = rest.split_at_mut(HIDDEN);
        let (saved, d_outer) = (Saved::new(&hidden, outer, &logits), Gradients::new(d_outer));
        cpu.linear_backward(&second, saved, &d_logits, Some(&mut d_hidden), Some(d_outer))?;
        let (saved, d_inner) =
            (Saved::new(&x, inner, &hidden), Gradients::new(d_weight).with_bias(d_bias));
        cpu.linear_backward(&first, saved, &d_hidden, None, Some(d_inner))?;
        cpu.update(&adam, step, 0.05, &mut weights, &gradients, &mut state)?;

        if step % 50 == 0 {
            println!("step {step}: loss {:.4}, {} of 4 right", score.loss, score.correct);
        }
    }
    assert_eq!(logits.map(|logit| f32::from(logit > 0.0)), y);
    Ok(())
}
