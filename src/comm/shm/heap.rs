//! Buffers that peers can read. One `alloc` makes one region, which holds a block for each rank
//! and which every rank maps.

use std::ops::Range;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::memory_error;
use crate::Result;
use crate::error::ensure;
use crate::sys::shared::{GRANULE, Mapping, SharedFile};
use crate::sys::usage;

/// Refuses what does not fit. The system would grant it, and kill whoever touched it.
pub(in crate::comm) fn check_fits(bytes: u64) -> Result<()> {
    let free = usage::available_bytes().unwrap_or(isize::MAX as u64 / 2);
    ensure!(bytes <= free, "cannot allocate {bytes} bytes on a host that has {free} free");
    Ok(())
}

/// Where the blocks of a region lie. Its first granule counts the blocks that are in use.
pub(super) struct RegionPlan {
    pub bytes: usize,
    own: Range<usize>,
    ranks: u32,
}

impl RegionPlan {
    /// Lays out blocks of these lengths, in order of rank, each on its own pages.
    pub fn new(lengths: impl Iterator<Item = usize>, rank: usize) -> Self {
        let mut plan = Self { bytes: GRANULE, own: 0..0, ranks: 0 };
        for (owner, len) in lengths.enumerate() {
            if owner == rank {
                plan.own = plan.bytes..plan.bytes + len;
            }
            plan.bytes += len.next_multiple_of(GRANULE);
            plan.ranks += 1;
        }
        plan
    }
}

pub(super) struct Region {
    map: Mapping,
    offset: u64,
}

impl Region {
    /// The blocks in use. It is zero, whether or not its page is still there, when none is.
    fn blocks(&self) -> &AtomicU32 {
        // SAFETY: the mapping starts with this word.
        unsafe { &*self.map.base().cast() }
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        if self.blocks().load(Acquire) == 0 {
            // SAFETY: no rank has a block here, and the count stays zero.
            unsafe { self.map.discard(0..self.map.len()) };
        }
    }
}

/// The regions that this rank has mapped, in order of their place in the file.
#[derive(Default)]
pub(super) struct Heap(Mutex<Vec<Arc<Region>>>);

impl Heap {
    fn regions(&self) -> MutexGuard<'_, Vec<Arc<Region>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Maps a new region and takes this rank's block in it. Unmaps those that all have dropped.
    pub fn add(&self, file: &SharedFile, offset: u64, plan: RegionPlan) -> Result<Block> {
        let map = file.map(offset, plan.bytes).map_err(memory_error)?;
        map.populate(plan.own.clone());
        let region = Arc::new(Region { map, offset });
        // The first rank here counts the blocks of all, so that the count cannot fall to zero early.
        let _ = region.blocks().compare_exchange(0, plan.ranks, AcqRel, Acquire);
        let mut regions = self.regions();
        regions.retain(|region| region.blocks().load(Acquire) != 0);
        let position = regions.partition_point(|region| region.offset < offset);
        regions.insert(position, Arc::clone(&region));
        Ok(Block { region, bytes: plan.own, pid: std::process::id() })
    }

    /// The place in the file of the bytes at `address`, if they are in a buffer of this group.
    pub fn place(&self, address: *const u8, len: usize) -> Option<u64> {
        self.regions().iter().find_map(|region| {
            let start = address.addr().checked_sub(region.map.base().addr())?;
            (start + len <= region.map.len()).then(|| region.offset + start as u64)
        })
    }

    /// The address of the bytes at `place`, and the region that keeps it valid.
    pub fn address(&self, place: u64, len: usize) -> Option<(*mut u8, Arc<Region>)> {
        let regions = self.regions();
        let region = regions[..regions.partition_point(|region| region.offset <= place)].last()?;
        let start = usize::try_from(place - region.offset).ok()?;
        (start.checked_add(len)? <= region.map.len())
            .then(|| (region.map.base().wrapping_add(start), Arc::clone(region)))
    }
}

/// One rank's part of a region.
pub(in crate::comm) struct Block {
    region: Arc<Region>,
    bytes: Range<usize>,
    pid: u32,
}

impl Block {
    fn start(&self) -> *mut u8 {
        self.region.map.base().wrapping_add(self.bytes.start)
    }

    pub fn bytes(&self) -> &[u8] {
        // SAFETY: the range is mapped while `region` lives, and only this block writes to it.
        unsafe { std::slice::from_raw_parts(self.start(), self.bytes.len()) }
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: as above. Peers read the range only through their own mappings, and use what
        // they read only if this rank held the borrow throughout.
        unsafe { std::slice::from_raw_parts_mut(self.start(), self.bytes.len()) }
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        // A forked child's copy must not free its parent's pages.
        if self.pid == std::process::id() {
            let pages = self.bytes.start..self.bytes.end.next_multiple_of(GRANULE);
            // SAFETY: these whole granules are this block's, which is no longer borrowed.
            unsafe { self.region.map.discard(pages) };
            self.region.blocks().fetch_sub(1, AcqRel);
        }
    }
}
