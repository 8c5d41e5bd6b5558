//! The driver's functions, from whichever `libcuda.so.1` the program uses. Handles are integers.

#![allow(non_snake_case)]

use std::ffi::c_void;
use std::sync::OnceLock;

use libloading::Library;

use crate::error::{Result, refusal};
use crate::sys::ncclUnhandledCudaError;

const EVENT_DISABLE_TIMING: u32 = 2;

macro_rules! functions {
    ($($name:ident($($argument:ident: $type:ty),*);)*) => {$(
        /// # Safety
        ///
        /// As `cuda.h` says.
        pub unsafe fn $name($($argument: $type),*) -> Result<()> {
            let name = stringify!($name);
            // SAFETY: this is its type in `cuda.h`.
            let function = unsafe { driver()?.get::<unsafe extern "C" fn($($type),*) -> u32>(name) }
                .map_err(|_| refusal(ncclUnhandledCudaError, &format!("the driver lacks {name}")))?;
            // SAFETY: the caller's promise.
            match unsafe { function($($argument),*) } {
                0 => Ok(()),
                code => Err(refusal(ncclUnhandledCudaError, &format!("{name} gave {code}"))),
            }
        }
    )*};
}

functions! {
    cuCtxGetCurrent(context: *mut usize);
    cuCtxSetCurrent(context: usize);
    cuCtxGetDevice(device: *mut i32);
    cuDeviceGetUuid_v2(uuid: *mut [u8; 16], device: i32);
    cuEventCreate(event: *mut usize, flags: u32);
    cuEventRecord(event: usize, stream: usize);
    cuEventSynchronize(event: usize);
    cuEventDestroy_v2(event: usize);
    cuStreamWaitEvent(stream: usize, event: usize, flags: u32);
    cuMemAllocHost_v2(address: *mut usize, bytes: usize);
    cuMemFreeHost(address: usize);
    cuMemcpyDtoHAsync_v2(to: usize, from: u64, bytes: usize, stream: usize);
    cuMemcpyHtoDAsync_v2(to: u64, from: usize, bytes: usize, stream: usize);
    cuLaunchHostFunc(stream: usize, function: unsafe extern "C" fn(*mut c_void), data: *mut c_void);
}

fn driver() -> Result<&'static Library> {
    static DRIVER: OnceLock<Option<Library>> = OnceLock::new();
    // SAFETY: the driver is made to be loaded at any time, and is never unloaded.
    let driver = DRIVER.get_or_init(|| unsafe { Library::new("libcuda.so.1") }.ok());
    driver.as_ref().ok_or_else(|| refusal(ncclUnhandledCudaError, "there is no CUDA driver"))
}

/// A GPU's context, and what a communicator keeps in it.
pub struct Gpu {
    context: usize,
    pub uuid: [u8; 16],
    /// It follows the communicator's last call.
    pub event: usize,
}

impl Gpu {
    /// The GPU of the thread's context.
    pub fn current() -> Result<Self> {
        let (mut gpu, mut device) = (Self { context: 0, uuid: [0; 16], event: 0 }, 0);
        // SAFETY: each only writes its result.
        unsafe {
            cuCtxGetCurrent(&mut gpu.context)?;
            cuCtxGetDevice(&mut device)?;
            cuDeviceGetUuid_v2(&mut gpu.uuid, device)?;
            cuEventCreate(&mut gpu.event, EVENT_DISABLE_TIMING)?;
        }
        Ok(gpu)
    }

    /// Runs `body` with the context current.
    pub fn enter(&self, body: impl FnOnce() -> Result<()>) -> Result<()> {
        let mut earlier = 0;
        // SAFETY: the simulated driver checks every handle.
        unsafe {
            cuCtxGetCurrent(&mut earlier)?;
            cuCtxSetCurrent(self.context)?;
            body().and(cuCtxSetCurrent(earlier))
        }
    }

    /// Waits for the communicator's calls.
    pub fn drain(&self) -> Result<()> {
        // SAFETY: the simulated driver checks every handle.
        self.enter(|| unsafe { cuEventSynchronize(self.event) })
    }

    /// Waits for the communicator's calls, and frees its event and these pinned blocks.
    pub fn release(&self, blocks: Vec<Block>) -> Result<()> {
        self.drain()?;
        // SAFETY: the calls that used them have finished.
        self.enter(|| unsafe {
            blocks.into_iter().try_for_each(|block| cuMemFreeHost(block.address))?;
            cuEventDestroy_v2(self.event)
        })
    }
}

/// Pinned host memory.
pub struct Block {
    pub address: usize,
    pub bytes: usize,
}

impl Block {
    pub fn allocate(bytes: usize) -> Result<Self> {
        let mut address = 0;
        // SAFETY: this only writes `address`, and then the bytes that it was given.
        unsafe {
            cuMemAllocHost_v2(&mut address, bytes)?;
            (address as *mut u8).write_bytes(0, bytes);
        }
        Ok(Self { address, bytes })
    }
}
