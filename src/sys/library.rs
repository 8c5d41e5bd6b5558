//! Looking for shared libraries.

// The standard library has no call that asks the loader.
#![allow(unsafe_code)]

/// Whether the loader finds NVIDIA's driver. It may still be too old, or have no GPU.
pub(crate) fn has_nvidia_driver() -> bool {
    // SAFETY: the name ends in a NUL, and the driver is made to be loaded at any time. It is never
    // unloaded, which it does not expect.
    !unsafe { libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_LAZY | libc::RTLD_LOCAL) }.is_null()
}
