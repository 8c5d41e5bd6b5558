//! Batch norm, pools and adds.

use super::{Dice, Guarded, assert_long_sums, assert_refused, on_every_cpu};
use crate::Cpu;
use crate::doctor::Subject;
use crate::ops::{Activation, BatchNorm, Gradients, Normalized, Parameters, Pool2d};
use crate::tensor::f16;

/// The doctor's answers for these come from plain `f64` loops. This adds the emulated sets.
#[test]
fn the_listed_cases_pass() {
    on_every_cpu(|cpu| {
        if cpu.threads() != 3 {
            return;
        }
        let mut subject = Subject::cpu(Cpu::with_isa(3, cpu.engine.isa).unwrap()).unwrap();
        let mut cases = subject.cases();
        let starts = ["batch_norm/", "pool/", "add/", "worked/"];
        cases
            .retain(|it| !it.is_large() && starts.iter().any(|start| it.name().starts_with(start)));
        assert!(cases.len() > 50);
        for case in cases {
            subject.check(&case).unwrap();
        }
    });
}

/// `Σ dy · y` for a batch norm with an add and a leak, by the formula.
fn objective(x: &[f64], [weight, bias]: [&[f32]; 2], addend: &[f32], dy: &[f32]) -> f64 {
    let of_channel = |channel: usize| {
        let places = || (channel..x.len()).step_by(weight.len());
        let count = places().count() as f64;
        let mean = places().map(|at| x[at]).sum::<f64>() / count;
        let variance = places().map(|at| (x[at] - mean).powi(2)).sum::<f64>() / count;
        let scale = f64::from(weight[channel]) / (variance + 1e-5).sqrt();
        let z =
            |at: usize| (x[at] - mean) * scale + f64::from(bias[channel]) + f64::from(addend[at]);
        places().map(|at| f64::from(dy[at]) * z(at).max(0.25 * z(at))).sum::<f64>()
    };
    (0..weight.len()).map(of_channel).sum()
}

/// The calls in their order, on uneven and empty ranks, against differences of the formula. Threads
/// share the longest rank's pixels.
#[test]
fn ranks_together_give_the_whole_batch_its_gradient() {
    const CHANNELS: usize = 35;
    let ranks = [0..0, 0..1, 1..3000, 3000..3040];
    let mut dice = Dice::new(1);
    let [x, addend, dy] = [(); 3].map(|()| dice.tensor(3040 * CHANNELS));
    let [weight, bias] = [(); 2].map(|()| dice.tensor(CHANNELS));
    let probes = [0, 36, 50_000, x.len() - 1].map(|at| {
        let moved = |by: f64| {
            let mut x: Vec<_> = x.iter().copied().map(f64::from).collect();
            x[at] += by;
            objective(&x, [&weight, &bias], &addend, &dy)
        };
        (at, (moved(1e-5) - moved(-1e-5)) / 2e-5)
    });
    let op = BatchNorm::new(0, CHANNELS).unwrap().with_addend(true);
    let op = op.with_activation(Activation::LeakyRelu(0.25)).unwrap();
    let ranks = ranks.map(|rows| {
        (op.with_pixels(rows.len()).unwrap(), rows.start * CHANNELS..rows.end * CHANNELS)
    });
    let parameters = Parameters::new(&weight).with_bias(&bias);

    on_every_cpu(|cpu| {
        let mut moments = vec![f64::NAN; ranks.len() * op.moments_len()];
        for ((op, own), moments) in ranks.iter().zip(moments.chunks_mut(op.moments_len())) {
            cpu.batch_norm_moments(op, &x[own.clone()], moments).unwrap();
        }
        let mut statistics = Guarded::poisoned(op.statistics_len());
        cpu.batch_norm_statistics(&op, &moments, None, &mut statistics).unwrap();

        let [mut y, mut dx] = [x.len(); 2].map(Guarded::poisoned);
        let mut totals = [0.0; 2 * CHANNELS];
        for (op, own) in ranks.clone() {
            let (input, y) =
                (Normalized::new(&x[own.clone()], parameters, &statistics), &mut y[own.clone()]);
            cpu.batch_norm_forward(&op, input, Some(&addend[own.clone()]), y).unwrap();
            let (dw, db) = totals.split_at_mut(CHANNELS);
            let gradients = Some(Gradients::new(dw).with_bias(db).accumulate(true));
            let sums = &mut [0.0; 2 * CHANNELS];
            cpu.batch_norm_sums(&op, input.with_output(y), &dy[own], sums, gradients).unwrap();
        }
        for (op, own) in ranks.clone() {
            let input = Normalized::new(&x[own.clone()], parameters, &statistics);
            let (input, dx) = (input.with_output(&y[own.clone()]), &mut dx[own.clone()]);
            cpu.batch_norm_backward(&op, input, &dy[own], &totals, Some(dx), None).unwrap();
        }
        for (at, slope) in probes {
            assert!(
                (f64::from(dx[at]) - slope).abs() < 1e-5,
                "dx[{at}] is {}, not {slope}",
                dx[at]
            );
        }
    });
}

#[test]
fn a_lone_rank_gets_the_same_bits_either_way() {
    let (op, x) = (BatchNorm::new(200, 530).unwrap(), Dice::new(2).tensor(200 * 530));
    on_every_cpu(|cpu| {
        let mut moments = vec![0.0; op.moments_len()];
        let [mut apart, mut alone] = [(); 2].map(|()| (vec![0.5; 1060], vec![0.0; 1061]));
        cpu.batch_norm_moments(&op, &x, &mut moments).unwrap();
        cpu.batch_norm_statistics(&op, &moments, Some(&mut apart.0), &mut apart.1).unwrap();
        cpu.batch_norm_local_statistics(&op, &x, Some(&mut alone.0), &mut alone.1).unwrap();
        assert_eq!(apart, alone);
    });
}

#[test]
fn a_million_equal_terms_keep_their_sum() {
    let (mut cpu, x) = (Cpu::new(1).unwrap(), vec![0.1_f32; 1_000_000]);
    let (op, mut sums) = (BatchNorm::new(x.len(), 1).unwrap(), [0.0; 2]);
    let input = Normalized::new(&x, Parameters::new(&[1.0]), &[-0.9, 1.0, 0.0]);
    cpu.batch_norm_sums(&op, input, &x, &mut sums, None).unwrap();
    assert_long_sums(&sums, 1e5);
    let op = Pool2d::adaptive_average([1, 1, 1000, 1000], [1, 1]).unwrap();
    cpu.pool2d_forward(&op, &x, &mut sums[..1]).unwrap();
    assert_long_sums(&sums[..1], 0.1);
}

/// 2048 + 1 is not an `f16`, so a sum that was rounded on the way would end at 2048.
#[test]
fn f16_is_rounded_once() {
    let op = BatchNorm::new(1, 1).unwrap().with_addend(true);
    let (x, mut y) = ([f16::from_f32(2048.0)], [f16::NAN]);
    let input = Normalized::new(&x, Parameters::new(&[1.0]).with_bias(&[1.0]), &[0.0, 1.0, 0.0]);
    Cpu::new(1).unwrap().batch_norm_forward(&op, input, Some(&[f16::ONE]), &mut y).unwrap();
    assert_eq!(y[0].to_f32(), 2050.0);
}

#[test]
fn settings_that_make_no_sense_are_refused() {
    let op = BatchNorm::new(1, 1).unwrap();
    assert_refused(BatchNorm::new(1, 0), "at least 1 channel");
    assert_refused(op.with_pixels(usize::MAX), "2^48");
    assert_refused(op.with_eps(-1.0), "eps must be 0 or more");
    assert_refused(op.with_momentum(f64::NAN), "momentum must be from 0 to 1");
    for activation in [Activation::Sigmoid, Activation::LeakyRelu(-0.1)] {
        assert_refused(op.with_activation(activation), "a call of its own");
    }
    let image = [1, 1, 4, 4];
    assert_refused(Pool2d::max(image, [5, 2], [1, 1], [0, 0]), "larger than its padded 4×4 input");
    assert_refused(Pool2d::max(image, [3, 3], [1, 1], [1, 2]), "at most half of kernel_size 3");
    assert_refused(Pool2d::average(image, [2, 2], [0, 0], [0, 0]), "stride 0 must be from 1");
    assert_refused(Pool2d::adaptive_average(image, [1, 0]), "output_size [1, 0] must be from 1");
    assert_refused(Pool2d::adaptive_average([1, 0, 4, 4], [1, 1]), "is empty");
    assert_refused(Pool2d::adaptive_average([1, 1, usize::MAX, 2], [1, 1]), "2^31 − 1 pixels");
    assert_refused(Pool2d::adaptive_average([usize::MAX, 2, 1, 1], [1, 1]), "2^48");
}

#[test]
fn operands_must_suit_the_ending() {
    let (mut cpu, one, mut out) = (Cpu::new(1).unwrap(), [1.0_f32], [0.0]);
    let plain = BatchNorm::new(1, 1).unwrap().with_activation(Activation::Relu).unwrap();
    let (adding, sums) = (plain.with_addend(true), &mut [0.0; 2]);
    let input = Normalized::new(&one, Parameters::new(&one), &[0.0; 3]);
    assert_refused(cpu.batch_norm_forward(&plain, input, Some(&one), &mut out), "with_addend");
    assert_refused(cpu.batch_norm_forward(&adding, input, None, &mut out), "with_addend");
    assert_refused(cpu.batch_norm_sums(&adding, input, &one, sums, None), "with_output");
    let result = cpu.batch_norm_backward(&plain, input, &one, sums, None, Some(&mut out));
    assert_refused(result, "with_addend");
    assert_refused(cpu.batch_norm_statistics(&plain, &[], None, &mut [0.0; 3]), "3 for each rank");
}
