//! Copying a message to memory without taking its lines into the cache.
//!
//! An ordinary store first fetches its line. If a peer has just read that line, it comes from the
//! peer's core, only to be overwritten whole. A streaming store skips the fetch.

use crate::sys::caches;

/// Whether that pays between two ranks that have this many bytes each: their arrays would not stay
/// in the level-3 cache anyway. It gains on Zen 1 and costs nothing on Zen 5. Other makers'
/// processors have not been timed, so they never do it.
pub(super) fn pays(bytes: usize) -> bool {
    caches::amd_level_3_bytes().is_some_and(|cache| bytes > cache / 2)
}

/// # Safety
///
/// As for [`std::ptr::copy_nonoverlapping`].
pub(super) unsafe fn copy(from: *const u8, to: *mut u8, bytes: usize) {
    const LINE: usize = 64;
    let start = to.align_offset(LINE).min(bytes);
    let end = bytes - (bytes - start) % LINE;
    // SAFETY: the three pieces make up the caller's range, and the middle one is whole lines of `to`.
    unsafe {
        to.copy_from_nonoverlapping(from, start);
        copy_lines(from.add(start), to.add(start), end - start);
        to.add(end).copy_from_nonoverlapping(from.add(end), bytes - end);
    }
}

#[cfg(target_arch = "x86_64")]
unsafe fn copy_lines(from: *const u8, to: *mut u8, bytes: usize) {
    use std::arch::x86_64::{__m128i, _mm_loadu_si128, _mm_sfence, _mm_stream_si128};
    let (from, to) = (from.cast::<__m128i>(), to.cast::<__m128i>());
    // SAFETY: the caller promises whole, aligned lines, and SSE2 is part of x86-64. A release does
    // not order streaming stores, so the fence comes before anything else can see them.
    unsafe {
        for index in 0..bytes / size_of::<__m128i>() {
            _mm_stream_si128(to.add(index), _mm_loadu_si128(from.add(index)));
        }
        _mm_sfence();
    }
}

#[cfg(not(target_arch = "x86_64"))]
unsafe fn copy_lines(from: *const u8, to: *mut u8, bytes: usize) {
    // SAFETY: as the caller promises.
    unsafe { to.copy_from_nonoverlapping(from, bytes) };
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_copy_at_any_alignment_changes_its_own_bytes_alone() {
        let from: Vec<u8> = (1..=255).collect();
        for start in 0..64 {
            for len in 0..200 {
                let (mut to, mut expected) = ([0; 300], [0; 300]);
                expected[start..start + len].copy_from_slice(&from[3..3 + len]);
                // SAFETY: both arrays have these bytes.
                unsafe { super::copy(from[3..].as_ptr(), to[start..].as_mut_ptr(), len) };
                assert_eq!(to, expected, "{len} bytes at {start}");
            }
        }
    }
}
