//! The life of MPI in this process. It can start only once, so it lasts until the process exits.
//!
//! One thread starts it, since that blocks until every rank has come and cannot be aborted. The
//! same thread keeps its queues moving between calls, and ends it. All calls take one lock.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::ptr::null_mut;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError, Weak};
use std::time::Duration;

use mpi::ffi;

use super::Look;
use crate::comm::hosts::control::Control;
use crate::{Error, ErrorKind, Result};

/// MPI may call a send complete while its bytes are still queued, and moves them only inside a
/// call. This is how often one is made for that.
const NUDGE: Duration = Duration::from_millis(10);

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Unstarted,
    Starting,
    Running,
    Ending,
    /// Nothing more can be done, for this reason.
    Over(&'static str),
}

pub(super) struct Runtime {
    phase: Phase,
    pub wires: usize,
    /// Operations that were started and have not completed.
    pub pending: usize,
    controls: Vec<Weak<Control>>,
}

static RUNTIME: Mutex<Runtime> =
    Mutex::new(Runtime { phase: Phase::Unstarted, wires: 0, pending: 0, controls: Vec::new() });
static CHANGED: Condvar = Condvar::new();
static FAILED: AtomicBool = AtomicBool::new(false);
/// The process that must end MPI: not a forked child, nor one whose program started MPI itself.
static OWNER: AtomicU32 = AtomicU32::new(0);

const ENDED: &str = "MPI has been finalised: drop every communicator before that";

fn lock() -> MutexGuard<'static, Runtime> {
    RUNTIME.lock().unwrap_or_else(PoisonError::into_inner)
}

fn nap(runtime: MutexGuard<'static, Runtime>) -> MutexGuard<'static, Runtime> {
    CHANGED.wait_timeout(runtime, NUDGE).unwrap_or_else(PoisonError::into_inner).0
}

/// Starts MPI, unless it is running.
pub(super) fn start(look: Look) -> Result<()> {
    let mut runtime = lock();
    if runtime.phase == Phase::Unstarted {
        let thread = std::thread::Builder::new().name("gradwire-mpi".into()).spawn(run);
        thread.map_err(|error| Error::runtime(format!("cannot start MPI's thread: {error}")))?;
        runtime.phase = Phase::Starting;
    }
    while runtime.phase == Phase::Starting {
        drop(nap(runtime));
        look()?;
        runtime = lock();
    }
    Ok(())
}

/// The right to call MPI.
pub(super) fn enter() -> Result<MutexGuard<'static, Runtime>> {
    let runtime = lock();
    match runtime.phase {
        Phase::Running if !mpi::environment::is_finalized() => Ok(runtime),
        Phase::Over(why) => Err(Error::input(why)),
        _ => Err(Error::input(ENDED)),
    }
}

pub(super) fn check(status: c_int) -> Result<()> {
    if status == ffi::MPI_SUCCESS as c_int {
        return Ok(());
    }
    let (mut text, mut len) = ([0_u8; ffi::MPI_MAX_ERROR_STRING as usize], 0);
    // SAFETY: the array is as long as MPI asks.
    unsafe { ffi::MPI_Error_string(status, text.as_mut_ptr().cast(), &mut len) };
    let text = String::from_utf8_lossy(text.get(..len as usize).unwrap_or_default());
    Err(Error::new(ErrorKind::Peer, format!("MPI failed, as when a rank or link is lost: {text}")))
}

fn run() {
    let phase = initialise().map_or_else(Phase::Over, |()| Phase::Running);
    let mut runtime = lock();
    runtime.phase = phase;
    CHANGED.notify_all();
    while runtime.phase == Phase::Running {
        if runtime.wires > 0 && !mpi::environment::is_finalized() {
            let (mut found, mut status) = (0, std::mem::MaybeUninit::uninit());
            // SAFETY: MPI is running, the lock is held, and a probe takes no message.
            unsafe {
                let (source, tag) = (ffi::RSMPI_ANY_SOURCE, ffi::RSMPI_ANY_TAG);
                ffi::MPI_Iprobe(source, tag, ffi::RSMPI_COMM_SELF, &mut found, status.as_mut_ptr());
            }
        }
        runtime = nap(runtime);
    }
    if runtime.phase == Phase::Ending {
        drop(runtime);
        // SAFETY: this thread started MPI, nothing is pending, and `enter` now refuses all.
        unsafe { ffi::MPI_Finalize() };
        lock().phase = Phase::Over(ENDED);
        CHANGED.notify_all();
    }
}

fn initialise() -> Result<(), &'static str> {
    if mpi::environment::is_finalized() {
        return Err(ENDED);
    }
    if mpi::environment::is_initialized() {
        return match mpi::environment::threading_support() {
            mpi::Threading::Multiple => Ok(()),
            _ => Err("this program started MPI for one thread: ask for MPI_THREAD_MULTIPLE"),
        };
    }
    let mut provided = 0;
    // SAFETY: MPI has not been started, and takes null for the arguments. `end` never unwinds.
    unsafe {
        let wanted = ffi::RSMPI_THREAD_MULTIPLE;
        let status = ffi::MPI_Init_thread(null_mut(), null_mut(), wanted, &mut provided);
        if status != ffi::MPI_SUCCESS as c_int || provided < ffi::RSMPI_THREAD_SERIALIZED {
            return Err("MPI did not start with support for threads: use a build that has it");
        }
        ffi::MPI_Comm_set_errhandler(ffi::RSMPI_COMM_WORLD, ffi::RSMPI_ERRORS_RETURN);
        OWNER.store(std::process::id(), Relaxed);
        libc::atexit(end);
    }
    Ok(())
}

/// Ends MPI, without which mpirun calls the job a failure. That waits for every rank, so it is
/// left out after a failure, and ranks that still need this one are first told that it has gone.
extern "C" fn end() {
    if OWNER.load(Relaxed) != std::process::id() || FAILED.load(Relaxed) {
        return;
    }
    let mut runtime = lock();
    if runtime.phase != Phase::Running || runtime.pending > 0 || mpi::environment::is_finalized() {
        return;
    }
    runtime.controls.iter().filter_map(Weak::upgrade).for_each(|control| control.close());
    runtime.phase = Phase::Ending;
    CHANGED.notify_all();
    while runtime.phase == Phase::Ending {
        runtime = nap(runtime);
    }
}

pub(in crate::comm::hosts) fn close_at_exit(control: &Arc<Control>) {
    let mut runtime = lock();
    runtime.controls.retain(|control| control.strong_count() > 0);
    runtime.controls.push(Arc::downgrade(control));
}

/// Records that a group which uses MPI has failed.
pub(in crate::comm::hosts) fn note_failure() {
    FAILED.store(true, Relaxed);
}
