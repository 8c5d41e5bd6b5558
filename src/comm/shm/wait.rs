//! Waiting for a peer: spin, then offer the core, then sleep and watch for failures.

use std::ops::Range;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::sync::atomic::fence;
use std::time::{Duration, Instant, SystemTime};

use super::lane::Lane;
use super::peer_error;
use crate::sys::{core, futex};
use crate::{Error, Result};

/// A running peer answers within this, and a context switch costs about as much.
const SPIN: Duration = Duration::from_micros(1);
/// Until this, a rank yields: that lets a peer on the same core run, and avoids a wake-up, which
/// takes tens of microseconds in a virtual machine.
const YIELD: Duration = Duration::from_micros(100);
/// A yield this long gave the core to other work for a whole time slice. A sleeper would have got
/// it back at once, so the rank stops yielding for [`BACK_OFF`] times as long as it lost.
const SLOW_YIELD: Duration = Duration::from_micros(700);
const BACK_OFF: u32 = 16;
/// How long to spin while not yielding, if the peer may need this core.
const BUSY_SPIN: Duration = Duration::from_micros(5);
/// How long to stay awake for a peer that has its own core. On a busy host, a virtual core that
/// sleeps can take this long to come back, and then its peer sleeps too, at every chunk.
const APART: Duration = Duration::from_millis(1);
/// The least time between moves to another core, which cannot help on a full host.
const MOVE_EVERY: Duration = Duration::from_millis(20);
/// How often a sleeper looks for dead peers, and for failures in other lanes.
pub(in crate::comm) const TICK: Duration = Duration::from_millis(50);
/// A longer gap between looks means that this process was suspended, most likely with its peers.
const LONGEST_GAP: Duration = Duration::from_millis(150);

pub(super) struct Patience {
    pub timeout: Duration,
    /// Names the rank at fault in a group that spans hosts, where a late one here may only be
    /// waiting for another host.
    judge: Option<Box<dyn Fn() -> Error + Send + Sync + UnwindSafe + RefUnwindSafe>>,
    no_yield_until: Instant,
    /// Whether there is a core for each rank.
    spread: bool,
    no_move_until: Instant,
}

impl Patience {
    pub fn new(timeout: Duration, ranks: usize) -> Self {
        let (now, spread) = (Instant::now(), core::are_enough(ranks));
        Self { timeout, judge: None, no_yield_until: now, spread, no_move_until: now }
    }
}

/// Measures a wait against the timeout, leaving out any time for which the job was suspended.
pub(in crate::comm) struct Watch {
    last_look: Instant,
    elapsed: Duration,
}

impl Watch {
    pub fn start() -> Self {
        Self { last_look: Instant::now(), elapsed: Duration::ZERO }
    }

    /// The time so far, once a tick, and `None` in between.
    pub fn tick(&mut self) -> Option<Duration> {
        let gap = self.last_look.elapsed();
        (gap >= TICK).then(|| {
            self.last_look += gap;
            self.elapsed += gap.min(LONGEST_GAP);
            self.elapsed
        })
    }
}

impl Lane {
    pub fn set_judge(
        &mut self,
        judge: impl Fn() -> Error + Send + Sync + UnwindSafe + RefUnwindSafe + 'static,
    ) {
        self.patience.judge = Some(Box::new(judge));
    }

    /// Waits until `peer` has made `ready` true, and returns how long that took.
    pub(super) fn wait(&mut self, peer: usize, ready: impl Fn(&Self) -> bool) -> Result<Duration> {
        if ready(self) {
            return Ok(Duration::ZERO);
        }
        let start = Instant::now();
        let may_yield = start >= self.patience.no_yield_until;
        let (awake, spin) = match (self.keep_apart(peer, start), may_yield) {
            (true, true) => (APART, SPIN),
            (true, false) => (YIELD, YIELD),
            (false, true) => (YIELD, SPIN),
            (false, false) => (BUSY_SPIN, BUSY_SPIN),
        };
        let mut now = start;
        while !ready(self) {
            if now - start < spin {
                std::hint::spin_loop();
                now = Instant::now();
            } else if now - start < awake {
                std::thread::yield_now();
                let lost = now.elapsed();
                now += lost;
                if lost > SLOW_YIELD {
                    self.patience.no_yield_until = now + lost.min(TICK) * BACK_OFF;
                }
            } else {
                let outcome = self.sleep(peer, &ready);
                self.seat().bell.0.store(0, Relaxed);
                return outcome.map(|()| start.elapsed());
            }
        }
        Ok(now - start)
    }

    /// Moves off `peer`'s core if there are enough, and returns whether the two now have their own.
    fn keep_apart(&mut self, peer: usize, now: Instant) -> bool {
        if !self.patience.spread {
            return false;
        }
        let theirs = self.memory.seat(peer).core.0.load(Relaxed);
        if core::is_current(theirs) && now >= self.patience.no_move_until {
            self.patience.no_move_until = now + MOVE_EVERY;
            core::step_aside();
            self.publish_core();
        }
        !core::is_current(theirs)
    }

    fn publish_core(&self) {
        let (published, core) = (&self.seat().core.0, core::current());
        if published.load(Relaxed) != core {
            published.store(core, Relaxed);
        }
    }

    #[cold]
    fn sleep(&self, peer: usize, ready: &dyn Fn(&Self) -> bool) -> Result<()> {
        let (bell, awaited) = (&self.seat().bell.0, peer as u32 + 1);
        let mut watch = Watch::start();
        loop {
            // With the fence in `wake`: this rank sees the peer's news, or the peer sees the bell.
            bell.store(awaited, Relaxed);
            fence(SeqCst);
            if ready(self) {
                return Ok(());
            }
            self.look_round(&mut watch)?;
            futex::wait(bell, awaited, TICK);
        }
    }

    /// Ends a wait if the group has failed, a rank that is needed has gone, or time is up.
    pub(super) fn look_round(&self, watch: &mut Watch) -> Result<()> {
        self.check()?;
        let Some(elapsed) = watch.tick() else { return Ok(()) };
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        self.seat().progress.0.heartbeat.store(now.as_millis() as u64, Relaxed);
        let lost = self.others(0..self.size()).find_map(|peer| self.lost(peer));
        match lost.or_else(|| (elapsed >= self.patience.timeout).then(|| self.timed_out())) {
            Some(error) => Err(self.give_up(&error)),
            None => Ok(()),
        }
    }

    /// Wakes those of `peers` that sleep for this rank.
    pub(super) fn wake(&self, peers: Range<usize>) {
        self.publish_core();
        fence(SeqCst);
        let own = self.rank() as u32 + 1;
        for bell in self.others(peers).map(|peer| &self.memory.seat(peer).bell.0) {
            if bell.load(Relaxed) == own && bell.compare_exchange(own, 0, Relaxed, Relaxed).is_ok()
            {
                futex::wake(bell);
            }
        }
    }

    pub(super) fn wake_all(&self) {
        for bell in self.others(0..self.size()).map(|peer| &self.memory.seat(peer).bell.0) {
            if bell.swap(0, SeqCst) != 0 {
                futex::wake(bell);
            }
        }
    }

    fn has_finished(&self, peer: usize) -> bool {
        self.memory.seat(peer).progress.0.finished.load(Acquire) >= self.sequence
    }

    /// An error if `peer` has gone without finishing this call.
    fn lost(&self, peer: usize) -> Option<Error> {
        let pid = self.group.pid(peer)?;
        // In this order, since a rank finishes, then leaves, and then drops its mark.
        let alive = self.group.file.is_marked(peer);
        let left = self.memory.seat(peer).progress.0.left.load(Acquire) != 0;
        if alive && !left || self.has_finished(peer) {
            return None;
        }
        let fate = if left { "left the group" } else { "died" };
        let peer = self.group.names[peer];
        Some(peer_error(format!("rank {peer} (pid {pid}) {fate} while the others still needed it")))
    }

    /// Names the rank at fault, which may not be the one that this rank waits for.
    fn timed_out(&self) -> Error {
        if let Some(judge) = &self.patience.judge {
            return judge();
        }
        let peers = || self.others(0..self.size());
        let absent: Vec<_> = peers().filter(|&peer| self.group.pid(peer).is_none()).collect();
        let heartbeat = |&peer: &usize| self.memory.seat(peer).progress.0.heartbeat.load(Relaxed);
        // A rank that is itself waiting, in the call before this one, is not to blame.
        let recently = heartbeat(&self.rank()).saturating_sub(4 * TICK.as_millis() as u64);
        let held_up = |peer: &usize| {
            let finished = self.memory.seat(*peer).progress.0.finished.load(Acquire);
            finished + 1 < self.sequence && heartbeat(peer) > recently
        };
        let late: Vec<_> =
            peers().filter(|peer| !self.has_entered(*peer) && !held_up(peer)).collect();
        let silent = peers().filter(|&peer| !self.has_finished(peer)).min_by_key(heartbeat);
        let (ranks, task) = if !absent.is_empty() {
            (absent, "join the group".into())
        } else if !late.is_empty() {
            (late, format!("enter collective {}", self.sequence))
        } else {
            (Vec::from_iter(silent), format!("go on with collective {}", self.sequence))
        };
        let ranks = Vec::from_iter(ranks.into_iter().map(|rank| self.group.names[rank]));
        timeout_error(self.patience.timeout, &ranks, &task)
    }
}

pub(in crate::comm) fn timeout_error(timeout: Duration, ranks: &[usize], task: &str) -> Error {
    let ranks: Vec<_> = ranks.iter().map(|rank| format!("rank {rank}")).collect();
    peer_error(format!(
        "timed out after {timeout:?} waiting for {} to {task}: if it is only slow, raise the timeout",
        if ranks.is_empty() { "the other ranks".into() } else { ranks.join(", ") }
    ))
}
