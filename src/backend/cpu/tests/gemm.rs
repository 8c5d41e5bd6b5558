use super::*;
use crate::ops::Gemm;

pub struct Case {
    pub op: Gemm,
    pub tensors: [Guarded; 3],
    pub expected: Vec<Sum>,
}

pub fn case(dice: &mut Dice, [m, n, k]: [usize; 3], transposed: [bool; 2], batch: usize) -> Case {
    let stored = |rows, columns, flip| if flip { (columns, rows) } else { (rows, columns) };
    let shapes = [stored(m, k, transposed[0]), stored(k, n, transposed[1]), (m, n)];
    let rows = shapes.map(|(_, columns)| columns + dice.pick(&[0, 0, 1, 19]));
    let mut batches = [0, 1, 2].map(|i| shapes[i].0 * rows[i] + dice.pick(&[0, 5]));
    if dice.flip() {
        batches[dice.roll(0..=1)] = 0;
    }
    let (alpha, beta) = (dice.pick(&[1.0, 1.0, -0.75]), dice.pick(&[0.0, 0.0, 1.0, 0.5]));
    let op = Gemm::builder(m, n, k).transpose_a(transposed[0]).transpose_b(transposed[1]);
    let op = op.row_strides(rows).batch(batch).batch_strides(batches).alpha(alpha).beta(beta);

    let [a, b, mut c] = [0, 1, 2].map(|i| {
        let (height, width) = shapes[i];
        let empty = height * width == 0;
        dice.tensor(if empty {
            0
        } else {
            (batch - 1) * batches[i] + (height - 1) * rows[i] + width
        })
    });
    // The gaps between rows must stay exactly as they are.
    let mut expected: Vec<_> =
        c.iter().map(|&value| Sum { value: value.into(), size: 0.0 }).collect();
    for item in 0..batch {
        let at = |operand: usize, row, column| {
            let (row, column) = stored(row, column, transposed.get(operand) == Some(&true));
            item * batches[operand] + row * rows[operand] + column
        };
        for (i, j) in (0..m).flat_map(|i| (0..n).map(move |j| (i, j))) {
            let mut sum = Sum::of(beta * c[at(2, i, j)]);
            (0..k).for_each(|p| {
                sum.add(f64::from(alpha) * f64::from(a[at(0, i, p)]), b[at(1, p, j)])
            });
            expected[at(2, i, j)] = sum;
            if beta == 0.0 {
                c[at(2, i, j)] = f32::NAN;
            }
        }
    }
    Case { op: op.build().unwrap(), tensors: [a, b, c], expected }
}

fn check(cases: &[Case]) {
    on_every_cpu(|cpu| {
        for Case { op, tensors: [a, b, c], expected } in cases {
            let (mut first, mut second) = (c.clone(), c.clone());
            cpu.gemm(op, a, b, &mut first).unwrap();
            assert_close(&format!("{op:?}"), &first, expected);
            cpu.gemm(op, a, b, &mut second).unwrap();
            assert_eq!(*first, *second, "a repeated product must give the same bits");
        }
    });
}

pub fn random_case(dice: &mut Dice) -> Case {
    let sizes = [(); 3].map(|()| dice.size(&[0..=9, 1..=40, 1..=150]));
    let (transposed, batch) = ([dice.flip(), dice.flip()], dice.pick(&[1, 1, 2, 5]));
    case(dice, sizes, transposed, batch)
}

#[test]
fn random_shapes_match_the_reference() {
    check(&(0..400).map(|seed| random_case(&mut Dice::new(seed))).collect::<Vec<_>>());
}

#[test]
fn shapes_of_several_blocks_match_the_reference() {
    let mut dice = Dice::new(1);
    // Deep, wide, tall, and so deep that threads share k. Then the thin paths' own blocks.
    let shapes = [[50, 330, 1200], [13, 9000, 3], [700, 20, 70], [17, 33, 20_000]];
    let thin = [[3, 21, 17_000], [8, 9000, 35], [900, 2, 300], [1, 1, 70_000]];
    let mut cases = Vec::new();
    for shape in
        shapes.into_iter().chain(thin).chain((1..=11).chain([16, 17]).map(|m| [m, 301, 403]))
    {
        for transposed in [[false, false], [false, true], [true, false], [true, true]] {
            cases.push(case(&mut dice, shape, transposed, 1));
        }
    }
    cases.push(case(&mut dice, [4, 300, 200], [false, true], 7));
    check(&cases);
}

#[test]
fn a_tall_product_in_the_widest_blocks_matches_the_reference() {
    let Case { op, tensors: [a, b, mut c], expected } =
        case(&mut Dice::new(2), [770, 512, 512], [false, true], 1);
    let mut cpu = Cpu::with_instruction_set(1, crate::InstructionSet::Avx2).unwrap();
    // All of B is then one block, which fills the room for it.
    cpu.engine.level_2_bytes = 512 << 10;
    cpu.gemm(&op, &a, &b, &mut c).unwrap();
    assert_close("a tall product", &c, &expected);
}

#[test]
fn alpha_of_zero_ignores_a_and_b() {
    let op = Gemm::builder(1, 1, 1).alpha(0.0).beta(2.0).build().unwrap();
    on_every_cpu(|cpu| {
        let mut c = [3.0];
        cpu.gemm(&op, &[f32::NAN], &[f32::INFINITY], &mut c).unwrap();
        assert_eq!(c, [6.0]);
    });
}

#[test]
fn a_batch_may_lie_side_by_side_in_c() {
    let op = Gemm::builder(2, 1, 1).batch(2).row_strides([1, 1, 2]).batch_strides([2, 1, 1]);
    let mut c = [0.0; 4];
    Cpu::new(1)
        .unwrap()
        .gemm(&op.build().unwrap(), &[1.0, 2.0, 3.0, 4.0], &[1.0, 10.0], &mut c)
        .unwrap();
    assert_eq!(c, [1.0, 30.0, 2.0, 40.0]);
}

#[test]
fn offsets_past_two_to_the_31_are_right() {
    // Only the pages that are touched take memory.
    const STRIDE: usize = (1 << 28) + 3;
    let (m, n, k) = (10, 10, 40);
    let mut flat =
        memmap2::MmapOptions::new().len(4 * 10 * STRIDE).no_reserve_swap().map_anon().unwrap();
    let flat: &mut [f32] = bytemuck::cast_slice_mut(&mut flat);
    for row in 0..m {
        flat[row * STRIDE..][..k].fill(row as f32);
    }
    on_every_cpu(|cpu| {
        for m in [m, 2] {
            let op = Gemm::builder(m, n, k).transpose_b(true).row_strides([STRIDE, STRIDE, n]);
            let mut c = vec![0.0; m * n];
            cpu.gemm(&op.build().unwrap(), flat, flat, &mut c).unwrap();
            assert_eq!(c, (0..m * n).map(|at| (at / n * (at % n) * k) as f32).collect::<Vec<_>>());
        }
    });
}

#[test]
fn a_lent_workspace_of_the_stated_size_is_enough_at_any_alignment() {
    let Case { op, tensors: [a, b, c], expected } =
        case(&mut Dice::new(2), [40, 70, 3000], [true; 2], 1);
    on_every_cpu(|cpu| {
        let len = cpu.gemm_workspace(&op);
        let (mut workspace, mut c) = (Guarded::new(&vec![f32::NAN; len], 1), c.clone());
        assert_refused(
            cpu.with_workspace(&mut workspace[1..]).gemm(&op, &a, &b, &mut c),
            "workspace",
        );
        cpu.with_workspace(&mut workspace).gemm(&op, &a, &b, &mut c).unwrap();
        assert_close("lent", &c, &expected);
    });
}

#[test]
fn wrong_sizes_are_refused() {
    assert_refused(Gemm::builder(2, 3, 4).row_strides([3, 3, 3]).build(), "A's row stride 3");
    assert_refused(Gemm::builder(2, 3, 4).batch(2).batch_strides([0, 0, 5]).build(), "overlap");
    assert_refused(Gemm::builder(usize::MAX, 2, 2).build(), "2^48");
    assert_refused(Gemm::builder(1, 1, 1).batch(3).batch_strides([usize::MAX; 3]).build(), "2^48");
    let op = Gemm::builder(2, 3, 4).build().unwrap();
    let result = Cpu::new(1).unwrap().gemm(&op, &[0.0; 8], &[0.0; 11], &mut [0.0; 6]);
    assert_refused(result, "B has 11 elements, but its sizes and strides need 12");
}

#[test]
fn empty_operands_are_not_touched() {
    let shallow = Gemm::builder(2, 2, 0).batch(3).batch_strides([usize::MAX, 0, 4]);
    let no_rows = Gemm::builder(0, 2, 20_000).transpose_b(true);
    on_every_cpu(|cpu| {
        let mut c = [f32::NAN; 12];
        cpu.gemm(&shallow.build().unwrap(), &[], &[], &mut c).unwrap();
        cpu.gemm(&no_rows.build().unwrap(), &[], &vec![1.0; 40_000], &mut c).unwrap();
        assert_eq!(c, [0.0; 12]);
    });
}

#[test]
fn long_sums_of_one_sign_do_not_drift() {
    let (n, k) = (32, 1 << 18);
    let (a, b) = (vec![0.1; 9 * k], vec![1.0; n * k]);
    on_every_cpu(|cpu| {
        for (m, transposed) in [(1, false), (1, true), (9, false)] {
            let (op, mut c) = (Gemm::builder(m, n, k).transpose_b(transposed), vec![0.0; m * n]);
            cpu.gemm(&op.build().unwrap(), &a, &b, &mut c).unwrap();
            assert_long_sums(&c, 0.1 * k as f64);
        }
    });
}
