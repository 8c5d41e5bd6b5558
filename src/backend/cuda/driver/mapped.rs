//! Host memory that kernels read and write in place.

use std::ffi::c_void;
use std::sync::atomic::AtomicU64;
use std::{ptr, slice};

use cust::sys;

use super::status::Status;
use super::{Device, Handle};
use crate::Result;

/// Words that start as zero, which a kernel and the host's threads use at once.
pub(crate) struct MappedWords {
    device: Device,
    host: Handle<c_void>,
    len: usize,
    address: u64,
}

impl MappedWords {
    pub fn new(device: &Device, len: usize) -> Result<Self> {
        let _scope = device.enter()?;
        let (mut host, bytes) = (ptr::null_mut(), len * size_of::<u64>());
        // SAFETY: the first call only writes `host`, which then has room for the bytes.
        unsafe {
            sys::cuMemHostAlloc(&mut host, bytes, sys::CU_MEMHOSTALLOC_DEVICEMAP)
                .to("map host memory for the GPU")?;
            host.cast::<u8>().write_bytes(0, bytes);
        }
        let mut words = Self { device: device.clone(), host: Handle(host), len, address: 0 };
        words.address = device_address(host)?;
        Ok(words)
    }

    pub fn words(&self) -> &[AtomicU64] {
        // SAFETY: they are allocated and aligned, and atomics allow a kernel to write them.
        unsafe { slice::from_raw_parts(self.host.0.cast(), self.len) }
    }

    /// Where kernels see them. Those must finish before this is dropped.
    pub fn address(&self) -> u64 {
        self.address
    }
}

impl Drop for MappedWords {
    fn drop(&mut self) {
        let _scope = self.device.enter();
        // SAFETY: `cuMemHostAlloc` gave this pointer, and nothing uses it any more.
        unsafe { sys::cuMemFreeHost(self.host.0) };
    }
}

/// Pins memory that others allocated, and lets a GPU see it.
pub(crate) struct Registration {
    device: Device,
    host: Handle<c_void>,
    address: u64,
}

impl Registration {
    /// # Safety
    ///
    /// `bytes` are whole pages, and stay mapped until the result is dropped.
    pub unsafe fn new(device: &Device, bytes: *mut [u8]) -> Result<Self> {
        let _scope = device.enter()?;
        let flags = sys::CU_MEMHOSTREGISTER_DEVICEMAP | sys::CU_MEMHOSTREGISTER_PORTABLE;
        // SAFETY: the caller's promise.
        unsafe { sys::cuMemHostRegister_v2(bytes.cast(), bytes.len(), flags) }
            .to("pin shared memory")?;
        let mut pinned = Self { device: device.clone(), host: Handle(bytes.cast()), address: 0 };
        pinned.address = device_address(bytes.cast())?;
        Ok(pinned)
    }

    /// Where kernels see the memory. Those must finish before this is dropped.
    pub fn address(&self) -> u64 {
        self.address
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        let _scope = self.device.enter();
        // SAFETY: this pointer was registered, and no kernel uses it any more.
        unsafe { sys::cuMemHostUnregister(self.host.0) };
    }
}

/// The context must be current.
fn device_address(host: *mut c_void) -> Result<u64> {
    let mut address = 0;
    // SAFETY: this only writes `address`.
    unsafe { sys::cuMemHostGetDevicePointer_v2(&mut address, host, 0) }
        .to("map host memory for the GPU")?;
    Ok(address)
}
