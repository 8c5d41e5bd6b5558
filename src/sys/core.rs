//! Keeping threads that wait for each other on different cores.
//!
//! A scheduler likes to wake a thread on its waker's core. Two threads that take turns there look
//! like one busy thread, so they can stay for seconds while another core idles. Pinning would cure
//! that and fight every other job on the host, so a thread that notices just moves, and stays free.

/// A core's number, or [`UNKNOWN`].
pub(crate) type Core = u32;

/// Cores count from 1, so that zeroed memory means this.
pub(crate) const UNKNOWN: Core = 0;

/// The core that this thread is on. It costs a few nanoseconds.
pub(crate) fn current() -> Core {
    #[cfg(target_os = "linux")]
    return rustix::thread::sched_getcpu() as Core + 1;
    #[cfg(not(target_os = "linux"))]
    UNKNOWN
}

/// Whether this thread is on `core`.
pub(crate) fn is_current(core: Core) -> bool {
    core != UNKNOWN && core == current()
}

/// Moves this thread to any other core that it may use, and leaves its affinity as it was.
pub(crate) fn step_aside() {
    #[cfg(target_os = "linux")]
    {
        use rustix::thread::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};

        let (Ok(allowed), here) = (sched_getaffinity(None), sched_getcpu()) else { return };
        let mut others = allowed;
        if here < CpuSet::MAX_CPU {
            others.unset(here);
        }
        // With nowhere else to go this fails, and the thread only stays slower.
        if sched_setaffinity(None, &others).is_ok() {
            let _ = sched_setaffinity(None, &allowed);
        }
    }
}

/// A bit for each core that this thread may use, or no bits where the system does not tell.
#[cfg(feature = "train")]
pub(crate) fn allowed() -> [u64; 16] {
    #[cfg(target_os = "linux")]
    if let Ok(set) = rustix::thread::sched_getaffinity(None) {
        let bit = |core| core < rustix::thread::CpuSet::MAX_CPU && set.is_set(core);
        return std::array::from_fn(|word| {
            (0..64).map(|at| u64::from(bit(64 * word + at)) << at).sum()
        });
    }
    [0; 16]
}

/// Whether this process may use a core for each of this many threads.
pub(crate) fn are_enough(threads: usize) -> bool {
    std::thread::available_parallelism().is_ok_and(|cores| threads <= cores.get())
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use rustix::thread::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};

    #[test]
    fn stepping_aside_leaves_the_affinity_as_it_was() {
        let mut only_here = CpuSet::new();
        only_here.set(sched_getcpu());
        for allowed in [sched_getaffinity(None).unwrap(), only_here] {
            sched_setaffinity(None, &allowed).unwrap();
            super::step_aside();
            assert_eq!(sched_getaffinity(None).unwrap(), allowed);
        }
    }
}
