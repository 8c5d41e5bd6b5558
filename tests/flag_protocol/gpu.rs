//! A link between the blocks of two GPUs, as `cuda/comm/link.cuh` has it.
//!
//! At system scope, PTX's release and acquire are those of C++, and a barrier orders a block's
//! threads as a lock would. Scopes themselves are the simulator's to check.

use std::mem::ManuallyDrop;
use std::rc::Rc;

use loom::cell::Cell;
use loom::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use loom::sync::atomic::{AtomicBool, AtomicUsize};
use loom::sync::mpsc::{Receiver, Sender, channel};

use crate::{RACE, fails, holds, together, unless};

/// The size of a model. The real numbers of slots and threads are larger, which only puts off the
/// first reuse and repeats what one thread does.
#[derive(Clone, Copy)]
struct Size {
    ranks: usize,
    threads: usize,
    slots: usize,
}

const PAIR: Size = Size { ranks: 2, threads: 1, slots: 2 };
const BLOCKS: Size = Size { ranks: 2, threads: 2, slots: 1 };
const THREE: Size = Size { ranks: 3, ..PAIR };

#[derive(Clone, Copy, PartialEq)]
enum Flaw {
    None,
    RelaxedPost,
    RelaxedTake,
    NoAcquireOfMessage,
    NoAcquireOfSlot,
    NoWaitForSlot,
    NoBarrierAfterWait,
    NoBarrierBeforeSignal,
    /// A block whose wait was aborted still does its step.
    GoesOnAfterAbort,
    /// It skips that step, but does the next call's.
    ForgetsAbort,
    NeverLooksForAbort,
}

/// The slots and `posted` are in the receiver's inbox, and `taken` is in the sender's.
#[derive(Default)]
struct Link {
    slots: Vec<Cell<usize>>,
    posted: AtomicUsize,
    taken: AtomicUsize,
}

impl Link {
    fn slot(&self, message: usize) -> &Cell<usize> {
        &self.slots[message % self.slots.len()]
    }
}

/// One thread of a block. Where a block has only one, it has both duties.
struct Thread {
    flaw: Flaw,
    has_flags: bool,
    has_data: bool,
    /// Dropping a channel after loom has found a fault would end the process.
    other: Option<ManuallyDrop<(Sender<bool>, Receiver<bool>)>>,
    /// The messages so far and whether a wait was aborted, which go on from call to call.
    received: usize,
    sent: usize,
    broken: bool,
    /// What it last acquired of the peers' counters.
    seen_posted: usize,
    seen_taken: usize,
}

impl Thread {
    fn block(threads: usize, flaw: Flaw) -> Vec<Self> {
        let thread = |has_flags, has_data, other| Self {
            flaw,
            has_flags,
            has_data,
            other,
            received: 0,
            sent: 0,
            broken: false,
            seen_posted: 0,
            seen_taken: 0,
        };
        if threads == 1 {
            return vec![thread(true, true, None)];
        }
        let (there, back) = (channel(), channel());
        vec![
            thread(true, false, Some(ManuallyDrop::new((there.0, back.1)))),
            thread(false, true, Some(ManuallyDrop::new((back.0, there.1)))),
        ]
    }

    /// Waits for the block's other thread, and tells whether both voted yes.
    fn barrier(&self, vote: bool) -> bool {
        let Some((to, from)) = self.other.as_deref() else { return vote };
        to.send(vote).unwrap();
        from.recv().unwrap() && vote
    }

    /// Whether there is a message and a free slot. The relaxed polls that come before each acquire
    /// order nothing, so they are left out.
    fn is_ready(&mut self, from: Option<&Link>, to: Option<&Link>) -> bool {
        let (flaw, received, sent) = (self.flaw, self.received, self.sent);
        if let Some(link) = from.filter(|_| self.seen_posted <= received) {
            self.seen_posted = link.posted.load(unless(flaw == Flaw::NoAcquireOfMessage, Acquire));
            if self.seen_posted <= received {
                return false;
            }
        }
        let Some(link) = to.filter(|_| flaw != Flaw::NoWaitForSlot) else { return true };
        if self.seen_taken + link.slots.len() <= sent {
            self.seen_taken = link.taken.load(unless(flaw == Flaw::NoAcquireOfSlot, Acquire));
        }
        self.seen_taken + link.slots.len() > sent
    }

    /// Takes a message from one link, or zero, and puts what `work` makes of it on the other.
    fn step(
        &mut self,
        from: Option<&Link>,
        to: Option<&Link>,
        work: impl FnOnce(usize) -> usize,
    ) -> Option<()> {
        let (flaw, received, sent) = (self.flaw, self.received, self.sent);
        (!self.broken).then_some(())?;
        let ready = !self.has_flags || self.is_ready(from, to);
        let ready = flaw == Flaw::NoBarrierAfterWait || self.barrier(ready);
        if !ready && flaw != Flaw::GoesOnAfterAbort {
            self.broken = flaw != Flaw::ForgetsAbort;
            return None;
        }

        if self.has_data {
            let value = work(from.map_or(0, |link| link.slot(received).get()));
            to.inspect(|link| link.slot(sent).set(value));
        }
        if flaw != Flaw::NoBarrierBeforeSignal {
            self.barrier(true);
        }

        self.received += usize::from(from.is_some());
        self.sent += usize::from(to.is_some());
        if self.has_flags {
            let release = |relaxed| unless(flaw == relaxed, Release);
            to.inspect(|link| link.posted.store(self.sent, release(Flaw::RelaxedPost)));
            from.inspect(|link| link.taken.store(self.received, release(Flaw::RelaxedTake)));
        }
        Some(())
    }
}

/// Runs a kernel on one block of each GPU. Link `r` leads from rank `r` to the next.
fn launch(
    Size { ranks, threads, slots }: Size,
    flaw: Flaw,
    kernel: impl Fn(usize, &mut Thread, &[Link]) -> Option<()> + Copy + 'static,
) -> Option<()> {
    let link = |_| Link { slots: (0..slots).map(|_| Cell::new(0)).collect(), ..Link::default() };
    let links: Rc<[Link]> = (0..ranks).map(link).collect();
    let block = |rank| Thread::block(threads, flaw).into_iter().map(move |thread| (rank, thread));
    together((0..ranks).flat_map(block).map(|(rank, mut thread)| {
        let links = Rc::clone(&links);
        move || kernel(rank, &mut thread, &links)
    }))
}

fn expect(wanted: usize) -> impl FnOnce(usize) -> usize {
    move |value| {
        assert_eq!(value, wanted, "the wrong message");
        value
    }
}

/// Broadcasts down a chain. Nothing comes back but the free slots, so the root can be calls ahead.
fn chain(size: Size, calls: usize, flaw: Flaw) -> Option<()> {
    launch(size, flaw, move |rank, thread, links| {
        let to = (rank + 1 < size.ranks).then(|| &links[rank]);
        let ends = (1..=calls).map(|call| match rank {
            0 => thread.step(None, to, |_| call),
            _ => thread.step(Some(&links[rank - 1]), to, expect(call)),
        });
        // Calls that are already queued run after an abort too.
        (ends.flatten().count() == calls).then_some(())
    })
}

/// Goes round a ring: `ranks - 1` hops make a reduce-scatter, and twice as many an all-reduce. Each
/// rank has a bit of its own in each part, so a sum shows what is in it.
fn ring(size: Size, hops: usize, calls: usize, flaw: Flaw) -> Option<()> {
    let ranks = size.ranks;
    launch(size, flaw, move |rank, thread, links| {
        for (call, hop) in (0..calls).flat_map(|call| (0..=hops).map(move |hop| (call, hop))) {
            let from = (hop > 0).then(|| &links[(rank + ranks - 1) % ranks]);
            let to = (hop < hops).then(|| &links[rank]);
            let shift = (call * ranks + (rank + 2 * ranks - hop) % ranks) * ranks;
            thread.step(from, to, |partial| {
                let value = partial + (usize::from(hop < ranks) << (shift + rank));
                if hop + 1 < ranks { value } else { expect(((1 << ranks) - 1) << shift)(value) }
            })?;
        }
        Some(())
    })
}

#[test]
fn a_slot_is_reused_only_once_it_is_free() {
    holds(|| chain(PAIR, 4, Flaw::None));
}

#[test]
fn one_threads_flags_stand_for_its_whole_block() {
    holds(|| chain(BLOCKS, 2, Flaw::None));
}

#[test]
fn a_step_can_receive_and_send() {
    holds(|| chain(Size { slots: 1, ..THREE }, 2, Flaw::None));
    holds(|| ring(PAIR, 2, 1, Flaw::None));
    holds(|| ring(THREE, 2, 1, Flaw::None));
}

#[test]
fn a_ring_reuses_its_slots_in_the_next_call() {
    holds(|| ring(PAIR, 1, 3, Flaw::None));
}

#[test]
fn a_ring_of_single_slots_deadlocks() {
    fails("no order runs to the end", || ring(Size { slots: 1, ..PAIR }, 2, 1, Flaw::None));
}

#[test]
fn each_release_and_acquire_is_needed() {
    use Flaw::*;
    for flaw in [RelaxedPost, RelaxedTake, NoAcquireOfMessage, NoAcquireOfSlot] {
        fails(RACE, move || chain(PAIR, 3, flaw));
    }
    fails(RACE, || ring(THREE, 2, 1, RelaxedPost));
}

#[test]
fn each_wait_and_barrier_is_needed() {
    fails(RACE, || chain(PAIR, 3, Flaw::NoWaitForSlot));
    fails(RACE, || chain(BLOCKS, 1, Flaw::NoBarrierAfterWait));
    fails(RACE, || chain(BLOCKS, 1, Flaw::NoBarrierBeforeSignal));
}

#[test]
fn an_aborted_block_must_touch_no_slot_again() {
    fails(RACE, || chain(PAIR, 3, Flaw::GoesOnAfterAbort));
    fails("the wrong message", || chain(PAIR, 4, Flaw::ForgetsAbort));
}

/// A real spin, for a peer that has died, while the host's watchdog raises the abort word.
fn dead_peer(flaw: Flaw) -> Option<()> {
    let shared = Rc::new((Link::default(), AtomicBool::new(false)));
    together([true, false].map(|is_block| {
        let shared = Rc::clone(&shared);
        move || {
            let (link, abort) = &*shared;
            if !is_block {
                abort.store(true, Relaxed);
                return Some(());
            }
            while link.posted.load(Relaxed) == 0 {
                if flaw != Flaw::NeverLooksForAbort && abort.load(Relaxed) {
                    return Some(());
                }
                loom::thread::yield_now();
            }
            None
        }
    }))
}

#[test]
fn an_abort_ends_a_spin() {
    holds(|| dead_peer(Flaw::None));
    fails("exceeded maximum number of branches", || dead_peer(Flaw::NeverLooksForAbort));
}
