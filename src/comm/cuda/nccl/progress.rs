//! How far the GPU has come with a communicator's calls. NCCL does not say, so an event marks where
//! each call begins and ends.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use super::handle::Handle;
use super::op::Op;
use super::{lock, within};
use crate::comm::cuda::engine::{Stall, Watched};
use crate::comm::shm::{Sentry, TICK};
use crate::cuda::{Event, Stream};
use crate::{Error, ErrorKind, Result};

/// NCCL's own thread mostly puts a call on its stream within this time. A first call, which
/// connects the ranks, takes far longer.
const SPIN: Duration = Duration::from_micros(200);
const NAP: Duration = Duration::from_micros(50);
/// NCCL can see that a peer has gone sooner than the group learns who it was.
const INQUEST: Duration = Duration::from_secs(1);

pub(super) struct Progress {
    pub handle: Handle,
    sentry: Sentry,
    marks: Arc<Mutex<Marks>>,
    /// Whether the watchdog's last question to the driver is still unanswered.
    asking: Arc<AtomicBool>,
    /// Its last answer.
    last_seen: AtomicU64,
}

#[derive(Default)]
struct Marks {
    /// Beginnings and ends by turns, oldest first.
    ahead: VecDeque<Event>,
    spare: Vec<Event>,
    /// Odd while the GPU is within a call.
    passed: u64,
}

impl Marks {
    fn catch_up(&mut self) -> Result<()> {
        while self.ahead.front().map_or(Ok(false), Event::has_ended)? {
            self.spare.extend(self.ahead.pop_front());
            self.passed += 1;
        }
        Ok(())
    }
}

impl Progress {
    pub fn new(handle: Handle, sentry: Sentry) -> Self {
        let (marks, asking, last_seen) = Default::default();
        Self { handle, sentry, marks, asking, last_seen }
    }

    /// Queues one call, after every earlier one on this GPU.
    pub fn call<T>(
        &self,
        stream: &mut Stream,
        queue: impl FnOnce(&mut Stream) -> Result<T>,
    ) -> Result<T> {
        let mut last = lock(&self.handle.turn);
        stream.wait(&last)?;
        self.mark(stream)?;
        let queued = queue(stream)?;
        self.mark(stream)?;
        stream.record(&mut last).map(|()| queued)
    }

    /// Returns once the operations are on the stream. The watchdog ends a wait that is in vain.
    ///
    /// # Safety
    ///
    /// As for [`Handle::submit`].
    pub unsafe fn run(&self, stream: &Stream, ops: impl IntoIterator<Item = Op>) -> Result<()> {
        let start = Instant::now();
        // SAFETY: passed on to the caller.
        let queued = unsafe { self.handle.submit(stream, ops.into_iter()) }.and_then(|()| {
            while !self.handle.is_ready()? {
                if start.elapsed() < SPIN { thread::yield_now() } else { thread::sleep(NAP) }
            }
            Ok(())
        });
        queued.map_err(|error| {
            // NCCL's thread may still hold the operations, whose memory the caller may now free.
            let error = self.sentry.fail(&self.blame(error));
            self.handle.abort();
            error
        })
    }

    /// Waits for the calls that are queued, and ends the communicator.
    pub fn close(&self) {
        loop {
            match self.sentry.check().and_then(|()| self.is_idle()) {
                Ok(false) => thread::sleep(NAP),
                Ok(true) => return self.handle.close(),
                Err(error) => {
                    // The peers must not trust what the aborted work sends them.
                    let rank = self.handle.rank;
                    let message = format!("rank {rank} left after its GPU failed: {error}");
                    self.sentry.fail(&Error::new(ErrorKind::Peer, message));
                    return self.handle.abort();
                }
            }
        }
    }

    /// How many marks the GPU has passed, or none if the driver does not answer. It may not while
    /// another thread's call, such as a free, waits for the very kernel that needs aborting.
    fn passed(&self) -> Option<Result<u64>> {
        if let Ok(marks) = self.marks.try_lock()
            && marks.ahead.is_empty()
        {
            return Some(Ok(marks.passed));
        }
        if self.asking.swap(true, Relaxed) {
            return None;
        }
        let (marks, asking) = (Arc::clone(&self.marks), Arc::clone(&self.asking));
        within(TICK, move || {
            let mut marks = lock(&marks);
            let passed = marks.catch_up().map(|()| marks.passed);
            asking.store(false, Relaxed);
            passed
        })
    }

    fn is_idle(&self) -> Result<bool> {
        let mut marks = lock(&self.marks);
        marks.catch_up().map(|()| marks.ahead.is_empty())
    }

    fn mark(&self, stream: &mut Stream) -> Result<()> {
        let spare = {
            let mut marks = lock(&self.marks);
            if marks.spare.is_empty() {
                marks.catch_up()?;
            }
            marks.spare.pop()
        };
        let mut event = spare.map_or_else(|| stream.device().event(), Ok)?;
        stream.record(&mut event)?;
        lock(&self.marks).ahead.push_back(event);
        Ok(())
    }

    /// The group's error, which names a rank, in place of NCCL's if one comes in time.
    fn blame(&self, error: Error) -> Error {
        let start = Instant::now();
        while start.elapsed() < INQUEST {
            if let Err(cause) = self.sentry.look() {
                return cause;
            }
            thread::sleep(INQUEST / 50);
        }
        error.at(format_args!("rank {}", self.handle.rank))
    }
}

impl Watched for Progress {
    fn stall(&self) -> Result<Option<Stall>> {
        // Every live rank must abort, an idle one too.
        self.sentry.check()?;
        let Some(passed) = self.passed().transpose()? else {
            return Ok(Some(Stall { place: self.last_seen.load(Relaxed), peer: None }));
        };
        self.last_seen.store(passed, Relaxed);
        if passed.is_multiple_of(2) {
            return Ok(None);
        }
        match self.handle.is_ready() {
            // The call may have ended since, and the communicator with it.
            Err(error) if matches!(self.passed(), Some(Ok(now)) if now == passed) => {
                Err(self.blame(error))
            }
            _ => Ok(Some(Stall { place: passed, peer: None })),
        }
    }

    fn abort(&self) {
        self.handle.abort();
    }

    /// A kernel that another rank has aborted may pass junk on, and this rank's then ends as if all
    /// were well. So once the group has failed, no result is trusted.
    fn has_abandoned(&self) -> bool {
        true
    }
}
