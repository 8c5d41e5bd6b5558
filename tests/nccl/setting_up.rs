//! Groups that NCCL must not be given, and peer access that it must not use.

use std::env;

use gradwire::comm::Transport;

use crate::{assert_mentions, case, route, set};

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
        let device = gradwire::cuda::Device::open(0).unwrap();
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
