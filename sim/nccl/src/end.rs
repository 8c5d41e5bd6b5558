//! The ways in which a communicator ends, and the rules of each.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use crate::communicator::{self, Communicator};
use crate::error::{Result, misuse};
use crate::variable_is;

static THREADS_INSIDE: AtomicUsize = AtomicUsize::new(0);
static THREADS_ABORTING: AtomicUsize = AtomicUsize::new(0);

const CROWDED: &str = "a communicator was aborted while another thread was inside NCCL";

/// Runs one of the program's calls.
pub fn inside<T>(body: impl FnOnce() -> T) -> T {
    THREADS_INSIDE.fetch_add(1, SeqCst);
    if THREADS_ABORTING.load(SeqCst) > 0 {
        misuse(CROWDED);
    }
    let result = body();
    THREADS_INSIDE.fetch_sub(1, SeqCst);
    result
}

/// Blocks until the communicators' calls have left their streams. After a fault it still goes
/// through, so that the program can end.
pub fn abort(comms: &[Arc<Communicator>]) -> Result<()> {
    THREADS_ABORTING.fetch_add(1, SeqCst);
    if THREADS_INSIDE.load(SeqCst) > 1 {
        misuse(CROWDED);
    }
    for comm in comms {
        if comm.blocking {
            misuse("a blocking communicator was aborted, which may hang; set `blocking` to 0");
        }
        comm.aborted.store(true, SeqCst);
    }
    let released = comms.iter().try_for_each(|comm| release(comm));
    THREADS_ABORTING.fetch_sub(1, SeqCst);
    linger();
    released
}

/// Waits, in the background, for its calls and for every rank to do the same.
pub fn finalize(comm: &Arc<Communicator>) -> Result<()> {
    comm.check_ready("ncclCommFinalize")?;
    comm.finalized.store(true, SeqCst);
    comm.begin(|comm| comm.gpu.drain().and_then(|()| comm.peers()?.mesh.part(&comm.aborted)));
    comm.answer()
}

pub fn destroy(comm: &Communicator) -> Result<()> {
    comm.check_ready("ncclCommDestroy")?;
    stop_if_stuck(comm, "it was destroyed; abort it instead");
    release(comm).inspect(|()| linger())
}

/// NCCL ends a communicator by joining a thread that serves other ranks, so where one of those has
/// stopped, the call never returns. That depends on the machine's links, and so is a setting here.
fn linger() {
    if variable_is("GRADWIRE_SIM_NCCL_LINGER", "1") {
        THREADS_INSIDE.fetch_sub(1, SeqCst);
        loop {
            std::thread::park();
        }
    }
}

/// Freeing memory waits for every kernel on the GPU, whichever communicator it belongs to.
fn release(comm: &Communicator) -> Result<()> {
    for other in comm.neighbours() {
        stop_if_stuck(&other, "another on its GPU was ended; abort them inside one group");
    }
    comm.release()
}

pub fn at_exit() {
    for comm in communicator::all() {
        stop_if_stuck(&comm, "its process exited; every live rank must abort");
    }
}

/// Reports what would hang, and lets it end.
fn stop_if_stuck(comm: &Communicator, when: &str) {
    if let Some(lost) = comm.awaits_lost_rank() {
        misuse(&format!("a communicator still waited for the lost rank {lost} when {when}"));
        comm.aborted.store(true, SeqCst);
    }
}
