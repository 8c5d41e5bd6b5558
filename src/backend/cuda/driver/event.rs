//! Points in a stream, for ordering and timing.

use std::ffi::c_void;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use cust::sys::{self, CUevent_flags};

use super::Device;
use super::status::Status;
use super::timeline::{Moment, RawEvent};
use crate::Result;
use crate::error::ensure;

/// A point in a stream, set by [`Stream::record`](super::Stream::record). Recording it again moves
/// it. One that was never recorded counts as reached.
pub struct Event {
    pub(super) raw: Arc<RawEvent>,
    pub(super) moment: Option<Moment>,
}

impl Event {
    pub(super) fn create(device: &Device) -> Result<Self> {
        let raw = RawEvent::create(device, CUevent_flags::CU_EVENT_DEFAULT)?;
        Ok(Self { raw: Arc::new(raw), moment: None })
    }

    /// A cheaper event, which cannot be timed.
    pub(super) fn untimed(device: &Device) -> Result<Self> {
        let raw = RawEvent::create(device, CUevent_flags::CU_EVENT_DISABLE_TIMING)?;
        Ok(Self { raw: Arc::new(raw), moment: None })
    }

    /// Whether the work before it has finished. This never waits.
    pub fn is_reached(&self) -> Result<bool> {
        match self.has_ended()? {
            true => self.raw.device.check_alarms().map(|()| true),
            false => Ok(false),
        }
    }

    /// Whether the work before it has finished or was cut short.
    pub(crate) fn has_ended(&self) -> Result<bool> {
        let Some(moment) = self.pending() else { return Ok(true) };
        moment.timeline.submit()?;
        let reached = self.raw.query()?;
        if reached {
            moment.note_passed();
        }
        Ok(reached)
    }

    /// Waits until the work before it has finished.
    pub fn synchronize(&self) -> Result<()> {
        self.await_end()?;
        self.raw.device.check_alarms()
    }

    /// Waits until the work before it has finished or was cut short.
    pub(super) fn await_end(&self) -> Result<()> {
        if let Some(moment) = self.pending() {
            moment.timeline.submit()?;
            self.raw.synchronize()?;
            moment.note_passed();
        }
        Ok(())
    }

    /// The GPU's time from `start` to this event, or zero if this one came first. It waits until
    /// both are reached.
    pub fn elapsed(&self, start: &Self) -> Result<Duration> {
        self.raw.device.check_owns("event", &start.raw.device)?;
        ensure!(
            self.moment.is_some() && start.moment.is_some(),
            "cannot time an event that was never recorded; pass both to Stream::record first"
        );
        self.synchronize()?;
        start.synchronize()?;
        let _scope = self.raw.device.enter()?;
        let mut ms = 0.0;
        // SAFETY: both events live, and this only writes `ms`.
        unsafe { sys::cuEventElapsedTime(&mut ms, start.raw.handle(), self.raw.handle()) }
            .to("time two events")?;
        Ok(Duration::try_from_secs_f64(f64::from(ms) / 1e3).unwrap_or_default())
    }

    /// The `CUevent`, for other code to wait on. Only [`Stream::record`](super::Stream::record) may
    /// record it.
    pub fn as_raw(&self) -> *mut c_void {
        self.raw.handle().cast()
    }

    /// Its place, unless that is known to be past.
    pub(super) fn pending(&self) -> Option<&Moment> {
        self.moment.as_ref().filter(|moment| !moment.has_passed())
    }
}

impl fmt::Debug for Event {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Event on {:?}", self.raw.device)
    }
}
