//! How communicators end. The stand-in reports any way that could hang on a GPU.

use std::sync::Barrier;
use std::time::Duration;

use gradwire::comm::{Communicator, Reduction, Transport, UniqueId};
use gradwire::{Error, ErrorKind};

use crate::{assert_mentions, case, config, download, on_gpus, route, upload};

#[test]
fn one_thread_can_drop_every_rank_with_its_work_still_queued() {
    case("drop", Vec::new, || {
        let ranks = on_gpus(&[0, 1, 2], &config(Transport::Nccl), |mut comm, device| {
            comm.attach(&device).unwrap();
            let mut stream = device.stream().unwrap();
            let mut data = upload(&mut stream, &[1f32; 100_000]);
            comm.on(&mut stream).all_reduce(data.view_mut(), Reduction::Sum).unwrap();
            (comm, stream, data)
        });
        for (comm, mut stream, data) in ranks {
            drop(comm);
            assert!(download(&mut stream, &data).iter().all(|&sum| sum == 3.0));
        }
        route(&[0, 1, 2], Transport::Nccl).unwrap();
    });
}

/// Holds a stream up until the barrier is passed, as a long kernel would.
#[allow(unsafe_code)]
fn hold(stream: &gradwire::cuda::Stream, barrier: &'static Barrier) {
    use std::ffi::c_void;
    type Callback = extern "C" fn(&Barrier);
    extern "C" fn wait(barrier: &Barrier) {
        barrier.wait();
    }
    // SAFETY: these are the functions' types in `cuda.h`, and the handles live.
    unsafe {
        let driver = libloading::Library::new("libcuda.so.1").unwrap();
        let enter = driver.get::<extern "C" fn(*mut c_void) -> u32>("cuCtxSetCurrent").unwrap();
        let launch =
            driver.get::<extern "C" fn(*mut c_void, Callback, &Barrier) -> u32>("cuLaunchHostFunc");
        assert_eq!(enter(stream.device().as_raw()), 0);
        assert_eq!(launch.unwrap()(stream.as_raw(), wait, barrier), 0);
    }
}

/// Rank 1's GPU is held before its calls until rank 0's have ended, in both lanes, which only an
/// abort can bring about.
fn strand(timeout: Duration, fail: impl Fn(&Communicator) + Sync, words: &str) {
    static HELD: Barrier = Barrier::new(2);
    // Not the group's barrier, which the failure would end for a rank that is still in it.
    let queued = Barrier::new(2);
    let mut config = config(Transport::Nccl);
    config.timeout = timeout;
    on_gpus(&[0, 1], &config, |mut comm, device| {
        comm.attach(&device).unwrap();
        let mut lanes = [comm.duplicate().unwrap(), comm];
        let mut streams = [(); 2].map(|()| device.stream().unwrap());
        let mut data = streams.each_mut().map(|stream| upload(stream, &[1f32; 100]));
        if lanes[0].rank() == 1 {
            hold(&streams[0], &HELD);
        }
        for ((lane, stream), data) in lanes.iter_mut().zip(&mut streams).zip(&mut data) {
            lane.on(stream).all_reduce(data.view_mut(), Reduction::Sum).unwrap();
        }
        queued.wait();
        if lanes[0].rank() == 1 {
            fail(&lanes[0]);
        }
        for stream in &mut streams {
            assert_mentions(&stream.synchronize().unwrap_err().to_string(), &[words]);
        }
        if lanes[0].rank() == 0 {
            HELD.wait();
        }
    });
    route(&[0, 1], Transport::Nccl).unwrap();
}

#[test]
fn a_failure_aborts_every_lane_and_leaves_nccl_fit_for_another_group() {
    let error = Error::new(ErrorKind::Runtime, "the disk is full");
    case("abort", Vec::new, || {
        strand(Duration::from_secs(120), |comm| comm.abort(&error), "rank 1: the disk is full");
    });
}

#[test]
#[ignore = "slow: waits for a timeout that a loaded machine will not reach sooner"]
fn a_call_that_never_ends_is_aborted_at_the_timeout() {
    case("timeout", Vec::new, || strand(Duration::from_secs(8), |_| (), "timed out after 8s"));
}

fn lingering() -> Vec<String> {
    vec!["GRADWIRE_SIM_NCCL_LINGER=1".into()]
}

#[test]
fn an_abort_that_never_returns_is_left_behind() {
    case("abort", lingering, || {
        on_gpus(&[0, 1], &config(Transport::Nccl), |mut comm, device| {
            comm.attach(&device).unwrap();
            // The first rank out may fail it for the other.
            let _ = comm.barrier();
            comm.abort(&Error::new(ErrorKind::Runtime, "the disk is full"));
            drop(comm);
            device.stream().unwrap().synchronize().unwrap();
        });
    });
}

#[test]
#[ignore = "slow: waits for the limit on a destruction"]
fn a_destruction_that_never_returns_is_left_behind() {
    case("destroy", lingering, || drop(route(&[0, 1], Transport::Nccl).unwrap()));
}

#[test]
fn a_group_that_fails_does_not_fail_another_on_its_gpus() {
    case("neighbours", Vec::new, || {
        let (id, config) = (UniqueId::generate().unwrap(), config(Transport::Nccl));
        on_gpus(&[0, 1], &config, |mut sound, device| {
            let mut doomed = Communicator::join(&id, sound.rank(), 2, &config).unwrap();
            sound.attach(&device).unwrap();
            doomed.attach(&device).unwrap();
            let mut stream = device.stream().unwrap();
            let mut data = upload(&mut stream, &[1f32; 100]);
            sound.barrier().unwrap();
            doomed.abort(&Error::new(ErrorKind::Runtime, "the disk is full"));
            // The sound group's watchdog looks at this call while the other's alarm is raised.
            sound.on(&mut stream).all_reduce(data.view_mut(), Reduction::Sum).unwrap();
            std::thread::sleep(Duration::from_millis(500));
            drop(doomed);
            sound.barrier().unwrap();
            sound.on(&mut stream).all_reduce(data.view_mut(), Reduction::Sum).unwrap();
            assert_eq!(download(&mut stream, &data), [4.0; 100]);
        });
    });
}
