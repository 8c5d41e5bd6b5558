//! Pinned host memory, which the program and the queued copies both reach.

use std::alloc::{self, Layout};
use std::ptr::NonNull;
use std::sync::Arc;

const PAGE: usize = 4096;
/// What fresh memory holds: a NaN in every floating-point type.
const UNWRITTEN: u8 = 0xff;

pub struct Pinned {
    /// The GPU whose context owns it.
    pub gpu: usize,
    start: NonNull<u8>,
    layout: Layout,
}

// SAFETY: it owns its allocation, which belongs to no thread.
unsafe impl Send for Pinned {}
// SAFETY: the driver touches the bytes only under its lock. That the program leaves them alone
// meanwhile is CUDA's own rule.
unsafe impl Sync for Pinned {}

impl Pinned {
    /// Gives `None` if the host has too little memory, or `len` is 0.
    pub fn new(gpu: usize, len: usize) -> Option<Self> {
        let layout = Layout::from_size_align(len, PAGE).ok().filter(|_| len > 0)?;
        // SAFETY: the layout is not empty.
        let start = NonNull::new(unsafe { alloc::alloc(layout) })?;
        // SAFETY: the allocation has `len` bytes.
        unsafe { start.write_bytes(UNWRITTEN, len) };
        Some(Self { gpu, start, layout })
    }

    pub fn address(&self) -> usize {
        self.start.as_ptr().expose_provenance()
    }

    pub fn size(&self) -> usize {
        self.layout.size()
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        // SAFETY: `new` allocated it with this layout.
        unsafe { alloc::dealloc(self.start.as_ptr(), self.layout) };
    }
}

/// Part of a pinned allocation, which it keeps alive.
pub struct Span {
    pinned: Arc<Pinned>,
    offset: usize,
    len: usize,
}

impl Span {
    /// Gives `None` unless the bytes lie within the allocation.
    pub fn new(pinned: &Arc<Pinned>, offset: usize, len: usize) -> Option<Self> {
        let fits = offset.checked_add(len)? <= pinned.size();
        fits.then(|| Self { pinned: pinned.clone(), offset, len })
    }

    pub fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: `new` checked the range, the bytes are initialised, and the driver runs one copy
        // at a time, so it has no other reference to them.
        unsafe {
            NonNull::slice_from_raw_parts(self.pinned.start.add(self.offset), self.len).as_mut()
        }
    }
}
