//! Every collective is exact on every transport, at any length and under any timing.

use gradwire::comm::{Algorithm, Reduction};
use gradwire::tensor::{bf16, f16};

use crate::ALGORITHMS;
use crate::checks::{self, Array};
use crate::job::{Job, Rank, Way};

/// Several chunks on each of two blocks.
const CHUNKS: usize = 20_011;

fn at_every_length(rank: &mut Rank) {
    for len in [0, 1, 13, 211] {
        checks::everything(rank, len);
    }
    checks::everything(rank, CHUNKS);
    checks::same_bits(rank, 4099);
}

/// More than all the slots of both blocks hold, so that each is used again within one call.
fn past_the_slots(rank: &mut Rank) {
    checks::all_reduce::<f32>(rank, 600_011);
    checks::all_reduce::<bf16>(rank, 300_007);
    checks::reduce_scatter::<f16>(rank, 300_007);
    checks::moves::<i64>(rank, 150_001);
}

#[test]
fn peer_memory_is_exact_on_2_3_4_and_8_gpus() {
    for size in [2, 3, 4, 8] {
        Job::over(Way::Peer, size, &[]).run(at_every_length);
    }
}

#[test]
fn every_fallback_is_exact() {
    for way in [Way::Pinned, Way::Nccl, Way::Copies] {
        Job::over(way, 3, &[]).run(at_every_length);
    }
}

#[test]
fn long_arrays_are_exact() {
    Job::over(Way::Peer, 3, &[]).run(past_the_slots);
    Job::over(Way::Copies, 2, &[]).run(|rank| checks::all_reduce::<f32>(rank, 2_200_003));
}

#[test]
#[ignore = "slow"]
fn every_transport_is_exact_at_every_size() {
    for way in Way::ALL {
        for size in [2, 4, 8] {
            Job::over(way, size, &["--delays", "5"]).run(at_every_length);
        }
        Job::over(way, 4, &[]).run(past_the_slots);
    }
    Job::over(Way::Peer, 8, &[]).run(past_the_slots);
}

#[test]
fn sixteen_blocks_are_exact() {
    Job::over(Way::Peer, 2, &["--multiprocessors", "132"]).run(|rank| {
        checks::all_reduce::<f32>(rank, 150_001);
        checks::moves::<i16>(rank, 150_001);
    });
}

#[test]
fn half_precision_sums_are_rounded_once() {
    for way in Way::ALL {
        Job::over(way, 5, &[]).run(|rank| {
            for algorithm in ALGORITHMS {
                // Each rank holds the 256 at one place, since the order of adding depends on that.
                let value = |at: usize| if at % 5 == rank.comm.rank() { 256.0 } else { 1.0 };
                let values: Vec<_> = (0..85).map(value).map(bf16::from_f32).collect();
                let mut data = Array::new(rank, &values);
                rank.comm.set_algorithm(algorithm);
                rank.comm.on(&mut rank.stream).all_reduce(data.view_mut(), Reduction::Sum).unwrap();
                data.check(rank, &[bf16::from_f32(260.0); 85], algorithm);
            }
        });
    }
}

#[test]
fn special_values_survive() {
    for capability in ["7.5", "8.0"] {
        Job::over(Way::Peer, 3, &["--capability", capability]).run(|rank| {
            let (own, most) = (rank.comm.rank(), f16::MAX.to_f32());
            let values = [-0.0, [f32::INFINITY, 1.0, 1.0][own], [1.0, f32::NAN, 1.0][own], most];
            let mut halves = Array::new(rank, &values.map(f16::from_f32));
            let mut brains = Array::new(rank, &values.map(bf16::from_f32));
            rank.comm.set_algorithm(Algorithm::Ring);
            let mut calls = rank.comm.on(&mut rank.stream);
            calls.all_reduce(halves.view_mut(), Reduction::Average).unwrap();
            calls.all_reduce(brains.view_mut(), Reduction::Average).unwrap();
            // The sum of the last is past f16's range, but its average is not.
            assert_eq!(format!("{:?}", halves.read(rank)), "[-0.0, inf, NaN, 65504.0]");
            assert_eq!(format!("{:?}", brains.read(rank)), "[-0.0, inf, NaN, 65536.0]");
        });
    }
}

#[test]
fn calls_back_to_back_stay_exact_under_delays() {
    Job::over(Way::Peer, 3, &["--delays", "1"]).run(|rank| checks::back_to_back(rank, 2000));
    Job::over(Way::Pinned, 2, &["--delays", "2"]).run(|rank| checks::back_to_back(rank, 1000));
}

#[test]
#[ignore = "slow"]
fn thousands_of_calls_stay_exact_on_every_transport() {
    Job::over(Way::Peer, 8, &["--delays", "3"]).run(|rank| checks::back_to_back(rank, 3000));
    for way in Way::ALL {
        Job::over(way, 4, &["--delays", "4"]).run(|rank| checks::back_to_back(rank, 3000));
    }
}

#[test]
fn two_lanes_on_two_streams_finish_even_one_kernel_at_a_time() {
    for (way, flags) in [
        (Way::Peer, &["--serial"][..]),
        (Way::Peer, &["--delays", "6"]),
        (Way::Pinned, &["--serial"]),
        (Way::Nccl, &["--serial"]),
    ] {
        Job::over(way, 3, flags).run(|rank| {
            let (mut lane, mut stream) =
                (rank.comm.duplicate().unwrap(), rank.device.stream().unwrap());
            assert_eq!(lane.route(), rank.comm.route());
            let mut large = Array::new(rank, &[1.0_f32; CHUNKS]);
            let mut small = Array::new(rank, &[1.0_f32; 3]);
            for _ in 0..5 {
                rank.comm
                    .on(&mut rank.stream)
                    .all_reduce(large.view_mut(), Reduction::Sum)
                    .unwrap();
                lane.on(&mut stream).all_reduce(small.view_mut(), Reduction::Sum).unwrap();
            }
            // One lane on the other's stream too.
            lane.on(&mut rank.stream).all_reduce(large.view_mut(), Reduction::Average).unwrap();
            // Ranks wait for the two in different orders.
            if rank.comm.rank() == 1 {
                stream.synchronize().unwrap();
            }
            large.check(rank, &[243.0; CHUNKS], "the large lane");
            small.check(rank, &[243.0; 3], "the small lane");
        });
    }
}

#[test]
fn a_host_may_wait_for_a_peer_that_waits_for_its_gpu() {
    Job::over(Way::Peer, 2, &[]).run(|rank| {
        let mut data = Array::new(rank, &[1.0_f32; 9]);
        rank.comm.on(&mut rank.stream).all_reduce(data.view_mut(), Reduction::Sum).unwrap();
        if rank.comm.rank() == 0 {
            rank.stream.synchronize().unwrap();
        }
        rank.comm.barrier().unwrap();
        data.check(rank, &[2.0; 9], "after the barrier");
    });
}

#[test]
#[allow(unsafe_code)]
fn memory_that_ipc_cannot_export_is_exact() {
    unsafe extern "C" {
        fn cuCtxSetCurrent(context: *mut std::ffi::c_void) -> i32;
        fn cuMemAllocAsync(address: *mut u64, bytes: usize, stream: *mut std::ffi::c_void) -> i32;
        fn cuIpcGetMemHandle(handle: *mut [u8; 64], address: u64) -> i32;
    }
    Job::over(Way::Peer, 2, &[]).run(|rank| {
        let mut address = 0;
        // SAFETY: the calls only write their first arguments, and the memory is never freed.
        let mut pooled = unsafe {
            assert_eq!(cuCtxSetCurrent(rank.device.as_raw()), 0);
            assert_eq!(cuMemAllocAsync(&mut address, 4 * 211, rank.stream.as_raw()), 0);
            assert_ne!(cuIpcGetMemHandle(&mut [0; 64], address), 0);
            gradwire::cuda::Buffer::<f32>::from_raw(&rank.device, address, 211).unwrap()
        };
        let mut values = [1.0 + rank.comm.rank() as f32; 211];
        rank.stream.upload(&values, pooled.view_mut()).unwrap();
        rank.comm.on(&mut rank.stream).all_reduce(pooled.view_mut(), Reduction::Sum).unwrap();
        rank.stream.download(pooled.view(), &mut values).unwrap();
        assert_eq!(values, [3.0; 211]);
    });
}
