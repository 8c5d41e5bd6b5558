//! A rank that is lost, late or at odds with the rest is an error on every rank, and never a hang.
//!
//! The simulator fails any process that leaves a kernel spinning, or frees memory under a peer.

use std::ffi::c_void;
use std::time::{Duration, Instant};

use gradwire::comm::{Algorithm, Communicator, Config, Reduction, Transport, UniqueId};
use gradwire::cuda::{Buffer, Device};
use gradwire::{Error, ErrorKind};
use rustix::process::{Signal, getpid, kill_process};

use crate::checks::Array;
use crate::job::{Job, Rank, Way};
use crate::{ALGORITHMS, assert_mentions};

/// Enough that a simulated GPU is still at work when its process gets a signal.
const LONG: usize = 8 << 20;

/// Another group of the same ranks, which has no GPU and does not fail with `first`.
fn second_group(first: &mut Communicator, config: &Config) -> gradwire::Result<Communicator> {
    let mut id = UniqueId::generate().unwrap().to_string().into_bytes();
    let mut len = [id.len() as u64];
    first.broadcast(&mut len, 0).unwrap();
    id.resize(len[0] as usize, 0);
    first.broadcast(&mut id, 0).unwrap();
    let id = String::from_utf8(id).unwrap().parse().unwrap();
    Communicator::join(&id, first.rank(), first.size(), config)
}

/// Keeps the stream from going on for this long, once it gets here.
#[allow(unsafe_code)]
fn hold(rank: &Rank, time: Duration) {
    extern "C" fn sleep(milliseconds: usize) {
        std::thread::sleep(Duration::from_millis(milliseconds as u64));
    }
    unsafe extern "C" {
        fn cuCtxSetCurrent(context: *mut c_void) -> i32;
        fn cuLaunchHostFunc(on: *mut c_void, call: extern "C" fn(usize), data: usize) -> i32;
    }
    // SAFETY: the context and the stream live, and the driver only passes the data on.
    unsafe {
        assert_eq!(cuCtxSetCurrent(rank.device.as_raw()), 0);
        assert_eq!(cuLaunchHostFunc(rank.stream.as_raw(), sleep, time.as_millis() as usize), 0);
    }
}

fn reduce(rank: &mut Rank, data: &mut Buffer<f32>) -> gradwire::Result<()> {
    rank.comm.on(&mut rank.stream).all_reduce(data.view_mut(), Reduction::Sum)
}

/// Queues two sums. The victim signals itself once every rank has left both calls, most likely amid
/// the first sum. Its GPU never starts the second, unless calls wait for the GPU, as copies do.
fn signal_amid_sums(rank: &mut Rank, way: Way, victim: usize, signal: Signal) -> Buffer<f32> {
    let mut second = second_group(&mut rank.comm, &Config::default()).unwrap();
    let (mut data, is_victim) = (rank.device.zeros(LONG).unwrap(), rank.comm.rank() == victim);
    reduce(rank, &mut data).unwrap();
    if is_victim && way != Way::Copies {
        hold(rank, Duration::from_secs(3600));
    }
    reduce(rank, &mut data).unwrap();
    let met = second.barrier();
    if is_victim {
        met.unwrap();
        kill_process(getpid(), signal).unwrap();
    }
    data
}

/// Returns the error that ends a survivor's work, and how long after the signal it came.
fn lose_a_rank(rank: &mut Rank, way: Way, victim: usize, signal: Signal) -> (Error, Duration) {
    let mut data = signal_amid_sums(rank, way, victim, signal);
    let lost = Instant::now();
    let error = match way {
        Way::Copies => reduce(rank, &mut data).unwrap_err(),
        _ => rank.stream.synchronize().unwrap_err(),
    };
    let took = lost.elapsed();
    assert_eq!(error.kind(), ErrorKind::Peer, "{error}");
    // The failure stays.
    assert!(reduce(rank, &mut data).is_err() && rank.comm.barrier().is_err());
    (error, took)
}

fn kill_in_mid_call(way: Way, algorithm: Algorithm, victim: usize) {
    let mut job = Job::over(way, 3, &[]);
    job.config.algorithm = algorithm;
    let body = |rank: &mut Rank| {
        let (error, took) = lose_a_rank(rank, way, victim, Signal::KILL);
        assert_mentions(&error, &[&format!("rank {victim} (pid "), "died"]);
        assert!(took < Duration::from_secs(5), "{took:?}");
        // The GPU works again once the communicator is gone.
        rank.comm = Communicator::single();
        Array::new(rank, &[3.0_f32]).check(rank, &[3.0], "after the failure");
    };
    job.supervise(body, |ranks| ranks.finish(Some(victim)));
}

#[test]
fn a_rank_killed_in_mid_call_is_named_by_every_algorithm() {
    for (victim, algorithm) in ALGORITHMS.into_iter().enumerate() {
        kill_in_mid_call(Way::Peer, algorithm, victim);
    }
}

#[test]
fn a_rank_killed_in_mid_call_is_named_on_every_fallback() {
    for way in [Way::Pinned, Way::Nccl, Way::Copies] {
        kill_in_mid_call(way, Algorithm::Ring, 1);
    }
}

fn stop_in_mid_call(way: Way) {
    let mut job = Job::over(way, 3, &[]);
    (job.config.algorithm, job.config.timeout) = (Algorithm::Ring, Duration::from_secs(4));
    let body = |rank: &mut Rank| {
        let (error, took) = lose_a_rank(rank, way, 2, Signal::STOP);
        // One rank waits only for the other survivor, and must still name the right one.
        assert_mentions(&error, &["timed out after 4s waiting for rank 2 to"]);
        assert!(took > Duration::from_secs(3), "{took:?}");
    };
    job.supervise(body, |ranks| ranks.finish(Some(2)));
}

#[test]
fn a_stopped_rank_is_named_at_the_timeout() {
    stop_in_mid_call(Way::Peer);
}

#[test]
fn a_stopped_rank_is_named_at_the_timeout_under_nccl() {
    stop_in_mid_call(Way::Nccl);
}

#[test]
#[ignore = "slow"]
fn a_stopped_rank_is_named_at_the_timeout_through_the_host() {
    stop_in_mid_call(Way::Pinned);
    stop_in_mid_call(Way::Copies);
}

#[test]
fn a_drop_ends_the_work_that_waits_for_a_dead_rank_and_the_next_wait_tells() {
    let body = |rank: &mut Rank| {
        let _data = signal_amid_sums(rank, Way::Peer, 1, Signal::KILL);
        rank.comm = Communicator::single();
        assert_mentions(&rank.stream.synchronize().unwrap_err(), &["rank 1", "died"]);
        rank.stream.synchronize().unwrap();
    };
    Job::over(Way::Peer, 2, &[]).supervise(body, |ranks| ranks.finish(Some(1)));
}

#[test]
#[allow(unsafe_code)]
fn a_rank_that_leaves_after_its_gpu_failed_is_named() {
    let mut job = Job::over(Way::Peer, 2, &[]);
    job.fault = Some("no live allocation");
    job.run(|rank| {
        let mut data = match rank.comm.rank() {
            0 => rank.device.zeros::<f32>(5).unwrap(),
            // SAFETY: only a simulated GPU follows this stray address, and it checks.
            _ => unsafe { Buffer::from_raw(&rank.device, 4096, 5) }.unwrap(),
        };
        let queued = rank.comm.on(&mut rank.stream).all_reduce(data.view_mut(), Reduction::Sum);
        let error = queued.and_then(|()| rank.stream.synchronize()).unwrap_err();
        if rank.comm.rank() == 0 {
            assert_mentions(&error, &["rank 1", "CUDA_ERROR_ILLEGAL_ADDRESS"]);
        }
    });
}

#[test]
fn a_rank_that_has_finished_stays_until_its_peers_have_answered() {
    const HOLD: Duration = Duration::from_secs(3);
    Job::over(Way::Peer, 3, &[]).run(|rank| {
        let own = rank.comm.rank();
        let (mut data, start) = (Array::new(rank, &[own as f32; 20_011]), Instant::now());
        if own == 1 {
            hold(rank, HOLD);
        }
        // The root's whole array fits in the slots, so its kernel ends at once.
        rank.comm.on(&mut rank.stream).broadcast(data.view_mut(), 0).unwrap();
        data.check(rank, &[0.0; 20_011], "the broadcast");
        rank.comm = Communicator::single();
        assert!(start.elapsed() >= HOLD);
    });
}

#[test]
fn ranks_that_disagree_are_told_both_calls() {
    for way in Way::ALL {
        Job::over(way, 2, &[]).run(|rank| {
            let mut data = rank.device.zeros::<f32>(5 + rank.comm.rank()).unwrap();
            let error = rank.comm.on(&mut rank.stream).all_reduce(data.view_mut(), Reduction::Sum);
            let words = ["rank 0 called all_reduce(5 f32", "rank 1 called all_reduce(6 f32", "GPU"];
            assert_mentions(&error.unwrap_err(), &words);
        });
    }
}

#[test]
fn a_call_on_the_host_does_not_match_one_on_the_gpu() {
    Job::over(Way::Peer, 2, &[]).run(|rank| {
        let mut data = rank.device.zeros::<f32>(5).unwrap();
        let error = match rank.comm.rank() {
            0 => rank.comm.broadcast(&mut [0.0_f32; 5], 0),
            _ => rank.comm.on(&mut rank.stream).broadcast(data.view_mut(), 0),
        };
        assert_mentions(&error.unwrap_err(), &["root 0), but rank 1 called", "root 0) on a GPU"]);
    });
}

#[test]
fn another_gpus_memory_or_stream_is_refused() {
    Job::over(Way::Peer, 2, &[]).run(|rank| {
        let mut data = Device::open(0).unwrap().zeros::<f32>(5).unwrap();
        let error = rank.comm.on(&mut rank.stream).broadcast(data.view_mut(), 0).unwrap_err();
        assert_mentions(&error, &["the buffer belongs to GPU 0, but is used on GPU 1"]);
    });
    Job::over(Way::Peer, 3, &[]).run(|rank| {
        let mut data = rank.device.zeros::<f32>(5).unwrap();
        let mut stream = Device::open(rank.comm.rank().min(1)).unwrap().stream().unwrap();
        let error = rank.comm.on(&mut stream).broadcast(data.view_mut(), 0).unwrap_err();
        assert_mentions(&error, &["the stream belongs to GPU 1, but is used on GPU 2"]);
    });
}

#[test]
fn ranks_that_ask_for_different_transports_are_refused() {
    let job = Job::simulated(2, &[]);
    job.run_bare(|mut first| {
        let (mut config, rank) = (Config::default(), first.rank());
        config.transport = [Transport::Peer, Transport::Shm][rank];
        let joined = second_group(&mut first, &config);
        let error = joined.and_then(|mut comm| comm.attach(&Device::open(rank)?)).unwrap_err();
        assert_mentions(&error, &["transport", "peer", "shm"]);
    });
}

#[test]
fn a_gpu_with_no_room_for_its_inbox_fails_every_rank() {
    Job::simulated(2, &["--memory", "8M"]).run_bare(|mut comm| {
        let device = Device::open(comm.rank()).unwrap();
        let free = device.memory().unwrap().free as usize;
        let _hog = (comm.rank() == 1).then(|| device.zeros::<u8>(free - 4096).unwrap());
        assert_mentions(&comm.attach(&device).unwrap_err(), &["GPU 1", "out of memory"]);
    });
}
