//! A block of device memory, and the queued work that uses it.

use std::sync::Mutex;

use cust::error::CudaError;
use cust::memory::{DevicePointer, cuda_free, cuda_malloc};

use super::status::Status;
use super::timeline::Moment;
use super::{Device, lock};
use crate::{Error, Result};

pub(super) struct Allocation {
    pub device: Device,
    pub address: u64,
    /// False if it is empty or adopted, and so not ours to free.
    owned: bool,
    uses: Mutex<Uses>,
}

/// All work that may still touch an allocation comes before one of these moments.
#[derive(Default)]
struct Uses {
    /// The last write, which is ordered after every earlier use.
    write: Option<Moment>,
    /// Each stream's last read since, which is ordered after that write.
    reads: Vec<Moment>,
}

impl Allocation {
    pub fn new(device: &Device, bytes: usize) -> Result<Self> {
        if bytes == 0 {
            return Ok(Self::adopt(device, 0));
        }
        let _scope = device.enter()?;
        // SAFETY: only `Element`s are kept here, and any bits are one.
        let address = match unsafe { cuda_malloc::<u8>(bytes) } {
            Err(CudaError::OutOfMemory) => return Err(out_of_memory(device, bytes as u128)),
            pointer => pointer.to(format_args!("allocate {bytes} bytes on {device:?}"))?.as_raw(),
        };
        Ok(Self { device: device.clone(), address, owned: true, uses: Mutex::default() })
    }

    pub fn adopt(device: &Device, address: u64) -> Self {
        Self { device: device.clone(), address, owned: false, uses: Mutex::default() }
    }

    /// Notes a read in the epoch `now`, first calling `follow` with any work that must precede it.
    pub fn read(&self, now: &Moment, follow: impl FnMut(&Moment) -> Result<()>) -> Result<()> {
        let uses = &mut *lock(&self.uses);
        if let Some(read) = uses.reads.iter_mut().find(|read| read.shares_stream_with(now)) {
            read.epoch = now.epoch;
            return Ok(());
        }
        uses.write.iter().try_for_each(follow)?;
        uses.reads.retain(|read| !read.can_be_forgotten());
        uses.reads.push(now.clone());
        Ok(())
    }

    /// Notes a write in the epoch `now`, first calling `follow` with any work that must precede it.
    pub fn write(&self, now: &Moment, follow: impl FnMut(&Moment) -> Result<()>) -> Result<()> {
        let uses = &mut *lock(&self.uses);
        // A read stands for the write before it.
        let earlier = if uses.reads.is_empty() { uses.write.as_slice() } else { &uses.reads };
        earlier.iter().try_for_each(follow)?;
        uses.reads.clear();
        uses.write = Some(now.clone());
        Ok(())
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        if !self.owned {
            return;
        }
        let _scope = self.device.enter();
        let uses = lock(&self.uses);
        for moment in uses.write.iter().chain(&uses.reads).filter(|moment| !moment.has_passed()) {
            // If this fails, so has the context, and none of its work will run.
            let _ = moment.timeline.mark().and_then(|marker| marker.synchronize());
        }
        // SAFETY: `cuda_malloc` gave this address, and the work that used it has finished.
        let _ = unsafe { cuda_free(DevicePointer::<u8>::from_raw(self.address)) };
    }
}

pub(super) fn out_of_memory(device: &Device, needed: u128) -> Error {
    device.memory().map_or_else(
        |error| error,
        |memory| {
            Error::input(format!(
                "{device:?} is out of memory: {needed} bytes are needed, and {} of {} bytes are \
                 free; use a smaller batch or model, or stop other programs that use the GPU",
                memory.free, memory.total
            ))
        },
    )
}
