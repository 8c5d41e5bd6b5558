//! The checks on data that several devices can reach.
//!
//! An access is ordered after another device's if a chain of releases and acquires leads from that
//! one to it, or if that one's launch had ended before its own began. Hosts can order launches in
//! ways that the simulator does not see, so it takes any that did not overlap to be ordered.

use std::sync::atomic::{Ordering, fence};

use super::data::Bytes;
use super::{Global, Lanes, stores};
use crate::FaultKind;
use crate::ledger::{Entry, Ledger, Ticket, Visitor};
use crate::memory::CHUNK;
use crate::program::Coherence;
use crate::registers::{LANES, lanes};
use crate::run::block::Block;
use crate::run::order::{Stamp, THREAD};
use crate::run::{Step, fault};

#[derive(Clone, Copy)]
pub(super) enum Use<'a> {
    /// A load that was just made.
    Load(Coherence),
    /// A store that is about to be made.
    Store(Coherence, &'a Bytes),
}

/// An earlier access that nothing orders before the present one.
pub(super) struct Conflict {
    pub entry: Entry,
    pub visitor: Visitor,
    /// Whether it is of another device, rather than of this launch.
    pub foreign: bool,
}

impl Conflict {
    /// The fault of a thread that meets what the other `did`.
    #[cold]
    pub fn fault(&self, thread: Stamp, kind: FaultKind, did: &str, cure: &str) -> Step {
        let Visitor { actor, ordinal, .. } = self.visitor;
        let (other, block) = (self.entry.stamp() & THREAD, actor.block);
        let message = format!("thread {other} of block {block} on GPU {ordinal} {did}, {cure}");
        fault(thread as usize % LANES, kind, message)
    }

    #[cold]
    pub fn unordered(&self, thread: Stamp, did: &str) -> Step {
        let cure = "and no release and acquire at system scope come between";
        self.fault(thread, FaultKind::Unordered, did, cure)
    }

    /// The fault of a data access that meets a store.
    #[cold]
    fn with_store(&self, thread: Stamp) -> Step {
        if !self.foreign {
            stores::race(self.visitor.actor.block, self.entry.stamp(), thread)
        } else if self.entry.is_flag() {
            let cure = "so this access needs `.sys` too";
            self.fault(thread, FaultKind::Scope, "stored these bytes as a flag", cure)
        } else {
            self.unordered(thread, "stored these bytes")
        }
    }
}

impl Global<'_> {
    /// Checks a warp's access against the ledger of its window, and notes it there.
    #[inline(never)]
    pub(super) fn cross(&mut self, block: &mut Block, index: usize, part: Lanes, how: Use) -> Step {
        let ticket = self.ticket(block, index);
        block.knowledge.last_access = block.order.now;
        let (window, block) = (&self.windows[index], &*block);
        let region = &*window.mapping.region;
        let Some(ledger) = region.ledger.get() else { return Ok(()) };
        // A store is noted before it is made, so whoever has loaded its bytes finds the note.
        fence(Ordering::Acquire);
        for lane in lanes(part.mask) {
            let (offset, thread) = (window.offset(part.addresses[lane]), part.thread(lane));
            let cell = ledger.cell(offset, part.len);
            let conflict = |entry| self.conflict(block, ledger, entry?, thread);
            match how {
                Use::Load(coherence) => {
                    let counts = |met: &Conflict| met.foreign || coherence != Coherence::Volatile;
                    if let Some(store) = conflict(cell.last_store()).filter(counts) {
                        return store.with_store(thread);
                    }
                    if coherence == Coherence::ReadOnly && self.is_own(ledger, cell.last_store()) {
                        return stores::stale_cache(thread);
                    }
                    cell.note_load(ticket, block.order.now | thread);
                }
                Use::Store(coherence, data) => {
                    let changes = || {
                        let old = &mut [0; CHUNK][..part.len];
                        region.read(offset, old);
                        coherence != Coherence::Volatile && *old != data[lane][..part.len]
                    };
                    if let Some(load) = conflict(cell.last_load()).filter(|met| met.foreign) {
                        return load.unordered(thread, "loaded these bytes");
                    }
                    let counts = |met: &Conflict| met.foreign || changes();
                    if let Some(store) = conflict(cell.last_store()).filter(counts) {
                        return store.with_store(thread);
                    }
                    cell.note_store(ticket, block.order.now | thread, false);
                }
            }
        }
        fence(Ordering::Release);
        Ok(())
    }

    /// The block's ticket in the ledger of a window.
    pub(super) fn ticket(&mut self, block: &mut Block, index: usize) -> Ticket {
        let (actor, window) = (self.actor(block), &mut self.windows[index]);
        let Some(ledger) = window.mapping.region.ledger.get() else { return 0 };
        let tickets = &mut block.knowledge.tickets;
        tickets.resize(tickets.len().max(index + 1), None);
        *tickets[index].get_or_insert_with(|| {
            let ticket = ledger.admit(actor, self.memory.device.ordinal);
            window.tickets.push(ticket);
            ticket
        })
    }

    /// An earlier access, unless it is ordered before what a thread does now.
    #[inline]
    pub(super) fn conflict(
        &self,
        block: &Block,
        ledger: &Ledger,
        entry: Entry,
        thread: Stamp,
    ) -> Option<Conflict> {
        let visitor = ledger.visitor(entry.ticket())?;
        let (other, own, stamp) = (visitor.actor, self.actor(block), entry.stamp());
        let foreign = other.device != own.device;
        let ordered = (!foreign && other.launch != own.launch)
            || (other == own && block.order.precedes(stamp, thread))
            || visitor.ended.is_some_and(|ended| ended < self.began)
            || block.knowledge.covers(&block.order, thread, other, stamp)
            || (foreign && self.inherited.covers(other, (stamp & THREAD) as u16, stamp));
        (!ordered).then_some(Conflict { entry, visitor, foreign })
    }

    /// Whether there is a store, and this launch made it.
    fn is_own(&self, ledger: &Ledger, store: Option<Entry>) -> bool {
        store.and_then(|store| ledger.visitor(store.ticket())).is_some_and(
            |Visitor { actor, .. }| {
                (actor.device, actor.launch) == (self.memory.device.id, self.launch)
            },
        )
    }
}
