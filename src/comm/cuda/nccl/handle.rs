//! The process's NCCL communicators, from their making to their end.
//!
//! One lock covers them all, since no thread may be inside NCCL while another aborts. That costs
//! little: they are non-blocking, so only a call that ends one holds the lock for long.

use std::ffi::{CStr, c_char, c_int};
use std::mem::offset_of;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{ptr, thread};

use super::library::Library;
use super::nccl_sys::{
    NCCL_API_MAGIC, ncclComm_t, ncclConfig_t, ncclInProgress, ncclResult_t, ncclSuccess,
    ncclUniqueId,
};
use super::op::Op;
use super::{lock, within};
use crate::comm::shm::Sentry;
use crate::cuda::{Device, Event, Stream};
use crate::{Error, Result};

/// How long a rank that is done waits for NCCL to deliver its last bytes, and for the other ranks
/// to be done too, before it aborts instead.
const PARTING: Duration = Duration::from_secs(2);
/// An abort and a destruction both wait for NCCL's threads, which may serve a rank that has stopped.
/// After this long the communicator is left to them. An abort has ended its kernels by then.
const ABORTING: Duration = Duration::from_secs(3);
const DESTROYING: Duration = Duration::from_secs(10);
/// The version whose `ncclConfig_t` ends with `blocking`.
const FIRST_CONFIG: u32 = 21400;

static ALL: Mutex<Vec<Entry>> = Mutex::new(Vec::new());

/// One rank's communicator. Dropping it without [`Self::close`] aborts it.
pub(super) struct Handle {
    key: u64,
    library: &'static Library,
    pub rank: usize,
    /// The end of the last call of any communicator on this GPU. NCCL's kernels may deadlock if
    /// they overlap, so a call holds this lock, waits for the event, and records it again.
    pub turn: Arc<Mutex<Event>>,
}

struct Entry {
    key: u64,
    raw: ncclComm_t,
    id: ncclUniqueId,
    device: Device,
    turn: Arc<Mutex<Event>>,
    sentry: Sentry,
    /// When it was finalized. It may not yet be safe to destroy.
    closed: Option<Instant>,
}

// SAFETY: any thread may use a communicator, one at a time, which the lock sees to.
unsafe impl Send for Entry {}

pub(super) fn unique_id(library: &Library) -> Result<ncclUniqueId> {
    let (_all, mut id) = (lock(&ALL), ncclUniqueId::default());
    // SAFETY: this only writes `id`.
    outcome(library, unsafe { library.functions.ncclGetUniqueId(&mut id) }).map(|_| id)
}

impl Handle {
    /// Starts to meet the other ranks, which is done once [`Self::is_ready`].
    pub fn start(
        library: &'static Library,
        id: ncclUniqueId,
        (rank, size): (usize, usize),
        device: &Device,
        sentry: Sentry,
    ) -> Result<Self> {
        static KEYS: AtomicU64 = AtomicU64::new(0);
        // NCCL gives the fields of later versions their defaults.
        let mut config = ncclConfig_t {
            size: offset_of!(ncclConfig_t, cgaClusterSize),
            magic: NCCL_API_MAGIC,
            version: FIRST_CONFIG,
            blocking: 0,
            ..ncclConfig_t::default()
        };
        let (_scope, mut all, mut raw) = (device.enter()?, lock(&ALL), ptr::null_mut());
        let turn = match all.iter().find(|other| other.device.uuid() == device.uuid()) {
            Some(other) => Arc::clone(&other.turn),
            None => Arc::new(Mutex::new(device.event()?)),
        };
        let (nccl, ranks, own) = (&library.functions, size as c_int, rank as c_int);
        // SAFETY: this writes `raw` and copies `config`, both before it returns.
        let code = unsafe { nccl.ncclCommInitRankConfig(&mut raw, ranks, id, own, &mut config) };
        let started = outcome(library, code);
        let handle = Self { key: KEYS.fetch_add(1, Ordering::Relaxed), library, rank, turn };
        if !raw.is_null() {
            let (key, device, turn) = (handle.key, device.clone(), Arc::clone(&handle.turn));
            all.push(Entry { key, raw, id, device, turn, sentry, closed: None });
        }
        drop(all);
        started.map(|_| handle)
    }

    /// Hands NCCL a group of operations, which are on the stream once [`Self::is_ready`].
    ///
    /// # Safety
    ///
    /// The stream is of this communicator's GPU. Each operation's memory is as [`Op::call`] needs.
    pub unsafe fn submit(&self, stream: &Stream, ops: impl Iterator<Item = Op>) -> Result<()> {
        let (nccl, _scope, all) = (&self.library.functions, stream.device().enter()?, lock(&ALL));
        let raw = self.entry(&all)?.raw;
        let check = |code| outcome(self.library, code).map(drop);
        // SAFETY: the caller's promise. The communicator lives while the lock is held.
        unsafe {
            check(nccl.ncclGroupStart())?;
            let mut ops = ops.filter(|op| !op.is_empty());
            let added = ops.try_for_each(|op| check(op.call(nccl, raw, stream.as_raw())));
            added.and(check(nccl.ncclGroupEnd()))
        }
    }

    /// Whether NCCL has finished with the last call, or its error, which may come at any time.
    pub fn is_ready(&self) -> Result<bool> {
        self.entry(&lock(&ALL))?.is_ready(self.library)
    }

    /// Aborts it, in one group with every other communicator whose ranks have failed: an abort
    /// frees memory, which waits for all the GPU's kernels, theirs too.
    pub fn abort(&self) {
        let mut all = lock(&ALL);
        if all.iter().any(|entry| entry.key == self.key && entry.closed.is_none()) {
            let doomed = |entry: &mut Entry| entry.key == self.key || entry.sentry.look().is_err();
            abort(self.library, all.extract_if(.., doomed).collect());
            sweep(self.library, &mut all);
        }
    }

    /// Ends it in order. Its work on the GPU has finished.
    pub fn close(&self) {
        if self.finalize().is_err() {
            return self.abort();
        }
        loop {
            let mut all = lock(&ALL);
            if !self.entry(&all).is_ok_and(|entry| entry.is_parting(self.library, &all)) {
                return sweep(self.library, &mut all);
            }
            drop(all);
            thread::sleep(Duration::from_millis(1));
        }
    }

    fn finalize(&self) -> Result<()> {
        let mut all = lock(&ALL);
        let Some(entry) = all.iter_mut().find(|entry| entry.key == self.key) else { return Ok(()) };
        entry.sentry.check()?;
        let _scope = entry.device.enter()?;
        // SAFETY: the communicator lives while the lock is held.
        outcome(self.library, unsafe { self.library.functions.ncclCommFinalize(entry.raw) })?;
        entry.is_ready(self.library)?;
        entry.closed = Some(Instant::now());
        Ok(())
    }

    fn entry<'a>(&self, all: &'a [Entry]) -> Result<&'a Entry> {
        let entry = all.iter().find(|entry| entry.key == self.key);
        entry.ok_or_else(|| Error::runtime("NCCL's communicator has been aborted"))
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.abort();
    }
}

impl Entry {
    fn is_ready(&self, library: &Library) -> Result<bool> {
        let mut state = ncclSuccess;
        // SAFETY: the communicator lives as long as its entry, and this only writes `state`.
        outcome(library, unsafe { library.functions.ncclCommGetAsyncError(self.raw, &mut state) })?;
        outcome(library, state)
    }

    /// Its group's ranks in this process, itself included.
    fn ranks<'a>(&'a self, all: &'a [Self]) -> impl Iterator<Item = &'a Self> {
        all.iter().filter(|other| other.id.internal == self.id.internal)
    }

    /// When the last of those was closed, if all are.
    fn all_closed(&self, all: &[Self]) -> Option<Instant> {
        self.ranks(all).try_fold(self.closed?, |last, rank| Some(last.max(rank.closed?)))
    }

    /// Whether those are closed, and it is worth waiting for NCCL to finish with them.
    fn is_parting(&self, library: &Library, all: &[Self]) -> bool {
        self.all_closed(all).is_some_and(|closed| closed.elapsed() < PARTING)
            && self.sentry.check().is_ok()
            && self.ranks(all).any(|rank| matches!(rank.is_ready(library), Ok(false)))
    }

    /// Whether any communicator has a call on its GPU.
    fn gpu_is_busy(&self) -> bool {
        self.turn.try_lock().map_or(true, |last| matches!(last.has_ended(), Ok(false)))
    }
}

/// Frees the closed communicators. One stays, for a later sweep, if freeing it would wait for
/// another's kernel, which then could not be aborted; or for a rank that is a thread here, which
/// this very thread may have yet to drop.
fn sweep(library: &'static Library, all: &mut Vec<Entry>) {
    let due = |entry: &&Entry| {
        entry.all_closed(all).is_some() && !entry.is_parting(library, all) && !entry.gpu_is_busy()
    };
    let keys: Vec<_> = all.iter().filter(due).map(|entry| entry.key).collect();
    let (parted, stuck): (Vec<_>, _) = all
        .extract_if(.., |entry| keys.contains(&entry.key))
        .partition(|entry| matches!(entry.is_ready(library), Ok(true)));
    abort(library, stuck);
    let destroy = move |entry: Entry| {
        let _scope = entry.device.enter();
        // SAFETY: its entry was the only way to it.
        unsafe { library.functions.ncclCommDestroy(entry.raw) };
    };
    if !parted.is_empty() {
        within(DESTROYING, move || parted.into_iter().for_each(destroy));
    }
}

/// The caller holds the lock. Nothing could be done about a failure.
fn abort(library: &'static Library, entries: Vec<Entry>) {
    let Some(device) = entries.first().map(|first| first.device.clone()) else { return };
    within(ABORTING, move || {
        let (nccl, _scope) = (&library.functions, device.enter());
        // SAFETY: the entries were the only way to them.
        unsafe {
            nccl.ncclGroupStart();
            entries.iter().for_each(|entry| _ = nccl.ncclCommAbort(entry.raw));
            nccl.ncclGroupEnd();
        }
    });
}

/// Whether a call is done, rather than in progress. The caller holds the lock.
fn outcome(library: &Library, code: ncclResult_t) -> Result<bool> {
    if code == ncclSuccess || code == ncclInProgress {
        return Ok(code == ncclSuccess);
    }
    let text = |text: *const c_char| {
        // SAFETY: NCCL's texts are static C strings.
        (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }.to_string_lossy())
    };
    let nccl = &library.functions;
    // SAFETY: the first takes any code, and the second ignores its communicator.
    let texts = unsafe { [nccl.ncclGetErrorString(code), nccl.ncclGetLastError(ptr::null_mut())] };
    let [meaning, detail] = texts.map(|pointer| text(pointer).unwrap_or_default());
    let detail = match detail.trim() {
        "" => String::new(),
        detail => format!(": {}", detail.replace('\n', " ")),
    };
    Err(Error::runtime(format!("{library} failed with code {code}, {meaning}{detail}")))
}
