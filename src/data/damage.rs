//! For tests of readers: seeded damage to a file, and a watch on what reading it allocates.

#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use crate::random::Random;

/// One to three edits of a few bytes each. `bytes` must hold more than three.
pub(crate) fn alter(bytes: &[u8], random: Random) -> Vec<u8> {
    let mut bytes = bytes.to_vec();
    for edit in 0..=random.below(0, 3) {
        let random = random.fork(1 + edit as u64);
        let position = random.below(0, bytes.len());
        match random.below(1, 6) {
            0 => bytes[position] ^= 1 << random.below(2, 8),
            1 => bytes[position] = random.bits(2) as u8,
            2 => bytes[position..].iter_mut().take(4).for_each(|byte| *byte = 0xff),
            3 => bytes[position..].iter_mut().take(4).for_each(|byte| *byte = 0),
            4 => bytes.insert(position, b'9'),
            _ => drop(bytes.remove(position)),
        }
    }
    bytes
}

/// The result of `work`, and the bytes of the largest block that it asked for on this thread.
pub(crate) fn largest_allocation<T>(work: impl FnOnce() -> T) -> (T, usize) {
    LARGEST.set(0);
    (work(), LARGEST.get())
}

thread_local! {
    static LARGEST: Cell<usize> = const { Cell::new(0) };
}

struct Watched;

#[global_allocator]
static ALLOCATOR: Watched = Watched;

fn note(bytes: usize) {
    LARGEST.set(LARGEST.get().max(bytes));
}

// SAFETY: every call goes to the system's allocator, and `note` allocates nothing.
unsafe impl GlobalAlloc for Watched {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        note(layout.size());
        // SAFETY: the caller's promises are the ones that `System` needs.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        note(layout.size());
        // SAFETY: as in `alloc`.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        note(size);
        // SAFETY: as in `alloc`.
        unsafe { System.realloc(block, layout, size) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: as in `alloc`.
        unsafe { System.dealloc(block, layout) }
    }
}
