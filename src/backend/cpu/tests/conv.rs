use super::*;
use crate::ops::{Conv2d, Gradients, Layout, Parameters};

pub struct Case {
    pub op: Conv2d,
    pub x: Guarded,
    pub weight: Guarded,
    pub bias: Option<Guarded>,
    pub dy: Guarded,
    /// What dW and db hold beforehand, if they are to be added to.
    pub old: Option<[Guarded; 2]>,
    /// Y, dX, dW and db.
    pub expected: [Vec<Sum>; 4],
}

/// Every index of a four-dimensional array.
fn indices([a, b, c, d]: [usize; 4]) -> impl Iterator<Item = [usize; 4]> {
    (0..a * b * c * d).map(move |at| [at / (b * c * d), at / (c * d) % b, at / d % c, at % d])
}

pub fn case(dice: &mut Dice, op: Conv2d) -> Case {
    let [x, weight, dy] =
        [op.input_len(), op.weight_len(), op.output_len()].map(|len| dice.tensor(len));
    let bias = dice.flip().then(|| dice.tensor(op.out_channels));
    let old = dice.flip().then(|| [weight.len(), op.out_channels].map(|len| dice.tensor(len)));
    let mut expected =
        [dy.len(), x.len(), weight.len(), op.out_channels].map(|len| vec![Sum::default(); len]);
    for (expected, old) in expected[2..].iter_mut().zip(old.iter().flatten()) {
        *expected = old.iter().map(|&value| Sum::of(value)).collect();
    }

    let at = |[_, channels, height, width]: [usize; 4], [n, c, h, w]: [usize; 4]| match op.layout {
        Layout::Nchw => ((n * channels + c) * height + h) * width + w,
        Layout::Nhwc => ((n * height + h) * width + w) * channels + c,
    };
    let [y_sums, dx_sums, dw_sums, db_sums] = &mut expected;
    let [_, ins, kh, kw] = op.weight_shape();
    for [n, out, oh, ow] in indices(op.output_shape()) {
        let y_at = at(op.output_shape(), [n, out, oh, ow]);
        y_sums[y_at] = Sum::of(bias.as_ref().map_or(0.0, |bias| bias[out]));
        db_sums[out].add(dy[y_at], 1.0);
        for [_, c, i, j] in indices([1, ins, kh, kw]) {
            let h = (oh * op.stride[0] + i * op.dilation[0]).wrapping_sub(op.padding[0]);
            let w = (ow * op.stride[1] + j * op.dilation[1]).wrapping_sub(op.padding[1]);
            if h < op.input[0] && w < op.input[1] {
                let channel = out / (op.out_channels / op.groups) * ins + c;
                let x_at = at(op.input_shape(), [n, channel, h, w]);
                let w_at = at(op.weight_shape(), [out, c, i, j]);
                y_sums[y_at].add(x[x_at], weight[w_at]);
                dx_sums[x_at].add(dy[y_at], weight[w_at]);
                dw_sums[w_at].add(dy[y_at], x[x_at]);
            }
        }
    }
    Case { op, x, weight, bias, dy, old, expected }
}

/// Y, dX, dW and db. Exactly the stated workspace, whatever it holds, must serve every pass.
pub fn results(
    cpu: &Cpu<'_>,
    workspace: &mut [f32],
    Case { op, x, weight, bias, dy, old, expected }: &Case,
) -> impl Iterator<Item = (&'static str, Guarded)> + use<> {
    let start = workspace.len() - cpu.conv2d_workspace(op);
    let mut cpu = cpu.with_workspace(&mut workspace[start..]);
    let [mut y, mut dx, dw, db] = expected.each_ref().map(|sums| Guarded::poisoned(sums.len()));
    let [mut dw, mut db] = old.clone().unwrap_or([dw, db]);
    let gradients = Gradients::new(&mut dw).with_bias(&mut db).accumulate(old.is_some());
    cpu.conv2d_forward(op, x, Parameters { weight, bias: bias.as_deref() }, &mut y).unwrap();
    cpu.conv2d_input_gradient(op, dy, weight, &mut dx).unwrap();
    cpu.conv2d_weight_gradient(op, x, dy, gradients).unwrap();
    ["y", "dx", "dw", "db"].into_iter().zip([y, dx, dw, db])
}

fn check(cases: &[Case]) {
    on_every_cpu(|cpu| {
        let most = cases.iter().map(|case| cpu.conv2d_workspace(&case.op)).max().unwrap();
        let mut workspace = Guarded::poisoned(most);
        for case in cases {
            for ((name, actual), expected) in results(cpu, &mut workspace, case).zip(&case.expected)
            {
                assert_close(&format!("{name} of {:?}", case.op), &actual, expected);
            }
        }
    });
}

pub fn random_case(dice: &mut Dice) -> Option<Case> {
    let (groups, ins, outs) = match dice.roll(0..=4) {
        0 => (dice.roll(2..=40), 1, 1),
        1 => (dice.roll(2..=4), dice.roll(1..=9), dice.roll(1..=20)),
        _ => (1, dice.size(&[1..=4, 1..=40]), dice.size(&[1..=8, 1..=80])),
    };
    let input =
        [dice.pick(&[0, 1, 1, 1, 2, 3]), groups * ins, dice.roll(1..=14), dice.roll(1..=22)];
    let mut pair = |choices: &[usize]| [dice.pick(choices), dice.pick(choices)];
    let op = Conv2d::builder(input, groups * outs, pair(&[1, 2, 3, 3, 4, 5]))
        .stride(pair(&[1, 1, 2, 2, 3, 4, 6]))
        .padding(pair(&[0, 0, 1, 1, 2, 5]))
        .dilation(pair(&[1, 1, 1, 2, 3, 4]))
        .groups(groups)
        .layout(dice.pick(&[Layout::Nhwc, Layout::Nhwc, Layout::Nchw]));
    Some(case(dice, op.build().ok()?))
}

#[test]
fn random_shapes_match_the_reference() {
    let random = |seed| random_case(&mut Dice::new(seed));
    check(&(0..).filter_map(random).take(400).collect::<Vec<_>>());
}

/// Few output channels, and taps of whole vectors.
#[test]
fn weight_gradients_that_read_the_input_in_place_match_the_reference() {
    let random = |seed| {
        let dice = &mut Dice::new(seed);
        let (groups, ins) = (dice.pick(&[1, 1, 2]), dice.pick(&[4, 8, 16, 16, 48, 80]));
        let input = [dice.pick(&[0, 1, 2, 3]), groups * ins, dice.roll(1..=6), dice.roll(4..=14)];
        let outs = groups * dice.size(&[1..=13, 1..=48]);
        let mut pair = |choices: &[usize]| [dice.pick(choices), dice.pick(choices)];
        let op = Conv2d::builder(input, outs, pair(&[1, 2, 4]))
            .stride(pair(&[1, 1, 2, 3]))
            .padding(pair(&[0, 0, 1, 5]))
            .dilation(pair(&[1, 1, 1, 3]))
            .groups(groups);
        Some(case(dice, op.build().ok()?))
    };
    let mut cases: Vec<_> = (0..).filter_map(random).take(60).collect();
    // Several blocks of depth, which threads share: of many short lines, and inside one long line.
    let ops = [
        Conv2d::builder([2, 16, 200, 5], 7, [2, 2]).padding([1, 0]),
        Conv2d::builder([9, 16, 40, 6], 7, [2, 2]).padding([1, 0]),
        Conv2d::builder([1, 16, 2, 1500], 9, [2, 3]).padding([0, 2]),
    ];
    cases.extend(ops.map(|op| case(&mut Dice::new(5), op.build().unwrap())));
    check(&cases);
}

pub fn ops_of_several_blocks() -> [Conv2d; 7] {
    let ops = [
        // Blocks of depth that end inside a tap, in each pass.
        Conv2d::builder([1, 150, 9, 12], 140, [3, 3]).padding([1, 1]),
        Conv2d::builder([2, 64, 20, 20], 64, [3, 3]).padding([1, 1]).stride([2, 2]),
        // A first layer, where threads share the pixels of the weight gradient.
        Conv2d::builder([2, 3, 70, 70], 16, [3, 3]).padding([1, 1]).layout(Layout::Nchw),
        // More pieces of window than are read in place.
        Conv2d::builder([1, 2, 30, 30], 5, [11, 11]).dilation([2, 2]).padding([1, 1]),
        Conv2d::builder([2, 48, 30, 30], 48, [3, 3]).padding([1, 1]).stride([2, 1]).groups(48),
        Conv2d::builder([2, 96, 12, 12], 96, [3, 3]).padding([1, 1]).groups(6),
        // A batch past the limits of a GPU's grid.
        Conv2d::builder([140_000, 1, 2, 2], 1, [2, 1]),
    ];
    ops.map(|op| op.build().unwrap())
}

#[test]
fn shapes_of_several_blocks_match_the_reference() {
    let mut dice = Dice::new(3);
    check(&ops_of_several_blocks().map(|op| case(&mut dice, op)));
}

#[test]
fn long_sums_of_one_sign_do_not_drift() {
    let pixels = 1 << 20;
    let (x, dy) = (vec![1.0; 2 * pixels], vec![0.1; 2 * pixels]);
    on_every_cpu(|cpu| {
        for groups in [1, 2] {
            let op = Conv2d::builder([16, 2, 256, 256], 2, [1, 1]).groups(groups).build().unwrap();
            let (mut dw, mut db) = (vec![0.0; op.weight_len()], vec![0.0; 2]);
            cpu.conv2d_weight_gradient(&op, &x, &dy, Gradients::new(&mut dw).with_bias(&mut db))
                .unwrap();
            assert_long_sums(&[dw, db].concat(), 0.1 * pixels as f64);
        }
    });
}

#[test]
fn long_sums_over_short_lines_do_not_drift() {
    let op = Conv2d::builder([1, 16, 250_000, 4], 1, [1, 1]).build().unwrap();
    let (x, dy) = (vec![0.61; op.input_len()], vec![1.0; op.output_len()]);
    on_every_cpu(|cpu| {
        let mut dw = [0.0; 16];
        cpu.conv2d_weight_gradient(&op, &x, &dy, Gradients::new(&mut dw)).unwrap();
        assert_long_sums(&dw, 0.61e6);
    });
}

#[test]
fn pixels_that_a_stride_leaves_over_get_no_gradient() {
    let op = Conv2d::builder([1, 1, 3, 4], 1, [3, 3]).stride([2, 2]).build().unwrap();
    on_every_cpu(|cpu| {
        let mut dx = [f32::NAN; 12];
        cpu.conv2d_input_gradient(&op, &[1.0], &[1.0; 9], &mut dx).unwrap();
        assert_eq!(dx[..], [1.0, 1.0, 1.0, 0.0].repeat(3));
    });
}

#[test]
fn a_kernel_that_is_not_square_gets_its_gradient() {
    let op = Conv2d::builder([1, 1, 2, 3], 1, [1, 2]).build().unwrap();
    on_every_cpu(|cpu| {
        let (x, mut dw) = ([1.0, 2.0, 3.0, 4.0, 5.0, 6.0], [0.0; 2]);
        cpu.conv2d_weight_gradient(&op, &x, &[1.0; 4], Gradients::new(&mut dw)).unwrap();
        assert_eq!(dw, [12.0, 16.0]);
    });
}

#[test]
fn a_strided_input_gradient_multiplies_each_tap_once() {
    let op =
        Conv2d::builder([1, 1, 8, 8], 1, [3, 3]).stride([2, 2]).padding([1, 1]).build().unwrap();
    let phases = crate::backend::phase::Phase::all(op);
    let products: usize = phases.map(|phase| phase.window.rows() * phase.window.columns()).sum();
    assert_eq!(products, 4 * 4 * 9);
}

#[test]
fn an_input_of_over_two_to_the_31_elements_is_right() {
    // Only the pages that are touched take memory.
    let (height, width) = (3 << 14, 1 << 16);
    let mut x =
        memmap2::MmapOptions::new().len(4 * height * width).no_reserve_swap().map_anon().unwrap();
    let x: &mut [f32] = bytemuck::cast_slice_mut(&mut x);
    x[(height - 1) * width + 1] = 5.0;
    let op = Conv2d::builder([1, 1, height, width], 1, [1, 2]).stride([height - 1, width]);
    let op = op.build().unwrap();
    on_every_cpu(|cpu| {
        let (mut y, mut dw) = ([f32::NAN; 2], [f32::NAN; 2]);
        cpu.conv2d_forward(&op, x, Parameters::new(&[1.0, 2.0]), &mut y).unwrap();
        cpu.conv2d_weight_gradient(&op, x, &[1.0, 3.0], Gradients::new(&mut dw)).unwrap();
        assert_eq!((y, dw), ([0.0, 10.0], [0.0, 15.0]));
    });
}

#[test]
fn wrong_sizes_are_refused() {
    let op = Conv2d::builder([1, 4, 4, 4], 6, [3, 3]);
    assert_refused(op.dilation([2, 2]).build(), "larger than its padded 4×4 input");
    assert_refused(op.groups(4).build(), "groups 4 must divide");
    assert_refused(op.stride([1, 0]).build(), "stride [1, 0] must be from 1");
    assert_refused(op.build().unwrap().with_batch(usize::MAX), "2^48");
    let (op, mut cpu) = (op.build().unwrap(), Cpu::new(1).unwrap());
    let parameters = Parameters::new(&[0.0; 216]);
    assert_refused(cpu.conv2d_forward(&op, &[0.0; 63], parameters, &mut [0.0; 24]), "63 elements");
    let short_bias = parameters.with_bias(&[0.0; 5]);
    assert_refused(
        cpu.conv2d_forward(&op, &[0.0; 64], short_bias, &mut [0.0; 24]),
        "the bias has 5",
    );
    assert_refused(
        cpu.conv2d_input_gradient(&op, &[0.0; 24], &[0.0; 9], &mut [0.0; 64]),
        "the weight",
    );
}
