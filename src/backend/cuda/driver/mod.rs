//! Safe devices, memory, streams and events over `cust`, which no other module names.
//!
//! Streams and events are made through `cust::sys`: cust's own types cannot be non-blocking,
//! adopted, or waited for twice.

#![allow(unsafe_code)]

mod allocation;
mod buffer;
mod context;
mod copy;
mod device;
mod event;
mod graph;
mod images;
mod mapped;
mod peer;
mod pinned;
mod replay;
mod status;
mod stream;
mod tensor_map;
#[cfg(test)]
mod tests;
mod timeline;
mod view;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use buffer::Buffer;
pub(crate) use device::Alarm;
pub use device::{Device, Memory, driver_version};
pub use event::Event;
pub(crate) use mapped::{MappedWords, Registration};
pub(crate) use peer::{Import, IpcHandle};
pub use pinned::Pinned;
pub use stream::Stream;
pub(crate) use stream::{Launch, Params};
pub(crate) use tensor_map::Matrices;
pub use view::{View, ViewMut};

/// One of the driver's opaque pointers.
struct Handle<T>(*mut T);

impl<T> Clone for Handle<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Handle<T> {}

// SAFETY: only the driver looks behind a handle, and any thread may call the driver.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Handle<T> {}

/// Locks a mutex whose contents are whole at every moment, so that poison means nothing.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
