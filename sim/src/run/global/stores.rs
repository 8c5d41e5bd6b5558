//! A record of a launch's stores to an allocation of its own device, which finds races in it.
//!
//! Blocks take turns here, so a stray store could be hidden by the right one that follows it, where
//! a GPU might take them in either order. Loads are not recorded: one that runs before the store
//! that it races with goes unseen.

use std::ops::RangeInclusive;

use crate::FaultKind;
use crate::program::Coherence;
use crate::registers::LANES;
use crate::run::block::Block;
use crate::run::order::{Stamp, THREAD};
use crate::run::{Step, fault};

pub(super) struct Stores {
    /// For each cell, the last store's stamp, below its block's number from 1; or 0.
    cells: Vec<u64>,
    len: usize,
    /// A cell has `1 << shift` bytes: as many as the kernel's smallest access.
    shift: u32,
}

impl Stores {
    pub fn new(len: usize, grain: usize) -> Self {
        Self { cells: Vec::new(), len, shift: grain.ilog2() }
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.cells.is_empty()
    }

    /// Makes room for the record, before the first store.
    #[inline(always)]
    pub fn begin(&mut self) {
        if self.is_empty() {
            self.cells = vec![0; self.len.div_ceil(1 << self.shift)];
        }
    }

    #[inline(always)]
    pub fn check_load(
        &self,
        block: &Block,
        thread: Stamp,
        (offset, len): (usize, usize),
        coherence: Coherence,
    ) -> Step {
        for &store in &self.cells[self.range(offset, len)] {
            check(block, store, thread)?;
            if store != 0 && coherence == Coherence::ReadOnly {
                return stale_cache(thread);
            }
        }
        Ok(())
    }

    /// Records a store. One that has not `changed` the bytes gives the same result in any order.
    #[inline(always)]
    pub fn record(
        &mut self,
        block: &Block,
        thread: Stamp,
        (offset, len): (usize, usize),
        changed: bool,
    ) -> Step {
        let range = self.range(offset, len);
        for store in &mut self.cells[range] {
            if changed {
                check(block, *store, thread)?;
            }
            *store = tag(block) | u64::from(block.order.now | thread);
        }
        Ok(())
    }

    #[inline(always)]
    fn range(&self, offset: usize, len: usize) -> RangeInclusive<usize> {
        offset >> self.shift..=(offset + len - 1) >> self.shift
    }
}

#[inline(always)]
fn tag(block: &Block) -> u64 {
    u64::from(block.number.wrapping_add(1)) << 32
}

/// Checks that a store, if there was one, is ordered before what a thread of a block does now.
#[inline(always)]
fn check(block: &Block, store: u64, thread: Stamp) -> Step {
    let same_block = (store ^ tag(block)) >> 32 == 0;
    if store == 0 || (same_block && block.order.precedes(store as Stamp, thread)) {
        return Ok(());
    }
    race(((store >> 32) as u32).wrapping_sub(1), store as Stamp, thread)
}

/// The fault of a thread that meets a store from its own launch.
#[cold]
pub(super) fn race(block: u32, store: Stamp, thread: Stamp) -> Step {
    let other = store & THREAD;
    let message = format!(
        "thread {other} of block {block} wrote these global bytes, with no barrier between them"
    );
    fault(thread as usize % LANES, FaultKind::Race, message)
}

#[cold]
pub(super) fn stale_cache(thread: Stamp) -> Step {
    let message = "this launch wrote what it reads through the read-only cache";
    fault(thread as usize % LANES, FaultKind::Race, message)
}
