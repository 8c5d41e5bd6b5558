//! `attach` finds the transport that works, and says why.

use gradwire::ErrorKind;
use gradwire::comm::{Communicator, Transport};
use gradwire::cuda::Device;

use crate::job::{Job, Rank, Way};
use crate::{assert_mentions, checks};

#[test]
fn broken_peer_access_is_found_by_real_bytes() {
    for (flags, transport) in [
        (&["--peer", "broken"][..], Transport::Shm),
        (&["--peer", "broken", "--nccl"], Transport::Nccl),
    ] {
        Job::simulated(3, flags).run(|rank| {
            let route = rank.comm.route();
            assert_eq!((route.transport, route.is_fallback), (transport, true));
            let words = ["6 links fail", "from rank 0 to rank 1", "advertised", "do not arrive"];
            assert_mentions(&route.reason, &words);
            let pairs: Vec<_> = rank.comm.peer_faults().iter().map(|it| (it.from, it.to)).collect();
            assert_eq!(pairs, [(0, 1), (0, 2), (1, 0), (1, 2), (2, 0), (2, 1)]);
            // The test's NCCL gives wrong bytes here, unless its own peer access is off.
            checks::all_reduce::<f32>(rank, 211);
        });
    }
}

#[test]
fn nccl_that_is_asked_for_is_kept_off_broken_links_too() {
    Job::simulated(2, &["--peer", "broken", "--nccl"]).asking_for(Transport::Nccl).run(|rank| {
        assert!(!rank.comm.route().is_fallback);
        checks::all_reduce::<f32>(rank, 211);
    });
}

#[test]
fn a_fallback_names_all_that_was_tried() {
    Job::over(Way::Pinned, 2, &[]).run(|rank| {
        let words = ["peer cannot be used", "cannot open the peer's memory", "nccl cannot be used"];
        assert_mentions(&rank.comm.route().reason, &words);
    });
}

#[test]
fn a_transport_that_is_asked_for_is_used_or_refused() {
    for transport in [Transport::Peer, Transport::Shm, Transport::Nccl] {
        Job::simulated(2, &["--nccl"]).asking_for(transport).run(|rank| {
            assert_eq!(rank.comm.route().transport, transport);
            checks::all_reduce::<f32>(rank, 13);
        });
    }
    for transport in [Transport::Peer, Transport::Nccl] {
        Job::simulated(2, &["--peer", "denied"]).asking_for(transport).run_bare(|mut comm| {
            let error = comm.attach(&Device::open(comm.rank()).unwrap()).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Input);
            assert_mentions(&error, &[&format!("{transport} cannot be used"), "transport auto"]);
        });
    }
}

#[test]
fn threads_use_plain_pointers_or_fall_back() {
    for (flags, transport) in [
        (&[][..], Transport::Peer),
        (&["--peer", "denied"], Transport::Shm),
        (&["--peer", "broken"], Transport::Shm),
    ] {
        Job::simulated(3, flags).run_on_threads(|comm| {
            let rank = &mut Rank::attach(comm);
            assert_eq!(rank.comm.route().transport, transport);
            checks::everything(rank, 211);
            // Peer access is on already for a second lane.
            assert_eq!(rank.comm.duplicate().unwrap().route().transport, transport);
        });
    }
}

fn on_the_first_gpu(mut comm: Communicator) -> Rank {
    let device = Device::open(0).unwrap();
    comm.attach(&device).unwrap();
    Rank { comm, stream: device.stream().unwrap(), device }
}

#[test]
fn two_processes_can_share_a_gpu() {
    Job::simulated(2, &[]).run_bare(|comm| {
        let rank = &mut on_the_first_gpu(comm);
        assert_eq!(rank.comm.route().transport, Transport::Peer);
        checks::everything(rank, 211);
    });
}

#[test]
fn two_threads_on_one_gpu_never_wait_on_it() {
    Job::simulated(2, &["--serial", "--nccl"]).run_on_threads(|comm| {
        let rank = &mut on_the_first_gpu(comm);
        assert_mentions(&rank.comm.route().reason, &["copies through", "are threads on one GPU"]);
        checks::everything(rank, 211);
    });
}

#[test]
fn more_than_eight_gpus_fall_back() {
    Job::simulated(9, &[]).run(|rank| {
        assert_mentions(&rank.comm.route().reason, &["copies through", "up to 8 GPUs"]);
        checks::all_reduce::<f32>(rank, 13);
    });
}

#[test]
fn a_dropped_lane_gives_its_memory_back() {
    Job::over(Way::Peer, 3, &[]).run(|rank| {
        let free = || rank.device.memory().unwrap().free;
        let before = free();
        let lane = rank.comm.duplicate().unwrap();
        // Two blocks and two peers have four slots of 128 KiB each, beside a few small things.
        assert!((2 << 20..3 << 20).contains(&(before - free())));
        // The last rank keeps the others' inboxes open for longer than they will wait.
        let kept = (rank.comm.rank() == 2).then_some(lane);
        rank.comm.barrier().unwrap();
        assert!(free() < before);
        rank.comm.barrier().unwrap();
        drop(kept);
        let freed = (0..6000).any(|_| {
            std::thread::sleep(std::time::Duration::from_millis(10));
            free() == before
        });
        assert!(freed);
    });
}
