//! Ranks that die, stop, leave or disagree, and a network that is cut.

use std::time::{Duration, Instant};

use gradwire::comm::{Communicator, Reduction};
use gradwire::{Error, ErrorKind};
use rustix::process::{Pid, Signal, kill_process};

use super::{Hosts, Job, TWO_EACH, as_rank, join, say, within};
use crate::assert_mentions;

const TIMEOUT: u64 = 3;

#[derive(Clone, Copy)]
enum Carrier {
    ControlLink,
    /// Under an mpirun that leaves the other ranks to end themselves, and then does not end.
    Mpi,
    MpiAsUsersRunIt,
}

/// Starts two ranks on each host that reduce until a call fails, and returns once all are at it.
fn reduce_until_failure(carrier: Carrier, timeout: u64) -> (Hosts, Job, Vec<Pid>) {
    as_rank(|| {
        // Starting up may be slow on a busy machine, and is not what is timed.
        drop(join());
        let mut comm = Communicator::from_launcher(&within(timeout)).unwrap().unwrap();
        let len = if comm.check_bulk().is_ok() { 1_000_000 } else { 50_000 };
        let mut data = comm.alloc::<f32>(len).unwrap();
        comm.all_reduce(&mut data, Reduction::Sum).unwrap();
        say("pid", format_args!("{} {}", comm.rank(), std::process::id()));
        let mut calls = std::iter::repeat_with(|| comm.all_reduce(&mut data, Reduction::Sum));
        let error = calls.find_map(Result::err).unwrap();
        assert_eq!(error.kind(), ErrorKind::Peer);
        say("error", format_args!("{} {error}", comm.rank()));
        drop(comm);
        std::process::exit(1);
    });
    let hosts = Hosts::new();
    let mut job = match carrier {
        Carrier::ControlLink => hosts.torchrun(&TWO_EACH, ""),
        Carrier::Mpi => hosts.mpirun("2,2 --enable-recovery"),
        Carrier::MpiAsUsersRunIt => hosts.mpirun("2,2"),
    };
    let pid = |line: String| Pid::from_raw(line[2..].parse().unwrap()).unwrap();
    let pids = job.hear("pid", 4).into_iter().map(pid).collect();
    (hosts, job, pids)
}

/// Waits until no rank is left, which must be within so many seconds of `since`.
#[track_caller]
fn assert_all_end(hosts: &Hosts, pids: &[Pid], since: Instant, seconds: u64) {
    loop {
        let left = hosts.ask("left");
        if !pids.iter().any(|pid| left.contains(&format!("process {pid} "))) {
            return;
        }
        assert!(since.elapsed().as_secs() < seconds, "{left}");
        std::thread::sleep(Duration::from_millis(50));
    }
}

fn killed(carrier: Carrier, victim: usize) {
    let (hosts, mut job, pids) = reduce_until_failure(carrier, 60);
    kill_process(pids[victim], Signal::KILL).unwrap();
    let killed = Instant::now();
    for error in job.hear("error", 3) {
        assert!(
            error.contains(&format!(" rank {victim} (pid ")) && error.contains("died"),
            "{error}"
        );
    }
    assert!(killed.elapsed() < Duration::from_secs(5));
    assert_all_end(&hosts, &pids, killed, 5);
}

fn stopped(carrier: Carrier, victim: usize) {
    let (hosts, mut job, pids) = reduce_until_failure(carrier, TIMEOUT);
    kill_process(pids[victim], Signal::STOP).unwrap();
    let stopped = Instant::now();
    for error in job.hear("error", 3) {
        assert!(
            error.contains(&format!("after {TIMEOUT}s waiting for rank {victim} to")),
            "{error}"
        );
    }
    assert!((TIMEOUT - 1..TIMEOUT + 5).contains(&stopped.elapsed().as_secs()));
    kill_process(pids[victim], Signal::KILL).unwrap();
    assert_all_end(&hosts, &pids, stopped, TIMEOUT + 5);
}

#[test]
fn a_killed_rank_is_named() {
    killed(Carrier::ControlLink, 3);
}

#[test]
fn a_killed_rank_0_is_named() {
    killed(Carrier::ControlLink, 0);
}

#[test]
fn a_killed_rank_is_named_over_mpi() {
    killed(Carrier::Mpi, 2);
}

#[test]
fn a_killed_rank_fails_mpirun_and_leaves_nothing() {
    let (hosts, mut job, pids) = reduce_until_failure(Carrier::MpiAsUsersRunIt, 60);
    kill_process(pids[1], Signal::KILL).unwrap();
    assert_all_end(&hosts, &pids, Instant::now(), 5);
    assert!(!job.end());
    hosts.assert_nothing_is_left();
}

#[test]
fn a_rank_that_exits_unannounced_does_not_hang_in_mpi() {
    as_rank(|| {
        let mut comm = join();
        if comm.rank() == 0 {
            say("error", comm.barrier().unwrap_err());
        }
        std::process::exit(1);
    });
    let hosts = Hosts::new();
    let mut job = hosts.mpirun("1,1");
    assert!(job.hear("error", 1)[0].contains("on beta) died"));
    assert!(!job.end());
    hosts.assert_nothing_is_left();
}

#[test]
fn a_stopped_rank_0_is_named_at_the_timeout() {
    stopped(Carrier::ControlLink, 0);
}

#[test]
fn a_stopped_rank_is_named_at_the_timeout_over_mpi() {
    stopped(Carrier::Mpi, 3);
}

#[test]
fn a_cut_network_ends_both_hosts_at_the_timeout() {
    let (hosts, mut job, _) = reduce_until_failure(Carrier::ControlLink, TIMEOUT);
    hosts.ask("cut");
    let cut = Instant::now();
    let [from_alpha, from_beta] = ["rank 2, rank 3 to answer", "rank 0 to answer"];
    for (error, words) in
        job.hear("error", 4).iter().zip([from_alpha, from_alpha, from_beta, from_beta])
    {
        assert!(error.contains(words) && error.contains("network"), "{error}");
    }
    assert!(!job.end());
    assert!(cut.elapsed().as_secs() < TIMEOUT + 5);
    hosts.assert_nothing_is_left();
}

#[test]
fn a_cut_network_ends_every_rank_over_mpi() {
    let (hosts, mut job, pids) = reduce_until_failure(Carrier::Mpi, TIMEOUT);
    hosts.ask("cut");
    let cut = Instant::now();
    // What beta's ranks print cannot reach mpirun.
    for error in job.hear("error", 2) {
        assert!(error.contains("the network to beta is cut"), "{error}");
    }
    assert_all_end(&hosts, &pids, cut, TIMEOUT + 5);
}

#[test]
fn a_late_rank_is_named_at_the_timeout() {
    as_rank(|| {
        let mut patient = join();
        let mut comm = Communicator::from_launcher(&within(TIMEOUT)).unwrap().unwrap();
        let early = (comm.rank() != 2).then(|| comm.barrier());
        patient.barrier().unwrap();
        let error = early.unwrap_or_else(|| comm.barrier()).unwrap_err();
        assert_mentions(&error, &["waiting for rank 2 to enter collective 2"]);
    });
    Hosts::new().torchrun(&TWO_EACH, "").finish(4);
}

#[test]
fn each_failure_reaches_every_host_and_lane() {
    as_rank(|| {
        let mut meeting = join();
        let mut fails = |kind, words: &[&str], call: fn(Communicator) -> gradwire::Result<()>| {
            let mut comm = join();
            let mut second = comm.duplicate().unwrap();
            meeting.barrier().unwrap();
            let first = call(comm).err();
            for error in first.into_iter().chain([second.barrier().unwrap_err()]) {
                assert_eq!(error.kind(), kind, "{error}");
                assert_mentions(&error, words);
            }
            meeting.barrier().unwrap();
        };
        let both = ["rank 0 called all_reduce(4 f32", "rank 3 called all_reduce(5 f32"];
        fails(ErrorKind::Input, &both, |mut comm| {
            comm.all_reduce(&mut vec![0_f32; 4 + comm.rank() / 3], Reduction::Sum)
        });
        fails(ErrorKind::Input, &["counts[0] is 1 on rank 0, but 2 on rank 3"], |mut comm| {
            let counts = if comm.rank() == 3 { [2, 0, 1, 1] } else { [1; 4] };
            comm.all_gather(&[0], &mut [0; 4], &counts)
        });
        fails(ErrorKind::Input, &["rank 0 sends 1 to rank 3, which expects 2"], |mut comm| {
            let receive = if comm.rank() == 3 { [2, 0, 1, 1] } else { [1; 4] };
            comm.all_to_all(&[0; 4], &mut [0; 4], &[1; 4], &receive)
        });
        fails(ErrorKind::Runtime, &["rank 2: disk full"], |mut comm| {
            if comm.rank() == 2 {
                comm.abort(&Error::new(ErrorKind::Runtime, "disk full"));
            }
            comm.barrier()
        });
        fails(ErrorKind::Peer, &["rank 3 (pid ", "on beta) left the group"], |mut comm| {
            if comm.rank() == 3 { Ok(()) } else { comm.barrier() }
        });
    });
    Hosts::new().torchrun(&TWO_EACH, "").finish(4);
}

#[test]
fn a_rank_that_is_done_may_go_while_others_finish() {
    as_rank(|| {
        for round in 0..8 {
            let mut comm = join();
            let mut data = vec![comm.rank() as u32; 200_000];
            comm.broadcast(&mut data, round % 4).unwrap();
            assert!(data.iter().all(|&value| value as usize == round % 4));
            if round == 7 {
                std::mem::forget(comm);
            }
        }
    });
    Hosts::new().torchrun(&TWO_EACH, "").finish(4);
}
