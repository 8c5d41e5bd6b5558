use super::super::math;
use super::*;
use crate::ops::Activation;

pub const ACTIVATIONS: [Activation; 6] = [
    Activation::Relu,
    Activation::LeakyRelu(0.2),
    Activation::LeakyRelu(0.0),
    Activation::LeakyRelu(-0.5),
    Activation::LeakyRelu(3.0),
    Activation::Sigmoid,
];

/// The activation's value and slope.
pub fn reference(op: Activation, x: f64) -> (f64, f64) {
    match op {
        Activation::Sigmoid => (1.0 / (1.0 + (-x).exp()), 0.25 / (x / 2.0).cosh().powi(2)),
        _ if x > 0.0 => (x, 1.0),
        Activation::Relu => (0.0, 0.0),
        Activation::LeakyRelu(slope) => (x * f64::from(slope), slope.into()),
    }
}

#[test]
fn activations_match_the_reference() {
    let mut dice = Dice::new(4);
    for len in [0, 1, 17, 100_003] {
        let (mut x, dy) = (dice.tensor(len), dice.tensor(len));
        x.iter_mut().for_each(|x| *x *= dice.pick(&[0.0, 1.0, 10.0, 80.0, 1e30]));
        for op in ACTIVATIONS {
            let exact = x.iter().zip(dy.iter()).map(|(&x, &dy)| {
                let ((value, slope), dy) = (reference(op, x.into()), f64::from(dy));
                // Sigmoid's slope is y − y², from a rounded y.
                let size = if op == Activation::Sigmoid { value * dy } else { slope * dy };
                (Sum::of(value), Sum { value: slope * dy, size: size.abs() })
            });
            let (values, gradients): (Vec<_>, Vec<_>) = exact.unzip();
            on_every_cpu(|cpu| {
                let (mut y, mut dx) = (Guarded::poisoned(len), Guarded::poisoned(len));
                cpu.activation_forward(op, &x, &mut y).unwrap();
                cpu.activation_backward(op, &x, &dy, &mut dx).unwrap();
                assert_close(&format!("y of {op:?}"), &y, &values);
                assert_close(&format!("dx of {op:?}"), &dx, &gradients);
            });
        }
    }
}

#[test]
fn nan_comes_out_and_infinities_saturate() {
    on_every_cpu(|cpu| {
        let (x, mut y) = ([f32::NAN, f32::NEG_INFINITY, f32::INFINITY].repeat(11), [0.0; 33]);
        for op in ACTIVATIONS {
            cpu.activation_forward(op, &x, &mut y).unwrap();
            assert!(y.iter().step_by(3).all(|y| y.is_nan()), "{op:?}");
            if matches!(op, Activation::Relu | Activation::Sigmoid) {
                let top = if op == Activation::Relu { f32::INFINITY } else { 1.0 };
                assert!(y.chunks(3).all(|y| y[1..] == [0.0, top]), "{op:?}");
            }
        }
    });
}

#[test]
fn logarithms_are_accurate_over_their_whole_range() {
    for bits in (f32::MIN_POSITIVE.to_bits()..f32::MAX.to_bits()).step_by(10_007) {
        let x = f32::from_bits(bits);
        assert_close("ln", &[math::ln(x)], &[Sum::of(f64::from(x).ln())]);
        for x in [x, -x].into_iter().filter(|x| (-0.5..=1.0).contains(x)) {
            assert_close("ln_1p", &[math::ln_1p(x)], &[Sum::of(f64::from(x).ln_1p())]);
        }
    }
}

#[test]
fn transposes_move_every_element() {
    let mut dice = Dice::new(5);
    for [batch, rows, columns] in [[0, 3, 4], [2, 1, 9], [3, 17, 5], [2, 3, 20_000], [1, 300, 333]]
    {
        let from = dice.tensor(batch * rows * columns);
        let source = |at: usize| {
            at / (rows * columns) * rows * columns + at % rows * columns + at / rows % columns
        };
        let expected: Vec<_> = (0..from.len()).map(|at| from[source(at)]).collect();
        on_every_cpu(|cpu| {
            let mut to = Guarded::poisoned(from.len());
            cpu.engine.transpose([rows, columns], &from, &mut to);
            assert_eq!(*to, expected[..]);
        });
    }
}

#[test]
fn wrong_lengths_are_refused() {
    let mut cpu = Cpu::new(1).unwrap();
    assert_refused(cpu.activation_forward(Activation::Relu, &[0.0; 3], &mut [0.0; 2]), "y has 2");
    let result = cpu.activation_backward(Activation::Relu, &[0.0; 3], &[0.0], &mut [0.0; 3]);
    assert_refused(result, "dy has 1");
}
