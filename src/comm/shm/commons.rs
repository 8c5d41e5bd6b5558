//! Memory that all the ranks of a host may write, by a protocol of their own.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::AcqRel;

use super::lane::Lane;
use super::memory_error;
use crate::Result;
use crate::comm::call::{Call, Kind};
use crate::sys::shared::{GRANULE, Mapping};

/// Whole pages, which start as zeros. A granule before them counts the ranks that have left.
pub(in crate::comm) struct Commons {
    map: Mapping,
    ranks: u32,
}

impl Lane {
    pub fn commons(&mut self, bytes: usize) -> Result<Commons> {
        let bytes = GRANULE + bytes.next_multiple_of(GRANULE);
        self.extend_file(Call::bare(Kind::Commons), bytes, |lane, offset| {
            let map = lane.group.file.map(offset, bytes).map_err(memory_error)?;
            Ok(Commons { map, ranks: lane.size() as u32 })
        })
    }
}

impl Commons {
    pub fn bytes(&self) -> *mut [u8] {
        let start = self.map.base().wrapping_add(GRANULE);
        std::ptr::slice_from_raw_parts_mut(start, self.map.len() - GRANULE)
    }

    pub fn words(&self) -> &[AtomicU32] {
        let bytes = self.bytes();
        // SAFETY: the bytes are mapped and aligned, and atomics allow others to write them.
        unsafe { std::slice::from_raw_parts(bytes.cast(), bytes.len() / size_of::<u32>()) }
    }
}

impl Drop for Commons {
    fn drop(&mut self) {
        // SAFETY: the mapping starts with this word.
        let gone: &AtomicU32 = unsafe { &*self.map.base().cast() };
        if gone.fetch_add(1, AcqRel) + 1 == self.ranks {
            // SAFETY: every rank has left.
            unsafe { self.map.discard(0..self.map.len()) };
        }
    }
}
