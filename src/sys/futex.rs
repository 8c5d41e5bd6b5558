//! Sleeping on a word of shared memory.

use std::sync::atomic::AtomicU32;
use std::time::Duration;

/// Sleeps while `word` holds `value`, for at most `limit`. It may return early for no reason.
#[cfg(target_os = "linux")]
pub(crate) fn wait(word: &AtomicU32, value: u32, limit: Duration) {
    use rustix::thread::futex;
    let limit =
        futex::Timespec { tv_sec: limit.as_secs() as _, tv_nsec: limit.subsec_nanos() as _ };
    // A changed word, a signal and a time-out all mean the same to the caller: look again.
    let _ = futex::wait(word, futex::Flags::empty(), value, Some(&limit));
}

/// Wakes the thread, in any process, that sleeps on `word`.
#[cfg(target_os = "linux")]
pub(crate) fn wake(word: &AtomicU32) {
    use rustix::thread::futex;
    // It fails only for a bad address, which a reference is not.
    let _ = futex::wake(word, futex::Flags::empty(), 1);
}

/// POSIX has no futex, so this naps and lets the caller look again.
#[cfg(not(target_os = "linux"))]
pub(crate) fn wait(_word: &AtomicU32, _value: u32, limit: Duration) {
    const NAP: Duration = Duration::from_micros(100);
    std::thread::sleep(limit.min(NAP));
}

#[cfg(not(target_os = "linux"))]
pub(crate) fn wake(_word: &AtomicU32) {}
