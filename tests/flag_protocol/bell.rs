//! Sleeping and waking among CPU ranks: `sleep` and `wake` in `src/comm/shm/wait.rs`.
//!
//! This futex has no time limit, so a lost wake-up is a fault here and not a delay of one tick.

use std::rc::Rc;

use loom::sync::Mutex;
use loom::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use loom::sync::atomic::{AtomicUsize, fence};
use loom::thread::{self, JoinHandle};

use crate::{fails, holds};

#[derive(Clone, Copy, PartialEq)]
enum Flaw {
    None,
    NoFenceInSleep,
    NoFenceInWake,
    /// The waker leaves the bell as it is, so the futex cannot tell that it is too late to sleep.
    BellNotCleared,
}

/// One sleeper, and the news that each of its peers has for it.
#[derive(Default)]
struct Seat {
    /// One more than the peer that it sleeps for, or zero.
    bell: AtomicUsize,
    news: [AtomicUsize; 2],
    /// Under the kernel's lock, as a futex compares and sleeps.
    asleep: Mutex<bool>,
}

impl Seat {
    /// Waking is the last that a peer does, so sleep lasts until its thread ends.
    fn sleep(&self, peer: usize, thread: JoinHandle<()>, flaw: Flaw) {
        // Swaps stand for stores, which loom does not order against another thread's exchange.
        self.bell.swap(peer + 1, Relaxed);
        if flaw != Flaw::NoFenceInSleep {
            fence(SeqCst);
        }
        if self.news[peer].load(Acquire) == 0 {
            let mut asleep = self.asleep.lock().unwrap();
            *asleep = self.bell.load(Relaxed) == peer + 1;
            drop(asleep);
            thread.join().unwrap();
            let asleep = *self.asleep.lock().unwrap();
            assert!(!asleep, "a wake-up was lost");
        }
        self.bell.swap(0, Relaxed);
    }

    fn tell(&self, peer: usize, flaw: Flaw) {
        self.news[peer].store(1, Release);
        if flaw != Flaw::NoFenceInWake {
            fence(SeqCst);
        }
        let clear = || self.bell.compare_exchange(peer + 1, 0, Relaxed, Relaxed).is_ok();
        if self.bell.load(Relaxed) == peer + 1 && (flaw == Flaw::BellNotCleared || clear()) {
            *self.asleep.lock().unwrap() = false;
        }
    }
}

/// A rank waits for each of its peers in turn.
fn waits(peers: usize, flaw: Flaw) -> Option<()> {
    let seat = Rc::new(Seat::default());
    let start = |peer| {
        let seat = Rc::clone(&seat);
        (peer, thread::spawn(move || seat.tell(peer, flaw)))
    };
    for (peer, thread) in (0..peers).map(start).collect::<Vec<_>>() {
        seat.sleep(peer, thread, flaw);
    }
    Some(())
}

#[test]
fn no_wake_up_is_lost() {
    holds(|| waits(1, Flaw::None));
}

#[test]
#[ignore = "slow"]
fn no_wake_up_is_lost_among_two_peers() {
    holds(|| waits(2, Flaw::None));
}

#[test]
fn both_fences_are_needed_and_so_is_clearing_the_bell() {
    for flaw in [Flaw::NoFenceInSleep, Flaw::NoFenceInWake, Flaw::BellNotCleared] {
        fails("a wake-up was lost", move || waits(1, flaw));
    }
}
