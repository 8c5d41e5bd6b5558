//! Groups that NCCL must not be given, and peer access that it must not use.

use std::env;
use std::process::Command;
use std::time::Duration;

use gradwire::comm::{Communicator, Transport, UniqueId};
use gradwire::cuda::Device;

use crate::{assert_mentions, case, config, forge, on_gpus, route, set};

fn broken() -> Vec<String> {
    vec![set("GRADWIRE_SIM_PEER", "broken")]
}

#[test]
fn broken_peer_access_is_turned_off_in_nccl() {
    for transport in [Transport::Auto, Transport::Nccl] {
        let settings = || [broken(), vec![set("NCCL_P2P_DISABLE", "0")]].concat();
        case(&transport.to_string(), settings, || {
            let others = || env::vars_os().filter(|(name, _)| name != "NCCL_P2P_DISABLE");
            let before: Vec<_> = others().collect();
            let route = route(&[0, 1, 2], transport).unwrap();
            assert_eq!(route.transport, Transport::Nccl);
            assert_mentions(&route.reason, &["with its peer access off"]);
            assert!(others().eq(before));
        });
    }
}

#[test]
fn sound_peer_access_is_left_on() {
    case("sound", Vec::new, || {
        assert!(!route(&[0, 1], Transport::Nccl).unwrap().reason.contains("peer access off"));
        assert_eq!(env::var_os("NCCL_P2P_DISABLE"), None);
    });
}

/// As when PyTorch has made a communicator first.
#[test]
#[allow(unsafe_code)]
fn the_trial_shows_that_it_was_too_late_to_turn_peer_access_off() {
    use crate::sys::{Nccl, ncclSuccess, ncclUniqueId};
    case("late", broken, || {
        let device = Device::open(0).unwrap();
        let (mut id, mut comm) = (ncclUniqueId::default(), std::ptr::null_mut());
        // SAFETY: each call is as `cuda.h` or `nccl.h` says, and the libraries outlive the case.
        let _nccl = unsafe {
            let driver = libloading::Library::new("libcuda.so.1").unwrap();
            let enter =
                driver.get::<extern "C" fn(*mut std::ffi::c_void) -> u32>("cuCtxSetCurrent");
            assert_eq!(enter.unwrap()(device.as_raw()), 0);
            let nccl = Nccl::new(env::var_os("GRADWIRE_NCCL").unwrap()).unwrap();
            assert_eq!(nccl.ncclGetUniqueId(&mut id), ncclSuccess);
            let blocking = std::ptr::null_mut();
            assert_eq!(nccl.ncclCommInitRankConfig(&mut comm, 1, id, 0, blocking), ncclSuccess);
            assert_eq!(nccl.ncclCommDestroy(comm), ncclSuccess);
            nccl
        };
        let route = route(&[0, 1], Transport::Auto).unwrap();
        assert_eq!(route.transport, Transport::Shm);
        assert_mentions(&route.reason, &["a trial sum came out wrong", "NCCL_P2P_DISABLE=1"]);
    });
}

#[test]
fn two_ranks_on_one_gpu_are_refused() {
    case("shared", Vec::new, || {
        let refusal = route(&[0, 1, 0], Transport::Nccl).unwrap_err();
        assert_mentions(&refusal, &["ranks 0 and 2 share a GPU"]);
    });
}

#[test]
fn a_communicator_that_could_not_be_aborted_is_refused() {
    case(
        "blocking",
        || vec![set("NCCL_COMM_BLOCKING", "1")],
        || {
            let refusal = route(&[0, 1], Transport::Nccl).unwrap_err();
            assert_mentions(&refusal, &["NCCL_COMM_BLOCKING=1", "unset it"]);
        },
    );
}

/// Its communicators are always in progress, but for the one of rank `FAILS`.
const STUCK: &str = r#"
    struct id { char bytes[128]; };
    int ncclCommInitRankConfig(long *comm, int size, struct id id, int rank) {
        *comm = 1 + rank;
        return 7;
    }
    int ncclCommGetAsyncError(long comm, int *state) {
        *state = comm == 1 + FAILS ? 2 : 7;
        return 0;
    }
    const char * ncclGetErrorString() { return "unhandled system error"; }
"#;

fn falls_back_from_stuck(failing: &str, timeout: Duration, words: &[&str]) {
    let scratch = tempfile::tempdir().unwrap();
    let library = || forge(scratch.path(), 22809, &STUCK.replace("FAILS", failing));
    let settings = || vec![set("GRADWIRE_NCCL", library()), set("GRADWIRE_SIM_PEER", "denied")];
    case("stuck", settings, || {
        let mut config = config(Transport::Auto);
        config.timeout = timeout;
        on_gpus(&[0, 1], &config, |mut comm, device| {
            comm.attach(&device).unwrap();
            assert_eq!(comm.route().transport, Transport::Shm);
            assert_mentions(&comm.route().reason, words);
        });
    });
}

#[test]
fn a_failure_on_one_rank_ends_the_others_wait() {
    let words = ["on rank 1, NCCL 2.28.9", "code 2, unhandled system error"];
    falls_back_from_stuck("1", Duration::from_secs(120), &words);
}

#[test]
#[ignore = "slow: waits for a timeout that a loaded machine will not reach sooner"]
fn nccl_that_never_connects_is_given_up_at_the_timeout() {
    falls_back_from_stuck("9", Duration::from_secs(8), &["did not meet the other ranks in 8s"]);
}

/// Rank 1 is a second process, with another value of `GRADWIRE_NCCL`.
#[test]
fn ranks_with_different_libraries_are_told_so() {
    const ID: &str = "GRADWIRE_TEST_ID";
    let scratch = tempfile::tempdir().unwrap();
    let others: [(&str, &dyn Fn() -> std::path::PathBuf); 3] = [
        ("rank 0 has NCCL 2.27.0, but rank 1 has 2.28.9", &|| forge(scratch.path(), 22809, "")),
        ("on rank 1, GRADWIRE_NCCL is `none`", &|| "none".into()),
        ("on rank 1, GRADWIRE_NCCL is \"/\", but", &|| "/".into()),
    ];
    for (words, other) in others {
        let refused = |id: &UniqueId, rank| {
            let mut comm = Communicator::join(id, rank, 2, &config(Transport::Nccl)).unwrap();
            let refusal = comm.attach(&Device::open(rank).unwrap()).unwrap_err();
            assert_mentions(&refusal.to_string(), &[words]);
        };
        let body = || {
            if let Ok(id) = env::var(ID) {
                return refused(&id.parse().unwrap(), 1);
            }
            let (id, mut second) = (UniqueId::generate().unwrap(), Command::new("/proc/self/exe"));
            second.args(env::args_os().skip(1)).env(ID, id.to_string());
            let mut second =
                second.env("GRADWIRE_NCCL", env::var("OTHER").unwrap()).spawn().unwrap();
            refused(&id, 0);
            assert!(second.wait().unwrap().success());
        };
        case(words, || vec![set("OTHER", other())], body);
    }
}
