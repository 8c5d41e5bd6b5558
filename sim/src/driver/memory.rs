//! Allocating and freeing device memory.

use super::importers::has_live_importer;
use super::report::Record;
use super::work::Work;
use super::{Call, Code, Driver, Error, Handle, Result};

/// An allocation takes a multiple of this from the GPU, though only its own bytes may be used.
const GRANULE: usize = 512;

#[derive(Clone, Copy)]
pub struct Allocation {
    /// The bytes that it takes from the GPU.
    taken: usize,
    /// It came from `cuMemAllocAsync`.
    pub is_pooled: bool,
}

impl Driver {
    pub fn free_bytes(&self, gpu: usize) -> usize {
        let allocations = self.gpus[gpu].allocations.values();
        self.settings.memory - allocations.map(|allocation| allocation.taken).sum::<usize>()
    }

    pub fn allocate(&mut self, gpu: usize, bytes: usize) -> Result<u64> {
        self.refuse_beside_capture()?;
        self.take(gpu, bytes, false)
    }

    pub fn allocate_pooled(&mut self, gpu: usize, bytes: usize, stream: Handle) -> Result<u64> {
        self.own_stream(gpu, stream)?;
        self.take(gpu, bytes, true)
    }

    fn take(&mut self, gpu: usize, bytes: usize, is_pooled: bool) -> Result<u64> {
        if bytes == 0 {
            return Err(Error::invalid("an allocation cannot be empty"));
        }
        let taken = bytes.checked_next_multiple_of(GRANULE);
        let taken = taken.filter(|&taken| taken <= self.free_bytes(gpu));
        let taken = taken.ok_or(Error::Refused(Code::OutOfMemory))?;
        let address = self.gpus[gpu].memory.allocate(bytes);
        self.gpus[gpu].allocations.insert(address, Allocation { taken, is_pooled });
        self.report.write(&Record::Allocate { memory: "device", bytes });
        Ok(address)
    }

    pub fn allocation(&self, gpu: usize, address: u64) -> Result<Allocation> {
        self.gpus[gpu].allocations.get(&address).copied().ok_or_else(|| {
            Error::invalid(format!("no allocation of GPU {gpu} starts at {address:#x}"))
        })
    }

    /// Takes an allocation from the program.
    fn forget(&mut self, gpu: usize, address: u64) -> Result<()> {
        self.allocation(gpu, address)?;
        if has_live_importer(&self.gpus[gpu].memory, address) {
            return Err(Error::invalid(format!(
                "{address:#x} is freed while another process still has its IPC handle open"
            )));
        }
        self.gpus[gpu].allocations.remove(&address);
        Ok(())
    }
}

impl Call {
    /// Waits only for started work, so that other work that uses the memory faults when it runs.
    pub fn free(&mut self, gpu: usize, address: u64) -> Result<()> {
        if address == 0 {
            return Ok(());
        }
        self.refuse_beside_capture()?;
        self.settle(gpu)?;
        self.forget(gpu, address)?;
        self.may_wait(gpu, None);
        Ok(self.gpus[gpu].memory.free(address)?)
    }

    /// Frees once a stream has come this far.
    pub fn free_in_order(&mut self, gpu: usize, address: u64, stream: Handle) -> Result<()> {
        let stream = self.own_stream(gpu, stream)?;
        self.forget(gpu, address)?;
        self.enqueue(stream, Work::Free(address), 0, None).map(drop)
    }
}
