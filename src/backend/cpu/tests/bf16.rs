//! The kernels on `bf16` activations, widened and in pairs. The reference has the rounded operands,
//! so a result is right only if it is the rounding of a sum that an `f32` result could be.

use std::collections::HashMap;

use super::super::isa::Kernel;
use super::super::vector::{MAX_LANES, Vector};
use super::*;
use crate::doctor::Subject;
use crate::ops::{
    Activation, Adam, Factors, Gemm, Gradients, Linear, LinearUpdate, Optimizer, Parameters,
    Trainable,
};
use crate::tensor::bf16;

fn in_pairs(threads: usize) -> Cpu<'static> {
    Cpu::with_isa(threads, Isa::emulating_pairs()).unwrap()
}

/// Each native set, and AVX-512's tiles over plain vectors, with and without pairs and AMX.
fn on_every_bf16_cpu(mut test: impl FnMut(&mut Cpu<'static>)) {
    static NOTE: Once = Once::new();
    let widest = Isa::at_most(InstructionSet::Avx512);
    if !widest.amx::<bf16>() {
        let missing = if widest.pairs::<bf16>() { "AMX" } else { "AVX-512 BF16 and AMX" };
        let note = format!("note: {missing} kernels did not run natively");
        NOTE.call_once(|| writeln!(std::io::stderr(), "{note}").unwrap());
    }
    let sets = [InstructionSet::Portable, InstructionSet::Avx2, InstructionSet::Avx512];
    let native = sets.into_iter().filter(|&set| set <= InstructionSet::native()).map(Isa::at_most);
    let native = native.chain(widest.amx::<bf16>().then_some(widest.with_amx(false)));
    let paired = [false, true].map(|amx| Isa::emulating_pairs().with_amx(amx));
    for isa in native.chain([Isa::emulating(InstructionSet::Avx512)]).chain(paired) {
        for (threads, level_2_bytes) in [(1, 512 << 10), (4, 32 << 10)] {
            let mut cpu = Cpu::with_isa(threads, isa).unwrap();
            cpu.engine.level_2_bytes = level_2_bytes;
            println!("{isa:?} on {threads} threads");
            test(&mut cpu);
        }
    }
}

/// [`Guarded`], for values that `bf16` holds.
struct Narrow {
    all: Vec<bf16>,
    start: usize,
}

const NARROW_SENTINEL: bf16 = bf16::from_bits(0x7fef);

impl Narrow {
    fn new(values: &[f32], offset: usize) -> Self {
        let mut all = vec![NARROW_SENTINEL; GUARD + offset];
        all.extend(values.iter().copied().map(bf16::from_f32));
        all.extend([NARROW_SENTINEL; GUARD]);
        Self { all, start: GUARD + offset }
    }

    fn of(values: &Guarded) -> Self {
        Self::new(values, values.start - GUARD)
    }

    fn poisoned(len: usize) -> Self {
        Self::of(&Guarded::poisoned(len))
    }
}

impl Deref for Narrow {
    type Target = [bf16];

    fn deref(&self) -> &[bf16] {
        &self.all[self.start..self.all.len() - GUARD]
    }
}

impl DerefMut for Narrow {
    fn deref_mut(&mut self) -> &mut [bf16] {
        let end = self.all.len() - GUARD;
        &mut self.all[self.start..end]
    }
}

impl Drop for Narrow {
    fn drop(&mut self) {
        let mut guards = self.all[..self.start].iter().chain(&self.all[self.all.len() - GUARD..]);
        let whole = guards.all(|value| value.to_bits() == NARROW_SENTINEL.to_bits());
        assert!(whole || std::thread::panicking(), "a kernel wrote outside its slice");
    }
}

/// Weights that round to these, and are far enough off to show if they are not rounded.
fn blurred(weights: &Guarded) -> Guarded {
    let mut blurred = weights.clone();
    blurred.iter_mut().zip([1.0015, 0.9985].iter().cycle()).for_each(|(it, blur)| *it *= blur);
    blurred
}

/// [`assert_close`], for a result that was then rounded once.
#[track_caller]
fn assert_rounded(what: &str, actual: &[bf16], expected: &[Sum]) {
    assert_eq!(actual.len(), expected.len(), "{what}");
    for (index, (actual, sum)) in actual.iter().zip(expected).enumerate() {
        let [least, most] =
            [-1e-6, 1e-6].map(|off| bf16::from_f32((sum.value + off * sum.size) as f32));
        assert!(
            (least..=most).contains(actual),
            "{what}: element {index} is {actual}, not {sum:?}"
        );
    }
}

/// Stores and rounds the first lanes of each vector's worth of values, and loads them again.
struct RoundTrip<'a>(&'a [f32]);

impl Kernel for RoundTrip<'_> {
    type Output = ();

    #[inline(always)]
    unsafe fn run<V: Vector>(self) {
        let same = |a: f32, b: f32| a.to_bits() == b.to_bits() || (a.is_nan() && b.is_nan());
        for (index, values) in self.0.chunks_exact(V::LANES).enumerate() {
            let count = index % (V::LANES + 1);
            let (mut stored, mut lanes) = (Narrow::poisoned(count), [[0.0_f32; MAX_LANES]; 2]);
            // SAFETY: `values` is a whole vector, `stored` has `count` elements, and `lanes` room.
            unsafe {
                let vector = V::load(values.as_ptr());
                vector.store_up_to(stored.as_mut_ptr(), count);
                V::load_up_to(stored.as_ptr(), count).store(lanes[0].as_mut_ptr());
                vector.rounded::<bf16>().store(lanes[1].as_mut_ptr());
            }
            for (lane, &value) in values.iter().enumerate() {
                let (right, bits) = (bf16::from_f32(value).to_f32(), value.to_bits());
                assert!(same(lanes[0][lane], if lane < count { right } else { 0.0 }), "{bits:x}");
                assert!(same(lanes[1][lane], right), "{bits:x}");
                assert!(same(<bf16 as crate::tensor::Float>::from_f32(value).to_f32(), right));
            }
        }
    }
}

/// Every upper half, NaN and the largest number among them, at and beside each tie.
#[test]
fn rounding_is_to_nearest_even() {
    let lower_halves = [0, 1, 0x7fff, 0x8000, 0x8001, 0xffff];
    let values = (0..=0xffff).flat_map(|upper| lower_halves.map(|lower| upper << 16 | lower));
    let values: Vec<_> = values.map(f32::from_bits).collect();
    // SAFETY: the kernel has no conditions.
    on_every_bf16_cpu(|cpu| unsafe { cpu.engine.isa.run(RoundTrip(&values)) });
}

fn check_gemm(cpu: &mut Cpu<'_>, gemm::Case { op, tensors, expected }: &gemm::Case) {
    let [a, b, mut c] = tensors.each_ref().map(Narrow::of);
    cpu.gemm_bf16(op, &a, &b, &mut c).unwrap();
    assert_rounded(&format!("{op:?}"), &c, expected);
}

#[test]
fn gemms_match_the_reference() {
    let mut dice = Dice::in_bf16(1);
    let mut cases: Vec<_> = (0..300).map(|_| gemm::random_case(&mut dice)).collect();
    // Several blocks of depth and of width, so deep that threads share k, and the thin paths' own.
    let shapes = [[20, 90, 2501], [13, 1100, 3], [17, 33, 9000], [3, 21, 8201], [8, 4200, 35]];
    for shape in shapes.into_iter().chain([[4200, 8, 33]]) {
        for transposed in [[false, false], [false, true], [true, false], [true, true]] {
            cases.push(gemm::case(&mut dice, shape, transposed, 1));
        }
    }
    on_every_bf16_cpu(|cpu| cases.iter().for_each(|case| check_gemm(cpu, case)));
}

/// So many sums wait for the last block of depth that they are taken in two boxes.
#[test]
fn sums_that_overfill_the_scratch_are_those_of_f32() {
    let ([m, n, k], mut dice) = ([600, 448, 2310], Dice::in_bf16(2));
    let (a, b) = (linear::coarse(&mut dice, m * k), linear::coarse(&mut dice, k * n));
    let (op, mut wide) = (Gemm::builder(m, n, k).build().unwrap(), vec![0.0; m * n]);
    let (mut cpu, mut c) = (Cpu::new(1).unwrap(), Narrow::poisoned(m * n));
    cpu.engine.level_2_bytes = 2 << 20;
    cpu.gemm(&op, &a, &b, &mut wide).unwrap();
    let native = cpu.engine.isa;
    for isa in [native.with_amx(false), native, Isa::emulating_pairs().with_amx(true)] {
        cpu.engine.isa = isa;
        c.fill(bf16::NAN);
        cpu.gemm_bf16(&op, &Narrow::of(&a), &Narrow::of(&b), &mut c).unwrap();
        assert!(*c == *Narrow::new(&wide, 0));
    }
}

/// AMX reads whole, aligned bands of A where they lie, and copies the rest.
#[test]
fn a_product_s_bits_do_not_depend_on_alignment() {
    let ([m, n, k], mut dice) = ([70, 40, 96], Dice::in_bf16(6));
    let (a, b) = (dice.tensor(m * k), dice.tensor(n * k));
    let expected = sums(&a, [m, n, k], |column, depth| b[depth * n + column]);
    let op = Gemm::builder(m, n, k).build().unwrap();
    on_every_bf16_cpu(|cpu| {
        let mut room = vec![NARROW_SENTINEL; a.len() + 64];
        let aligned = room.as_ptr().align_offset(64);
        let [first, second] = [aligned, aligned + 1].map(|start| {
            let (placed, mut c) = (&mut room[start..][..a.len()], Narrow::poisoned(m * n));
            placed.copy_from_slice(&Narrow::of(&a));
            cpu.gemm_bf16(&op, placed, &Narrow::of(&b), &mut c).unwrap();
            c
        });
        assert_rounded("C", &first, &expected);
        assert!(*first == *second);
    });
}

#[test]
fn convs_match_the_reference() {
    let mut dice = Dice::in_bf16(3);
    let mut cases: Vec<_> = (0..).filter_map(|_| conv::random_case(&mut dice)).take(300).collect();
    cases.extend(conv::ops_of_several_blocks().map(|op| conv::case(&mut dice, op)));
    on_every_bf16_cpu(|cpu| {
        // Exactly the stated workspace, full of NaN, must serve every pass.
        let most = cases.iter().map(|case| cpu.conv2d_workspace(&case.op)).max().unwrap();
        let mut workspace = Guarded::poisoned(most);
        for conv::Case { op, x, weight, bias, dy, old, expected } in &cases {
            let start = most - cpu.conv2d_workspace(op);
            let mut cpu = cpu.with_workspace(&mut workspace[start..]);
            let (x, weight, dy) = (Narrow::of(x), &*blurred(weight), Narrow::of(dy));
            let [mut y, mut dx] = [dy.len(), x.len()].map(Narrow::poisoned);
            let fresh = [weight.len(), op.out_channels].map(Guarded::poisoned);
            let [mut dw, mut db] = old.clone().unwrap_or(fresh);
            let gradients = Gradients::new(&mut dw).with_bias(&mut db).accumulate(old.is_some());
            let parameters = Parameters { weight, bias: bias.as_deref() };
            cpu.conv2d_forward_bf16(op, &x, parameters, &mut y).unwrap();
            cpu.conv2d_input_gradient_bf16(op, &dy, weight, &mut dx).unwrap();
            cpu.conv2d_weight_gradient_bf16(op, &x, &dy, gradients).unwrap();
            assert_rounded(&format!("y of {op:?}"), &y, &expected[0]);
            assert_rounded(&format!("dx of {op:?}"), &dx, &expected[1]);
            assert_close(&format!("dw of {op:?}"), &dw, &expected[2]);
            assert_close(&format!("db of {op:?}"), &db, &expected[3]);
        }
    });
}

/// Each sum of `a[m,k] · b[n,k]ᵀ`, where `b_at` finds an element of B from its row and column.
fn sums(a: &[f32], [m, n, k]: [usize; 3], b_at: impl Fn(usize, usize) -> f32) -> Vec<Sum> {
    let mut sums = vec![Sum::default(); m * n];
    for (at, sum) in sums.iter_mut().enumerate() {
        (0..k).for_each(|depth| sum.add(a[at / n * k + depth], b_at(at % n, depth)));
    }
    sums
}

#[test]
fn a_linear_layer_rounds_its_result_once_or_leaves_a_partial_sum_whole() {
    let mut dice = Dice::in_bf16(4);
    for [batch, ins, outs] in
        [[1, 45, 37], [4, 333, 21], [7, 8300, 11], [13, 70, 9], [30, 1301, 70], [40, 99, 3]]
    {
        let [x, weight, bias, dz] =
            [batch * ins, outs * ins, outs, batch * outs].map(|len| dice.tensor(len));
        let mut z = sums(&x, [batch, outs, ins], |out, at| weight[out * ins + at]);
        z.iter_mut().zip(bias.iter().cycle()).for_each(|(z, &bias)| z.add(bias, 1.0));
        let dx_sums = sums(&dz, [batch, ins, outs], |at, out| weight[out * ins + at]);
        let (x, weight, dz) = (Narrow::of(&x), blurred(&weight), Narrow::of(&dz));
        let op = Linear::new(batch, ins, outs).unwrap();
        let parameters = Parameters::new(&weight).with_bias(&bias);
        on_every_bf16_cpu(|cpu| {
            let [mut partial_y, mut partial_dx] = [dz.len(), x.len()].map(Guarded::poisoned);
            let [mut y, mut dx] = [dz.len(), x.len()].map(Narrow::poisoned);
            cpu.linear_forward_as(&op, &x, parameters, &mut partial_y).unwrap();
            cpu.linear_input_gradient_as(&op, &dz, &weight, &mut partial_dx).unwrap();
            cpu.linear_input_gradient_as(&op, &dz, &weight, &mut dx).unwrap();
            assert_close(&format!("partial y of {op:?}"), &partial_y, &z);
            assert_close(&format!("partial dx of {op:?}"), &partial_dx, &dx_sums);
            assert_rounded(&format!("dx of {op:?}"), &dx, &dx_sums);
            for activation in [Activation::LeakyRelu(0.3), Activation::Sigmoid] {
                let op = op.with_activation(activation);
                cpu.linear_forward_bf16(&op, &x, parameters, &mut y).unwrap();
                let through = |z: &Sum| {
                    let value = elementwise::reference(activation, z.value).0;
                    Sum { value, size: z.size + value.abs() }
                };
                assert_rounded(&format!("{op:?}"), &y, &z.iter().map(through).collect::<Vec<_>>());
            }
        });
    }
}

/// Without pairs the new bits are those of `f32` on the same factors. With them they are close.
#[test]
fn the_fused_update_s_bits_depend_only_on_the_factors() {
    let (adam, mut dice) = (Optimizer::adam(Adam::default()).unwrap(), Dice::in_bf16(5));
    for [rows, ins, outs] in linear_update::CUTS.into_iter().chain([[1, 45, 7], [0, 70, 3]]) {
        let [x, dz, weight] = [rows * ins, rows * outs, outs * ins].map(|len| dice.tensor(len));
        let dx_sums = sums(&dz, [rows, ins, outs], |at, out| weight[out * ins + at]);
        let old = [blurred(&weight).to_vec(), vec![0.5; 2 * outs * ins], vec![0.5; outs]];
        let (all, mut firsts) = (LinearUpdate::new(rows, ins, outs, adam).unwrap(), HashMap::new());
        on_every_bf16_cpu(|cpu| {
            let step = |update: &mut dyn FnMut(Trainable<&mut [f32]>) -> crate::Result<()>| {
                let (mut new, mut bias_state) = (old.clone(), vec![0.5; 2 * outs]);
                let [weight, state, bias] = &mut new;
                update(Trainable::new(&mut weight[..], state).with_bias(bias, &mut bias_state))
                    .unwrap();
                new.concat()
            };
            let dx_rows = dice.roll(0..=rows / 2)..rows;
            let (op, dx_sums) =
                (all.with_dx_rows(dx_rows.clone()).unwrap(), &dx_sums[dx_rows.start * ins..]);
            let (mut dx, mut partial) =
                (Narrow::poisoned(dx_sums.len()), Guarded::poisoned(dx_sums.len()));
            let narrow = [&x, &dz].map(|factor| Narrow::new(factor, dice.roll(0..=31)));
            let factors = Factors::new(&*narrow[0], &*narrow[1]);

            let new =
                step(&mut |it| cpu.linear_update_bf16(&op, 3, 0.1, factors, it, Some(&mut dx)));
            let again =
                step(&mut |it| cpu.linear_update_as(&op, 3, 0.1, factors, it, Some(&mut *partial)));
            let wide =
                step(&mut |it| cpu.linear_update(&op, 3, 0.1, Factors::new(&x, &dz), it, None));
            assert_rounded(&format!("dx of {op:?}"), &dx, dx_sums);
            assert_close(&format!("partial dx of {op:?}"), &partial, dx_sums);
            assert!(new == again, "{op:?}");
            if cpu.uses_avx512_bf16() {
                let is_near = |(a, b): (&f32, &f32)| (a - b).abs() < 1e-5 * b.abs().max(1.0);
                assert!(new.iter().zip(&wide).all(is_near), "{op:?}");
                let first = firsts.entry(cpu.engine.isa.is_emulated());
                assert!(*first.or_insert_with(|| new.clone()) == new, "{op:?}");
            } else {
                assert!(new == wide, "{op:?}");
            }
        });
    }
}

/// 2²⁴ + 1 is 2²⁴ in `f32`, so this sum shows its order, and with it that pairs are what ran.
#[test]
fn the_emulation_takes_each_pair_s_second_product_first() {
    let big = (1 << 24) as f32;
    let a = Narrow::new(&[big, 0.0, 1.0, -big].repeat(20), 0);
    let (op, b) = (Gemm::builder(20, 1, 4).build().unwrap(), [bf16::ONE; 4]);
    for (mut cpu, sum) in
        [(in_pairs(1), 1.0), (Cpu::with_instruction_set(1, InstructionSet::Avx2).unwrap(), 0.0)]
    {
        let mut c = [bf16::NAN; 20];
        cpu.gemm_bf16(&op, &a, &b, &mut c).unwrap();
        assert_eq!(c, [bf16::from_f32(sum); 20]);
    }
}

#[test]
fn the_doctor_s_cases_pass_in_pairs() {
    let mut subject = Subject::cpu_bf16(in_pairs(3)).unwrap();
    let cases = subject.cases();
    let products = |name: &str| ["gemm", "conv", "linear"].iter().any(|it| name.contains(it));
    let mut cases =
        cases.iter().filter(|case| !case.is_large() && products(case.name())).peekable();
    assert!(cases.peek().is_some());
    for case in cases {
        subject.check(case).unwrap();
    }
}
