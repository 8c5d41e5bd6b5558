use std::collections::HashMap;
use std::ops::Range;

use super::linear::coarse;
use super::optimizer::{optimizers, reference};
use super::*;
use crate::ops::{Adam, Factors, LinearUpdate, Optimizer, Sgd, Trainable};

const STEP: u64 = 3;
const LR: f64 = 0.1;

/// A weight, its state, a bias and its state.
type Layer = [Guarded; 4];

/// A layer in the middle of training. Its state is positive, as a second moment must be.
fn layer(dice: &mut Dice, optimizer: Optimizer, ins: usize, outs: usize) -> Layer {
    let [weight_state, bias_state] = [outs * ins, outs].map(|len| {
        let mut state = dice.tensor(optimizer.state_len(len));
        state.iter_mut().for_each(|moment| *moment = 0.5 + moment.abs() / 2.0);
        state
    });
    [dice.tensor(outs * ins), weight_state, dice.tensor(outs), bias_state]
}

/// Takes a step on a copy of the layer, at another alignment, and returns it with these rows of dx.
fn step(
    cpu: &mut Cpu<'_>,
    op: LinearUpdate,
    factors: [&[f32]; 2],
    layer: &Layer,
    dx_rows: Option<Range<usize>>,
) -> (Layer, Guarded) {
    let offset = cpu.threads() + dx_rows.clone().map_or(0, |rows| rows.end);
    let mut new = layer.each_ref().map(|old| Guarded::new(old, (offset + old.len()) % 16));
    let [weight, state, bias, bias_state] = new.each_mut().map(|array| &mut **array);
    let mut dx = Guarded::poisoned(dx_rows.clone().map_or(0, |rows| rows.len() * op.in_features));
    let op = dx_rows.clone().map_or(op, |rows| op.with_dx_rows(rows).unwrap());
    let [x, dz] = factors.map(|factor| Guarded::new(factor, offset % 16));
    let trainable = Trainable::new(weight, state).with_bias(bias, bias_state);
    let wanted = dx_rows.map(|_| &mut *dx);
    cpu.linear_update(&op, STEP, LR, Factors::new(&x, &dz), trainable, wanted).unwrap();
    (new, dx)
}

fn some_rows(dice: &mut Dice, rows: usize) -> Range<usize> {
    let start = dice.roll(0..=rows);
    start..dice.roll(start..=rows)
}

/// The exact weights and state after a step. Each one's terms are its old value and its change.
fn exact_step(op: Optimizer, weights: &[f32], state: &[f32], gradients: &[f64]) -> [Vec<Sum>; 2] {
    let (mut new_weights, mut new_state) = (Vec::new(), vec![Sum::default(); state.len()]);
    let change = |old: f64, new: f64, gradient: f64| Sum {
        value: new,
        size: old.abs() + (new - old).abs() + LR * gradient.abs(),
    };
    for (index, (&old, &gradient)) in weights.iter().zip(gradients).enumerate() {
        let places = [index, index + weights.len()];
        let before = places.map(|place| state.get(place).map_or(0.0, |&it| f64::from(it)));
        let (mut weight, mut after) = (f64::from(old), before);
        reference(op.0, STEP as i32, LR, &mut weight, gradient, &mut after);
        new_weights.push(change(old.into(), weight, 1.0));
        for moment in (0..2).filter(|&moment| places[moment] < state.len()) {
            new_state[places[moment]] = change(before[moment], after[moment], gradient);
        }
    }
    [new_weights, new_state]
}

/// The factors are coarse, so that the gradient is exact and only the step rounds.
fn check(dice: &mut Dice, [rows, ins, outs]: [usize; 3], optimizer: Optimizer) {
    let op = LinearUpdate::new(rows, ins, outs, optimizer).unwrap();
    let (x, dz) = (coarse(dice, rows * ins), coarse(dice, rows * outs));
    let old = layer(dice, optimizer, ins, outs);
    let dx_rows = if dice.flip() { 0..rows } else { some_rows(dice, rows) };

    let (mut dw, mut db) = (vec![0.0; outs * ins], vec![0.0; outs]);
    let mut dx_sums = vec![Sum::default(); rows * ins];
    for (row, out) in (0..rows).flat_map(|row| (0..outs).map(move |out| (row, out))) {
        let dz = f64::from(dz[row * outs + out]);
        db[out] += dz;
        for i in 0..ins {
            dw[out * ins + i] += dz * f64::from(x[row * ins + i]);
            dx_sums[row * ins + i].add(dz, old[0][out * ins + i]);
        }
    }
    let expected = [
        exact_step(optimizer, &old[0], &old[1], &dw),
        exact_step(optimizer, &old[2], &old[3], &db),
    ];

    on_every_cpu(|cpu| {
        let (new, dx) = step(cpu, op, [&x, &dz], &old, Some(dx_rows.clone()));
        let name = |array| format!("{array} of {op:?} with dx {dx_rows:?}");
        assert_close(&name("dx"), &dx, &dx_sums[dx_rows.start * ins..dx_rows.end * ins]);
        let arrays = ["the weight", "its state", "the bias", "the bias's state"];
        for ((array, actual), expected) in arrays.iter().zip(&new).zip(expected.as_flattened()) {
            assert_close(&name(array), actual, expected);
        }
    });
}

/// Shapes that reach each way of cutting the work.
pub const CUTS: [[usize; 3]; 8] = [
    // Few rows: threads share the columns, in several blocks; or W's rows, with a long sum for dx.
    [16, 4500, 9],
    [3, 70, 2101],
    [5, 2100, 61],
    // Many rows: blocks narrower than W, and a weight too large to be taken as cached.
    [19, 4200, 13],
    [17, 1030, 515],
    // Several blocks of depth, and of the bias's rows.
    [1200, 75, 20],
    [600, 9, 130],
    // Several bands of the bias.
    [2, 3, 4500],
];

#[test]
fn random_shapes_match_the_reference() {
    let mut dice = Dice::new(11);
    for optimizer in optimizers() {
        check(&mut dice, [0, 70, 3], optimizer);
        check(&mut dice, [0, 5, 9], optimizer);
        for _ in 0..12 {
            let rows = dice.size(&[1..=4, 1..=18, 15..=50]);
            let sizes = [rows, dice.size(&[1..=40, 30..=300]), dice.size(&[1..=9, 1..=110])];
            check(&mut dice, sizes, optimizer);
        }
    }
    for (sizes, optimizer) in CUTS.into_iter().zip(optimizers().into_iter().cycle()) {
        check(&mut dice, sizes, optimizer);
    }
}

/// So many sums wait for the last block of depth that they are taken in two boxes.
#[test]
fn sums_that_overfill_the_scratch_match_a_separate_step() {
    use crate::ops::{Gradients, Linear, Parameters, Saved};
    let ([rows, ins, outs], mut dice) = ([580, 192, 1400], Dice::new(12));
    let (adam, mut cpu) = (Optimizer::adam(Adam::default()).unwrap(), Cpu::new(1).unwrap());
    cpu.engine.level_2_bytes = 512 << 10;
    let (x, dz) = (coarse(&mut dice, rows * ins), coarse(&mut dice, rows * outs));
    let mut layer = layer(&mut dice, adam, ins, outs);
    let op = LinearUpdate::new(rows, ins, outs, adam).unwrap();
    let (new, _) = step(&mut cpu, op, [&x, &dz], &layer, None);

    let ([weight, state, ..], mut dw) = (&mut layer, vec![0.0; outs * ins]);
    let (op, saved) =
        (Linear::new(rows, ins, outs).unwrap(), Saved::new(&x, Parameters::new(weight), &dz));
    cpu.linear_backward(&op, saved, &dz, None, Some(Gradients::new(&mut dw))).unwrap();
    cpu.update(&adam, STEP, LR, weight, &dw, state).unwrap();
    assert!(*new[0] == **weight && *new[1] == **state);
}

/// Plain vectors do not fuse their multiply-adds, so the sets are compared in each form apart.
#[test]
fn the_new_bits_depend_only_on_the_factors() {
    let mut dice = Dice::new(13);
    let shapes = CUTS.into_iter().chain([[1, 45, 7], [40, 100, 100]]);
    for ([rows, ins, outs], optimizer) in shapes.zip(optimizers().into_iter().cycle().skip(2)) {
        let op = LinearUpdate::new(rows, ins, outs, optimizer).unwrap();
        let (x, dz) = (dice.tensor(rows * ins), dice.tensor(rows * outs));
        let old = layer(&mut dice, optimizer, ins, outs);
        let mut firsts = HashMap::new();
        on_every_cpu(|cpu| {
            let dx_rows = [None, Some(0..rows), Some(some_rows(&mut dice, rows))];
            let (new, _) = step(cpu, op, [&x, &dz], &old, dice.pick(&dx_rows));
            let bits: Vec<_> = new.iter().flat_map(|it| it.iter().map(|it| it.to_bits())).collect();
            let is_portable = cpu.instruction_set() == InstructionSet::Portable;
            let first = firsts.entry((cpu.engine.isa.is_emulated(), is_portable));
            assert!(*first.or_insert_with(|| bits.clone()) == bits, "{op:?}");
        });
    }
}

/// Arrays that lie 256 MiB apart take another path. The pages between them are never touched.
#[test]
fn crowded_arrays_get_the_same_bits() {
    const APART: usize = 1 << 26;
    let (mut dice, mut all) = (Dice::new(16), vec![0.0; APART + (1 << 18)]);
    for ([rows, ins, outs], adam) in
        [[2, 9001, 5], [5, 70, 31], [20, 700, 19]].into_iter().zip(&optimizers()[1..])
    {
        let op = LinearUpdate::new(rows, ins, outs, *adam).unwrap();
        let (x, dz) = (dice.tensor(rows * ins), dice.tensor(rows * outs));
        let old = layer(&mut dice, *adam, ins, outs);
        on_every_cpu(|cpu| {
            let (new, expected_dx) = step(cpu, op, [&x, &dz], &old, Some(0..rows));
            let (weight, state) = all.split_at_mut(APART);
            let (weight, state) = (&mut weight[..old[0].len()], &mut state[..old[1].len()]);
            weight.copy_from_slice(&old[0]);
            state.copy_from_slice(&old[1]);
            let (layer, mut dx) = (Trainable::new(&mut *weight, state), Guarded::poisoned(x.len()));
            cpu.linear_update(&op, STEP, LR, Factors::new(&x, &dz), layer, Some(&mut dx)).unwrap();
            assert!(*weight == *new[0] && *state == *new[1] && *dx == *expected_dx, "{op:?}");
        });
    }
}

#[test]
fn long_sums_keep_their_digits() {
    let (sgd, long) = (Optimizer::sgd(Sgd::default()).unwrap(), 200_000);
    let mut cpu = Cpu::new(1).unwrap();
    for [rows, ins, outs] in [[long, 2, 2], [1, 32, long]] {
        let op = LinearUpdate::new(rows, ins, outs, sgd).unwrap();
        let old = [outs * ins, 0, outs, 0].map(|len| Guarded::new(&vec![1.0; len], 0));
        let factors = [&*vec![1.0; rows * ins], &vec![0.1; rows * outs]];
        let ([weight, _, bias, _], dx) = step(&mut cpu, op, factors, &old, Some(0..1));
        assert_long_sums(&[weight[0], bias[0]], 1.0 - LR * 0.1 * rows as f64);
        assert_long_sums(&dx, 0.1 * outs as f64);
    }
}

#[test]
fn a_nan_reaches_only_what_depends_on_it() {
    let (adam, [ins, outs]) = (Optimizer::adam(Adam::default()).unwrap(), [75, 7]);
    let mut dice = Dice::new(14);
    for rows in [3, 20] {
        let op = LinearUpdate::new(rows, ins, outs, adam).unwrap();
        let (mut x, mut dz) = (dice.tensor(rows * ins), dice.tensor(rows * outs));
        (x[ins + 74], dz[2 * outs + 5]) = (f32::NAN, f32::NAN);
        let old = layer(&mut dice, adam, ins, outs);
        on_every_cpu(|cpu| {
            let ([weight, _, bias, _], dx) = step(cpu, op, [&x, &dz], &old, Some(0..rows));
            let only = |values: &[f32], is_nan: &dyn Fn(usize) -> bool| {
                values.iter().enumerate().all(|(at, value)| value.is_nan() == is_nan(at))
            };
            assert!(only(&weight, &|at| at % ins == 74 || at / ins == 5));
            assert!(only(&bias, &|at| at == 5) && only(&dx, &|at| at / ins == 2));
        });
    }
}

#[test]
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
fn denormal_factors_and_moments_count_as_zero() {
    let (adam, [ins, outs]) = (Optimizer::adam(Adam::default()).unwrap(), [1000, 100]);
    let filled = |value, len| Guarded::new(&vec![value; len], 0);
    let old = [outs * ins, outs].map(|len| [filled(1.0, len), filled(1e-40, 2 * len)]);
    let old: &Layer = old.as_flattened().try_into().unwrap();
    for rows in [2, 20] {
        let op = LinearUpdate::new(rows, ins, outs, adam).unwrap();
        let (x, dz) = (filled(1e30, rows * ins), filled(1e-40, rows * outs));
        on_every_cpu(|cpu| {
            let ([weight, state, bias, bias_state], dx) = step(cpu, op, [&x, &dz], old, Some(0..1));
            assert!(weight.iter().chain(&*bias).all(|&weight| weight == 1.0));
            assert!(state.iter().chain(&*bias_state).chain(&*dx).all(|zero| zero.to_bits() == 0));
        });
    }
}

#[test]
fn a_lent_workspace_may_hold_anything_and_must_be_long_enough() {
    let (adam, mut dice) = (Optimizer::adam(Adam::default()).unwrap(), Dice::new(15));
    let mut own = Cpu::new(2).unwrap();
    for [rows, ins, outs] in [[3, 70, 2101], [600, 45, 30]] {
        let op = LinearUpdate::new(rows, ins, outs, adam).unwrap();
        let (x, dz) = (dice.tensor(rows * ins), dice.tensor(rows * outs));
        let old = layer(&mut dice, adam, ins, outs);
        let mut workspace = Guarded::poisoned(own.linear_update_workspace(&op));
        let lent = step(&mut own.with_workspace(&mut workspace), op, [&x, &dz], &old, Some(0..3));
        let ([weight, ..], dx) = step(&mut own, op, [&x, &dz], &old, Some(0..3));
        assert!(*lent.0[0] == *weight && *lent.1 == *dx);

        let [mut weight, mut state, ..] = old;
        let (factors, layer) = (Factors::new(&*x, &dz), Trainable::new(&mut *weight, &mut state));
        let mut short = own.with_workspace(&mut workspace[1..]);
        assert_refused(short.linear_update(&op, 1, LR, factors, layer, None), "the workspace has");
    }
}

#[test]
fn wrong_sizes_and_settings_are_refused_before_anything_changes() {
    let op = LinearUpdate::new(2, 2, 1, Optimizer::adam(Adam::default()).unwrap()).unwrap();
    assert_refused(op.with_dx_rows(1..3), "dx cannot have rows 1..3");
    let (op, mut cpu) = (op.with_dx_rows(1..2).unwrap(), Cpu::new(1).unwrap());
    for (step, lr, lens, words) in [
        (0, LR, [4, 2, 2, 4, 1, 2, 2], "linear_update: steps are counted from 1"),
        (1, f64::NAN, [4, 2, 2, 4, 1, 2, 2], "lr NaN"),
        (1, LR, [3, 2, 2, 4, 1, 2, 2], "x has 3"),
        (1, LR, [4, 1, 2, 4, 1, 2, 2], "dz has 1"),
        (1, LR, [4, 2, 1, 4, 1, 2, 2], "the weight has 1"),
        (1, LR, [4, 2, 2, 2, 1, 2, 2], "the weight's state has 2"),
        (1, LR, [4, 2, 2, 4, 2, 2, 2], "the bias has 2"),
        (1, LR, [4, 2, 2, 4, 1, 1, 2], "the bias's state has 1"),
        (1, LR, [4, 2, 2, 4, 1, 2, 4], "dx has 4"),
    ] {
        let mut arrays = lens.map(|len| vec![1.0; len]);
        let [x, dz, weight, state, bias, bias_state, dx] = arrays.each_mut().map(|it| &mut it[..]);
        let layer = Trainable::new(weight, state).with_bias(bias, bias_state);
        assert_refused(
            cpu.linear_update(&op, step, lr, Factors::new(x, dz), layer, Some(dx)),
            words,
        );
        assert!(arrays.iter().flatten().all(|&value| value == 1.0));
    }
}
