//! Which of a block's accesses happened before which.
//!
//! Accesses by different threads are ordered only by a barrier that both took part in: the
//! block's, or `bar.warp.sync`. So a race does not depend on the order in which warps ran.

use super::{Step, fault};
use crate::FaultKind;
use crate::registers::{LANES, Mask, lanes};

/// An access: the time, which each barrier and release advances, above the thread's number.
pub(super) type Stamp = u32;
pub(super) const THREAD: Stamp = 1023;
pub(super) const WARP: Stamp = THREAD & !31;
pub(super) const NEVER: Stamp = 0;
/// A time that never comes.
pub(super) const PENDING: Stamp = !THREAD;
const TICK: Stamp = THREAD + 1;

#[derive(Default)]
pub(super) struct Order {
    pub now: Stamp,
    /// The time of the block's last barrier.
    pub barrier: Stamp,
    /// For each thread, the time of its last warp barrier with each lane of its warp.
    warp_barriers: Vec<[Stamp; LANES]>,
}

impl Order {
    pub fn new(threads: usize) -> Self {
        Self { now: TICK, barrier: TICK, warp_barriers: vec![[NEVER; LANES]; threads] }
    }

    /// Readies it for the next block.
    pub fn clear(&mut self) {
        if self.now != TICK {
            self.warp_barriers.fill([NEVER; LANES]);
        }
        (self.now, self.barrier) = (TICK, TICK);
    }

    /// Whether an access is ordered before what a thread does now.
    #[inline]
    pub fn precedes(&self, earlier: Stamp, thread: Stamp) -> bool {
        earlier < self.barrier
            || earlier & THREAD == thread
            || ((earlier ^ thread) & WARP == 0
                && earlier < self.warp_barriers[thread as usize][earlier as usize % LANES])
    }

    /// The threads whose accesses since the block's barrier are ordered before what a thread does
    /// now, each with the time up to which they are.
    pub fn since_barrier(&self, thread: Stamp) -> impl Iterator<Item = (Stamp, Stamp)> {
        let lanes = (thread & WARP..).zip(self.warp_barriers[thread as usize]);
        lanes.filter(|&(_, time)| time > self.barrier).chain([(thread, self.now)])
    }

    pub fn synchronize_block(&mut self) -> Step {
        self.barrier = self.tick()?;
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
