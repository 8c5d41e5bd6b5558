//! Device memory, copies and memsets.

use std::ptr::NonNull;

use super::{Out, give, in_context};
use crate::driver::copy::Form;
use crate::driver::{Code, Error, Handle, Result};

#[unsafe(no_mangle)]
extern "C" fn cuMemGetInfo_v2(free: Out<'_, usize>, total: Out<'_, usize>) -> Code {
    in_context("cuMemGetInfo", |driver, gpu| {
        give(free, driver.free_bytes(gpu))?;
        give(total, driver.settings.memory)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAlloc_v2(address: Out<'_, u64>, bytes: usize) -> Code {
    in_context("cuMemAlloc", |driver, gpu| give(address, driver.allocate(gpu, bytes)?))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemFree_v2(address: u64) -> Code {
    in_context("cuMemFree", |driver, gpu| driver.free(gpu, address))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAllocAsync(address: Out<'_, u64>, bytes: usize, stream: Handle) -> Code {
    in_context("cuMemAllocAsync", |driver, gpu| {
        give(address, driver.allocate_pooled(gpu, bytes, stream)?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemFreeAsync(address: u64, stream: Handle) -> Code {
    in_context("cuMemFreeAsync", |driver, gpu| driver.free_in_order(gpu, address, stream))
}

/// The host's side of a copy.
fn host(start: *mut u8, len: usize) -> Result<NonNull<[u8]>> {
    let start = if len == 0 { Some(NonNull::dangling()) } else { NonNull::new(start) };
    let start = start.filter(|_| isize::try_from(len).is_ok());
    let start = start.ok_or_else(|| Error::invalid("the host's pointer or size is invalid"))?;
    Ok(NonNull::slice_from_raw_parts(start, len))
}

/// Defines a call and its `Async` twin, which takes a stream as well.
macro_rules! both_forms {
    (
        $plain:ident, $queued:ident, ($($argument:ident: $type:ty),*),
        |$driver:ident, $gpu:ident, $form:ident| $body:expr
    ) => {
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $plain($($argument: $type),*) -> Code {
            let $form = Form::Plain;
            in_context(stringify!($plain).trim_end_matches("_v2"), |$driver, $gpu| $body)
        }

        #[unsafe(no_mangle)]
        unsafe extern "C" fn $queued($($argument: $type,)* stream: Handle) -> Code {
            let $form = Form::Async(stream);
            in_context(stringify!($queued).trim_end_matches("_v2"), |$driver, $gpu| $body)
        }
    };
}

both_forms! {
    cuMemcpyHtoD_v2, cuMemcpyHtoDAsync_v2, (to: u64, from: *mut u8, bytes: usize),
    |driver, gpu, form| {
        // SAFETY: the caller gives `bytes` bytes to read.
        let from = unsafe { host(from, bytes)?.as_ref() };
        driver.upload(gpu, to, from, form)
    }
}

both_forms! {
    cuMemcpyDtoH_v2, cuMemcpyDtoHAsync_v2, (to: *mut u8, from: u64, bytes: usize),
    |driver, gpu, form| {
        // SAFETY: the caller gives `bytes` bytes to write.
        let to = unsafe { host(to, bytes)?.as_mut() };
        driver.download(gpu, to, from, form)
    }
}

both_forms! {
    cuMemcpyDtoD_v2, cuMemcpyDtoDAsync_v2, (to: u64, from: u64, bytes: usize),
    |driver, gpu, form| driver.copy(gpu, to, from, bytes, form)
}

both_forms! {
    cuMemsetD8_v2, cuMemsetD8Async, (to: u64, value: u8, count: usize),
    |driver, gpu, form| driver.fill(gpu, to, &[value], count, form)
}

both_forms! {
    cuMemsetD16_v2, cuMemsetD16Async, (to: u64, value: u16, count: usize),
    |driver, gpu, form| driver.fill(gpu, to, &value.to_le_bytes(), count, form)
}

both_forms! {
    cuMemsetD32_v2, cuMemsetD32Async, (to: u64, value: u32, count: usize),
    |driver, gpu, form| driver.fill(gpu, to, &value.to_le_bytes(), count, form)
}
