//! Memory that peers can read in place.

use std::fmt;
use std::ops::{Deref, DerefMut};

use super::shm::Block;
use crate::sys::memory::Pages;
use crate::tensor::Element;

/// An array from [`Communicator::alloc`](super::Communicator::alloc), aligned to 64 bytes.
///
/// Collectives on any part of it skip a copy. Peers read it only during such a call, and never
/// write to it. It may outlive its communicator, and each rank drops its own when it likes.
pub struct SharedBuffer<T>(pub(super) Storage<T>);

pub(super) enum Storage<T> {
    /// A lone rank has no peers, and private memory gets huge pages.
    Private(Pages<T>),
    Shared(Block),
}

impl<T: Element> Deref for SharedBuffer<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        match &self.0 {
            Storage::Private(pages) => pages,
            Storage::Shared(block) => bytemuck::cast_slice(block.bytes()),
        }
    }
}

impl<T: Element> DerefMut for SharedBuffer<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        match &mut self.0 {
            Storage::Private(pages) => pages,
            Storage::Shared(block) => bytemuck::cast_slice_mut(block.bytes_mut()),
        }
    }
}

impl<T: Element> fmt::Debug for SharedBuffer<T> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "SharedBuffer({} {})", self.len(), T::DTYPE)
    }
}
