//! Ranks that disagree, give up, leave or come late, and arguments that are wrong.

use std::sync::Barrier;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use gradwire::comm::{Algorithm, Communicator, Config, MAX_RANKS, Reduction, Transport, UniqueId};
use gradwire::{Error, ErrorKind, Result};

use crate::{ALGORITHMS, assert_mentions, config, on_threads};

/// With time enough for a rank that is not meant to be late to get a core.
fn impatient() -> Config {
    let mut config = Config::default();
    config.timeout = Duration::from_secs(3);
    config
}

/// Checks that `call` fails on all three ranks, as does the call after it. It is told whether it
/// is on the last rank.
#[track_caller]
fn refused(words: &[&str], call: impl Fn(&mut Communicator, bool) -> Result<()> + Sync) {
    let errors = on_threads(3, &config(Algorithm::Auto), |mut comm| {
        let last = comm.rank() == 2;
        [call(&mut comm, last).unwrap_err(), comm.barrier().unwrap_err()]
    });
    for error in errors.concat() {
        assert_eq!(error.kind(), ErrorKind::Input);
        assert_mentions(&error, words);
    }
}

#[test]
fn ranks_that_disagree_all_name_both_sides() {
    use Reduction::{Max, Sum};
    refused(&["rank 0 called all_reduce(4 f32", "rank 2 called all_reduce(0 f32"], |comm, last| {
        comm.all_reduce(&mut vec![0f32; if last { 0 } else { 4 }], Sum)
    });
    refused(&["4 f32", "4 i32"], |comm, last| match last {
        true => comm.all_reduce(&mut [0i32; 4], Sum),
        false => comm.all_reduce(&mut [0f32; 4], Sum),
    });
    refused(&["Sum", "Max"], |comm, last| comm.all_reduce(&mut [0], if last { Max } else { Sum }));
    refused(&["root 0", "root 1"], |comm, last| comm.broadcast(&mut [0], last.into()));
    refused(&["collective 1", "alloc(u8)", "barrier"], |comm, last| match last {
        true => comm.barrier(),
        false => comm.alloc::<u8>(1).map(drop),
    });
    refused(&["counts[0] is 1 on rank 0, but 2 on rank 2"], |comm, last| {
        comm.all_gather(&[0], &mut [0; 3], if last { &[2, 0, 1] } else { &[1, 1, 1] })
    });
    refused(&["rank 0 sends 1 to rank 2, which expects 2"], |comm, last| {
        comm.all_to_all(&[0; 3], &mut [0; 3], &[1; 3], if last { &[2, 0, 1] } else { &[1; 3] })
    });
}

#[test]
fn a_bad_argument_on_one_rank_fails_all() {
    let on_last = |words: &[&str], call: fn(&mut Communicator) -> Result<()>| {
        refused(words, |comm, last| if last { call(comm) } else { comm.barrier() });
    };
    on_last(&["root is 3"], |comm| comm.broadcast(&mut [0], 3));
    on_last(&["cannot average i32"], |comm| comm.all_reduce(&mut [0], Reduction::Average));
    on_last(&["2 counts for 3 ranks"], |comm| comm.all_gather(&[0], &mut [0; 2], &[1, 1]));
    on_last(&["add up to"], |comm| comm.all_gather(&[0], &mut [0; 1], &[usize::MAX, 1, 1]));
    on_last(&["counts[2] is 1"], |comm| {
        comm.reduce_scatter(&[0; 3], &mut [0; 2], &[1; 3], Reduction::Sum)
    });
    on_last(&["own rank"], |comm| comm.all_to_all(&[0; 3], &mut [0; 3], &[1; 3], &[0, 0, 3]));
    on_last(&["cannot allocate"], |comm| comm.alloc::<f64>(usize::MAX).map(drop));
    on_last(&["cannot allocate"], |comm| comm.alloc::<u8>(1 << 45).map(drop));
}

#[test]
fn impossible_groups_and_names_are_refused() {
    let (id, mut config) = (UniqueId::generate().unwrap(), Config::default());
    for size in [0, MAX_RANKS + 1] {
        assert_mentions(&Communicator::local_group(size, &config).unwrap_err(), &["1 to 256"]);
    }
    assert_mentions(&Communicator::join(&id, 2, 2, &config).unwrap_err(), &["no rank 2"]);
    config.timeout = Duration::ZERO;
    assert_mentions(&Communicator::join(&id, 0, 2, &config).unwrap_err(), &["timeout"]);
    for text in ["", "12", &format!("+{}", "0".repeat(31)), &format!("{id}@"), &format!("{id}@a:b")]
    {
        assert_mentions(&text.parse::<UniqueId>().unwrap_err(), &["32 hexadecimal digits"]);
    }
    assert_mentions(&"oneshot".parse::<Algorithm>().unwrap_err(), &["one-shot"]);
    assert_eq!(
        ["auto", "ring", "tree", "one-shot"].map(|it| it.parse().ok()),
        ALGORITHMS.map(Some)
    );
}

#[test]
fn a_transport_that_cannot_carry_the_hosts_data_is_refused() {
    let mut config = Config::default();
    for (transport, refusal) in [
        (Transport::Auto, None),
        (Transport::Shm, None),
        (Transport::Peer, Some("only GPUs' data")),
        (Transport::Nccl, Some("only GPUs' data")),
        (Transport::Mpi, Some("with mpirun")),
    ] {
        config.transport = transport;
        let outcome = Communicator::local_group(2, &config).unwrap()[0].check_bulk();
        match refusal {
            Some(words) => assert_mentions(&outcome.unwrap_err(), &[words]),
            None => outcome.unwrap(),
        }
    }
}

#[test]
fn an_abort_reaches_every_rank_and_lane() {
    for size in [1, 2, 5] {
        let opened = Barrier::new(size);
        let errors = on_threads(size, &config(Algorithm::Auto), |mut comm| {
            let mut second = comm.duplicate().unwrap();
            opened.wait();
            if comm.rank() == size - 1 {
                comm.abort(&Error::new(ErrorKind::Runtime, "disk full"));
                comm.abort(&Error::new(ErrorKind::Input, "an afterthought"));
            }
            [second.barrier(), comm.all_reduce(&mut [1], Reduction::Sum)].map(Result::unwrap_err)
        });
        for error in errors.concat() {
            assert_eq!(error.kind(), ErrorKind::Runtime);
            assert_eq!(error.to_string(), format!("rank {}: disk full", size - 1));
        }
    }
}

#[test]
fn a_call_that_a_rank_finished_survives_its_abort() {
    for _ in 0..50 {
        on_threads(5, &config(Algorithm::Auto), |mut comm| {
            let mut data = vec![comm.rank() as u32; 50_000];
            comm.broadcast(&mut data, 3).unwrap();
            comm.abort(&Error::new(ErrorKind::Runtime, "stop"));
            assert!(data.iter().all(|&value| value == 3));
        });
    }
}

#[test]
fn no_rank_takes_what_a_failed_peer_overwrote_for_a_result() {
    let opened = Barrier::new(3);
    for round in 0..30 {
        on_threads(3, &config(Algorithm::Ring), |mut comm| {
            let (mut data, second) =
                (comm.alloc::<i32>(200_000).unwrap(), comm.duplicate().unwrap());
            opened.wait();
            std::thread::scope(|scope| {
                scope.spawn(move || {
                    std::thread::sleep(Duration::from_micros(500 + 70 * round));
                    second.abort(&Error::new(ErrorKind::Runtime, "stop"));
                });
                data.fill(1);
                while comm.all_reduce(&mut data, Reduction::Sum).is_ok() {
                    assert!(data.iter().all(|&sum| sum == 3));
                    data.fill(1);
                }
                data.fill(-9);
                std::thread::sleep(Duration::from_millis(2));
                assert!(data.iter().all(|&value| value == -9));
            });
        });
    }
}

#[test]
fn a_rank_that_leaves_is_named() {
    on_threads(3, &config(Algorithm::Auto), |mut comm| {
        comm.barrier().unwrap();
        if comm.rank() != 1 {
            let error = comm.barrier().unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Peer);
            assert_mentions(&error, &["rank 1 ", "left"]);
        }
    });
}

#[test]
fn a_late_rank_is_named_at_the_timeout() {
    let given_up = Barrier::new(3);
    let errors = on_threads(3, &impatient(), |mut comm| {
        let late = comm.rank() == 1;
        let early = (!late).then(|| comm.barrier());
        given_up.wait();
        early.unwrap_or_else(|| comm.barrier()).unwrap_err()
    });
    for error in errors {
        assert_eq!(error.kind(), ErrorKind::Peer);
        assert_mentions(&error, &["after 3s", "for rank 1 to enter collective 1"]);
    }
}

#[test]
fn a_barrier_waits_for_all_and_counts_the_wait() {
    const DELAY: Duration = Duration::from_millis(200);
    let arrived = AtomicUsize::new(0);
    let waits = on_threads(3, &config(Algorithm::Auto), |mut comm| {
        if comm.rank() == 2 {
            while arrived.load(Ordering::Relaxed) < 2 {
                std::thread::yield_now();
            }
            std::thread::sleep(DELAY);
        }
        arrived.fetch_add(1, Ordering::Relaxed);
        comm.barrier().unwrap();
        assert_eq!(arrived.load(Ordering::Relaxed), 3);
        comm.waited()
    });
    assert!(waits[0] > waits[2] && waits[1] > waits[2], "{waits:?}");
}

/// Joins one group from a thread for each rank and size, and returns the errors.
fn failed_joins(members: &[(usize, usize)], config: &Config) -> Vec<Error> {
    let id = &UniqueId::generate().unwrap();
    std::thread::scope(|scope| {
        let join = |&(rank, size)| scope.spawn(move || Communicator::join(id, rank, size, config));
        let threads: Vec<_> = members.iter().map(join).collect();
        threads.into_iter().map(|thread| thread.join().unwrap().unwrap_err()).collect()
    })
}

#[test]
fn joining_names_the_rank_at_fault() {
    let patient = config(Algorithm::Auto);
    for (members, config, words) in [
        (&[(1, 2)][..], &impatient(), "rank 0 to open"),
        (&[(0, 3), (1, 3)], &impatient(), "rank 2 to join"),
        (&[(0, 2), (1, 3)], &patient, "rank 1 joined a group of 3, but rank 0 made one of 2"),
        (&[(0, 3), (1, 3), (1, 3)], &patient, "rank 1 joined twice"),
    ] {
        failed_joins(members, config).iter().for_each(|error| assert_mentions(error, &[words]));
    }
    let errors = failed_joins(&[(0, 2), (0, 2)], &impatient());
    assert!(errors.iter().any(|error| error.to_string().contains("already has a rank 0")));
}

#[test]
fn ranks_with_different_algorithms_are_refused() {
    let id = UniqueId::generate().unwrap();
    let sum = |rank, algorithm| {
        let mut comm = Communicator::join(&id, rank, 2, &config(algorithm)).unwrap();
        assert_mentions(&comm.all_reduce(&mut [1], Reduction::Sum).unwrap_err(), &["ring", "tree"]);
    };
    std::thread::scope(|scope| {
        scope.spawn(|| sum(0, Algorithm::Ring));
        sum(1, Algorithm::Tree);
    });
}

#[cfg(target_os = "linux")]
#[test]
fn another_user_cannot_join() {
    use std::io::Read;
    use std::os::linux::net::SocketAddrExt;
    use std::os::unix::net::{SocketAddr, UnixStream};

    // On Linux each thread has its own user.
    let become_nobody = || rustix::thread::set_thread_uid(rustix::process::Uid::from_raw(65534));
    if !rustix::process::geteuid().is_root()
        || std::thread::spawn(become_nobody).join().unwrap().is_err()
    {
        return eprintln!("not run: acting as a second user needs root");
    }
    let (id, config) = (UniqueId::generate().unwrap(), config(Algorithm::Auto));
    let join = |rank| Communicator::join(&id, rank, 2, &config);
    std::thread::scope(|scope| {
        scope.spawn(|| join(0).unwrap());
        let stranger = scope.spawn(|| {
            become_nobody().unwrap();
            assert_mentions(&join(1).unwrap_err(), &["another user's"]);
            let address = SocketAddr::from_abstract_name(format!("gradwire-{id}")).unwrap();
            let received = UnixStream::connect_addr(&address).unwrap().read(&mut [0]).unwrap();
            assert_eq!(received, 0, "rank 0 sent its file");
        });
        stranger.join().unwrap();
        join(1).unwrap();
    });
}
