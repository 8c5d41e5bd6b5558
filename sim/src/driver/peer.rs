//! One GPU's access to another's memory: within a process, and between processes by IPC handles.

use bytemuck::{Pod, Zeroable};

use super::settings::Peer;
use super::{Call, Code, Driver, Error, Result};
use crate::{Export, Health};

const MAGIC: [u8; 24] = *b"gradwire simulated GPU\0\0";

/// A `CUipcMemHandle`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct IpcHandle {
    magic: [u8; 24],
    host: u64,
    export: Export,
}

/// Another process's allocation, which is open in a context.
pub struct Import {
    handle: IpcHandle,
    /// How often it has been opened and not closed.
    references: usize,
}

impl Driver {
    pub fn can_access_peer(&self, gpu: usize, peer: usize) -> bool {
        gpu != peer && self.link().is_ok()
    }

    /// Lets `gpu` use the memory of `peer`, and not the other way round.
    pub fn enable_peer(&mut self, gpu: usize, peer: usize) -> Result<()> {
        if gpu == self.usable(peer)? {
            return Err(Error::Fault(Code::InvalidDevice, "a GPU is not its own peer".into()));
        }
        let is_new = self.gpus[gpu].memory.enable_peer(&self.gpus[peer].memory, self.link()?);
        is_new.then_some(()).ok_or(Error::Refused(Code::PeerAccessAlreadyEnabled))
    }

    pub fn disable_peer(&mut self, gpu: usize, peer: usize) -> Result<()> {
        let was_on = self.gpus[gpu].memory.disable_peer(&self.gpus[peer].memory);
        was_on.then_some(()).ok_or(Error::Refused(Code::PeerAccessNotEnabled))
    }

    pub fn open_handle(&mut self, gpu: usize, handle: IpcHandle) -> Result<u64> {
        let IpcHandle { magic, host, export } = handle;
        if magic != MAGIC {
            return Err(Error::Fault(Code::InvalidHandle, "this is not an IPC handle".into()));
        }
        if host != self.settings.host {
            return Err(Error::Refused(Code::InvalidHandle));
        }
        if export.process() == std::process::id() {
            let message = "a process cannot open its own IPC handle; pass the pointer";
            return Err(Error::Fault(Code::InvalidContext, message.into()));
        }
        let owner = self.gpus.iter().position(|owner| owner.physical == export.device());
        let owner = owner.ok_or(Error::Refused(Code::InvalidContext))?;
        let health = if owner == gpu { Health::Sound } else { self.link()? };

        let gpu = &mut self.gpus[gpu];
        let is_same =
            |open: &Import| bytemuck::bytes_of(&open.handle) == bytemuck::bytes_of(&handle);
        if let Some((&address, open)) = gpu.imports.iter_mut().find(|(_, open)| is_same(open)) {
            open.references += 1;
            return Ok(address);
        }
        // Its owner may have died, which is no fault of this process.
        let address = gpu.memory.import(&export, health);
        let address = address.map_err(|_| Error::Refused(Code::InvalidHandle))?;
        gpu.imports.insert(address, Import { handle, references: 1 });
        Ok(address)
    }

    /// How the links between GPUs behave, if there are any.
    fn link(&self) -> Result<Health> {
        match self.settings.peer {
            Peer::On => Ok(Health::Sound),
            Peer::Broken => Ok(Health::Broken),
            Peer::Denied => Err(Error::Refused(Code::PeerAccessUnsupported)),
        }
    }
}

impl Call {
    pub fn get_handle(&mut self, gpu: usize, address: u64) -> Result<IpcHandle> {
        // A program that is handed a pointer learns in this way that it must stage the bytes.
        if self.allocation(gpu, address)?.is_pooled {
            return Err(Error::Refused(Code::InvalidValue));
        }
        let memory = self.gpus[gpu].memory.clone();
        let export = self.unlocked(|| memory.export(address))?;
        Ok(IpcHandle { magic: MAGIC, host: self.settings.host, export })
    }

    pub fn close_handle(&mut self, gpu: usize, address: u64) -> Result<()> {
        self.settle(gpu)?;
        self.may_wait(gpu, None);
        let gpu = &mut self.gpus[gpu];
        let Some(open) = gpu.imports.get_mut(&address) else {
            return Err(Error::invalid(format!("no IPC handle is open at {address:#x}")));
        };
        open.references -= 1;
        if open.references == 0 {
            gpu.imports.remove(&address);
            gpu.memory.close(address)?;
        }
        Ok(())
    }
}
