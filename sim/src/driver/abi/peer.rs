//! Peer access and IPC handles.

use super::device::context_gpu;
use super::{Out, call, check_flags, give, in_context};
use crate::driver::peer::IpcHandle;
use crate::driver::{Code, Error, Handle};

const IPC_LAZY_ENABLE_PEER_ACCESS: u32 = 1;

// It is passed by value.
const _: () = assert!(size_of::<IpcHandle>() == 64);

#[unsafe(no_mangle)]
extern "C" fn cuDeviceCanAccessPeer(can: Out<'_, i32>, device: i32, peer: i32) -> Code {
    call("cuDeviceCanAccessPeer", |driver| {
        give(can, driver.can_access_peer(driver.ordinal(device)?, driver.ordinal(peer)?).into())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxEnablePeerAccess(peer: Handle, flags: u32) -> Code {
    in_context("cuCtxEnablePeerAccess", |driver, gpu| {
        check_flags(flags, 0)?;
        let peer = context_gpu(driver, peer)?;
        driver.enable_peer(gpu, peer)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxDisablePeerAccess(peer: Handle) -> Code {
    in_context("cuCtxDisablePeerAccess", |driver, gpu| {
        let peer = context_gpu(driver, peer)?;
        driver.disable_peer(gpu, peer)
    })
}

/// The handle crosses as bytes, since C's has no alignment.
#[unsafe(no_mangle)]
extern "C" fn cuIpcGetMemHandle(handle: Out<'_, [u8; 64]>, address: u64) -> Code {
    in_context("cuIpcGetMemHandle", |driver, gpu| {
        give(handle, bytemuck::cast(driver.get_handle(gpu, address)?))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuIpcOpenMemHandle_v2(address: Out<'_, u64>, handle: IpcHandle, flags: u32) -> Code {
    in_context("cuIpcOpenMemHandle", |driver, gpu| {
        if flags != IPC_LAZY_ENABLE_PEER_ACCESS {
            return Err(Error::invalid("the flags must be CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS"));
        }
        give(address, driver.open_handle(gpu, handle)?)
    })
}

/// Its name before CUDA 11.
#[unsafe(no_mangle)]
extern "C" fn cuIpcOpenMemHandle(address: Out<'_, u64>, handle: IpcHandle, flags: u32) -> Code {
    cuIpcOpenMemHandle_v2(address, handle, flags)
}

#[unsafe(no_mangle)]
extern "C" fn cuIpcCloseMemHandle(address: u64) -> Code {
    in_context("cuIpcCloseMemHandle", |driver, gpu| driver.close_handle(gpu, address))
}
