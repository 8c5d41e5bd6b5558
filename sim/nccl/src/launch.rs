//! Putting a group's calls on their stream, where they stand for one of NCCL's kernels.

use std::ffi::c_void;
use std::slice;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::call::Call;
use crate::communicator::Communicator;
use crate::cuda::{self, Block};
use crate::error::{Result, misuse};
use crate::trade::trade;
use crate::{lock, mesh, variable_is};

/// The first staging block, which serves most tests without another.
const LEAST_STAGING: usize = 1 << 20;

/// Numbers the process's launches, in the order in which they are queued.
static TICKETS: AtomicU64 = AtomicU64::new(0);

struct Launch {
    comm: Arc<Communicator>,
    calls: Vec<Call>,
    ticket: u64,
    /// Pinned memory: all the inputs, and then all the outputs.
    staging: usize,
    reads: usize,
    writes: usize,
}

/// The communicator's context is current.
pub fn queue(comm: &Arc<Communicator>, mut calls: Vec<Call>) -> Result<()> {
    let stream = calls[0].stream;
    if calls.iter().any(|call| call.stream != stream) {
        return Err(misuse("the stand-in takes one stream for a communicator's calls in a group"));
    }
    calls.sort_by_key(|call| !call.is_collective());
    let extents: Vec<_> = calls.iter().map(|call| call.extents(comm.rank, comm.size)).collect();
    let (reads, writes) = extents.iter().fold((0, 0), |sum, one| (sum.0 + one.0, sum.1 + one.1));
    let staging = reserve(comm, reads + writes)?;

    // A communicator orders its own calls, whatever their streams.
    let mut earlier = vec![Arc::clone(comm)];
    if variable_is("NCCL_LAUNCH_ORDER_IMPLICIT", "1") {
        earlier.extend(comm.neighbours());
    }
    let ticket = TICKETS.fetch_add(1, Ordering::SeqCst);
    let launch =
        Launch { comm: Arc::clone(comm), calls: calls.clone(), ticket, staging, reads, writes };
    // SAFETY: the simulated driver checks handles and device addresses. The staging block has room
    // for every copy, and lives until the event is reached.
    unsafe {
        for other in earlier {
            cuda::cuStreamWaitEvent(stream, other.gpu.event, 0)?;
        }
        let mut at = staging;
        for (call, &(bytes, _)) in calls.iter().zip(&extents).filter(|(_, both)| both.0 > 0) {
            cuda::cuMemcpyDtoHAsync_v2(at, call.input, bytes, stream)?;
            at += bytes;
        }
        lock(&comm.unfinished).insert(ticket);
        cuda::cuLaunchHostFunc(stream, run, Box::into_raw(Box::new(launch)).cast())?;
        for (call, &(_, bytes)) in calls.iter().zip(&extents).filter(|(_, both)| both.1 > 0) {
            cuda::cuMemcpyHtoDAsync_v2(call.output, at, bytes, stream)?;
            at += bytes;
        }
        cuda::cuEventRecord(comm.gpu.event, stream)
    }
}

/// Outgrown blocks are kept, since queued calls may use them.
fn reserve(comm: &Communicator, bytes: usize) -> Result<usize> {
    let mut blocks = lock(&comm.staging);
    if blocks.last().is_none_or(|block| block.bytes < bytes) {
        blocks.push(Block::allocate(bytes.next_power_of_two().max(LEAST_STAGING))?);
    }
    Ok(blocks[blocks.len() - 1].address)
}

unsafe extern "C" fn run(launch: *mut c_void) {
    // SAFETY: `queue` made this box for this one call.
    let Launch { comm, calls, ticket, staging, reads, writes } =
        *unsafe { Box::from_raw(launch.cast()) };
    // SAFETY: the communicator's launches run one at a time, between their own copies.
    let bytes = unsafe { slice::from_raw_parts_mut(staging as *mut u8, reads + writes) };
    let (input, output) = bytes.split_at_mut(reads);

    let overtakes = |other: &Arc<Communicator>| {
        lock(&other.unfinished).first().is_some_and(|&first| first < ticket)
    };
    if comm.neighbours().iter().any(overtakes) {
        misuse(
            "two communicators' calls ran at once on one GPU; put an event between them, or set \
             NCCL_LAUNCH_ORDER_IMPLICIT=1",
        );
    }
    if let Err(code) = trade(&comm, &calls, input, output) {
        // NCCL's kernel would never end by itself, and would leave anything behind.
        comm.fail(code);
        while mesh::nap(&comm.aborted).is_ok() {}
        output.fill(u8::MAX);
    }
    lock(&comm.unfinished).remove(&ticket);
}
