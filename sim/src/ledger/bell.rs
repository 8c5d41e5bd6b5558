//! A futex in each ledger, on which a kernel sleeps until a flag that it polls is stored to.

use std::num::NonZeroU32;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use rustix::io::Errno;
use rustix::thread::futex::{self, Flags};
use rustix::time::{ClockId, Timespec, clock_gettime};

use super::{BELL, Ledger, SLEEPERS, scatter};

const NANOSECONDS: u64 = 1_000_000_000;

/// Nanoseconds, on a clock that all processes share.
pub(crate) fn now() -> u64 {
    let Timespec { tv_sec, tv_nsec } = clock_gettime(ClockId::Monotonic);
    tv_sec as u64 * NANOSECONDS + tv_nsec as u64
}

/// The flags of one ledger that a kernel has polled.
#[derive(Clone, Copy)]
pub(crate) struct Watch {
    /// How often the bell had rung before the first poll.
    rings: u32,
    tones: NonZeroU32,
}

impl Ledger {
    /// Adds a flag to a watch. This must come before the flag is loaded.
    pub fn watch(&self, watch: Option<Watch>, offset: usize) -> Watch {
        match watch {
            Some(watch) => Watch { tones: watch.tones | self.tone(offset), ..watch },
            None => Watch { rings: self.counter(BELL).load(SeqCst), tones: self.tone(offset) },
        }
    }

    /// Wakes those that watch a flag, after a store to it.
    pub fn ring(&self, offset: usize) {
        self.counter(BELL).fetch_add(1, SeqCst);
        if self.counter(SLEEPERS).load(SeqCst) > 0 {
            // If this fails, sleepers still wake at their timeout.
            let all = i32::MAX as u32;
            let _ = futex::wake_bitset(self.counter(BELL), Flags::empty(), all, self.tone(offset));
        }
    }

    /// Sleeps until a watched flag may have changed, or gives false after a timeout.
    pub fn sleep(&self, Watch { rings, tones }: Watch, timeout: Duration) -> bool {
        let end = now() + timeout.as_nanos() as u64;
        let end = Timespec { tv_sec: (end / NANOSECONDS) as _, tv_nsec: (end % NANOSECONDS) as _ };
        self.counter(SLEEPERS).fetch_add(1, SeqCst);
        let woken =
            futex::wait_bitset(self.counter(BELL), Flags::empty(), rings, Some(&end), tones);
        self.counter(SLEEPERS).fetch_sub(1, SeqCst);
        woken != Err(Errno::TIMEDOUT)
    }

    /// One of 32 bits, so that a store wakes few kernels that wait for other flags.
    fn tone(&self, offset: usize) -> NonZeroU32 {
        NonZeroU32::new(1 << (scatter(self.origin + offset) >> 59)).unwrap_or(NonZeroU32::MAX)
    }

    fn counter(&self, at: usize) -> &AtomicU32 {
        self.pages.word(at)
    }
}
