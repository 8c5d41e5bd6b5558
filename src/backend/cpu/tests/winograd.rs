//! Winograd's method against direct sums in `f64`.

use super::super::winograd::{Form, Policy};
use super::conv::{Case, case, results};
use super::*;
use crate::ops::{Conv2d, Conv2dBuilder, Layout, Parameters};

/// The documented bound, in relative L2.
const BOUND: f64 = 1e-4;

fn same(input: [usize; 4], out_channels: usize) -> Conv2dBuilder {
    Conv2d::builder(input, out_channels, [3, 3]).padding([1, 1])
}

/// Holding each element to the bound times the root of the mean square holds the whole to it too.
#[track_caller]
fn assert_within_bound(what: &str, actual: &[f32], expected: &[Sum]) {
    let squares: f64 = expected.iter().map(|sum| sum.value.powi(2)).sum();
    let bound = BOUND * (squares / expected.len() as f64).sqrt();
    for (index, (&actual, sum)) in actual.iter().zip(expected).enumerate() {
        let error = (f64::from(actual) - sum.value).abs();
        assert!(error <= bound, "{what}: element {index} is {actual}, not {sum:?}");
    }
}

fn check(cpu: &mut Cpu<'_>, cases: &[Case]) {
    for form in Form::ALL {
        cpu.engine.winograd = Policy::Always(form);
        let most = cases.iter().map(|case| cpu.conv2d_workspace(&case.op)).max().unwrap();
        let mut workspace = Guarded::poisoned(most);
        for case in cases {
            for ((name, actual), expected) in results(cpu, &mut workspace, case).zip(&case.expected)
            {
                assert_within_bound(
                    &format!("{name} of {form:?} {:?}", case.op),
                    &actual,
                    expected,
                );
            }
        }
    }
}

#[test]
fn random_shapes_are_within_the_bound() {
    let random = |seed| {
        let mut dice = Dice::new(seed);
        let [ins, outs] = [0; 2].map(|_| dice.size(&[1..=5, 1..=40, 60..=70]));
        let input = [dice.roll(1..=3), ins, dice.roll(1..=10), dice.roll(1..=13)];
        let op = same(input, outs)
            .padding([0; 2].map(|_| dice.pick(&[0, 1, 1, 1, 2, 5])))
            .layout(dice.pick(&[Layout::Nhwc, Layout::Nhwc, Layout::Nchw]));
        Some(case(&mut dice, op.build().ok()?))
    };
    let cases: Vec<_> = (0..).filter_map(random).take(60).collect();
    on_every_cpu(|cpu| check(cpu, &cases));
}

#[test]
fn shapes_of_several_blocks_are_within_the_bound() {
    let ops = [
        // Stored filters of several stacks, and threads that share the weight gradient's tiles.
        same([2, 66, 33, 30], 17),
        same([2, 17, 33, 30], 66),
        // Filters that are transformed for each of two blocks, and threads that share channels.
        same([67, 130, 1, 2], 134),
    ];
    let mut dice = Dice::new(1);
    let cases = ops.map(|op| case(&mut dice, op.build().unwrap()));
    on_every_cpu(|cpu| check(cpu, &cases));
}

/// Activations after a ReLU all have one sign, and real layers sum many more terms than those above.
#[test]
fn deep_sums_of_one_sign_are_within_the_bound() {
    let mut dice = Dice::new(2);
    dice.is_positive = true;
    let ops = [same([1, 2048, 5, 5], 16), same([8, 16, 64, 64], 16)];
    check(&mut Cpu::new(2).unwrap(), &ops.map(|op| case(&mut dice, op.build().unwrap())));
}

#[test]
fn a_nan_comes_out_and_stays_in_its_tile() {
    let op = same([1, 32, 16, 16], 32).build().unwrap();
    let (mut x, weight) = (vec![1.0; op.input_len()], vec![1.0; op.weight_len()]);
    x[(5 * 16 + 6) * 32] = f32::NAN;
    for (allowed, reach) in [(true, [4..=7, 4..=7]), (false, [4..=6, 5..=7])] {
        let (mut cpu, mut y) = (Cpu::new(1).unwrap(), vec![0.0; op.output_len()]);
        cpu.set_winograd(allowed);
        assert_eq!(cpu.uses_winograd(&op), allowed);
        cpu.conv2d_forward(&op, &x, Parameters::new(&weight), &mut y).unwrap();
        for (at, value) in y.iter().enumerate() {
            let (row, column) = (at / 32 / 16, at / 32 % 16);
            let must = (4..=6).contains(&row) && (5..=7).contains(&column);
            let may = reach[0].contains(&row) && reach[1].contains(&column);
            assert!(if value.is_nan() { may } else { !must }, "{row}, {column}");
        }
    }
}

#[test]
fn it_takes_deep_layers_and_leaves_the_rest() {
    let form = |op: Conv2dBuilder| Form::of(&op.build().unwrap());
    let deep = same([32, 256, 8, 8], 256);
    assert_eq!(form(deep), Some(Form::Large));
    assert_eq!(form(same([32, 512, 2, 2], 512)), Some(Form::Small));
    let thin = [same([32, 3, 32, 32], 64), same([1, 512, 1, 1], 512), same([0, 64, 8, 8], 64)];
    for op in thin.into_iter().chain([deep.stride([2, 1]), deep.dilation([1, 2]), deep.groups(2)]) {
        assert_eq!(form(op), None, "{op:?}");
    }
}

/// The trainer reserves one for its largest batch.
#[test]
fn a_workspace_serves_every_smaller_batch() {
    let (cpu, mut dice) = (Cpu::new(3).unwrap(), Dice::new(3));
    for _ in 0..300 {
        let [ins, outs] = [0; 2].map(|_| dice.roll(1..=600));
        let op = same([1, ins, dice.roll(1..=12), dice.roll(1..=12)], outs).build().unwrap();
        let lens = (0..150).map(|batch| cpu.conv2d_workspace(&op.with_batch(batch).unwrap()));
        assert!(lens.is_sorted(), "{op:?}");
    }
}
