//! Other GPUs' memory: by a handle from another process, or by its address in this one.

use cust::sys::{self, CUipcMem_flags, CUipcMemHandle, CUresult};

use super::status::Status;
use super::{Buffer, Device};
use crate::Result;

/// Names an allocation to the other processes of this host.
pub(crate) type IpcHandle = [u64; 8];

impl Buffer<u8> {
    /// The buffer must not be adopted or empty, and must outlive every [`Import`] of it.
    pub(crate) fn export(&self) -> Result<IpcHandle> {
        let _scope = self.device().enter()?;
        let mut handle = CUipcMemHandle { reserved: [0; 64] };
        // SAFETY: this only writes `handle`.
        unsafe { sys::cuIpcGetMemHandle(&mut handle, self.as_raw()) }.to("export GPU memory")?;
        Ok(bytemuck::cast(handle.reserved))
    }
}

/// Another process's allocation, as a GPU of this process sees it.
pub(crate) struct Import {
    device: Device,
    address: u64,
}

impl Import {
    pub fn open(device: &Device, handle: IpcHandle) -> Result<Self> {
        let _scope = device.enter()?;
        let (mut address, handle) = (0, CUipcMemHandle { reserved: bytemuck::cast(handle) });
        let flags = CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32;
        // SAFETY: this only writes `address`, and the driver checks the handle.
        unsafe { sys::cuIpcOpenMemHandle_v2(&mut address, handle, flags) }
            .to("open the peer's memory")?;
        Ok(Self { device: device.clone(), address })
    }

    /// Where kernels see the memory. Those must finish before this is dropped.
    pub fn address(&self) -> u64 {
        self.address
    }
}

impl Drop for Import {
    fn drop(&mut self) {
        let _scope = self.device.enter();
        // SAFETY: opening gave this address, and no kernel uses it any more.
        unsafe { sys::cuIpcCloseMemHandle(self.address) };
    }
}

impl Device {
    /// Lets this GPU's kernels use what this process allocates on `peer`. It stays on, since other
    /// code in the process may count on it.
    pub(crate) fn reach(&self, peer: &Self) -> Result<()> {
        let _scope = self.enter()?;
        // SAFETY: the peer's context lives as long as `peer`.
        match unsafe { sys::cuCtxEnablePeerAccess(peer.as_raw().cast(), 0) } {
            CUresult::CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED => Ok(()),
            status => status.to("turn on peer access"),
        }
    }
}
