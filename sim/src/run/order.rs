//! Which of a block's accesses happened before which.
//!
//! Accesses by different threads are ordered only by a barrier that both took part in: the
//! block's, `bar.warp.sync`, or one that [`Clocks`] follow. So a race does not depend on the order in
//! which warps ran.

use super::clocks::{Clock, Clocks};
use super::{Step, fault};
use crate::FaultKind;
use crate::registers::{LANES, Mask, first, lanes};

/// An access: the time, which each barrier and release advances, above the thread's number.
pub(super) type Stamp = u32;
pub(super) const THREAD: Stamp = 1023;
pub(super) const WARP: Stamp = THREAD & !31;
pub(super) const NEVER: Stamp = 0;
/// A time that never comes.
pub(super) const PENDING: Stamp = !THREAD;
pub(super) const TICK: Stamp = THREAD + 1;

#[derive(Default)]
pub(super) struct Order {
    pub now: Stamp,
    /// The time of the block's last barrier.
    pub barrier: Stamp,
    /// For each thread, the time of its last warp barrier with each lane of its warp.
    warp_barriers: Vec<[Stamp; LANES]>,
    /// Only a kernel that needs them has them.
    pub clocks: Option<Clocks>,
}

const HAS_CLOCKS: &str = "a kernel with such instructions has clocks";

impl Order {
    pub fn new(threads: usize, has_clocks: bool) -> Self {
        let clocks = has_clocks.then(|| Clocks::new(threads));
        Self { now: TICK, barrier: TICK, warp_barriers: vec![[NEVER; LANES]; threads], clocks }
    }

    #[inline]
    pub fn clocks(&self) -> &Clocks {
        self.clocks.as_ref().expect(HAS_CLOCKS)
    }

    pub fn clocks_mut(&mut self) -> &mut Clocks {
        self.clocks.as_mut().expect(HAS_CLOCKS)
    }

    /// Readies it for the next block.
    pub fn clear(&mut self) {
        if self.now != TICK {
            self.warp_barriers.fill([NEVER; LANES]);
        }
        (self.now, self.barrier) = (TICK, TICK);
        self.clocks = self.clocks.as_ref().map(|old| Clocks::new(old.threads()));
    }

    /// Whether an access is ordered before what a thread does now.
    #[inline]
    pub fn precedes(&self, earlier: Stamp, thread: Stamp) -> bool {
        earlier < self.barrier
            || earlier & THREAD == thread
            || ((earlier ^ thread) & WARP == 0
                && earlier < self.warp_barriers[thread as usize][earlier as usize % LANES])
            || self.clocks.as_ref().is_some_and(|clocks| clocks.precedes(earlier, thread as usize))
    }

    /// The threads whose accesses since the block's barrier are ordered before what a thread does
    /// now, each with the time up to which they are.
    pub fn since_barrier(&self, thread: Stamp) -> impl Iterator<Item = (Stamp, Stamp)> {
        let lanes = (thread & WARP..).zip(self.warp_barriers[thread as usize]);
        lanes.filter(|&(_, time)| time > self.barrier).chain([(thread, self.now)])
    }

    pub fn synchronize_block(&mut self) -> Step {
        self.barrier = self.tick()?;
        self.clocks.iter_mut().for_each(|clocks| clocks.synchronize_block(self.barrier));
        Ok(())
    }

    /// Orders the accesses of each lane in `mask` with those of its `members`.
    pub fn synchronize_warp(
        &mut self,
        first_thread: usize,
        mask: Mask,
        members: &[Mask; LANES],
    ) -> Step {
        let now = self.tick()?;
        for lane in lanes(mask) {
            let times = &mut self.warp_barriers[first_thread + lane];
            lanes(members[lane]).for_each(|member| times[member] = now);
        }
        let mut left = mask;
        while let Some(clocks) = self.clocks.as_mut().filter(|_| left != 0) {
            let (together, mut all) = (members[first(left)] & mask, Clock::default());
            clocks.release(first_thread, together, now, &mut all);
            clocks.acquire(first_thread, together, &all);
            left &= !together;
        }
        Ok(())
    }

    /// Sets what follows apart from what came before, and orders nothing.
    pub fn tick(&mut self) -> Step<Stamp> {
        self.now += TICK;
        if self.now == PENDING {
            let message = format!("the block is still going after {} barriers", PENDING / TICK);
            return fault(0, FaultKind::Deadlock, message);
        }
        Ok(self.now)
    }
}
