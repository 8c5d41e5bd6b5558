//! What the threads of a block know of other devices' accesses, and pass on when they release.
//!
//! A thread learns by an acquire, or by a relaxed load and then a fence. The others learn from it
//! at a barrier. A release passes on all that the thread knows, and the accesses of its own block
//! that are ordered before it.

use super::order::{Order, Stamp, THREAD};
use crate::ledger::{Actor, Clock, Point, Ticket};

#[derive(Default)]
pub(super) struct Knowledge {
    /// What every thread knows.
    common: Clock,
    /// What each thread has acquired since the last barrier, with the stamp of its first acquire.
    acquired: Vec<(Stamp, Clock)>,
    /// What each thread's relaxed loads have met, which its next fence acquires.
    observed: Vec<(Stamp, Clock)>,
    /// What each thread's last fence released, which its relaxed stores pass on.
    fenced: Vec<(Stamp, Clock)>,
    /// When the block last used data that has a ledger.
    pub last_access: Stamp,
    /// Its ticket in each window's ledger.
    pub tickets: Vec<Option<Ticket>>,
}

impl Knowledge {
    /// Adds all that the block learned to `learned`, and readies this for the next block.
    pub fn retire(&mut self, learned: &mut Clock) {
        self.pass_barrier();
        learned.join(&self.common);
        self.common.clear();
        self.observed.clear();
        self.fenced.clear();
        self.tickets.clear();
        self.last_access = 0;
    }

    pub fn pass_barrier(&mut self) {
        let acquired = self.acquired.iter().flat_map(|(_, clock)| clock.points());
        self.common.extend(acquired.copied());
        self.acquired.clear();
    }

    pub fn acquire(&mut self, order: &Order, thread: Stamp, clock: &Clock) {
        entry(&mut self.acquired, order.now | thread).join(clock);
    }

    pub fn observe(&mut self, thread: Stamp, clock: &Clock) {
        entry(&mut self.observed, thread).join(clock);
    }

    /// The acquiring half of a fence.
    pub fn acquire_observed(&mut self, order: &Order, thread: Stamp) {
        if let Some(index) = self.observed.iter().position(|(of, _)| *of == thread) {
            let (_, clock) = self.observed.swap_remove(index);
            self.acquire(order, thread, &clock);
        }
    }

    pub fn set_fenced(&mut self, thread: Stamp, clock: Clock) {
        *entry(&mut self.fenced, thread) = clock;
    }

    pub fn fenced(&self, thread: Stamp) -> Option<&Clock> {
        self.fenced.iter().find(|(of, _)| *of == thread).map(|(_, clock)| clock)
    }

    /// Whether a thread knows an actor's access to be over.
    #[inline]
    pub fn covers(&self, order: &Order, thread: Stamp, actor: Actor, access: Stamp) -> bool {
        self.clocks(order, thread)
            .any(|clock| clock.covers(actor, (access & THREAD) as u16, access))
    }

    /// What a release by a thread of this block, which is `actor`, passes on.
    pub fn release(&self, order: &Order, thread: Stamp, actor: Actor, inherited: &Clock) -> Clock {
        let mut points = vec![Point { actor, thread: None, before: order.barrier }];
        if self.last_access >= order.barrier {
            let point = |(thread, before)| Point { actor, thread: Some(thread as u16), before };
            points.extend(order.since_barrier(thread).map(point));
        }
        let known = self.clocks(order, thread).flat_map(Clock::points).copied();
        let mut clock = inherited.clone();
        clock.extend(known.chain(points));
        clock
    }

    #[inline]
    fn clocks(&self, order: &Order, thread: Stamp) -> impl Iterator<Item = &Clock> {
        let visible = self.acquired.iter().filter(move |(at, _)| order.precedes(*at, thread));
        std::iter::once(&self.common).chain(visible.map(|(_, clock)| clock))
    }
}

/// The clock of a stamp's thread, which is added under that stamp if it has none.
fn entry(clocks: &mut Vec<(Stamp, Clock)>, stamp: Stamp) -> &mut Clock {
    let known = clocks.iter().position(|(other, _)| (other ^ stamp) & THREAD == 0);
    let index = known.unwrap_or_else(|| {
        clocks.push((stamp, Clock::default()));
        clocks.len() - 1
    });
    &mut clocks[index].1
}
