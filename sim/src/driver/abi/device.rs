//! Devices and their primary contexts.

use std::cell::RefCell;

use super::{CURRENT, Out, call, give, in_context};
use crate::driver::{Call, Code, Driver, Error, Handle, Result};

/// The handle of GPU 0's context, far from the other handles. Each GPU keeps one for good.
const FIRST_CONTEXT: Handle = 0xc0 << 32;

thread_local! {
    /// The contexts beneath the current one.
    static PUSHED: RefCell<Vec<Option<usize>>> = const { RefCell::new(Vec::new()) };
}

pub fn context_handle(gpu: Option<usize>) -> Handle {
    gpu.map_or(0, |gpu| FIRST_CONTEXT + gpu)
}

pub fn context_gpu(driver: &Driver, context: Handle) -> Result<usize> {
    let gpu = context.checked_sub(FIRST_CONTEXT).filter(|&gpu| gpu < driver.gpus.len());
    gpu.ok_or_else(|| Error::Fault(Code::InvalidContext, format!("{context:#x} is not a context")))
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetCount(count: Out<'_, i32>) -> Code {
    call("cuDeviceGetCount", |driver| give(count, driver.gpus.len() as i32))
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGet(device: Out<'_, i32>, ordinal: i32) -> Code {
    call("cuDeviceGet", |driver| give(device, driver.ordinal(ordinal)? as i32))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuDeviceGetName(name: *mut u8, capacity: i32, device: i32) -> Code {
    call("cuDeviceGetName", |driver| {
        driver.ordinal(device)?;
        if name.is_null() || capacity < 1 {
            return Err(Error::invalid("there is no room for the name"));
        }
        let mut text = driver.name().into_bytes();
        text.truncate(capacity as usize - 1);
        text.push(0);
        // SAFETY: the caller has room for `capacity` bytes.
        unsafe { name.copy_from_nonoverlapping(text.as_ptr(), text.len()) };
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetUuid_v2(uuid: Out<'_, [u8; 16]>, device: i32) -> Code {
    call("cuDeviceGetUuid", |driver| {
        give(uuid, driver.settings.uuid(driver.gpus[driver.ordinal(device)?].physical))
    })
}

/// It differs from the newer one only on a GPU that is split into instances.
#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetUuid(uuid: Out<'_, [u8; 16]>, device: i32) -> Code {
    cuDeviceGetUuid_v2(uuid, device)
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceGetAttribute(value: Out<'_, i32>, attribute: u32, device: i32) -> Code {
    call("cuDeviceGetAttribute", |driver| {
        driver.ordinal(device)?;
        give(value, driver.attribute(attribute)? as i32)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDeviceTotalMem_v2(bytes: Out<'_, usize>, device: i32) -> Code {
    call("cuDeviceTotalMem", |driver| {
        driver.ordinal(device)?;
        give(bytes, driver.settings.memory)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxRetain(context: Out<'_, Handle>, device: i32) -> Code {
    call("cuDevicePrimaryCtxRetain", |driver| {
        let gpu = driver.ordinal(device)?;
        give(context, context_handle(Some(gpu)))?;
        driver.retain(gpu);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuDevicePrimaryCtxRelease_v2(device: i32) -> Code {
    call("cuDevicePrimaryCtxRelease", |driver| {
        let gpu = driver.ordinal(device)?;
        driver.release(gpu)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxGetCurrent(context: Out<'_, Handle>) -> Code {
    call("cuCtxGetCurrent", |_| give(context, context_handle(CURRENT.get())))
}

/// Null pops the current context, as on a real driver.
#[unsafe(no_mangle)]
extern "C" fn cuCtxSetCurrent(context: Handle) -> Code {
    call("cuCtxSetCurrent", |driver| {
        CURRENT.set(if context == 0 { pop() } else { Some(context_gpu(driver, context)?) });
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxPushCurrent_v2(context: Handle) -> Code {
    call("cuCtxPushCurrent", |driver| {
        let previous = CURRENT.replace(Some(context_gpu(driver, context)?));
        PUSHED.with_borrow_mut(|pushed| pushed.push(previous));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxPopCurrent_v2(context: Out<'_, Handle>) -> Code {
    call("cuCtxPopCurrent", |_| {
        let gpu = CURRENT.get().ok_or(Error::Refused(Code::InvalidContext))?;
        CURRENT.set(pop());
        context.map_or(Ok(()), |context| give(Some(context), context_handle(Some(gpu))))
    })
}

/// The context beneath the current one. The stack is gone once its thread has begun to exit.
fn pop() -> Option<usize> {
    PUSHED.try_with(|pushed| pushed.borrow_mut().pop()).ok()??
}

/// Programs call it to learn whether they have a context, so having none is not a fault.
#[unsafe(no_mangle)]
extern "C" fn cuCtxGetDevice(device: Out<'_, i32>) -> Code {
    call("cuCtxGetDevice", |_| {
        give(device, CURRENT.get().ok_or(Error::Refused(Code::InvalidContext))? as i32)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxSynchronize() -> Code {
    in_context("cuCtxSynchronize", Call::synchronize)
}
