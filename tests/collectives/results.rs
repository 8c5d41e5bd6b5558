//! Every collective against a plain loop over what each rank holds.

use std::ops::DerefMut;

use gradwire::comm::{Algorithm, Communicator, Reduction};
use gradwire::tensor::{Element, bf16, f16};

use crate::{ALGORITHMS, config, noise, on_threads};

const SIZES: [usize; 5] = [1, 2, 3, 5, 8];
/// Over two of the transport's messages, and over one round of a two-rank ring.
const LONG_BYTES: usize = 600_011;

/// An element type, with the reference's arithmetic in f64.
pub trait Value: Element + PartialEq {
    const FLOAT: bool;
    fn of(value: f64) -> Self;
}

macro_rules! values {
    ($($float:literal, $convert:expr => $($type:ty),+;)+) => {$($(
        impl Value for $type {
            const FLOAT: bool = $float;
            fn of(value: f64) -> Self {
                $convert(value)
            }
        }
    )+)+};
}

values! {
    true, |value| value as Self => f32, f64;
    true, |value| Self::from_f32(value as f32) => f16, bf16;
    false, |value| value as i64 as Self => i8, i16, i32, i64, u8, u32, u64;
}

#[derive(Clone, Copy, Debug)]
pub enum Memory {
    Ordinary,
    Shared,
    /// Shared on odd ranks only.
    Mixed,
}

const MEMORIES: [Memory; 3] = [Memory::Ordinary, Memory::Shared, Memory::Mixed];

/// An array at an odd offset between two sentinels.
struct Array<T: Value>(Box<dyn DerefMut<Target = [T]>>);

impl<T: Value> Array<T> {
    const SENTINEL: f64 = 77.0;

    fn new(comm: &mut Communicator, memory: Memory, values: &[T]) -> Self {
        let len = values.len() + 2;
        let ordinary = || Box::new(vec![T::of(0.0); len]);
        let mut array = Self(match memory {
            Memory::Ordinary => ordinary(),
            Memory::Mixed if comm.rank().is_multiple_of(2) => {
                comm.alloc::<T>(0).unwrap();
                ordinary()
            }
            _ => Box::new(comm.alloc(len).unwrap()),
        });
        array.0.fill(T::of(Self::SENTINEL));
        array.values().copy_from_slice(values);
        array
    }

    fn values(&mut self) -> &mut [T] {
        let len = self.0.len();
        &mut self.0[1..len - 1]
    }

    #[track_caller]
    fn check(&mut self, expected: &[T], case: impl std::fmt::Debug) {
        let same =
            bytemuck::cast_slice::<T, u8>(self.values()) == bytemuck::cast_slice::<T, u8>(expected);
        let mut pairs = self.values().iter().zip(expected).enumerate();
        assert!(same, "{} {case:?}: {:?}", T::DTYPE, pairs.find(|(_, (got, want))| got != want));
        assert_eq!([self.0[0], self.0[expected.len() + 1]], [T::of(Self::SENTINEL); 2]);
    }
}

/// Whole numbers that every type holds, and whose sums and products f32 holds.
fn number(rank: usize, index: usize, reduction: Reduction) -> f64 {
    (noise(rank, index) % if reduction == Reduction::Product { 4 } else { 120 }) as f64
}

/// Repeats the first values, which spares the reference most of its work. The period is a prime,
/// so a misplaced message still shows.
fn periodic<T: Value>(len: usize, value: impl Fn(usize) -> f64) -> Vec<T> {
    const PERIOD: usize = 4099;
    let period: Vec<T> = (0..len.min(PERIOD)).map(value).map(T::of).collect();
    let mut values = period.repeat(len.div_ceil(PERIOD));
    values.truncate(len);
    values
}

fn held<T: Value>(rank: usize, len: usize, reduction: Reduction) -> Vec<T> {
    periodic(len, |index| number(rank, index, reduction))
}

fn reduced<T: Value>(size: usize, len: usize, reduction: Reduction) -> Vec<T> {
    let one = |index| {
        let values = (0..size).map(|rank| number(rank, index, reduction));
        match reduction {
            Reduction::Sum => values.sum(),
            Reduction::Average => values.sum::<f64>() / size as f64,
            Reduction::Min => values.fold(f64::INFINITY, f64::min),
            Reduction::Max => values.fold(0.0, f64::max),
            _ => values.product(),
        }
    };
    periodic(len, one)
}

/// Every reduction on the short lengths, and one on the long.
fn reductions<T: Value>(len: usize) -> impl Iterator<Item = Reduction> {
    use Reduction::*;
    let all = [Average, Sum, Min, Max, Product].into_iter().skip(usize::from(!T::FLOAT));
    all.take(if len > 1000 { 1 } else { 5 })
}

/// Uneven counts, some of them zero.
fn uneven(len: usize, first: usize, second: usize) -> usize {
    [len, len / 3, 0, len / 2 + 1][(first + 2 * second + first / 4) % 4].min(len)
}

pub fn check_all_reduce<T: Value>(comm: &mut Communicator, memory: Memory, len: usize) {
    for reduction in reductions::<T>(len) {
        let mut data = Array::<T>::new(comm, memory, &held(comm.rank(), len, reduction));
        comm.all_reduce(data.values(), reduction).unwrap();
        data.check(&reduced(comm.size(), len, reduction), (&comm, memory, len, reduction));
    }
}

pub fn check_the_rest<T: Value>(comm: &mut Communicator, memory: Memory, len: usize) {
    let (rank, size, case) = (comm.rank(), comm.size(), format!("{comm:?} {memory:?} {len}"));
    let own = |rank, len| held::<T>(rank, len, Reduction::Sum);
    let blank = |comm: &mut _, len| Array::new(comm, memory, &vec![T::of(121.0); len]);
    let counts: Vec<_> = (0..size).map(|rank| uneven(len, rank, 0)).collect();
    let (start, total) = (counts[..rank].iter().sum(), counts.iter().sum());

    for reduction in reductions::<T>(len) {
        let mut input = Array::new(comm, memory, &held(rank, total, reduction));
        let mut output = blank(comm, counts[rank]);
        comm.reduce_scatter(input.values(), output.values(), &counts, reduction).unwrap();
        let expected = reduced(size, start + counts[rank], reduction);
        output.check(&expected[start..], ("reduce_scatter", &case, reduction));
        input.check(&held(rank, total, reduction), ("reduce_scatter's input", &case));
    }

    let mut input = Array::new(comm, memory, &own(rank, counts[rank]));
    let mut output = blank(comm, total);
    comm.all_gather(input.values(), output.values(), &counts).unwrap();
    let expected: Vec<_> = Vec::from_iter((0..size).map(|from| own(from, counts[from]))).concat();
    output.check(&expected, ("all_gather", &case));

    let message = |from, to| own(from * size + to, uneven(len, from, to));
    let send: Vec<_> = (0..size).map(|to| uneven(len, rank, to)).collect();
    let receive: Vec<_> = (0..size).map(|from| uneven(len, from, rank)).collect();
    let sent: Vec<_> = (0..size).flat_map(|to| message(rank, to)).collect();
    let expected: Vec<_> = (0..size).flat_map(|from| message(from, rank)).collect();
    let (mut input, mut output) = (Array::new(comm, memory, &sent), blank(comm, expected.len()));
    comm.all_to_all(input.values(), output.values(), &send, &receive).unwrap();
    output.check(&expected, ("all_to_all", &case));

    for root in [0, size / 2] {
        let mut data = Array::new(comm, memory, &own(rank, len));
        comm.broadcast(data.values(), root).unwrap();
        data.check(&own(root, len), ("broadcast", &case, root));
    }
}

/// Runs every collective and algorithm on every group size, length and kind of memory, but for
/// the long length, which it runs in `long_in`.
fn sweep<T: Value>(long_in: &[Memory]) {
    let short = MEMORIES.iter().flat_map(|&memory| [0, 1, 7, 211].map(|len| (memory, len)));
    let long = long_in.iter().map(|&memory| (memory, LONG_BYTES / size_of::<T>()));
    let cases = Vec::from_iter(short.chain(long));
    for (algorithm, size) in ALGORITHMS.into_iter().flat_map(|it| SIZES.map(|size| (it, size))) {
        on_threads(size, &config(algorithm), |mut comm| {
            for &(memory, len) in &cases {
                check_all_reduce::<T>(&mut comm, memory, len);
                if algorithm == Algorithm::Auto {
                    check_the_rest::<T>(&mut comm, memory, len);
                }
            }
        });
    }
}

macro_rules! every_type {
    ($($name:ident: $type:ty),+) => {
        $(
            #[test]
            fn $name() {
                sweep::<$type>(&[Memory::Mixed]);
            }
        )+

        #[test]
        #[ignore = "slow"]
        fn long_messages_are_exact_in_every_type_and_memory() {
            $(sweep::<$type>(&MEMORIES);)+
        }
    };
}

every_type!(
    exact_in_f32: f32, exact_in_f64: f64, exact_in_f16: f16, exact_in_bf16: bf16,
    exact_in_i8: i8, exact_in_i16: i16, exact_in_i32: i32, exact_in_i64: i64,
    exact_in_u8: u8, exact_in_u32: u32, exact_in_u64: u64
);

#[test]
fn messages_longer_than_all_staging_memory_are_exact() {
    for (algorithm, size) in ALGORITHMS.into_iter().flat_map(|it| [(it, 2), (it, 5)]) {
        on_threads(size, &config(algorithm), |mut comm| {
            check_all_reduce::<bf16>(&mut comm, Memory::Mixed, 700_001);
            if algorithm == Algorithm::Auto {
                check_the_rest::<f32>(&mut comm, Memory::Mixed, 300_007);
            }
        });
    }
}

/// On AMD's processors, these are written past the cache.
#[test]
fn two_ranks_are_exact_in_buffers_too_large_for_the_cache() {
    on_threads(2, &config(Algorithm::Auto), |mut comm| {
        check_all_reduce::<u8>(&mut comm, Memory::Shared, 17_000_003);
        check_the_rest::<f32>(&mut comm, Memory::Shared, 4_250_003);
    });
}

#[test]
fn the_largest_group_is_exact() {
    for algorithm in ALGORITHMS {
        on_threads(gradwire::comm::MAX_RANKS, &config(algorithm), |mut comm| {
            let mut values = [comm.rank() as i32; 3];
            comm.all_reduce(&mut values, Reduction::Sum).unwrap();
            assert_eq!(values, [255 * 256 / 2; 3]);
        });
    }
}

#[test]
fn half_sums_are_rounded_once() {
    for algorithm in ALGORITHMS {
        on_threads(5, &config(algorithm), |mut comm| {
            // Each rank holds the large value somewhere, so no order of adding hides a rounding.
            let own = comm.rank();
            let values = |large| (0..335).map(move |i| if i % 5 == own { large } else { 1.0 });
            let mut brain: Vec<_> = values(256.0).map(bf16::from_f32).collect();
            let mut scattered = [bf16::ZERO; 67];
            comm.reduce_scatter(&brain, &mut scattered, &[67; 5], Reduction::Sum).unwrap();
            comm.all_reduce(&mut brain, Reduction::Sum).unwrap();
            assert!(brain.iter().chain(&scattered).all(|sum| sum.to_f32() == 260.0));

            let mut half: Vec<_> = values(2048.0).map(f16::from_f32).collect();
            comm.all_reduce(&mut half, Reduction::Sum).unwrap();
            assert!(half.iter().all(|sum| sum.to_f32() == 2052.0));

            let mut largest = [f16::MAX; 5];
            comm.all_reduce(&mut largest, Reduction::Average).unwrap();
            assert_eq!(largest, [f16::MAX; 5]);
        });
    }
}

#[test]
fn every_rank_and_every_repeat_gets_the_same_bits() {
    for algorithm in ALGORITHMS {
        let run = |memory| {
            on_threads(3, &config(algorithm), |mut comm| {
                let rank = comm.rank();
                let values = (0..100_003).map(|index| match index % 2 {
                    0 => [1e8, -1e8, 1.0][rank],
                    _ => 1.0 / noise(rank, index) as f32,
                });
                let mut data = Array::new(&mut comm, memory, &Vec::from_iter(values));
                comm.all_reduce(data.values(), Reduction::Sum).unwrap();
                Vec::from_iter(data.values().iter().map(|sum| sum.to_bits()))
            })
        };
        let results = MEMORIES.map(run).concat();
        assert!(results.iter().all(|bits| *bits == results[0]), "{algorithm}");
    }
}

#[test]
fn min_and_max_keep_nan_and_sign() {
    for algorithm in ALGORITHMS {
        on_threads(3, &config(algorithm), |mut comm| {
            for (reduction, expected) in [(Reduction::Min, -1), (Reduction::Max, 1)] {
                let mut floats = [0.0, 1.0, 2.0].repeat(30);
                floats.iter_mut().skip(comm.rank()).step_by(3).for_each(|it| *it = f32::NAN);
                comm.all_reduce(&mut floats, reduction).unwrap();
                assert!(floats.iter().all(|value| value.is_nan()));
                let mut signed = [comm.rank() as i8 - 1];
                comm.all_reduce(&mut signed, reduction).unwrap();
                assert_eq!(signed, [expected]);
            }
        });
    }
}

#[test]
fn each_algorithm_sends_its_own_number_of_bytes() {
    const LEN: usize = 240_000;
    let buffer = 4 * LEN as u64;
    let sent = |algorithm, size, memory| {
        on_threads(size, &config(algorithm), |mut comm| {
            let mut data = Array::new(&mut comm, memory, &vec![1f32; LEN]);
            comm.all_reduce(data.values(), Reduction::Sum).unwrap();
            comm.sent_bytes()
        })
    };
    for memory in MEMORIES {
        for size in SIZES {
            let n = size as u64;
            assert_eq!(sent(Algorithm::Ring, size, memory), vec![buffer * 2 * (n - 1) / n; size]);
            assert_eq!(sent(Algorithm::OneShot, size, memory), vec![buffer * (n - 1); size]);
        }
        assert_eq!(sent(Algorithm::Tree, 5, memory), [2, 3, 1, 1, 1].map(|links| links * buffer));
    }
}

#[test]
fn two_lanes_run_at_once_and_share_buffers() {
    on_threads(3, &config(Algorithm::Auto), |mut comm| {
        let mut second = comm.duplicate().unwrap();
        let mut buffer = comm.alloc::<f32>(200_000).unwrap();
        let halves = buffer.split_at_mut(150_000);
        std::thread::scope(|scope| {
            for (lane, data, calls) in [(&mut comm, halves.0, 50), (&mut second, halves.1, 170)] {
                scope.spawn(move || {
                    for call in 0..calls {
                        data.fill((call + lane.rank()) as f32);
                        lane.all_reduce(data, Reduction::Sum).unwrap();
                        assert!(data.iter().all(|&sum| sum == (3 * call + 3) as f32));
                    }
                });
            }
        });
    });
}

/// Sums of changing lengths, while now and then a rank dawdles.
pub fn back_to_back(comm: &mut Communicator, calls: usize) {
    let (rank, size) = (comm.rank(), comm.size());
    let (mut shared, mut ordinary) = (comm.alloc::<u64>(40).unwrap(), [0; 40]);
    for call in 0..calls {
        let luck = noise(rank, call);
        match luck % 1024 {
            0 => std::thread::sleep(std::time::Duration::from_micros(300)),
            1..64 => (0..luck % 199).for_each(|_| std::hint::spin_loop()),
            _ => {}
        }
        let data = if luck & 1024 == 0 { &mut shared[..] } else { &mut ordinary };
        let data = &mut data[..1 + noise(size, call) as usize % 40];
        data.iter_mut().zip(call..).for_each(|(value, index)| *value = noise(rank, index));
        comm.all_reduce(data, Reduction::Sum).unwrap();
        for (&sum, index) in data.iter().zip(call..) {
            assert_eq!(sum, (0..size).map(|rank| noise(rank, index)).sum::<u64>(), "call {call}");
        }
    }
}

#[test]
fn a_hundred_thousand_reductions_back_to_back_are_exact() {
    for algorithm in ALGORITHMS {
        on_threads(3, &config(algorithm), |mut comm| back_to_back(&mut comm, 25_000));
    }
}

#[test]
#[ignore = "slow"]
fn long_runs_back_to_back_are_exact() {
    for (algorithm, size) in ALGORITHMS.into_iter().flat_map(|it| [(it, 2), (it, 5), (it, 8)]) {
        on_threads(size, &config(algorithm), |mut comm| back_to_back(&mut comm, 100_000));
    }
}
