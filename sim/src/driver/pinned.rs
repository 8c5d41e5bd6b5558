//! Pinned host memory, which the program and the queued copies both reach.

use std::alloc::{self, Layout};
use std::io;
use std::ptr::NonNull;
use std::sync::Arc;

use crate::HostMemory;

const PAGE: usize = 4096;
/// What fresh memory holds: a NaN in every floating-point type.
const UNWRITTEN: u8 = 0xff;

pub struct Pinned {
    /// The GPU whose context owns it.
    pub gpu: usize,
    start: NonNull<u8>,
    len: usize,
    /// None if the bytes are the program's own, which it has registered.
    layout: Option<Layout>,
}

// SAFETY: its bytes belong to no thread.
unsafe impl Send for Pinned {}
// SAFETY: only queued work touches the bytes. That the program orders that work, and leaves them
// alone meanwhile, is CUDA's own rule.
unsafe impl Sync for Pinned {}

impl Pinned {
    /// Gives `None` if the host has too little memory, or `len` is 0.
    pub fn new(gpu: usize, len: usize) -> Option<Self> {
        let layout = Layout::from_size_align(len, PAGE).ok().filter(|_| len > 0)?;
        // SAFETY: the layout is not empty.
        let start = NonNull::new(unsafe { alloc::alloc(layout) })?;
        // SAFETY: the allocation has `len` bytes.
        unsafe { start.write_bytes(UNWRITTEN, len) };
        Some(Self { gpu, start, len, layout: Some(layout) })
    }

    /// Gives `None` if the range is null, empty or impossible.
    ///
    /// # Safety
    /// The bytes can be read and written for as long as queued work uses them.
    pub unsafe fn adopt(gpu: usize, start: *mut u8, len: usize) -> Option<Self> {
        let end = isize::try_from(start.addr().checked_add(len)?);
        let start = NonNull::new(start).filter(|_| len > 0 && end.is_ok())?;
        Some(Self { gpu, start, len, layout: None })
    }

    pub fn is_registered(&self) -> bool {
        self.layout.is_none()
    }

    /// The bytes as kernels reach them.
    pub fn share(&self) -> io::Result<HostMemory> {
        // SAFETY: `Driver::unpin` takes them from the GPUs, and keeps them for running kernels.
        unsafe { HostMemory::new(self.start.as_ptr(), self.len) }
    }

    pub fn address(&self) -> usize {
        self.start.as_ptr().expose_provenance()
    }

    pub fn size(&self) -> usize {
        self.len
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        if let Some(layout) = self.layout {
            // SAFETY: `new` allocated it with this layout.
            unsafe { alloc::dealloc(self.start.as_ptr(), layout) };
        }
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

    pub fn read(&self) -> &[u8] {
        // SAFETY: the bytes are initialised, and CUDA lets nothing write them during a copy.
        unsafe { self.range().as_ref() }
    }

    pub fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: the bytes are initialised, and CUDA lets nothing use them during a copy to them.
        unsafe { self.range().as_mut() }
    }

    fn range(&self) -> NonNull<[u8]> {
        // SAFETY: `new` checked the range.
        NonNull::slice_from_raw_parts(unsafe { self.pinned.start.add(self.offset) }, self.len)
    }
}
