//! Mapped pages that threads, other processes and the host all use at once.
//!
//! No reference to their plain bytes is ever made. A program that races on them gets torn values,
//! as on a GPU, and nothing here depends on what they hold.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicU16, AtomicU32, AtomicU64};
use std::{io, slice};

use rustix::mm::{self, MapFlags, ProtFlags};

const PAGE: usize = 4096;
const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

/// An atomic integer, for which any bits are valid.
pub(crate) trait Word: Sync {}
impl Word for AtomicU16 {}
impl Word for AtomicU32 {}
impl Word for AtomicU64 {}

pub(crate) struct Pages {
    start: NonNull<u8>,
    len: usize,
    /// Whether they are unmapped with it.
    owned: bool,
}

// SAFETY: a mapping belongs to no thread.
unsafe impl Send for Pages {}
// SAFETY: the bytes are reached only through atomics and raw copies.
unsafe impl Sync for Pages {}

impl Pages {
    /// Zeros, which cost nothing until they are touched.
    pub fn anonymous(len: usize) -> io::Result<Self> {
        let (len, flags) = (len.max(1), MapFlags::PRIVATE | MapFlags::NORESERVE);
        // SAFETY: the kernel picks an address that is not in use.
        Self::own(unsafe { mm::mmap_anonymous(ptr::null_mut(), len, READ_WRITE, flags) }?, len)
    }

    /// The start of a file that never shrinks.
    pub fn of_file(file: &File, len: usize) -> io::Result<Self> {
        let len = len.max(1);
        if file.metadata()?.len() < len as u64 {
            return Err(io::Error::new(io::ErrorKind::InvalidData, "the file is too short"));
        }
        // SAFETY: the kernel picks an address that is not in use.
        let start =
            unsafe { mm::mmap(ptr::null_mut(), len, READ_WRITE, MapFlags::SHARED, file, 0) };
        Self::own(start?, len)
    }

    /// Bytes that someone else owns.
    ///
    /// # Safety
    /// They must be valid to read and write whenever they are used through the result.
    pub unsafe fn borrowed(start: NonNull<u8>, len: usize) -> Self {
        Self { start, len, owned: false }
    }

    fn own(start: *mut std::ffi::c_void, len: usize) -> io::Result<Self> {
        let start = NonNull::new(start.cast()).ok_or(io::ErrorKind::OutOfMemory)?;
        Ok(Self { start, len, owned: true })
    }

    /// Moves them into an empty file, at the same address. Stores made meanwhile may be lost.
    pub fn move_into(&self, file: &File) -> io::Result<()> {
        assert!(self.owned);
        file.set_len(self.len as u64)?;
        let mut page = [0; PAGE];
        for offset in (0..self.len).step_by(PAGE) {
            let page = &mut page[..PAGE.min(self.len - offset)];
            self.read(offset, page);
            if *page != [0; PAGE][..page.len()] {
                file.write_all_at(page, offset as u64)?;
            }
        }
        let (start, flags) = (self.start.as_ptr().cast(), MapFlags::SHARED | MapFlags::FIXED);
        // SAFETY: this replaces its own mapping, in one step, with one that holds the same bytes.
        unsafe { mm::mmap(start, self.len, READ_WRITE, flags, file, 0) }?;
        Ok(())
    }

    #[inline(always)]
    pub fn read(&self, offset: usize, bytes: &mut [u8]) {
        // SAFETY: `at` checks the range, and `ptr::copy` lets the two overlap.
        unsafe { ptr::copy(self.at(offset, bytes.len()), bytes.as_mut_ptr(), bytes.len()) }
    }

    #[inline(always)]
    pub fn write(&self, offset: usize, bytes: &[u8]) {
        // SAFETY: as in `read`.
        unsafe { ptr::copy(bytes.as_ptr(), self.at(offset, bytes.len()), bytes.len()) }
    }

    /// The `count` words at `offset`, which must be aligned.
    #[inline(always)]
    pub fn words<W: Word>(&self, offset: usize, count: usize) -> &[W] {
        let start = self.at(offset, count.saturating_mul(size_of::<W>())).cast::<W>();
        assert!(start.is_aligned());
        // SAFETY: the words are in range and aligned, any bits are valid, and they may be shared.
        unsafe { slice::from_raw_parts(start, count) }
    }

    #[inline(always)]
    pub fn word<W: Word>(&self, offset: usize) -> &W {
        &self.words(offset, 1)[0]
    }

    #[inline(always)]
    fn at(&self, offset: usize, len: usize) -> *mut u8 {
        assert!(len <= self.len && offset <= self.len - len);
        self.start.as_ptr().wrapping_add(offset)
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        if self.owned {
            // SAFETY: it owns the mapping, and nothing borrows from it any more.
            let _ = unsafe { mm::munmap(self.start.as_ptr().cast(), self.len) };
        }
    }
}
