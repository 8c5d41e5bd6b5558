//! Borrowed runs of a buffer: the slices of device memory.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Bound, Range, RangeBounds};

use super::Device;
use super::allocation::Allocation;
use crate::tensor::Element;
use crate::{Error, Result};

/// A run of a [`Buffer`](super::Buffer) that queued work may read.
///
/// Views stay on their thread, so that the uses of a split buffer are queued one after the other.
/// Threads share the buffer itself.
///
/// ```compile_fail,E0277
/// fn send(_: impl Send) {}
/// fn lend(half: gradwire::cuda::ViewMut<'_, f32>) {
///     send(half.as_view());
/// }
/// ```
#[derive(Clone, Copy)]
pub struct View<'a, T: Element> {
    pub(super) allocation: &'a Allocation,
    address: u64,
    len: usize,
    element: PhantomData<*const T>,
}

/// A run of a [`Buffer`](super::Buffer) that queued work may write.
pub struct ViewMut<'a, T: Element>(View<'a, T>);

impl<'a, T: Element> View<'a, T> {
    pub(super) fn new(allocation: &'a Allocation, len: usize) -> Self {
        Self { allocation, address: allocation.address, len, element: PhantomData }
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it has no elements.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The elements in `range`.
    pub fn slice(self, range: impl RangeBounds<usize>) -> Result<Self> {
        let range = within(range, self.len)?;
        let address = self.address + (range.start * size_of::<T>()) as u64;
        Ok(Self { address, len: range.len(), ..self })
    }

    pub(crate) fn device(&self) -> &'a Device {
        &self.allocation.device
    }

    /// For checks of alignment. A kernel gets its addresses from the stream.
    pub(crate) fn address(&self) -> u64 {
        self.address
    }

    /// The same memory as another type. It must start and end on that type's boundaries.
    pub(crate) fn cast<U: Element>(self) -> View<'a, U> {
        let (Self { allocation, address, .. }, size) = (self, size_of::<U>());
        assert!(address.is_multiple_of(size as u64) && self.bytes().is_multiple_of(size));
        View { allocation, address, len: self.bytes() / size, element: PhantomData }
    }

    pub(super) fn bytes(&self) -> usize {
        self.len * size_of::<T>()
    }
}

impl<'a, T: Element> ViewMut<'a, T> {
    pub(super) fn new(view: View<'a, T>) -> Self {
        Self(view)
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.0.len
    }

    /// Whether it has no elements.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The elements in `range`.
    pub fn slice(self, range: impl RangeBounds<usize>) -> Result<Self> {
        self.0.slice(range).map(Self::new)
    }

    /// The elements before `at`, and the rest.
    pub fn split_at(self, at: usize) -> Result<(Self, Self)> {
        Ok((Self::new(self.0.slice(..at)?), Self::new(self.0.slice(at..)?)))
    }

    /// Lends it to one call, and keeps it for the next.
    pub fn reborrow(&mut self) -> ViewMut<'_, T> {
        ViewMut::new(self.0)
    }

    /// Lends it for reading.
    pub fn as_view(&self) -> View<'_, T> {
        self.0
    }

    /// As [`View::cast`].
    pub(crate) fn cast<U: Element>(self) -> ViewMut<'a, U> {
        ViewMut(self.0.cast())
    }

    /// As [`View::address`].
    pub(crate) fn address(&self) -> u64 {
        self.0.address
    }
}

impl<T: Element> fmt::Debug for View<'_, T> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { allocation, address, len, .. } = self;
        write!(formatter, "[{}; {len}] at {address:#x} on {:?}", T::DTYPE, allocation.device)
    }
}

impl<T: Element> fmt::Debug for ViewMut<'_, T> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

/// `range`, if it lies within `len` elements.
pub(super) fn within(range: impl RangeBounds<usize>, len: usize) -> Result<Range<usize>> {
    // Wide enough for the element after `usize::MAX`.
    let start = match range.start_bound() {
        Bound::Included(&start) => start as u128,
        Bound::Excluded(&before) => before as u128 + 1,
        Bound::Unbounded => 0,
    };
    let end = match range.end_bound() {
        Bound::Included(&last) => last as u128 + 1,
        Bound::Excluded(&end) => end as u128,
        Bound::Unbounded => len as u128,
    };
    if start > end || end > len as u128 {
        return Err(Error::input(format!("the range {start}..{end} is not within {len} elements")));
    }
    Ok(start as usize..end as usize)
}
