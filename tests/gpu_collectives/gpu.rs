//! What any driver can run. With a single GPU, both ranks take it.

use gradwire::comm::{Communicator, Reduction, Transport};
use gradwire::cuda::Device;

use crate::job::{Job, Rank};
use crate::{assert_mentions, checks};

#[test]
fn two_ranks_get_exact_results() {
    Job::on_this_driver(2).run(|rank| {
        checks::everything(rank, 9001);
        checks::same_bits(rank, 211);
    });
}

#[test]
fn nccl_is_exact_or_refuses_a_shared_gpu() {
    Job::on_this_driver(2).asking_for(Transport::Nccl).run_bare(|mut comm| {
        if Device::count().unwrap() > 1 {
            return checks::everything(&mut Rank::attach(comm), 211);
        }
        assert_mentions(&comm.attach(&Device::open(0).unwrap()).unwrap_err(), &["share a GPU"]);
    });
}

#[test]
fn a_lone_rank_only_copies() {
    let rank = &mut Rank::attach(Communicator::single());
    checks::everything(rank, 211);
    assert_eq!(rank.comm.sent_bytes(), 0);
}

#[test]
fn bad_calls_are_refused() {
    let device = Device::open(0).unwrap();
    let (mut stream, mut floats) = (device.stream().unwrap(), device.zeros::<f32>(4).unwrap());
    let mut integers = device.zeros::<i32>(4).unwrap();
    let attached = || Rank::attach(Communicator::single()).comm;

    let error = Communicator::single().on(&mut stream).broadcast(floats.view_mut(), 0);
    assert_mentions(&error.unwrap_err(), &["call `attach` first"]);
    let error = attached().on(&mut stream).all_reduce(floats.view_mut(), Reduction::Max);
    assert_mentions(&error.unwrap_err(), &["not the Max of f32", "on the host"]);
    let error = attached().on(&mut stream).all_reduce(integers.view_mut(), Reduction::Sum);
    assert_mentions(&error.unwrap_err(), &["not the Sum of i32"]);
    let error = attached().on(&mut stream).broadcast(floats.view_mut(), 1);
    assert_mentions(&error.unwrap_err(), &["root is 1"]);

    let mut comm = attached();
    let (input, output) = floats.view_mut().split_at(1).unwrap();
    let error = comm.on(&mut stream).all_gather(input.as_view(), output, &[1]).unwrap_err();
    assert_mentions(&error, &["output has 3 elements, but its counts add up to 1"]);
    // That has failed the group.
    assert_mentions(
        &comm.on(&mut stream).broadcast(floats.view_mut(), 0).unwrap_err(),
        &["3 elem"],
    );
}
