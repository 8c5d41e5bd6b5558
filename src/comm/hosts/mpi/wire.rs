//! One lane's MPI communicator. Every operation is started and then polled, so that its wait can
//! be given up. MPI cannot take one back, so the memory of one that was given up is never freed.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::time::{Duration, Instant};

use mpi::ffi::{self, MPI_Comm, MPI_Request};

use super::Look;
use super::runtime::{self, check};
use crate::Result;
use crate::comm::hosts::parcel::Parcel;

/// Bytes move only while MPI is polled, so a wait stays awake for about as long as a round takes
/// on a fast network.
const AWAKE: Duration = Duration::from_millis(2);
/// After that it naps, for a part of the time so far.
const NAP_SHARE: u32 = 64;
const LONGEST_NAP: Duration = Duration::from_millis(2);

pub(in crate::comm::hosts) struct Wire {
    handle: MPI_Comm,
    pid: u32,
}

// SAFETY: the handle is used only under the runtime's lock, and MPI was started for threads.
unsafe impl Send for Wire {}
// SAFETY: as above.
unsafe impl Sync for Wire {}

impl Wire {
    /// Starts MPI, and opens a wire between all its ranks.
    pub fn open(look: Look) -> Result<Self> {
        runtime::start(look)?;
        // SAFETY: it is a constant.
        Self::copy_of(unsafe { ffi::RSMPI_COMM_WORLD }, look)
    }

    pub fn duplicate(&self, look: Look) -> Result<Self> {
        Self::copy_of(self.handle, look)
    }

    fn copy_of(original: MPI_Comm, look: Look) -> Result<Self> {
        let copy = Box::into_raw(Box::new(original));
        complete(1, look, |requests| {
            // SAFETY: the original is live, and the box is freed only once this is complete.
            check(unsafe { ffi::MPI_Comm_idup(original, copy, &mut requests[0]) })
        })?;
        // SAFETY: MPI has filled the box, and is done with it.
        let copy = *unsafe { Box::from_raw(copy) };
        let mut runtime = runtime::enter()?;
        // SAFETY: the communicator is live.
        check(unsafe { ffi::MPI_Comm_set_errhandler(copy, ffi::RSMPI_ERRORS_RETURN) })?;
        runtime.wires += 1;
        Ok(Self { handle: copy, pid: std::process::id() })
    }

    pub fn exchange(&self, parcel: &mut Parcel, look: Look) -> Result<()> {
        let Parcel { outgoing, incoming, sends, receives } = parcel;
        let outcome = complete(sends.len() + receives.len(), look, |requests| {
            let (receiving, sending) = requests.split_at_mut(receives.len());
            // SAFETY: it is a constant.
            let byte = unsafe { ffi::RSMPI_UINT8_T };
            let (room, start) = (incoming.len(), incoming.as_mut_ptr());
            for ((from, part), request) in receives.iter().zip(receiving) {
                assert!(part.end <= room && part.len() <= c_int::MAX as usize);
                let (to, len) = (start.wrapping_add(part.start).cast(), part.len() as c_int);
                // SAFETY: the part is in an array that is untouched until this is complete.
                check(unsafe {
                    ffi::MPI_Irecv(to, len, byte, *from as c_int, 0, self.handle, request)
                })?;
            }
            for ((to, part), request) in sends.iter().zip(sending) {
                let (from, len) = (outgoing[part.clone()].as_ptr().cast(), part.len() as c_int);
                // SAFETY: as above.
                check(unsafe {
                    ffi::MPI_Isend(from, len, byte, *to as c_int, 0, self.handle, request)
                })?;
            }
            Ok(())
        });
        outcome.inspect_err(|_| std::mem::forget(std::mem::take(parcel)))
    }
}

impl Drop for Wire {
    fn drop(&mut self) {
        // A forked child must not call MPI.
        if self.pid == std::process::id()
            && let Ok(mut runtime) = runtime::enter()
        {
            runtime.wires -= 1;
            // SAFETY: the communicator is live, and MPI keeps it for what is still pending.
            unsafe { ffi::MPI_Comm_free(&mut self.handle) };
        }
    }
}

/// Has `start` begin `count` operations, under the lock, and waits for them.
fn complete(
    count: usize,
    look: Look,
    start: impl FnOnce(&mut [MPI_Request]) -> Result<()>,
) -> Result<()> {
    // SAFETY: it is a constant.
    let mut requests = vec![unsafe { ffi::RSMPI_REQUEST_NULL }; count];
    {
        let mut runtime = runtime::enter()?;
        runtime.pending += 1;
        start(&mut requests)?;
    }
    let began = Instant::now();
    loop {
        let (mut runtime, mut done) = (runtime::enter()?, 0);
        // SAFETY: the array holds `count` requests, each live or null.
        check(unsafe {
            let ignore = ffi::RSMPI_STATUSES_IGNORE;
            ffi::MPI_Testall(count as c_int, requests.as_mut_ptr(), &mut done, ignore)
        })?;
        if done != 0 {
            runtime.pending -= 1;
            return Ok(());
        }
        drop(runtime);
        look()?;
        match began.elapsed() {
            waited if waited < AWAKE => std::thread::yield_now(),
            waited => std::thread::sleep((waited / NAP_SHARE).min(LONGEST_NAP)),
        }
    }
}
