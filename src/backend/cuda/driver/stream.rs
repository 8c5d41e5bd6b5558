//! A queue of work: its order among other streams, and launches.

use std::ffi::c_void;
use std::{fmt, mem, ptr};

use cust::sys::{self, CUevent_flags, CUstream, CUstream_flags, CUstream_st};

use super::status::Status;
use super::timeline::{Moment, RawEvent, Timeline};
use super::{Device, Event, Handle, View, ViewMut};
use crate::Result;
use crate::tensor::Element;

/// A queue of work on one GPU, which runs in order while the host goes on. Made by
/// [`Device::stream`]. Dropping it does not cancel its work.
pub struct Stream {
    device: Device,
    handle: Handle<CUstream_st>,
    /// False if it is adopted.
    owned: bool,
    /// The epoch that new work belongs to.
    now: Moment,
    /// The latest event of each other stream that this one has waited for.
    awaited: Vec<Moment>,
}

/// The size of a launch, in one dimension.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Launch {
    pub blocks: u32,
    pub threads: u32,
}

/// A kernel's one parameter, which a stream can keep and compare.
pub(crate) trait Params: Copy + PartialEq + Send + 'static {}

impl<P: Copy + PartialEq + Send + 'static> Params for P {}

impl Stream {
    pub(super) fn create(device: &Device) -> Result<Self> {
        let _scope = device.enter()?;
        let marker = RawEvent::create(device, CUevent_flags::CU_EVENT_DISABLE_TIMING)?;
        let mut handle = ptr::null_mut();
        // SAFETY: this only writes `handle`.
        unsafe { sys::cuStreamCreate(&mut handle, CUstream_flags::CU_STREAM_NON_BLOCKING as u32) }
            .to("create a stream")?;
        Ok(Self::over(marker, handle, true))
    }

    /// Adopts a `CUstream` or `cudaStream_t` that other code has made. Null is CUDA's default
    /// stream. Dropping the result neither destroys the stream nor waits for it.
    ///
    /// # Safety
    ///
    /// `handle` is a stream of the device's primary context, and stays so until the result is
    /// dropped. It is not `CU_STREAM_PER_THREAD`, which means another stream on each thread.
    pub unsafe fn from_raw(device: &Device, handle: *mut c_void) -> Result<Self> {
        let marker = RawEvent::create(device, CUevent_flags::CU_EVENT_DISABLE_TIMING)?;
        Ok(Self::over(marker, handle.cast(), false))
    }

    fn over(marker: RawEvent, handle: CUstream, owned: bool) -> Self {
        Self {
            device: marker.device.clone(),
            handle: Handle(handle),
            owned,
            now: Timeline::begin(marker, handle),
            awaited: Vec::new(),
        }
    }

    /// The GPU that runs it.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The `CUstream`, on which other code may queue its own work.
    pub fn as_raw(&self) -> *mut c_void {
        self.handle().cast()
    }

    /// Sets the event after all the work that is queued so far.
    pub fn record(&mut self, event: &mut Event) -> Result<()> {
        self.device.check_owns("event", &event.raw.device)?;
        // A record that another stream holds back must not come after this one.
        if let Some(earlier) = event.pending().filter(|it| !it.shares_stream_with(&self.now)) {
            earlier.timeline.submit()?;
        }
        if !self.now.timeline.replay().hold_record(&event.raw) {
            let _scope = self.device.enter()?;
            // SAFETY: the stream and the event belong to the current context.
            unsafe { event.raw.record(self.ready()?) }?;
        }
        event.moment = Some(self.now.clone());
        self.now.epoch += 1;
        Ok(())
    }

    /// Holds later work until the event, as it is now recorded, is reached. The host does not
    /// wait. The event may be another GPU's.
    pub fn wait(&mut self, event: &Event) -> Result<()> {
        let Some(moment) = event.pending().filter(|moment| !self.follows(moment)) else {
            return Ok(());
        };
        moment.timeline.submit()?;
        let _scope = self.device.enter()?;
        self.wait_for(&event.raw)?;
        self.awaited.retain(|old| !old.shares_stream_with(moment) && !old.timeline.is_closed());
        self.awaited.push(moment.clone());
        Ok(())
    }

    /// Waits until all the work that is queued has finished.
    pub fn synchronize(&mut self) -> Result<()> {
        self.await_end()?;
        self.device.check_alarms()
    }

    /// Waits until all the work that is queued has finished or was cut short.
    pub(super) fn await_end(&mut self) -> Result<()> {
        let _scope = self.device.enter()?;
        // SAFETY: the stream lives as long as `self`.
        unsafe { sys::cuStreamSynchronize(self.ready()?) }.to("finish the GPU's work")?;
        self.now.note_passed();
        self.now.epoch += 1;
        Ok(())
    }

    /// Makes sure that the queued work will start, which a driver may put off until it is asked.
    pub(crate) fn flush(&mut self) -> Result<()> {
        let _scope = self.device.enter()?;
        // SAFETY: the stream lives as long as `self`.
        match unsafe { sys::cuStreamQuery(self.ready()?) } {
            sys::CUresult::CUDA_ERROR_NOT_READY => Ok(()),
            status => status.to("start the GPU's work"),
        }
    }

    /// While it is on, launches and events are held back until something needs them, and are then
    /// queued as one graph. Nothing may use [`Self::as_raw`] meanwhile, or launch a kernel that others
    /// wait for. Returns whether it was on.
    pub(crate) fn set_holding(&mut self, holding: bool) -> Result<bool> {
        self.now.timeline.submit()?;
        Ok(mem::replace(&mut self.now.timeline.replay().is_holding, holding))
    }

    /// The address of what the next launches read.
    pub(crate) fn input<T: Element>(&mut self, view: View<'_, T>) -> Result<u64> {
        self.will_read(view)?;
        Ok(view.address())
    }

    /// The address of what the next launches write, and may read.
    pub(crate) fn output<T: Element>(&mut self, view: &ViewMut<'_, T>) -> Result<u64> {
        self.will_write(view)?;
        Ok(view.address())
    }

    /// Queues a kernel, unless it has no blocks.
    ///
    /// # Safety
    ///
    /// `P` is the kernel's one parameter. The kernel touches only memory whose address came from
    /// [`Self::input`] or, if it writes there, [`Self::output`]. Those views are still borrowed,
    /// and the stream has since done nothing but launch kernels. Any other memory that it touches
    /// outlives it, and is shared by a protocol of the caller's.
    pub(crate) unsafe fn launch<P: Params>(
        &mut self,
        name: &str,
        size: Launch,
        params: &P,
    ) -> Result<()> {
        let function = self.device.kernel(name)?;
        if size.blocks == 0 || self.now.timeline.replay().hold_launch(function, size, params) {
            return Ok(());
        }
        let _scope = self.device.enter()?;
        // SAFETY: the caller's promise.
        unsafe { function.launch(self.ready()?, size, ptr::from_ref(params).cast()) }
    }

    /// The handle, with all the work that was held back queued on it.
    pub(super) fn ready(&self) -> Result<CUstream> {
        self.now.timeline.submit().map(|()| self.handle())
    }

    fn handle(&self) -> CUstream {
        self.handle.0
    }

    /// Orders the next work after other streams' writes to the view's buffer.
    pub(super) fn will_read<T: Element>(&self, view: View<'_, T>) -> Result<()> {
        self.device.check_owns("buffer", &view.allocation.device)?;
        view.allocation.read(&self.now, |earlier| self.follow(earlier))
    }

    /// Orders the next work after other streams' uses of the view's buffer.
    pub(super) fn will_write<T: Element>(&self, view: &ViewMut<'_, T>) -> Result<()> {
        let allocation = view.as_view().allocation;
        self.device.check_owns("buffer", &allocation.device)?;
        allocation.write(&self.now, |earlier| self.follow(earlier))
    }

    /// Whether new work is already sure to run after this moment.
    fn follows(&self, moment: &Moment) -> bool {
        let covers =
            |known: &Moment| known.shares_stream_with(moment) && known.epoch >= moment.epoch;
        moment.has_passed() || covers(&self.now) || self.awaited.iter().any(covers)
    }

    fn follow(&self, moment: &Moment) -> Result<()> {
        if self.follows(moment) {
            return Ok(());
        }
        let _scope = self.device.enter()?;
        self.wait_for(moment.timeline.mark()?)
    }

    fn wait_for(&self, event: &RawEvent) -> Result<()> {
        // SAFETY: the stream and the event both live.
        unsafe { sys::cuStreamWaitEvent(self.ready()?, event.handle(), 0) }.to("wait for an event")
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        let _scope = self.device.enter();
        self.now.timeline.close();
        if self.owned {
            // SAFETY: nothing has the handle any more, and the driver lets queued work finish.
            unsafe { sys::cuStreamDestroy_v2(self.handle()) };
        }
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Stream {:?} on {:?}", self.handle(), self.device)
    }
}
