//! SIGINT and SIGTERM end the command with a message, and with status 130 and 143.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use super::Failure;

/// How long the last message may take, since its reader may have stopped reading.
const REPORT_LIMIT: Duration = Duration::from_secs(3);
/// A launcher signals every rank once one has failed. They get this long to learn the real cause.
const LAUNCHER_GRACE: Duration = Duration::from_millis(500);

struct State {
    /// Whether the main thread has ranks to end first, and will return the failure itself.
    deferred: bool,
    signal: Option<i32>,
}

fn state() -> MutexGuard<'static, State> {
    static STATE: Mutex<State> = Mutex::new(State { deferred: false, signal: None });
    STATE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// From now on, a signal calls `report` on another thread and exits. While ranks are running, it
/// makes [`run`](super::run) end them and return the failure instead.
///
/// `report` runs with standard output locked, so its line is the last. It must not wait for a
/// lock that a thread holds while printing. In a rank this does nothing.
pub fn handle_signals(report: impl FnOnce(&Failure) + Send + 'static) -> Result<(), Failure> {
    if super::is_rank() {
        return Ok(());
    }
    let failed = |error| Failure::runtime(format!("cannot handle signals: {error}"));
    let mut signals = Signals::new([SIGINT, SIGTERM]).map_err(failed)?;
    let watch = move || {
        let Some(signal) = signals.forever().next() else { return };
        if super::outside_rank().is_some() {
            std::thread::sleep(LAUNCHER_GRACE);
        }
        let deferred = {
            let mut state = state();
            state.signal = Some(signal);
            state.deferred
        };
        let failure = failure(signal);
        let status = failure.status.into();
        if !deferred {
            // If no thread can start, the exit below still comes.
            let _ = std::thread::Builder::new().spawn(move || {
                let _stdout = std::io::stdout().lock();
                report(&failure);
                std::process::exit(status)
            });
        }
        std::thread::sleep(REPORT_LIMIT);
        signal_hook::low_level::exit(status)
    };
    std::thread::Builder::new().name("signals".into()).spawn(watch).map(drop).map_err(failed)
}

/// Runs `supervise`, which must return soon after [`arrived`] turns true.
pub(super) fn deferred(supervise: impl FnOnce() -> Result<(), Failure>) -> Result<(), Failure> {
    state().deferred = true;
    let outcome = supervise();
    let mut state = state();
    state.deferred = false;
    state.signal.map_or(outcome, |signal| Err(failure(signal)))
}

pub(super) fn arrived() -> bool {
    state().signal.is_some()
}

pub(super) fn name(signal: i32) -> String {
    signal_hook::low_level::signal_name(signal).map_or(format!("signal {signal}"), str::to_owned)
}

fn failure(signal: i32) -> Failure {
    Failure { status: 128 + signal as u8, message: format!("interrupted by {}", name(signal)) }
}
