//! Page-locked host memory, for copies that overlap with other work.

use std::ptr::NonNull;
use std::sync::Mutex;
use std::{fmt, slice};

use cust::error::CudaError;
use cust::memory::{cuda_free_locked, cuda_malloc_locked};

use super::status::Status;
use super::{Device, Event, lock};
use crate::tensor::Element;
use crate::{Error, Result};

/// An array in host memory that the GPU copies directly, made by [`Device::pinned`].
///
/// Looking at it, or dropping it, waits for the queued copies that use it, and for nothing later.
pub struct Pinned<T: Element> {
    pointer: NonNull<T>,
    len: usize,
    pub(super) device: Device,
    pub(super) copies: Mutex<Copies>,
}

pub(super) struct Copies {
    /// Follows every copy that has been queued.
    pub done: Event,
    /// Whether one of them may still write the host's memory.
    pub writing: bool,
}

// SAFETY: it owns its elements, as a `Vec` does, and they are `Send` and `Sync`.
unsafe impl<T: Element> Send for Pinned<T> {}
// SAFETY: as above.
unsafe impl<T: Element> Sync for Pinned<T> {}

impl<T: Element> Pinned<T> {
    pub(super) fn allocate(device: &Device, len: usize) -> Result<Self> {
        let copies = Mutex::new(Copies { done: Event::untimed(device)?, writing: false });
        let pointer = if len == 0 { NonNull::dangling() } else { zeros(device, len)? };
        Ok(Self { pointer, len, device: device.clone(), copies })
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Its elements, once the downloads into it have finished.
    pub fn as_slice(&self) -> Result<&[T]> {
        let mut copies = lock(&self.copies);
        if copies.writing {
            copies.done.synchronize()?;
            copies.writing = false;
        }
        // SAFETY: no download is queued, and queuing one takes `&mut self`.
        Ok(unsafe { slice::from_raw_parts(self.pointer.as_ptr(), self.len) })
    }

    /// Its elements, once all copies to and from it have finished.
    pub fn as_mut_slice(&mut self) -> Result<&mut [T]> {
        let mut copies = lock(&self.copies);
        copies.done.synchronize()?;
        copies.writing = false;
        // SAFETY: no copy is queued, and none can be while `self` is borrowed.
        Ok(unsafe { slice::from_raw_parts_mut(self.pointer.as_ptr(), self.len) })
    }

    /// The address of an element, for the driver.
    pub(super) fn at(&self, index: usize) -> *mut T {
        self.pointer.as_ptr().wrapping_add(index)
    }
}

fn zeros<T: Element>(device: &Device, len: usize) -> Result<NonNull<T>> {
    let bytes = len as u128 * size_of::<T>() as u128;
    let refusal = || {
        Error::input(format!(
            "cannot pin {bytes} bytes of host memory; use a smaller batch, or free some memory"
        ))
    };
    isize::try_from(bytes).map_err(|_| refusal())?;
    let _scope = device.enter()?;
    // SAFETY: the elements are written below, before anything reads them.
    let pointer = match unsafe { cuda_malloc_locked::<T>(len) } {
        Err(CudaError::OutOfMemory) => return Err(refusal()),
        pointer => pointer.to(format_args!("pin {bytes} bytes of host memory"))?,
    };
    let pointer = NonNull::new(pointer).ok_or_else(refusal)?;
    // SAFETY: it has room for `len` elements, aligned for any type, and zero bits are an element.
    unsafe { pointer.write_bytes(0, len) };
    Ok(pointer)
}

impl<T: Element> Drop for Pinned<T> {
    fn drop(&mut self) {
        if self.len > 0 {
            // If this fails, so has the context, and none of its copies will run.
            let _ = lock(&self.copies).done.await_end();
            let _scope = self.device.enter();
            // SAFETY: `cuda_malloc_locked` gave this pointer, and its copies have finished.
            let _ = unsafe { cuda_free_locked(self.pointer.as_ptr()) };
        }
    }
}

impl<T: Element> fmt::Debug for Pinned<T> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "[{}; {}] pinned for {:?}", T::DTYPE, self.len, self.device)
    }
}
