//! A stand-in `libnccl.so.2` for simulated GPUs, which reports each of NCCL's rules that a program
//! breaks. `docs/nccl.md` lists them.
//!
//! A call becomes three steps on its stream: a download, a host function that trades the bytes with
//! the other ranks, and an upload. Where NCCL leaves a choice, this makes the one that exposes a
//! careless program.

#[allow(unsafe_code)]
mod abi;
mod call;
mod communicator;
#[allow(unsafe_code)]
mod cuda;
mod end;
mod error;
mod group;
mod id;
#[allow(unsafe_code)]
mod launch;
#[allow(unsafe_code)]
mod mesh;
mod reduce;
#[path = "../../../src/comm/cuda/nccl/nccl_sys.rs"]
mod sys;
mod trade;

use std::sync::{Mutex, MutexGuard, PoisonError};

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn variable_is(name: &str, value: &str) -> bool {
    std::env::var_os(name).is_some_and(|set| set == value)
}
