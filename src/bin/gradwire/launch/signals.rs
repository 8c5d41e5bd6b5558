//! SIGINT and SIGTERM end the command with a message, and with status 130 and 143. A run that keeps
//! checkpoints or a profile first gets to save them, unless a second signal comes.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use super::Failure;
use super::lookout::after;
use crate::output::note;

const HANDLED: [i32; 2] = [SIGINT, SIGTERM];
/// How long the last message may take, since its reader may have stopped reading.
const REPORT_LIMIT: Duration = Duration::from_secs(3);
/// A launcher signals every rank once one has failed. They get this long to learn the real cause.
const LAUNCHER_GRACE: Duration = Duration::from_millis(500);
/// Signals this close count as one: `timeout`, for one, sends to the process and then to its group.
const ECHO: Duration = Duration::from_millis(200);
/// How long a signalled rank gets to begin training, since the others may have begun already.
const START_GRACE: Duration = Duration::from_millis(500);

/// The handlers themselves set these, so that no other effect of a signal comes sooner.
static STOP: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);
static STOP_SIGNAL: LazyLock<Arc<AtomicUsize>> = LazyLock::new(Arc::default);

/// What a command writes as it ends early.
#[derive(Clone, Copy, Default)]
pub struct Saves {
    pub checkpoint: bool,
    pub profile: bool,
}

impl Saves {
    pub fn any(self) -> bool {
        self.checkpoint || self.profile
    }
}

#[derive(Default)]
struct State {
    saves: Saves,
    /// Whether the main thread has ranks to end first, and will return the failure itself.
    deferred: bool,
    /// Whether there is anything to save.
    is_training: bool,
    /// The signal that ends the command at once.
    signal: Option<i32>,
    /// The last words of a run that stopped in order.
    stopped: Option<Failure>,
}

fn state() -> MutexGuard<'static, State> {
    static STATE: LazyLock<Mutex<State>> = LazyLock::new(Mutex::default);
    STATE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// From now on, a signal calls `report` on another thread and exits. While ranks are running, it
/// makes [`run`](super::run) end them and return the failure instead. If the command `saves`, and
/// training has begun, the first signal only sets [`stop_flag`].
///
/// `report` runs with standard output locked, so its line is the last. It must not wait for a
/// lock that a thread holds while printing. A rank reports to its supervisor instead, and handles
/// signals only if it saves.
pub fn handle_signals(
    saves: Saves,
    report: impl FnOnce(&Failure) + Send + 'static,
) -> Result<(), Failure> {
    state().saves = saves;
    let saves = saves.any();
    if super::is_rank() && !saves {
        return Ok(());
    }
    let failed = |error| Failure::runtime(format!("cannot handle signals: {error}"));
    let mut signals = Signals::new(HANDLED).map_err(failed)?;
    for signal in HANDLED.into_iter().filter(|_| saves) {
        signal_hook::flag::register_usize(signal, Arc::clone(&STOP_SIGNAL), signal as usize)
            .and_then(|_| signal_hook::flag::register(signal, stop_flag()))
            .map_err(failed)?;
    }
    let watch = move || {
        let Some(signal) = decisive(&mut signals, saves) else { return };
        if super::outside_rank().is_some() {
            std::thread::sleep(LAUNCHER_GRACE);
        }
        let (deferred, stopped) = {
            let mut state = state();
            state.signal = Some(signal);
            (state.deferred, state.stopped.clone())
        };
        let failure = stopped.unwrap_or_else(|| failure(signal));
        let status = failure.status.into();
        if super::is_rank() {
            super::rank::end_interrupted(failure);
        }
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

/// Waits for the signal that ends the command at once.
fn decisive(signals: &mut Signals, saves: bool) -> Option<i32> {
    let (first, time) = (signals.forever().next()?, Instant::now());
    let is_under_way = || {
        let state = state();
        state.deferred || state.is_training
    };
    while !(saves && is_under_way()) {
        if !saves || time.elapsed() > START_GRACE {
            return Some(first);
        }
        std::thread::sleep(START_GRACE / 50);
    }
    // On a thread, since nobody may be reading. A save that is soon over needs no notice.
    let speaks = !super::is_rank() && super::outside_rank().unwrap_or(0) == 0;
    let what = if self::saves().checkpoint { "a checkpoint" } else { "the profile" };
    let notice = format!("saving {what} first; a second signal ends the run without it");
    let _notice = speaks.then(|| after(ECHO, move || note(&notice)));
    signals.forever().find(|_| time.elapsed() > ECHO)
}

pub(super) fn saves() -> Saves {
    state().saves
}

/// Set by the first signal, in a command that saves.
pub fn stop_flag() -> Arc<AtomicBool> {
    Arc::clone(&STOP)
}

pub fn is_stopping() -> bool {
    STOP.load(Ordering::SeqCst)
}

/// The signal that set [`stop_flag`].
pub fn first() -> Option<i32> {
    Some(STOP_SIGNAL.load(Ordering::SeqCst) as i32).filter(|&signal| signal != 0)
}

/// From now on there is something to save.
pub fn note_training() {
    state().is_training = true;
}

/// Makes [`run`](super::run) return `failure`, once every rank's job has ended in order.
pub fn note_stopped(failure: Failure) {
    state().stopped = Some(failure);
}

pub(super) fn stopped() -> Result<(), Failure> {
    state().stopped.clone().map_or(Ok(()), Err)
}

/// Runs `supervise`, which must return soon after [`arrived`] turns true.
pub(super) fn deferred(supervise: impl FnOnce() -> Result<(), Failure>) -> Result<(), Failure> {
    state().deferred = true;
    let outcome = supervise();
    let mut state = state();
    state.deferred = false;
    state.signal.map_or(outcome, |signal| Err(failure(signal)))
}

/// Whether a signal has come that ends the command at once.
pub(super) fn arrived() -> bool {
    state().signal.is_some()
}

pub(super) fn name(signal: i32) -> String {
    signal_hook::low_level::signal_name(signal).map_or(format!("signal {signal}"), str::to_owned)
}

pub fn failure(signal: i32) -> Failure {
    Failure { status: 128 + signal as u8, message: format!("interrupted by {}", name(signal)) }
}
