//! Typed device memory.

use std::fmt;
use std::marker::PhantomData;

use super::allocation::{Allocation, out_of_memory};
use super::{Device, View, ViewMut};
use crate::Result;
use crate::error::ensure;
use crate::tensor::Element;

/// An array in a GPU's memory, made by [`Device::zeros`].
///
/// Streams take turns with a buffer: where one writes it, another's work waits on the GPU, unless
/// an event already orders the two. Dropping a buffer waits for the queued work that uses it.
pub struct Buffer<T: Element> {
    allocation: Allocation,
    len: usize,
    element: PhantomData<T>,
}

impl<T: Element> Buffer<T> {
    pub(super) fn allocate(device: &Device, len: usize) -> Result<Self> {
        let needed = len as u128 * size_of::<T>() as u128;
        let bytes = isize::try_from(needed).map_err(|_| out_of_memory(device, needed))?;
        Ok(Self::over(Allocation::new(device, bytes.unsigned_abs())?, len))
    }

    /// Adopts `len` elements that other code has allocated. Dropping the buffer neither frees them
    /// nor waits.
    ///
    /// # Safety
    ///
    /// `pointer` is valid for `len` elements in the device's primary context, until the buffer is
    /// dropped and all work that was queued on it has finished. The caller orders that work with
    /// any other use of the memory, through another adopted buffer too.
    pub unsafe fn from_raw(device: &Device, pointer: u64, len: usize) -> Result<Self> {
        let (size, dtype) = (size_of::<T>() as u64, T::DTYPE);
        ensure!(pointer != 0 || len == 0, "cannot adopt {len} elements at a null device pointer");
        ensure!(
            pointer.is_multiple_of(size),
            "device pointer {pointer:#x} is not aligned to the {size} bytes of {dtype}"
        );
        let end = (len as u64).checked_mul(size).and_then(|bytes| bytes.checked_add(pointer));
        ensure!(end.is_some(), "{len} elements of {dtype} do not fit after {pointer:#x}");
        Ok(Self::over(Allocation::adopt(device, pointer), len))
    }

    fn over(allocation: Allocation, len: usize) -> Self {
        Self { allocation, len, element: PhantomData }
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The GPU that holds it.
    pub fn device(&self) -> &Device {
        &self.allocation.device
    }

    /// The `CUdeviceptr`. The buffer knows nothing of work that other code queues on it.
    pub fn as_raw(&self) -> u64 {
        self.allocation.address
    }

    /// Borrows all of it for reading.
    pub fn view(&self) -> View<'_, T> {
        View::new(&self.allocation, self.len)
    }

    /// Borrows all of it for writing.
    pub fn view_mut(&mut self) -> ViewMut<'_, T> {
        ViewMut::new(self.view())
    }
}

impl<T: Element> fmt::Debug for Buffer<T> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.view().fmt(formatter)
    }
}
