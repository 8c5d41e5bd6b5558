//! CPU ranks: messages (`src/comm/shm/transfer.rs`), the entries by which ranks agree on a call
//! (`agree.rs`), and the look for a failure that ends a call (`lane.rs`).

use std::rc::Rc;

use loom::cell::Cell;
use loom::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use loom::sync::atomic::{AtomicBool, AtomicUsize, fence};

use crate::{RACE, fails, holds, together, unless};

/// The real number is larger, which only puts off the first reuse.
const SLOTS: usize = 2;

#[derive(Clone, Copy, PartialEq)]
enum Flaw {
    None,
    RelaxedPost,
    RelaxedPeek,
    RelaxedRelease,
    RelaxedAwait,
    NoWaitForSlot,
    NoWaitForLentBuffer,
    OneEntry,
    RelaxedAnnouncement,
    NoFenceAfterAbort,
    NoFenceBeforeCheck,
}

#[derive(Default)]
struct Channel {
    posted: AtomicUsize,
    places: [AtomicUsize; SLOTS],
    taken: AtomicUsize,
}

/// One sender's memory, and its channel to each reader.
#[derive(Default)]
struct Lane {
    /// The staging slots, and then a buffer of the caller's.
    memory: [Cell<usize>; SLOTS + 1],
    channels: Vec<Channel>,
}

impl Lane {
    const BUFFER: usize = SLOTS;

    /// Stages all the messages but the last, which it lends from the caller's buffer.
    fn send(&self, messages: usize, flaw: Flaw) -> Option<()> {
        let await_readers = |ticket| {
            let ordering = unless(flaw == Flaw::RelaxedAwait, Acquire);
            self.channels.iter().all(|channel| channel.taken.load(ordering) >= ticket).then_some(())
        };
        for message in 0..messages {
            if message >= SLOTS && flaw != Flaw::NoWaitForSlot {
                await_readers(message + 1 - SLOTS)?;
            }
            let place = if message + 1 == messages { Self::BUFFER } else { message % SLOTS };
            self.memory[place].set(message + 1);
            for channel in &self.channels {
                channel.places[message % SLOTS].store(place, Relaxed);
                channel.posted.store(message + 1, unless(flaw == Flaw::RelaxedPost, Release));
            }
        }
        if flaw != Flaw::NoWaitForLentBuffer {
            await_readers(messages)?;
        }
        // The call has returned, so the buffer is the caller's again.
        self.memory[Self::BUFFER].set(0);
        Some(())
    }

    fn read(&self, reader: usize, messages: usize, flaw: Flaw) -> Option<()> {
        let channel = &self.channels[reader];
        for message in 0..messages {
            let posted = channel.posted.load(unless(flaw == Flaw::RelaxedPeek, Acquire));
            (posted > message).then_some(())?;
            let place = channel.places[message % SLOTS].load(Relaxed);
            assert_eq!(self.memory[place].get(), message + 1, "the wrong message");
            channel.taken.store(message + 1, unless(flaw == Flaw::RelaxedRelease, Release));
        }
        Some(())
    }
}

fn messages(readers: usize, messages: usize, flaw: Flaw) -> Option<()> {
    let channels = (0..readers).map(|_| Channel::default()).collect();
    let lane = Rc::new(Lane { channels, ..Lane::default() });
    together((0..=readers).map(|rank| {
        let lane = Rc::clone(&lane);
        move || match rank {
            0 => lane.send(messages, flaw),
            _ => lane.read(rank - 1, messages, flaw),
        }
    }))
}

#[test]
fn slots_and_lent_buffers_are_reused_only_once_they_are_read() {
    holds(|| messages(1, SLOTS + 2, Flaw::None));
    holds(|| messages(2, 2, Flaw::None));
}

#[test]
fn messages_need_each_ordering_and_each_wait() {
    for flaw in [Flaw::RelaxedPost, Flaw::RelaxedPeek, Flaw::RelaxedRelease, Flaw::RelaxedAwait] {
        fails(RACE, move || messages(1, SLOTS + 2, flaw));
    }
    fails(RACE, || messages(1, SLOTS + 2, Flaw::NoWaitForSlot));
    fails(RACE, || messages(1, 1, Flaw::NoWaitForLentBuffer));
}

#[derive(Default)]
struct Entry {
    sequence: AtomicUsize,
    call: Cell<usize>,
}

fn agreement(ranks: usize, calls: usize, flaw: Flaw) -> Option<()> {
    let seats: Rc<[[Entry; 2]]> = (0..ranks).map(|_| Default::default()).collect();
    together((0..ranks).map(|rank| {
        let seats = Rc::clone(&seats);
        move || {
            for sequence in 1..=calls {
                let turn = if flaw == Flaw::OneEntry { 0 } else { sequence % 2 };
                let (own, ordering) =
                    (&seats[rank][turn], unless(flaw == Flaw::RelaxedAnnouncement, Release));
                own.call.set(sequence);
                own.sequence.store(sequence, ordering);
                for peer in (0..ranks).filter(|&peer| peer != rank) {
                    let entered = seats[peer][turn].sequence.load(Acquire);
                    assert!(entered <= sequence, "a call was missed, so this rank would hang");
                    (entered == sequence).then_some(())?;
                }
                assert!(seats.iter().all(|entries| entries[turn].call.get() == sequence));
            }
            Some(())
        }
    }))
}

#[test]
fn two_entries_that_take_turns_are_enough() {
    holds(|| agreement(2, 5, Flaw::None));
}

#[test]
fn one_entry_is_not_enough_and_neither_is_a_relaxed_one() {
    fails(RACE, || agreement(2, 2, Flaw::OneEntry));
    fails(RACE, || agreement(2, 1, Flaw::RelaxedAnnouncement));
}

/// A rank fails the group and changes the buffer that it had lent, while a peer reads that.
fn abandoned_buffer(flaw: Flaw) -> Option<()> {
    let shared = Rc::new((AtomicBool::new(false), AtomicBool::new(false)));
    together([true, false].map(|lends| {
        let shared = Rc::clone(&shared);
        move || {
            let (failed, changed) = &*shared;
            if lends {
                failed.store(true, SeqCst);
                if flaw != Flaw::NoFenceAfterAbort {
                    fence(SeqCst);
                }
                changed.store(true, Relaxed);
            } else {
                let torn = changed.load(Relaxed);
                if flaw != Flaw::NoFenceBeforeCheck {
                    fence(Acquire);
                }
                assert!(failed.load(Acquire) || !torn, "a torn read passed for a result");
            }
            Some(())
        }
    }))
}

#[test]
fn a_call_that_read_an_abandoned_buffer_fails() {
    holds(|| abandoned_buffer(Flaw::None));
    fails("a torn read", || abandoned_buffer(Flaw::NoFenceAfterAbort));
    fails("a torn read", || abandoned_buffer(Flaw::NoFenceBeforeCheck));
}
