//! Pinned, registered and mapped host memory.

use super::{Out, check_flags, give, in_context};
use crate::driver::host::Mapping;
use crate::driver::pinned::Pinned;
use crate::driver::{Code, Error};

/// The flags of both `cuMemHostAlloc` and `cuMemHostRegister`.
const PORTABLE: u32 = 1;
const DEVICEMAP: u32 = 2;
/// A flag of `cuMemHostAlloc`, which does not show here.
const WRITECOMBINED: u32 = 4;

fn mapping(flags: u32) -> Mapping {
    match (flags & DEVICEMAP, flags & PORTABLE) {
        (0, _) => Mapping::None,
        (_, 0) => Mapping::OwnGpu,
        _ => Mapping::EveryGpu,
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAllocHost_v2(address: Out<'_, usize>, bytes: usize) -> Code {
    in_context("cuMemAllocHost", |driver, gpu| {
        give(address, driver.allocate_pinned(gpu, bytes, Mapping::None)?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemHostAlloc(address: Out<'_, usize>, bytes: usize, flags: u32) -> Code {
    in_context("cuMemHostAlloc", |driver, gpu| {
        check_flags(flags, PORTABLE | DEVICEMAP | WRITECOMBINED)?;
        give(address, driver.allocate_pinned(gpu, bytes, mapping(flags))?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemFreeHost(address: usize) -> Code {
    in_context("cuMemFreeHost", |driver, _| driver.free_pinned(address))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemHostRegister_v2(start: *mut u8, bytes: usize, flags: u32) -> Code {
    in_context("cuMemHostRegister", |driver, gpu| {
        check_flags(flags, PORTABLE | DEVICEMAP)?;
        // SAFETY: the caller keeps the bytes until it unregisters them.
        let pinned = unsafe { Pinned::adopt(gpu, start, bytes) };
        let pinned =
            pinned.ok_or_else(|| Error::invalid("the host's pointer or size is invalid"))?;
        driver.register(pinned, mapping(flags))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemHostUnregister(address: usize) -> Code {
    in_context("cuMemHostUnregister", |driver, _| driver.unregister(address))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemHostGetDevicePointer_v2(device: Out<'_, u64>, host: usize, flags: u32) -> Code {
    in_context("cuMemHostGetDevicePointer", |driver, gpu| {
        check_flags(flags, 0)?;
        give(device, driver.device_pointer(gpu, host)?)
    })
}
