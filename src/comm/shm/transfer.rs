//! Runs a schedule's steps as messages in shared memory.

use std::marker::PhantomData;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::heap::Region;
use super::lane::Lane;
use super::layout::{SLOT_BYTES, SLOTS};
use super::{bypass, peer_error};
use crate::Result;
use crate::comm::MAX_RANKS;
use crate::comm::call::{Call, Counts};
use crate::comm::reduce::{Fold, Operand, partial_size};
use crate::comm::schedule::{Part, Peers, Run, Schedule, Step};
use crate::tensor::Element;

/// Set in a message's place if it holds partial results and not elements.
const PARTIAL: u64 = 1 << 63;

/// A call's input and output, which are the same array or do not overlap.
pub(in crate::comm) struct Arrays<'a> {
    input: *const [u8],
    output: *mut [u8],
    width: usize,
    borrow: PhantomData<&'a mut [u8]>,
}

impl<'a> Arrays<'a> {
    pub fn new<T: Element>(input: &'a [T], output: &'a mut [T]) -> Self {
        Self::of_bytes(
            bytemuck::cast_slice(input),
            bytemuck::cast_slice_mut(output),
            size_of::<T>(),
        )
    }

    /// Arrays of elements that take `width` bytes each.
    pub fn of_bytes(input: &'a [u8], output: &'a mut [u8], width: usize) -> Self {
        assert!((input.as_ptr().addr() | output.as_ptr().addr()).is_multiple_of(width));
        Self { input, output, width, borrow: PhantomData }
    }

    pub fn in_place<T: Element>(data: &'a mut [T]) -> Self {
        let data: *mut [u8] = bytemuck::cast_slice_mut::<T, u8>(data);
        Self { input: data, output: data, width: size_of::<T>(), borrow: PhantomData }
    }

    fn input(&self, part: &Part) -> *mut u8 {
        assert!(part.end * self.width <= self.input.len());
        self.input.cast::<u8>().cast_mut().wrapping_add(part.start * self.width)
    }

    fn output(&self, part: &Part) -> *mut u8 {
        assert!(part.end * self.width <= self.output.len());
        self.output.cast::<u8>().wrapping_add(part.start * self.width)
    }
}

/// What a rank remembers of its messages.
pub(super) struct Traffic {
    pub sent_bytes: u64,
    /// The slot that the next message takes. One that is read in place takes a slot too, though
    /// not its bytes, so that no channel has more than [`SLOTS`] messages unread.
    next_slot: usize,
    readers: [Peers; SLOTS],
    links: Vec<Link>,
}

#[derive(Clone, Default)]
struct Link {
    posted: u64,
    taken: u64,
    /// For each slot, how many messages the peer has taken once it is done with that slot.
    tickets: [u64; SLOTS],
    /// Keeps the peer's buffer mapped while this rank reads it.
    reading: Option<Arc<Region>>,
}

impl Traffic {
    pub fn new(size: usize) -> Self {
        let links = vec![Link::default(); size];
        Self { sent_bytes: 0, next_slot: 0, readers: Default::default(), links }
    }
}

impl Lane {
    /// Runs one collective, whose steps `steps` gives.
    pub fn run(
        &mut self,
        call: Call,
        counts: Counts,
        arrays: Arrays,
        steps: impl FnOnce(Schedule, Run) -> Result<()>,
    ) -> Result<()> {
        assert_eq!(arrays.width, call.dtype.size());
        let chunk = SLOT_BYTES / partial_size(call.dtype);
        let schedule = Schedule { rank: self.rank(), size: self.size(), chunk };
        let place = self.group.heap.place(arrays.input.cast(), arrays.input.len());
        // With more ranks, most of what arrives is passed on, and should stay in the cache for that.
        let bypasses = place.is_some() && self.size() == 2 && bypass::pays(arrays.output.len());
        self.call(call, counts, |lane| {
            let mut transfer = Transfer { lane, call, arrays, place, lent: false, bypasses };
            steps(schedule, &mut |step| transfer.step(step))?;
            match transfer.lent {
                true => (0..SLOTS).try_for_each(|slot| lane.await_readers(slot)),
                false => Ok(()),
            }
        })
    }

    /// Waits until the last message in a slot has been read.
    fn await_readers(&mut self, slot: usize) -> Result<()> {
        for peer in self.others(self.traffic.readers[slot].clone()) {
            let ticket = self.traffic.links[peer].tickets[slot];
            self.wait(peer, |lane| {
                lane.memory.channel(lane.rank(), peer).taken.0.load(Acquire) >= ticket
            })?;
        }
        self.traffic.readers[slot] = 0..0;
        Ok(())
    }

    /// Waits for the next slot to be free, and returns its place and address.
    fn free_slot(&mut self, bytes: usize) -> Result<(u64, *mut u8)> {
        assert!(bytes <= SLOT_BYTES);
        self.await_readers(self.traffic.next_slot)?;
        Ok(self.memory.slot(self.rank(), self.traffic.next_slot))
    }

    /// Tells peers where a message lies, and takes the slot that `free_slot` freed.
    fn post(&mut self, place: u64, bytes: usize, to: Peers) {
        let slot = self.traffic.next_slot;
        for peer in self.others(to.clone()) {
            let outbox = &self.memory.channel(self.rank(), peer).outbox.0;
            let link = &mut self.traffic.links[peer];
            outbox.places[link.posted as usize % SLOTS].store(place, Relaxed);
            link.posted += 1;
            link.tickets[slot] = link.posted;
            outbox.posted.store(link.posted, Release);
            self.traffic.sent_bytes += bytes as u64;
        }
        self.traffic.readers[slot] = to.clone();
        self.traffic.next_slot = (slot + 1) % SLOTS;
        self.wake(to);
    }

    /// Waits for a peer's next message, of `len` values. It is readable until `release`.
    fn peek(&mut self, peer: usize, call: &Call, len: usize) -> Result<Operand> {
        let (rank, taken) = (self.rank(), self.traffic.links[peer].taken);
        self.wait(peer, |lane| {
            lane.memory.channel(peer, rank).outbox.0.posted.load(Acquire) > taken
        })?;
        let place =
            self.memory.channel(peer, rank).outbox.0.places[taken as usize % SLOTS].load(Relaxed);
        let (place, partial) = (place & !PARTIAL, place & PARTIAL != 0);
        let bytes = len * if partial { partial_size(call.dtype) } else { call.dtype.size() };
        if let Some(address) = self.memory.address(place, bytes) {
            return Ok(Operand { address, partial });
        }
        let (address, region) = self.group.heap.address(place, bytes).ok_or_else(|| {
            let peer = self.group.names[peer];
            self.give_up(&peer_error(format!("rank {peer} sent from a buffer that is gone")))
        })?;
        self.traffic.links[peer].reading = Some(region);
        Ok(Operand { address, partial })
    }

    fn release(&mut self, from: Peers) {
        for peer in self.others(from.clone()) {
            let channel = self.memory.channel(peer, self.rank());
            let link = &mut self.traffic.links[peer];
            link.reading = None;
            link.taken += 1;
            channel.taken.0.store(link.taken, Release);
        }
        self.wake(from);
    }
}

/// One call in progress.
struct Transfer<'a> {
    lane: &'a mut Lane,
    call: Call,
    arrays: Arrays<'a>,
    /// The input's place in the file, if peers can read it there.
    place: Option<u64>,
    /// Whether they have been told to.
    lent: bool,
    /// Whether what it receives goes past the cache.
    bypasses: bool,
}

impl Transfer<'_> {
    fn step(&mut self, step: Step) -> Result<()> {
        let (Step::Send { part, .. }
        | Step::SendCopy { part, .. }
        | Step::Receive { part, .. }
        | Step::ReduceSend { part, .. }
        | Step::Reduce { part, .. }) = &step;
        if part.is_empty() {
            return Ok(());
        }
        match step {
            Step::Send { part, to } => match self.place {
                Some(place) => self.lend(place, &part, to),
                None => self.stage(&part, to),
            },
            Step::SendCopy { part, to } => self.stage(&part, to),
            Step::Receive { part, from } => self.receive(&part, from),
            Step::ReduceSend { part, from, to } => {
                let bytes = part.len() * partial_size(self.call.dtype);
                let (place, address) = self.lane.free_slot(bytes)?;
                self.reduce(&part, from, Operand { address, partial: true })?;
                self.lane.post(place | PARTIAL, bytes, to..to + 1);
                Ok(())
            }
            Step::Reduce { part, from, at } => {
                let address = self.arrays.output(&(at..at + part.len()));
                self.reduce(&part, from, Operand { address, partial: false })
            }
        }
    }

    fn lend(&mut self, input: u64, part: &Part, to: Peers) -> Result<()> {
        let width = self.arrays.width;
        self.lane.free_slot(0)?;
        self.lent = true;
        self.lane.post(input + (part.start * width) as u64, part.len() * width, to);
        Ok(())
    }

    fn stage(&mut self, part: &Part, to: Peers) -> Result<()> {
        let bytes = part.len() * self.arrays.width;
        let (place, slot) = self.lane.free_slot(bytes)?;
        // SAFETY: the part is in the input, and fits the slot, which no peer is reading.
        unsafe { slot.copy_from_nonoverlapping(self.arrays.input(part), bytes) };
        self.lane.post(place, bytes, to);
        Ok(())
    }

    fn receive(&mut self, part: &Part, from: usize) -> Result<()> {
        let message = self.lane.peek(from, &self.call, part.len())?;
        let (to, bytes) = (self.arrays.output(part), part.len() * self.arrays.width);
        // SAFETY: the part is in the output, and `peek` found that many bytes of the peer's mapped.
        unsafe {
            match self.bypasses {
                true => bypass::copy(message.address, to, bytes),
                false => to.copy_from_nonoverlapping(message.address, bytes),
            }
        }
        self.lane.release(from..from + 1);
        Ok(())
    }

    fn reduce(&mut self, part: &Part, from: Peers, result: Operand) -> Result<()> {
        /// Room for a ring's or a tree's operands, without clearing a list for every rank.
        const FEW: usize = 8;
        match from.len() < FEW {
            true => self.reduce_with(&mut [Operand::NONE; FEW], part, from, result),
            false => self.reduce_with(&mut [Operand::NONE; MAX_RANKS], part, from, result),
        }
    }

    fn reduce_with(
        &mut self,
        operands: &mut [Operand],
        part: &Part,
        from: Peers,
        result: Operand,
    ) -> Result<()> {
        let (rank, ranks, len) = (self.lane.rank(), self.lane.size(), part.len());
        let (before, after) = (from.start..from.end.min(rank), from.start.max(rank + 1)..from.end);
        let operands = &mut operands[..before.len() + 1 + after.len()];
        for (operand, source) in operands.iter_mut().zip(before.chain([rank]).chain(after)) {
            *operand = match source == rank {
                true => Operand { address: self.arrays.input(part), partial: false },
                false => self.lane.peek(source, &self.call, len)?,
            };
        }
        let Call { dtype, reduction, .. } = self.call;
        // SAFETY: every operand was checked to hold `len` values, and comes from an array of their
        // type or from an aligned slot. The result is a free slot or a checked part of the output,
        // which is the very part of the input or apart from it.
        unsafe { Fold { dtype, reduction, ranks, len, operands, result }.run() };
        self.lane.release(from);
        Ok(())
    }
}
