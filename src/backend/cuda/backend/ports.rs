//! How a step's data reaches a GPU and how its results leave, while the host goes on queueing.
//!
//! ```text
//! host            fill pinned[n % 2]
//! upload stream      wait(taken n−1), pinned → landing, record(landed n)
//! compute stream        wait(landed n), landing → its place, record(taken n), the step's kernels
//! ```
//!
//! `taken` comes at the very start of a step, so the next batch crosses the bus during its kernels.
//! The last hop costs a pass over device memory, and lets every step use the same addresses.

use crate::Result;
use crate::cuda::{Buffer, Device, Event, Gpu, Pinned, Stream, View};
use crate::tensor::Element;

/// The steps that may be queued and unread: one that runs, and one that waits behind it.
pub(super) const DEPTH: usize = 2;

pub(crate) struct Inlet<T: Element> {
    pinned: [Pinned<T>; DEPTH],
    sent: usize,
    landing: Buffer<T>,
    landed: Event,
    taken: Event,
}

impl<T: Element> Inlet<T> {
    pub(super) fn new(device: &Device, len: usize) -> Result<Self> {
        Ok(Self {
            pinned: [device.pinned(len)?, device.pinned(len)?],
            sent: 0,
            landing: device.zeros(len)?,
            landed: device.event()?,
            taken: device.event()?,
        })
    }

    /// Queues the upload of `from`, and lets `take` queue the work that reads it.
    pub(super) fn pass(
        &mut self,
        from: &[T],
        upload: &mut Stream,
        gpu: &mut Gpu,
        take: impl FnOnce(&mut Gpu, View<'_, T>) -> Result<()>,
    ) -> Result<()> {
        if from.is_empty() {
            return Ok(());
        }
        let (pinned, range) = (&mut self.pinned[self.sent % DEPTH], 0..from.len());
        pinned.as_mut_slice()?[range.clone()].copy_from_slice(from);
        upload.wait(&self.taken)?;
        self.sent += 1;
        upload.upload_pinned(
            pinned,
            range.clone(),
            self.landing.view_mut().slice(range.clone())?,
        )?;
        upload.record(&mut self.landed)?;

        gpu.stream().wait(&self.landed)?;
        take(gpu, self.landing.view().slice(range)?)?;
        gpu.stream().record(&mut self.taken)
    }
}

pub(crate) struct Outlet<T: Element> {
    pinned: [Pinned<T>; DEPTH],
    lens: [usize; DEPTH],
    requested: usize,
    received: usize,
}

impl<T: Element> Outlet<T> {
    pub(super) fn new(device: &Device, len: usize) -> Result<Self> {
        let pinned = [device.pinned(len)?, device.pinned(len)?];
        Ok(Self { pinned, lens: [0; DEPTH], requested: 0, received: 0 })
    }

    pub(super) fn request(&mut self, stream: &mut Stream, from: View<'_, T>) -> Result<()> {
        debug_assert!(self.requested - self.received < DEPTH, "an unread result would be lost");
        let slot = self.requested % DEPTH;
        (self.lens[slot], self.requested) = (from.len(), self.requested + 1);
        stream.download_pinned(from, &mut self.pinned[slot], 0..from.len())
    }

    pub(super) fn receive(&mut self) -> Result<&[T]> {
        debug_assert!(self.received < self.requested, "no result was requested");
        let slot = self.received % DEPTH;
        self.received += 1;
        Ok(&self.pinned[slot].as_slice()?[..self.lens[slot]])
    }
}
