//! How far a stream has come, which buffers must know even after the stream is gone.
//!
//! A stream's work is counted in epochs. Each event or wait by the host ends one, so learning that
//! an event is reached shows that a whole epoch has finished. Nothing is recorded for each launch.

use std::ptr;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};

use cust::sys::{self, CUevent, CUevent_flags, CUevent_st, CUresult, CUstream, CUstream_st};

use super::replay::Replay;
use super::status::Status;
use super::{Device, Handle, lock};
use crate::Result;

pub(super) struct Timeline {
    /// None once the [`super::Stream`] is dropped, when `marker` stands after all its work.
    stream: Mutex<Option<Handle<CUstream_st>>>,
    /// The work that the stream holds back. It is here so that whoever needs that work can queue it.
    replay: Mutex<Replay>,
    /// Recorded when someone must wait for work that no event follows.
    marker: RawEvent,
    /// The last epoch that is known to have finished.
    finished: AtomicU64,
}

/// The end of an epoch of some stream.
#[derive(Clone)]
pub(super) struct Moment {
    pub timeline: Arc<Timeline>,
    pub epoch: u64,
}

impl Timeline {
    /// The first epoch of a new stream.
    pub fn begin(marker: RawEvent, stream: CUstream) -> Moment {
        let (stream, replay) = (Mutex::new(Some(Handle(stream))), Mutex::default());
        Moment {
            timeline: Arc::new(Self { stream, replay, marker, finished: AtomicU64::new(0) }),
            epoch: 1,
        }
    }

    pub fn replay(&self) -> MutexGuard<'_, Replay> {
        lock(&self.replay)
    }

    /// Queues the work that the stream holds back.
    pub fn submit(&self) -> Result<()> {
        let mut replay = self.replay();
        if replay.is_empty() {
            return Ok(());
        }
        let _scope = self.marker.device.enter()?;
        // SAFETY: the stream lives until `close`, which needs the lock. Memory that has unfinished
        // work is freed only after a `mark`, which comes here first.
        lock(&self.stream).map_or(Ok(()), |stream| unsafe { replay.submit(stream.0) })
    }

    /// An event after all that the stream has been given. The context must be current.
    pub fn mark(&self) -> Result<&RawEvent> {
        let submitted = self.submit();
        if let Some(stream) = &*lock(&self.stream) {
            // SAFETY: the stream lives until `close`, which needs the lock.
            unsafe { self.marker.record(stream.0) }?;
        }
        // What was queued before a launch failed must still be waited for.
        submitted.or_else(|error| self.marker.synchronize().and(Err(error)))?;
        Ok(&self.marker)
    }

    /// Lets go of the stream, which queues nothing more. The context must be current.
    pub fn close(&self) {
        // If this fails, so has the context, and none of its work will run.
        let _ = self.mark();
        *lock(&self.stream) = None;
        *self.replay() = Replay::default();
    }

    pub fn is_closed(&self) -> bool {
        lock(&self.stream).is_none()
    }
}

impl Moment {
    pub fn shares_stream_with(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.timeline, &other.timeline)
    }

    /// Whether it is known to be past, without asking the driver.
    pub fn has_passed(&self) -> bool {
        self.epoch <= self.timeline.finished.load(Ordering::Acquire)
    }

    pub fn note_passed(&self) {
        self.timeline.finished.fetch_max(self.epoch, Ordering::Release);
    }

    /// Whether it is past, asking the driver only about a stream that is gone.
    pub fn can_be_forgotten(&self) -> bool {
        let timeline = &self.timeline;
        self.has_passed() || timeline.is_closed() && matches!(timeline.marker.query(), Ok(true))
    }
}

/// A `CUevent`.
pub(super) struct RawEvent {
    handle: Handle<CUevent_st>,
    pub device: Device,
}

impl RawEvent {
    pub fn create(device: &Device, flags: CUevent_flags) -> Result<Self> {
        let _scope = device.enter()?;
        let mut handle = ptr::null_mut();
        // SAFETY: this only writes `handle`.
        unsafe { sys::cuEventCreate(&mut handle, flags as u32) }.to("create an event")?;
        Ok(Self { handle: Handle(handle), device: device.clone() })
    }

    pub fn handle(&self) -> CUevent {
        self.handle.0
    }

    /// # Safety
    ///
    /// `stream` is a live stream of this event's context, which is current.
    pub unsafe fn record(&self, stream: CUstream) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { sys::cuEventRecord(self.handle(), stream) }.to("record an event")
    }

    pub fn query(&self) -> Result<bool> {
        let _scope = self.device.enter()?;
        // SAFETY: the event lives as long as `self`.
        match unsafe { sys::cuEventQuery(self.handle()) } {
            CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            status => status.to("finish the GPU's work").map(|()| true),
        }
    }

    pub fn synchronize(&self) -> Result<()> {
        let _scope = self.device.enter()?;
        // SAFETY: the event lives as long as `self`.
        unsafe { sys::cuEventSynchronize(self.handle()) }.to("finish the GPU's work")
    }
}

impl Drop for RawEvent {
    fn drop(&mut self) {
        let _scope = self.device.enter();
        // SAFETY: it is never used again, and the driver keeps it while queued work needs it.
        unsafe { sys::cuEventDestroy_v2(self.handle()) };
    }
}
