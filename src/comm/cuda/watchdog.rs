//! A thread that ends a GPU's waiting once it is in vain. The rank's own thread cannot: it may be
//! blocked in the driver, behind that very wait.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use super::engine::{Stall, Watched};
use crate::backend::cuda::driver::Alarm;
use crate::comm::Communicator;
use crate::comm::shm::{Sentry, TICK, Watch, timeout_error};
use crate::cuda::Device;
use crate::{Error, ErrorKind, Result};

pub(super) struct Watchdog {
    stop: Sender<()>,
    thread: Option<JoinHandle<()>>,
    alarm: Arc<Alarm>,
    /// Whether the caller has been given the group's error.
    told: Arc<AtomicBool>,
    sentry: Sentry,
    device: Device,
    rank: usize,
}

impl Watchdog {
    pub fn start(work: Arc<dyn Watched>, comm: &mut Communicator, device: &Device) -> Result<Self> {
        let (sentry, timeout) = (comm.sentry()?, comm.config.timeout);
        let told = Arc::new(AtomicBool::new(false));
        let alarm: Arc<Alarm> = {
            let (work, sentry, told) = (Arc::clone(&work), sentry.clone(), Arc::clone(&told));
            Arc::new(move || match work.has_abandoned() {
                true => sentry.check().inspect_err(|_| told.store(true, Relaxed)),
                false => Ok(()),
            })
        };
        device.add_alarm(&alarm);
        let (stop, stopped) = mpsc::channel();
        let watch = move || {
            let mut wait = None;
            while stopped.recv_timeout(TICK) == Err(RecvTimeoutError::Timeout) {
                sentry.pulse();
                if let Err(error) = look(&*work, &sentry, timeout, &mut wait) {
                    sentry.fail(&error);
                    return work.abort();
                }
            }
        };
        let thread = thread::Builder::new().name("gradwire-watchdog".into()).spawn(watch);
        let thread =
            thread.map_err(|error| Error::runtime(format!("cannot start a thread: {error}")))?;
        let (sentry, device, rank) = (comm.sentry()?, device.clone(), comm.rank());
        Ok(Self { stop, thread: Some(thread), alarm, told, sentry, device, rank })
    }

    pub fn note_told(&self) {
        self.told.store(true, Relaxed);
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        // Either fails only if the thread has already ended.
        let _ = self.stop.send(());
        let _ = self.thread.take().map(JoinHandle::join);
        // Work that was cut short unawares, as during this very drop, must not pass for a result.
        if !self.told.load(Relaxed)
            && let Err(error) = (self.alarm)()
        {
            self.device.leave_error(error);
        }
        // Peers take a rank that leaves to have finished its work, which a failed GPU has not.
        if let Err(error) = self.device.stream().and_then(|mut stream| stream.flush()) {
            let message = format!("rank {} left after its GPU failed: {error}", self.rank);
            self.sentry.fail(&Error::new(ErrorKind::Peer, message));
        }
    }
}

/// A stall that has lasted since an earlier look.
struct Wait {
    stall: Stall,
    watch: Watch,
    /// Every rank's pulse half way to the timeout. One that is the same at the end has stopped.
    pulses: Option<Vec<u32>>,
}

/// Fails if the work waits in vain. Work that does not wait is left to finish, whatever has happened.
fn look(
    work: &dyn Watched,
    sentry: &Sentry,
    timeout: Duration,
    wait: &mut Option<Wait>,
) -> Result<()> {
    let stall = work.stall()?;
    wait.take_if(|wait| Some(wait.stall) != stall);
    let Some(stall) = stall else { return Ok(()) };
    sentry.look()?;
    let wait = wait.get_or_insert_with(|| Wait { stall, watch: Watch::start(), pulses: None });
    let Some(elapsed) = wait.watch.tick().filter(|&elapsed| elapsed >= timeout / 2) else {
        return Ok(());
    };
    let now = sentry.pulses();
    let Some(earlier) = &wait.pulses else {
        wait.pulses = Some(now);
        return Ok(());
    };
    if elapsed < timeout {
        return Ok(());
    }
    // The peer that this GPU waits for may itself be waiting for the one at fault.
    let stopped: Vec<_> = (0..now.len()).filter(|&rank| now[rank] == earlier[rank]).collect();
    let late = if stopped.is_empty() { Vec::from_iter(stall.peer) } else { stopped };
    Err(timeout_error(timeout, &late, "go on with a collective on the GPUs"))
}
