//! Setting a variable that a C library will read, while other threads run.

#![allow(unsafe_code)]

use std::ffi::{CStr, c_char};
use std::ptr;
use std::sync::atomic::{AtomicPtr, Ordering};

unsafe extern "C" {
    static mut environ: *mut *const c_char;
}

/// Puts `NAME=value` in the environment, in place of any other value.
///
/// `setenv` may free the list that another thread's `getenv` is reading. This makes a new list,
/// swaps it in with one store and frees nothing, so a reader sees the old list or the new. It races
/// only with a `setenv` on another thread, as every `getenv` does.
pub(crate) fn set(assignment: &'static CStr) {
    let text = assignment.to_bytes();
    let name = text.split_inclusive(|&byte| byte == b'=').next().unwrap_or(text);
    // SAFETY: the variable is an aligned pointer, which lives as long as the process.
    let list = unsafe { AtomicPtr::from_ptr(&raw mut environ) };
    list.update(Ordering::AcqRel, Ordering::Acquire, |old| {
        let entries = (0..).map_while(|index| {
            // SAFETY: the list is null, or ends in a null that is not passed.
            (!old.is_null()).then(|| unsafe { *old.add(index) }).filter(|entry| !entry.is_null())
        });
        // SAFETY: each entry is a C string.
        let others =
            entries.filter(|&at| !unsafe { CStr::from_ptr(at) }.to_bytes().starts_with(name));
        others.chain([assignment.as_ptr(), ptr::null()]).collect::<Vec<_>>().leak().as_mut_ptr()
    });
}
