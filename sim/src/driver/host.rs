//! Pinning host memory, and mapping it for kernels.

use std::sync::Arc;

use super::pinned::{Pinned, Span};
use super::report::Record;
use super::{Call, Code, Driver, Error, Result};

/// Which GPUs' kernels may use some pinned memory.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mapping {
    None,
    OwnGpu,
    EveryGpu,
}

impl Driver {
    pub fn allocate_pinned(&mut self, gpu: usize, bytes: usize, mapping: Mapping) -> Result<usize> {
        if bytes == 0 {
            return Err(Error::invalid("an allocation cannot be empty"));
        }
        self.pin(Pinned::new(gpu, bytes).ok_or(Error::Refused(Code::OutOfMemory))?, mapping)
    }

    /// Pins memory that is the program's own.
    pub fn register(&mut self, pinned: Pinned, mapping: Mapping) -> Result<()> {
        if !self.settings.register {
            return Err(Error::Refused(Code::NotSupported));
        }
        let before_its_end = self.pinned.range(..pinned.address() + pinned.size()).next_back();
        if before_its_end.is_some_and(|(start, other)| start + other.size() > pinned.address()) {
            return Err(Error::Refused(Code::AlreadyRegistered));
        }
        self.pin(pinned, mapping).map(drop)
    }

    fn pin(&mut self, pinned: Pinned, mapping: Mapping) -> Result<usize> {
        let (address, bytes) = (pinned.address(), pinned.size());
        if mapping != Mapping::None {
            let host = pinned.share().map_err(|error| {
                Error::invalid(format!("{bytes} bytes at {address:#x} cannot be mapped: {error}"))
            })?;
            for (ordinal, gpu) in self.gpus.iter_mut().enumerate() {
                if mapping == Mapping::EveryGpu || ordinal == pinned.gpu {
                    gpu.memory.map_host(&host);
                    gpu.mapped.insert(address);
                }
            }
        }
        self.pinned.insert(address, Arc::new(pinned));
        self.report.write(&Record::Allocate { memory: "pinned", bytes });
        Ok(address)
    }

    /// Takes pinned memory from every GPU, and says whether a queued copy still uses it.
    pub fn unpin(&mut self, address: usize) -> bool {
        let Some(pinned) = self.pinned.remove(&address) else { return false };
        let is_in_use = Arc::strong_count(&pinned) > 1;
        for gpu in &mut self.gpus {
            if gpu.mapped.remove(&address) {
                gpu.memory.unmap_host(address as u64);
                gpu.running.values_mut().for_each(|running| running.kept.push(pinned.clone()));
            }
        }
        is_in_use
    }

    /// The address at which a GPU's kernels reach a byte of mapped memory.
    pub fn device_pointer(&self, gpu: usize, address: usize) -> Result<u64> {
        match self.pinned_at(address) {
            Some(pinned) if self.gpus[gpu].mapped.contains(&pinned.address()) => Ok(address as u64),
            _ => Err(Error::invalid(format!(
                "{address:#x} is not mapped for GPU {gpu}: pin it with DEVICEMAP, and with \
                 PORTABLE too if another GPU's context pins it"
            ))),
        }
    }

    /// The pinned memory that holds these bytes, or `None` if they are pageable.
    pub fn pinned_span(&self, bytes: &[u8]) -> Result<Option<Span>> {
        let (address, len) = (bytes.as_ptr().addr(), bytes.len());
        let Some(pinned) = self.pinned_at(address) else { return Ok(None) };
        let (offset, size) = (address - pinned.address(), pinned.size());
        Span::new(pinned, offset, len).map(Some).ok_or_else(|| {
            Error::invalid(format!("{len} bytes at offset {offset} of {size} pinned bytes"))
        })
    }

    fn pinned_at(&self, address: usize) -> Option<&Arc<Pinned>> {
        let (start, pinned) = self.pinned.range(..=address).next_back()?;
        (address - start < pinned.size()).then_some(pinned)
    }
}

impl Call {
    pub fn free_pinned(&mut self, address: usize) -> Result<()> {
        match self.pinned.get(&address) {
            _ if address == 0 => Ok(()),
            Some(pinned) if !pinned.is_registered() => self.retire(pinned.gpu, address),
            _ => Err(Error::invalid(format!("no pinned allocation starts at {address:#x}"))),
        }
    }

    pub fn unregister(&mut self, address: usize) -> Result<()> {
        match self.pinned.get(&address) {
            Some(pinned) if pinned.is_registered() => self.retire(pinned.gpu, address),
            _ => {
                let message = format!("no registered memory starts at {address:#x}");
                Err(Error::Fault(Code::NotRegistered, message))
            }
        }
    }

    fn retire(&mut self, gpu: usize, address: usize) -> Result<()> {
        self.settle(gpu)?;
        self.may_wait(gpu, None);
        if self.unpin(address) {
            return Err(Error::invalid("pinned memory is freed while a queued copy still uses it"));
        }
        Ok(())
    }
}
