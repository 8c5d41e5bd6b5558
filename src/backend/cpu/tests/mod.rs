//! Every kernel against a plain `f64` reference, on every instruction set.

mod bf16;
mod conv;
mod elementwise;
mod gemm;
mod layers;
mod linear;
mod linear_update;
mod loss;
mod optimizer;
mod winograd;

use std::io::Write;
use std::ops::{Deref, DerefMut, RangeInclusive};
use std::sync::Once;

use super::{Cpu, InstructionSet, Isa};

/// Runs a test with each instruction set, natively where the processor has it and over plain
/// vectors in any case, on one thread and on several. Convs are direct.
fn on_every_cpu(mut test: impl FnMut(&mut Cpu<'static>)) {
    use InstructionSet::{Avx2, Avx512, Portable};
    static NOTE: Once = Once::new();
    NOTE.call_once(|| {
        for set in [Avx2, Avx512].into_iter().filter(|&set| set > InstructionSet::native()) {
            // Not `eprintln!`, which the test harness would hide.
            writeln!(std::io::stderr(), "note: {set} kernels did not run natively").unwrap();
        }
    });
    let native =
        [Portable, Avx2, Avx512].into_iter().filter(|&set| set <= InstructionSet::native());
    for isa in native.map(Isa::at_most).chain([Avx2, Avx512].map(Isa::emulating)) {
        for threads in [1, 3, 4] {
            let mut cpu = Cpu::with_isa(threads, isa).unwrap();
            cpu.set_winograd(false);
            if threads == 4 {
                // A small cache cuts even these small products into several blocks.
                cpu.engine.level_2_bytes = 32 << 10;
            }
            println!("{isa:?} on {threads} threads");
            test(&mut cpu);
        }
    }
}

/// A seeded xorshift generator.
struct Dice {
    state: u64,
    /// Whether tensors have only values that `bf16` holds.
    in_bf16: bool,
    /// Whether they have only one sign.
    is_positive: bool,
}

impl Dice {
    fn new(seed: u64) -> Self {
        let state = seed.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        Self { state, in_bf16: false, is_positive: false }
    }

    fn in_bf16(seed: u64) -> Self {
        Self { in_bf16: true, ..Self::new(seed) }
    }

    fn roll(&mut self, range: RangeInclusive<usize>) -> usize {
        self.state ^= self.state << 13;
        self.state ^= self.state >> 7;
        self.state ^= self.state << 17;
        range.start() + (self.state >> 20) as usize % (range.end() - range.start() + 1)
    }

    fn flip(&mut self) -> bool {
        self.roll(0..=1) == 1
    }

    fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.roll(0..=choices.len() - 1)].clone()
    }

    /// A number from one of several ranges.
    fn size(&mut self, ranges: &[RangeInclusive<usize>]) -> usize {
        let range = self.pick(ranges);
        self.roll(range)
    }

    /// Values between −1 and 1.
    fn tensor(&mut self, len: usize) -> Guarded {
        let mut values: Vec<_> =
            (0..len).map(|_| self.roll(0..=2_000_000) as f32 / 1e6 - 1.0).collect();
        if self.is_positive {
            values.iter_mut().for_each(|value| *value = value.abs());
        }
        if self.in_bf16 {
            values.iter_mut().for_each(|value| *value = half::bf16::from_f32(*value).to_f32());
        }
        Guarded::new(&values, self.roll(0..=15))
    }
}

/// A slice at any offset from a cache line, between NaNs. A kernel that reads them spoils its
/// result, and one that overwrites them is caught on drop.
#[derive(Clone)]
struct Guarded {
    all: Vec<f32>,
    start: usize,
}

const GUARD: usize = 80;
const SENTINEL: u32 = 0x7fc0_beef;

impl Guarded {
    fn new(values: &[f32], offset: usize) -> Self {
        let guard = |len| vec![f32::from_bits(SENTINEL); len];
        Self {
            all: [&guard(GUARD + offset), values, &guard(GUARD)].concat(),
            start: GUARD + offset,
        }
    }

    /// An output that must be written without being read.
    fn poisoned(len: usize) -> Self {
        Self::new(&vec![f32::NAN; len], len % 7)
    }
}

impl Deref for Guarded {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        &self.all[self.start..self.all.len() - GUARD]
    }
}

impl DerefMut for Guarded {
    fn deref_mut(&mut self) -> &mut [f32] {
        let end = self.all.len() - GUARD;
        &mut self.all[self.start..end]
    }
}

impl Drop for Guarded {
    fn drop(&mut self) {
        let mut guards = self.all[..self.start].iter().chain(&self.all[self.all.len() - GUARD..]);
        let whole = guards.all(|value| value.to_bits() == SENTINEL);
        assert!(whole || std::thread::panicking(), "a kernel wrote outside its slice");
    }
}

/// An exact sum, and the sum of its terms' sizes, which is what rounding errors scale with.
#[derive(Clone, Copy, Debug, Default)]
struct Sum {
    value: f64,
    size: f64,
}

impl Sum {
    fn of(term: impl Into<f64>) -> Self {
        let value = term.into();
        Self { value, size: value.abs() }
    }

    fn add(&mut self, a: impl Into<f64>, b: impl Into<f64>) {
        let term = a.into() * b.into();
        self.value += term;
        self.size += term.abs();
    }
}

/// Each element must be within 1e-6 of the size of its terms: about eight units in the last place.
#[track_caller]
fn assert_close(what: &str, actual: &[f32], expected: &[Sum]) {
    assert_eq!(actual.len(), expected.len(), "{what}");
    for (index, (&actual, expected)) in actual.iter().zip(expected).enumerate() {
        let error = (f64::from(actual) - expected.value).abs();
        let bound = 1e-6 * expected.size + f64::from(f32::MIN_POSITIVE);
        assert!(error <= bound, "{what}: element {index} is {actual}, not {expected:?}");
    }
}

/// Equal terms all round the same way, which is the worst case. One plain running sum of a million
/// is 1% off, and training needs 0.1%.
#[track_caller]
fn assert_long_sums(sums: &[f32], exact: f64) {
    assert!(
        sums.iter().all(|&sum| (f64::from(sum) / exact - 1.0).abs() < 1e-4),
        "{sums:?}, not {exact}"
    );
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(result: crate::Result<T>, words: &str) {
    let error = result.unwrap_err();
    assert_eq!(error.kind(), crate::ErrorKind::Input);
    assert!(error.to_string().contains(words), "{error}");
}

#[test]
fn thread_counts_and_names_are_checked() {
    assert_refused(Cpu::new(0), "threads must be from 1");
    assert_refused(Cpu::new(1 << 20), "threads must be from 1");
    assert_refused("sse".parse::<InstructionSet>(), "use avx512, avx2 or portable");
    let capped = Cpu::with_instruction_set(1, InstructionSet::Portable).unwrap();
    assert_eq!(capped.instruction_set(), InstructionSet::Portable);
}

#[test]
fn a_panic_on_any_thread_reaches_the_caller_and_the_pool_goes_on() {
    use std::panic::{AssertUnwindSafe, catch_unwind};
    let pool = super::Pool::new(3).unwrap();
    for culprit in 0..3 {
        let run = || pool.run(3, &|part| assert_ne!(part, culprit));
        assert!(catch_unwind(AssertUnwindSafe(run)).is_err());
    }
    let mut counts = [0.0; 3];
    for _ in 0..2000 {
        pool.split(3, 3, [&mut counts], |part, _, [count]| count[0] += part as f32);
    }
    assert_eq!(counts, [0.0, 2000.0, 4000.0]);
}
