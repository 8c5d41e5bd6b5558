//! Global memory during a launch, with a record of its stores that finds races in it.
//!
//! Blocks run one after another here, so a stray store could be hidden by the right one that
//! follows it, where a GPU might take them in either order. Loads are not recorded: one that runs
//! before the store that it races with goes unseen.

use std::ops::Range;

use super::access::Addresses;
use super::order::{Order, Stamp, THREAD};
use super::{Step, fault};
use crate::program::{Coherence, Program};
use crate::ptx::Space;
use crate::registers::{LANES, Mask, lanes};
use crate::{Fault, FaultKind, Memory};

pub(super) struct Global<'a> {
    memory: &'a mut Memory,
    /// The allocations that this launch has stored to.
    records: Vec<Record>,
    /// A cell has `1 << shift` bytes: as many as the kernel's smallest access.
    shift: u32,
    /// The running block's number, from 1, in the upper half.
    block: u64,
}

struct Record {
    addresses: Range<u64>,
    /// For each cell, the block and the stamp of the last store, or 0.
    stores: Vec<u64>,
}

impl Record {
    #[inline]
    fn cells(&mut self, address: u64, len: usize, shift: u32) -> &mut [u64] {
        let offset = (address - self.addresses.start) as usize;
        &mut self.stores[offset >> shift..=(offset + len - 1) >> shift]
    }
}

impl<'a> Global<'a> {
    pub fn new(program: &Program, memory: &'a mut Memory) -> Self {
        let shift = program.smallest_access(Space::Global).ilog2();
        Self { memory, records: Vec::new(), shift, block: 0 }
    }

    pub fn start_block(&mut self) {
        self.block = self.block.wrapping_add(1 << 32);
    }

    /// One lane's aligned load. [`Self::check_loads`] must follow.
    #[inline(always)]
    pub fn load(&mut self, lane: usize, address: u64, bytes: &mut [u8]) -> Step {
        in_lane(lane, self.memory.load(address, bytes))
    }

    /// Checks a warp's loads against the stores of this launch.
    pub fn check_loads(
        &mut self,
        order: &Order,
        (first_thread, mask): (usize, Mask),
        addresses: &Addresses,
        len: usize,
        coherence: Coherence,
    ) -> Step {
        for record in self.records.iter_mut().filter(|_| coherence != Coherence::Volatile) {
            for lane in lanes(mask) {
                if !record.addresses.contains(&addresses[lane]) {
                    continue;
                }
                let len = len.min((record.addresses.end - addresses[lane]) as usize);
                for &mut store in record.cells(addresses[lane], len, self.shift) {
                    check(order, self.block, store, first_thread + lane)?;
                    if store != 0 && coherence == Coherence::ReadOnly {
                        let message = "this launch wrote what it reads through the read-only cache";
                        return fault(lane, FaultKind::Race, message);
                    }
                }
            }
        }
        Ok(())
    }

    /// One thread's aligned store.
    #[inline(always)]
    pub fn store(
        &mut self,
        order: &Order,
        thread: usize,
        address: u64,
        bytes: &[u8],
        coherence: Coherence,
    ) -> Step {
        let changed = in_lane(thread % LANES, self.memory.store(address, bytes))?;
        if coherence == Coherence::Volatile {
            return Ok(());
        }
        let known = self.records.iter().position(|record| record.addresses.contains(&address));
        let index = known.unwrap_or_else(|| self.add_record(address));
        for store in self.records[index].cells(address, bytes.len(), self.shift) {
            // Stores of the same value give the same result in any order.
            if changed {
                check(order, self.block, *store, thread)?;
            }
            *store = self.block | u64::from(order.now | thread as Stamp);
        }
        Ok(())
    }

    #[cold]
    fn add_record(&mut self, address: u64) -> usize {
        let addresses = self.memory.allocation(address).expect("the store was within bounds");
        let cells = (addresses.end - addresses.start).div_ceil(1 << self.shift);
        self.records.push(Record { addresses, stores: vec![0; cells as usize] });
        self.records.len() - 1
    }
}

/// Checks that a store, if there was one, is ordered before what a thread of a block does now.
#[inline(always)]
fn check(order: &Order, block: u64, store: u64, thread: usize) -> Step {
    let same_block = (store ^ block) >> 32 == 0;
    if store == 0 || (same_block && order.precedes(store as Stamp, thread as Stamp)) {
        return Ok(());
    }
    race(store, thread)
}

#[cold]
fn race(store: u64, thread: usize) -> Step {
    let (other, block) = (store as Stamp & THREAD, (store >> 32).wrapping_sub(1));
    let message = format!(
        "thread {other} of block {block} wrote these global bytes, with no barrier between them"
    );
    fault(thread % LANES, FaultKind::Race, message)
}

#[inline(always)]
fn in_lane<T>(lane: usize, outcome: Result<T, Fault>) -> Step<T> {
    outcome.or_else(|Fault { kind, message, .. }| fault(lane, kind, message))
}
