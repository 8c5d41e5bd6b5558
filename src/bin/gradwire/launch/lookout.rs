//! Watches the group while a launcher's rank works. The work learns of a lost rank only at its next
//! collective, which may be minutes away, and a launcher need not end it.

use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread;
use std::time::Duration;

use gradwire::comm::{Communicator, Reduction};
use gradwire::{Error, ErrorKind, Result};

use crate::output::Output;

/// How often the ranks meet.
const INTERVAL: Duration = Duration::from_millis(250);
/// How long the work gets to find a failure for itself, and to end in order.
const GRACE: Duration = Duration::from_secs(2);
/// How long the last message may take, since its reader may have stopped reading.
const REPORT_LIMIT: Duration = Duration::from_secs(1);

/// Runs `job`, and returns once it has succeeded on every rank or failed on any.
pub(super) fn run(
    comm: &mut Communicator,
    timeout: Duration,
    job: impl FnOnce(&mut Communicator) -> Result<()>,
) -> Result<()> {
    let (lane, interval) = (comm.duplicate()?, INTERVAL.min(timeout / 4));
    let (working, work) = mpsc::channel();
    let lookout = thread::Builder::new().name("lookout".into());
    let lookout = lookout.spawn(move || watch(lane, &work, interval)).map_err(|error| {
        Error::new(ErrorKind::Runtime, format!("cannot start a thread: {error}"))
    })?;
    let outcome = job(comm).inspect_err(|error| comm.abort(error));
    drop(working);
    let watched = lookout.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
    outcome.and(watched)
}

fn watch(mut lane: Communicator, work: &Receiver<()>, interval: Duration) -> Result<()> {
    let ends_within = |time| work.recv_timeout(time) != Err(RecvTimeoutError::Timeout);
    loop {
        let mut ended = [u8::from(ends_within(interval))];
        match lane.all_reduce(&mut ended, Reduction::Min) {
            Ok(()) if ended == [1] => return Ok(()),
            Ok(()) => {}
            Err(error) if ends_within(GRACE) => return Err(error),
            Err(error) => {
                let failure = super::Failure::from(error);
                let status = failure.status.into();
                let _limit = after(REPORT_LIMIT, move || signal_hook::low_level::exit(status));
                Output::from_arguments().failure(&failure);
                signal_hook::low_level::exit(status)
            }
        }
    }
}

/// Runs `action` on a thread after `delay`, unless the result has been dropped by then. If no thread
/// can start, it never runs.
pub(super) fn after(delay: Duration, action: impl FnOnce() + Send + 'static) -> Sender<()> {
    let (pending, cancelled) = mpsc::channel();
    let _ = thread::Builder::new().spawn(move || {
        if cancelled.recv_timeout(delay) == Err(RecvTimeoutError::Timeout) {
            action();
        }
    });
    pending
}
