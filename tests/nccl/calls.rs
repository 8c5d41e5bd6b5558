//! Calls that NCCL has no single operation for, against the host's own collectives.

use gradwire::comm::{Communicator, Reduction, Transport};
use gradwire::cuda::Stream;
use gradwire::tensor::{Element, bf16, f16};

use crate::{case, config, download, on_gpus, upload};

/// The 16-bit numbers that the engine sums at once.
const PIECE: usize = 4 << 20;

fn on_three(body: impl Fn(&mut Communicator, &mut Stream) + Sync) {
    case("three", Vec::new, || {
        on_gpus(&[0, 1, 2], &config(Transport::Nccl), |mut comm, device| {
            comm.attach(&device).unwrap();
            body(&mut comm, &mut device.stream().unwrap());
        });
    });
}

/// Whole numbers below 256: each is exact in bf16, and most of their sums are not.
fn numbers<T>(rank: usize, len: usize, from: fn(f32) -> T) -> Vec<T> {
    (0..len).map(|index| from(((index * (2 * rank + 7) + 89 * rank) % 251) as f32)).collect()
}

/// The arrays start one element into their buffers, where nothing is aligned.
fn check_sums<T: Element + PartialEq>(
    (comm, stream): (&mut Communicator, &mut Stream),
    counts: [usize; 3],
    reduction: Reduction,
    from: fn(f32) -> T,
) {
    let (len, own) = (counts.iter().sum::<usize>(), counts[comm.rank()]);
    let (mut whole, mut share) = (numbers(comm.rank(), len + 2, from), vec![from(-1.0); own + 2]);
    let (mut input, mut output) = (upload(stream, &whole), upload(stream, &share));

    comm.reduce_scatter(&whole[1..=len], &mut share[1..=own], &counts, reduction).unwrap();
    let (from, to) = (input.view().slice(1..=len), output.view_mut().slice(1..=own));
    comm.on(stream).reduce_scatter(from.unwrap(), to.unwrap(), &counts, reduction).unwrap();
    assert!(download(stream, &output) == share, "{reduction:?} of {} in {counts:?}", T::DTYPE);

    comm.all_reduce(&mut whole[1..=len], reduction).unwrap();
    comm.on(stream).all_reduce(input.view_mut().slice(1..=len).unwrap(), reduction).unwrap();
    assert!(download(stream, &input) == whole, "{reduction:?} of {len} {}", T::DTYPE);
}

#[test]
fn sums_and_averages_are_rounded_once() {
    on_three(|comm, stream| {
        for counts in [[0, 0, 0], [0, 1, 0], [13, 13, 13], [2100, 0, 7]] {
            for reduction in [Reduction::Sum, Reduction::Average] {
                check_sums((comm, stream), counts, reduction, f32::from);
                check_sums((comm, stream), counts, reduction, f64::from);
                check_sums((comm, stream), counts, reduction, f16::from_f32);
                check_sums((comm, stream), counts, reduction, bf16::from_f32);
            }
        }
    });
}

#[test]
#[ignore = "slow: millions of simulated threads"]
fn long_sums_of_halves_go_in_pieces() {
    on_three(|comm, stream| {
        check_sums((comm, stream), [1001, PIECE - 3, 77], Reduction::Average, bf16::from_f32);
    });
}

#[test]
fn gathers_and_trades_take_any_counts() {
    on_three(|comm, stream| {
        let rank = comm.rank();
        let mut check = |send: [usize; 3], receive: [usize; 3], gather: bool| {
            let len = if gather { send[rank] } else { send.iter().sum() };
            let from = numbers(rank, len, |number| number as i16);
            let mut to = vec![-1; receive.iter().sum()];
            let (input, mut output) = (upload(stream, &from), upload(stream, &to));
            let (input, all) = (input.view(), output.view_mut());
            if gather {
                comm.all_gather(&from, &mut to, &send).unwrap();
                comm.on(stream).all_gather(input, all, &send).unwrap();
            } else {
                comm.all_to_all(&from, &mut to, &send, &receive).unwrap();
                comm.on(stream).all_to_all(input, all, &send, &receive).unwrap();
            }
            assert_eq!(download(stream, &output), to, "{send:?}");
        };
        for counts in [[0, 0, 0], [5, 5, 5], [3, 0, 200_001]] {
            check(counts, counts, true);
        }
        for pairs in [[[0; 3]; 3], [[1, 0, 4], [0, 0, 0], [7, 2, 3]]] {
            check(pairs[rank], pairs.map(|row| row[rank]), false);
        }
    });
}

/// The stand-in reports two communicators whose calls overlap.
#[test]
fn lanes_on_two_streams_take_turns() {
    on_three(|comm, stream| {
        let (mut lane, mut other) = (comm.duplicate().unwrap(), stream.device().stream().unwrap());
        let (mut large, mut small) = (upload(stream, &[1f32; 200_000]), upload(stream, &[2f32]));
        for _ in 0..8 {
            comm.on(stream).all_reduce(large.view_mut(), Reduction::Sum).unwrap();
            lane.on(&mut other).all_reduce(small.view_mut(), Reduction::Sum).unwrap();
        }
        assert_eq!(download(&mut other, &small), [2.0 * 6561.0]);
        assert!(download(stream, &large).iter().all(|&sum| sum == 6561.0));
    });
}
