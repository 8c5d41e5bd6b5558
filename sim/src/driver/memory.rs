//! Allocating and freeing device and pinned memory.

use std::sync::Arc;

use super::pinned::{Pinned, Span};
use super::report::Record;
use super::{Code, Driver, Error, Result};

/// An allocation takes a multiple of this from the GPU, though only its own bytes may be used.
const GRANULE: usize = 512;

impl Driver {
    pub fn free_bytes(&self, gpu: usize) -> usize {
        self.settings.memory - self.gpus[gpu].allocations.values().sum::<usize>()
    }

    pub fn allocate(&mut self, gpu: usize, bytes: usize) -> Result<u64> {
        if bytes == 0 {
            return Err(Error::invalid("an allocation cannot be empty"));
        }
        let taken = bytes.checked_next_multiple_of(GRANULE);
        let taken = taken.filter(|&taken| taken <= self.free_bytes(gpu));
        let taken = taken.ok_or(Error::Refused(Code::OutOfMemory))?;
        let address = self.gpus[gpu].memory.allocate(bytes);
        self.gpus[gpu].allocations.insert(address, taken);
        self.report.write(&Record::Allocate { memory: "device", bytes });
        Ok(address)
    }

    /// Frees at once, so that queued work that still uses the memory faults when it runs.
    pub fn free(&mut self, gpu: usize, address: u64) -> Result<()> {
        if address == 0 {
            return Ok(());
        }
        if self.gpus[gpu].allocations.remove(&address).is_none() {
            return Err(Error::invalid(format!(
                "no allocation of GPU {gpu} starts at {address:#x}"
            )));
        }
        self.may_wait(gpu, None);
        Ok(self.gpus[gpu].memory.free(address)?)
    }

    pub fn allocate_pinned(&mut self, gpu: usize, bytes: usize) -> Result<usize> {
        if bytes == 0 {
            return Err(Error::invalid("an allocation cannot be empty"));
        }
        let pinned = Pinned::new(gpu, bytes).ok_or(Error::Refused(Code::OutOfMemory))?;
        let address = pinned.address();
        self.pinned.insert(address, Arc::new(pinned));
        self.report.write(&Record::Allocate { memory: "pinned", bytes });
        Ok(address)
    }

    pub fn free_pinned(&mut self, address: usize) -> Result<()> {
        if address == 0 {
            return Ok(());
        }
        let Some(pinned) = self.pinned.remove(&address) else {
            return Err(Error::invalid(format!("no pinned allocation starts at {address:#x}")));
        };
        if Arc::strong_count(&pinned) > 1 {
            return Err(Error::invalid("pinned memory is freed while a queued copy still uses it"));
        }
        self.may_wait(pinned.gpu, None);
        Ok(())
    }

    /// The pinned memory that holds these bytes, or `None` if they are pageable.
    pub fn pinned_span(&self, bytes: &[u8]) -> Result<Option<Span>> {
        let (address, len) = (bytes.as_ptr().addr(), bytes.len());
        let before = self.pinned.range(..=address).next_back();
        let Some((start, pinned)) =
            before.filter(|(start, pinned)| address - *start < pinned.size())
        else {
            return Ok(None);
        };
        let (offset, size) = (address - start, pinned.size());
        Span::new(pinned, offset, len).map(Some).ok_or_else(|| {
            Error::invalid(format!("{len} bytes at offset {offset} of {size} pinned bytes"))
        })
    }
}
