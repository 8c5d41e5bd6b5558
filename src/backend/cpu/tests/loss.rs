use super::*;
use crate::ops::{Loss, Objective, Targets};

/// One sample's loss, gradient and share of right answers, from the definitions.
fn reference(loss: Loss, x: &[f64], y: &[f64]) -> (f64, Vec<Sum>, f64) {
    let difference = |a: f64, b: f64| Sum { value: a - b, size: a.abs() + b.abs() };
    if loss == Loss::CrossEntropy {
        let best = |v: &[f64]| (0..v.len()).rev().max_by(|&a, &b| v[a].total_cmp(&v[b]));
        let (total, mass) = (x.iter().map(|x| x.exp()).sum::<f64>(), y.iter().sum::<f64>());
        let value = x.iter().zip(y).map(|(x, y)| -y * (x.exp() / total).ln()).sum();
        let gradient = x.iter().zip(y).map(|(x, &y)| difference(x.exp() / total * mass, y));
        return (value, gradient.collect(), f64::from(best(x) == best(y)));
    }
    let (mut value, mut gradient, mut correct) = (0.0, Vec::new(), 0.0);
    for (&x, &y) in x.iter().zip(y) {
        let p = if loss == Loss::BceWithLogits { 1.0 / (1.0 + (-x).exp()) } else { x };
        let entropy = -y * p.ln().max(-100.0) - (1.0 - y) * (1.0 - p).ln().max(-100.0);
        value += if loss == Loss::Mse { (x - y).powi(2) } else { entropy };
        gradient.push(match loss {
            Loss::Mse => Sum::of(2.0 * (x - y)),
            Loss::Bce => Sum::of((p - y) / (p * (1.0 - p)).max(1e-12)),
            _ if p > 0.5 => difference(1.0 - y, 1.0 - p),
            _ => difference(p, y),
        });
        correct += f64::from((p > 0.5) == (y > 0.5));
    }
    let width = x.len() as f64;
    let gradient = gradient.iter().map(|g| Sum { value: g.value / width, size: g.size / width });
    (value / width, gradient.collect(), correct / width)
}

fn check(dice: &mut Dice, loss: Loss, [samples, width]: [usize; 2], by_class: bool) {
    let total = samples + dice.pick(&[0, 3]);
    let op = Objective::new(loss, samples, width).unwrap().part_of(total).unwrap();
    let (mut x, mut y) = (dice.tensor(samples * width), dice.tensor(samples * width));
    x.iter_mut().for_each(|x| *x = if loss == Loss::Bce { x.abs() } else { *x * 4.0 });
    y.iter_mut().for_each(|y| *y = dice.pick(&[0.0, 1.0, y.abs()]));
    let classes: Vec<_> = (0..samples).map(|_| dice.roll(0..=width - 1) as u32).collect();
    if by_class {
        (0..y.len()).for_each(|at| y[at] = f32::from(classes[at / width] as usize == at % width));
    }

    let (mut value, mut gradients, mut correct) = (0.0, Vec::new(), 0.0);
    for (x, y) in x.chunks(width).zip(y.chunks(width)) {
        let [x, y] = [x, y].map(|row| row.iter().map(|&v| f64::from(v)).collect::<Vec<_>>());
        let (sample, total) = (reference(loss, &x, &y), total as f64);
        value += sample.0 / total;
        gradients
            .extend(sample.1.iter().map(|g| Sum { value: g.value / total, size: g.size / total }));
        correct += sample.2;
    }
    on_every_cpu(|cpu| {
        let targets = if by_class { Targets::Classes(&classes) } else { Targets::Values(&y) };
        let mut gradient = Guarded::poisoned(x.len());
        let score = cpu.loss(&op, &x, targets, Some(&mut gradient)).unwrap();
        assert_close(&format!("{op:?}"), &[score.loss as f32], &[Sum::of(value)]);
        assert_close(&format!("gradient of {op:?}"), &gradient, &gradients);
        assert!((score.correct - correct).abs() < 1e-9, "{op:?}: {score:?}, not {correct}");
        assert_eq!(cpu.loss(&op, &x, targets, None).unwrap(), score);
    });
}

#[test]
fn random_shapes_match_the_reference() {
    let mut dice = Dice::new(7);
    for loss in [Loss::BceWithLogits, Loss::Bce, Loss::Mse, Loss::CrossEntropy] {
        let random = [(); 6].map(|()| [dice.roll(1..=40), dice.roll(1..=40)]);
        for shape in random.into_iter().chain([[0, 3], [1, 1], [140_000, 1], [50, 700]]) {
            check(&mut dice, loss, shape, false);
            if loss == Loss::CrossEntropy {
                check(&mut dice, loss, shape, true);
            }
        }
    }
}

/// Each sample's loss and gradient, before the mean.
fn each(cpu: &mut Cpu<'_>, loss: Loss, pairs: &[(f32, f32)]) -> Vec<(f64, f32)> {
    let op = Objective::new(loss, 1, 1).unwrap();
    let one = |&(x, y): &(f32, f32)| {
        let mut gradient = [f32::NAN];
        (cpu.loss(&op, &[x], Targets::Values(&[y]), Some(&mut gradient)).unwrap().loss, gradient[0])
    };
    pairs.iter().map(one).collect()
}

#[test]
fn saturated_outputs_follow_pytorch() {
    on_every_cpu(|cpu| {
        let logits = each(cpu, Loss::BceWithLogits, &[(200.0, 0.0), (-200.0, 1.0), (200.0, 1.0)]);
        assert_eq!(logits, [(200.0, 1.0), (200.0, -1.0), (0.0, 0.0)]);
        let probabilities = each(cpu, Loss::Bce, &[(0.0, 1.0), (1.0, 0.0), (1.0, 1.0), (0.0, 0.0)]);
        assert_eq!(probabilities, [(100.0, -1e12), (100.0, 1e12), (0.0, 0.0), (0.0, 0.0)]);

        let (op, mut gradient) = (Objective::new(Loss::CrossEntropy, 1, 3).unwrap(), [0.0; 3]);
        let logits = [1000.0, -1000.0, f32::NEG_INFINITY];
        let score = cpu.loss(&op, &logits, Targets::Classes(&[1]), Some(&mut gradient)).unwrap();
        assert_eq!((score.loss, gradient), (2000.0, [1.0, -1.0, 0.0]));
    });
}

#[test]
fn nan_and_impossible_probabilities_give_nan() {
    on_every_cpu(|cpu| {
        for loss in [Loss::BceWithLogits, Loss::Bce, Loss::Mse] {
            assert!(each(cpu, loss, &[(f32::NAN, 1.0)])[0].0.is_nan(), "{loss:?}");
        }
        let outside = each(cpu, Loss::Bce, &[(-0.1, 0.0), (1.1, 1.0)]);
        assert!(outside.iter().all(|(loss, _)| loss.is_nan()));
        let op = Objective::new(Loss::CrossEntropy, 1, 2).unwrap();
        assert!(
            cpu.loss(&op, &[0.0, f32::NAN], Targets::Classes(&[0]), None).unwrap().loss.is_nan()
        );
    });
}

#[test]
fn wrong_targets_are_refused() {
    let mut cpu = Cpu::new(1).unwrap();
    let op = Objective::new(Loss::CrossEntropy, 1, 2).unwrap();
    assert_refused(cpu.loss(&op, &[0.0; 2], Targets::Classes(&[2]), None), "sample 0 has class 2");
    assert_refused(cpu.loss(&op, &[0.0; 2], Targets::Values(&[0.0]), None), "targets has 1");
    assert_refused(op.part_of(0), "cannot be part");
    let op = Objective::new(Loss::Mse, 1, 1).unwrap();
    assert_refused(cpu.loss(&op, &[0.0], Targets::Classes(&[0]), None), "only cross-entropy");
}
