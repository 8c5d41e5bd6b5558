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

use std::sync::{Mutex, MutexGuard, PoisonError};

pub(super) use open::open;

/// What the engine keeps on each GPU.
pub(super) const SCRATCH_BYTES: usize = collectives::PIECE * size_of::<f32>();

/// Locks a mutex whose contents are whole at every moment, so that poison means nothing.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
