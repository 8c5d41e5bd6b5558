//! The engine that hands GPUs' data to NVIDIA's NCCL, which is loaded at run time.

#![allow(unsafe_code)]

mod collectives;
mod handle;
mod library;
mod nccl_sys;
mod op;
mod open;
mod progress;
mod sums;
mod wheels;

use std::sync::{Arc, Mutex, mpsc};
use std::thread;
use std::time::Duration;

pub(super) use open::open;

use crate::backend::cuda::driver::lock;

/// Makes a call that may never return, on a thread of its own, and gives its result if it comes in
/// time. Without a thread, the call is made here.
fn within<T: Send + 'static>(
    limit: Duration,
    call: impl FnOnce() -> T + Send + 'static,
) -> Option<T> {
    let ((sender, answer), call) = (mpsc::channel(), Arc::new(Mutex::new(Some(call))));
    let make = move || {
        // The caller may have stopped waiting.
        let _ = lock(&call).take().map(|call| sender.send(call()));
    };
    if thread::Builder::new().name("gradwire-nccl".into()).spawn(make.clone()).is_err() {
        make();
    }
    answer.recv_timeout(limit).ok()
}
