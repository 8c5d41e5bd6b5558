//! A device's address space: its own allocations, and what it maps of other GPUs and the host.

mod export;
mod file;
#[allow(unsafe_code)]
mod host;
#[allow(unsafe_code)]
mod pages;
mod region;
mod transfer;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard};

pub use self::export::Export;
pub use self::host::HostMemory;
pub(crate) use self::pages::Pages;
pub(crate) use self::region::{CHUNK, Region, bits, hold_still};
use crate::ledger::{Clock, Device};
use crate::{Fault, FaultKind, Owner};

/// Where device 0's addresses start: above 32 bits, so that a truncated pointer faults.
const FIRST_ADDRESS: u64 = 1 << 56;
/// The span of each device's addresses. None is used twice, so a stale pointer faults.
const DEVICE_SPAN: u64 = 1 << 48;
/// The least hole after each allocation, so that an overrun does not land in the next.
const GAP: u64 = 1 << 24;
/// The alignment that CUDA promises. Allocations get this and no more.
const ALIGNMENT: u64 = 256;
/// What each byte holds when it is loaded over a broken link.
pub(crate) const JUNK: u8 = 0xa5;

/// The state of the link to a peer's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Health {
    /// It works.
    Sound,
    /// It reports no error, but stores vanish and loads give junk.
    Broken,
}

/// A region, as one device reaches it.
#[derive(Clone)]
pub(crate) struct Mapping {
    pub base: u64,
    pub region: Arc<Region>,
    /// Whose it is, unless it is the device's own.
    pub owner: Option<Owner>,
    pub health: Health,
}

impl Mapping {
    #[inline(always)]
    pub fn holds(&self, address: u64, len: usize) -> bool {
        let (offset, size) = (address.wrapping_sub(self.base), self.region.len);
        (len <= size) & (offset <= size.wrapping_sub(len) as u64)
    }
}

#[derive(Default)]
struct Space {
    mappings: BTreeMap<u64, Mapping>,
    next: u64,
    /// How many devices have peer access to this one.
    guests: usize,
}

impl Space {
    fn add(&mut self, region: Region, owner: Option<Owner>, health: Health) -> u64 {
        let base = self.next + ALIGNMENT;
        self.next = (base + region.len as u64 + GAP).next_multiple_of(GAP);
        self.mappings.insert(base, Mapping { base, region: Arc::new(region), owner, health });
        base
    }

    /// Removes the mapping that starts at `address`, if its owner is of the expected kind.
    fn remove(&mut self, address: u64, expected: fn(Option<Owner>) -> bool) -> Option<Mapping> {
        self.mappings.get(&address).filter(|mapping| expected(mapping.owner))?;
        self.mappings.remove(&address)
    }

    fn find(&self, address: u64, len: usize) -> Option<&Mapping> {
        let (_, mapping) = self.mappings.range(..=address).next_back()?;
        mapping.holds(address, len).then_some(mapping)
    }
}

/// A device whose own allocations this one may use.
struct Peer {
    ordinal: usize,
    space: Arc<Mutex<Space>>,
    health: Health,
}

/// The global memory of one device. Any number of threads may use it at once.
pub struct Memory {
    pub(crate) device: Device,
    space: Arc<Mutex<Space>>,
    peers: Mutex<Vec<Peer>>,
    launches: AtomicU32,
    /// What its finished launches learned of other devices' accesses.
    learned: Mutex<Clock>,
}

impl Memory {
    /// Empty memory. Devices with different ordinals never share an address.
    pub fn new(device: usize) -> Self {
        let next = FIRST_ADDRESS + device as u64 * DEVICE_SPAN;
        Self {
            device: Device::new(device),
            space: Arc::new(Mutex::new(Space { next, ..Space::default() })),
            peers: Mutex::default(),
            launches: AtomicU32::new(0),
            learned: Mutex::default(),
        }
    }

    /// Allocates bytes that count as never written, and gives their address.
    ///
    /// # Panics
    /// If the host has no address space left for them.
    pub fn allocate(&self, len: usize) -> u64 {
        let region = Region::new(len).expect("the host can map the allocation");
        lock(&self.space).add(region, None, Health::Sound)
    }

    /// Frees its own allocation that starts at `address`.
    pub fn free(&self, address: u64) -> Result<(), Fault> {
        let freed = lock(&self.space).remove(address, |owner| owner.is_none());
        freed.map(drop).ok_or_else(|| starts_nothing("allocation", address))
    }

    /// The bytes in all its own live allocations.
    pub fn used(&self) -> usize {
        let space = lock(&self.space);
        space.mappings.values().filter(|m| m.owner.is_none()).map(|m| m.region.len).sum()
    }

    /// The addresses of the allocation that holds `address`.
    pub fn allocation(&self, address: u64) -> Option<Range<u64>> {
        let Mapping { base, region, .. } = self.find(address, 1).ok()?;
        Some(base..base + region.len as u64)
    }

    /// Checks that `len` bytes at `address` lie within one allocation that it can reach.
    pub fn check(&self, address: u64, len: usize) -> Result<(), Fault> {
        self.find(address, len).map(drop)
    }

    /// Lets this device use all of another's allocations, at their own addresses, but not the other
    /// way round. Gives false if it could already.
    pub fn enable_peer(&self, other: &Self, health: Health) -> bool {
        let mut peers = lock(&self.peers);
        if peers.iter().any(|peer| Arc::ptr_eq(&peer.space, &other.space)) {
            return false;
        }
        lock(&other.space).guests += 1;
        peers.push(Peer { ordinal: other.device.ordinal, space: other.space.clone(), health });
        true
    }

    /// Undoes [`enable_peer`](Self::enable_peer). Gives false if there was nothing to undo.
    pub fn disable_peer(&self, other: &Self) -> bool {
        let mut peers = lock(&self.peers);
        let index = peers.iter().position(|peer| Arc::ptr_eq(&peer.space, &other.space));
        let Some(index) = index else { return false };
        lock(&peers.remove(index).space).guests -= 1;
        true
    }

    /// Whether any device has peer access to this one.
    pub(crate) fn has_guests(&self) -> bool {
        lock(&self.space).guests > 0
    }

    /// Numbers a new launch, and gives what it inherits from those that have finished.
    pub(crate) fn begin_launch(&self) -> (u32, Clock) {
        (self.launches.fetch_add(1, Relaxed), lock(&self.learned).clone())
    }

    pub(crate) fn end_launch(&self, learned: &Clock) {
        lock(&self.learned).join(learned);
    }

    /// The mapping that holds `len` bytes at `address`.
    pub(crate) fn find(&self, address: u64, len: usize) -> Result<Mapping, Fault> {
        let of_peer = |peer: &Peer| {
            let mapping = lock(&peer.space).find(address, len).cloned()?;
            let (own, owner) = (mapping.owner.is_none(), Some(Owner::Gpu(peer.ordinal)));
            own.then_some(Mapping { owner, health: peer.health, ..mapping })
        };
        let here = lock(&self.space).find(address, len).cloned();
        here.or_else(|| lock(&self.peers).iter().find_map(of_peer))
            .ok_or_else(|| self.out_of_bounds(address, len))
    }

    #[cold]
    fn out_of_bounds(&self, address: u64, len: usize) -> Fault {
        let mut spaces = vec![self.space.clone()];
        spaces.extend(lock(&self.peers).iter().map(|peer| peer.space.clone()));
        let extents = spaces.iter().flat_map(|space| {
            lock(space).mappings.values().map(|m| (m.base, m.region.len)).collect::<Vec<_>>()
        });
        let distance = |&(base, size): &(u64, usize)| {
            base.saturating_sub(address).max(address.saturating_sub(base + size as u64))
        };
        let message = match extents.min_by_key(distance).filter(|near| distance(near) < GAP / 2) {
            Some((base, size)) => {
                let offset = address.wrapping_sub(base) as i64;
                format!("{len} bytes at offset {offset} of a {size}-byte allocation")
            }
            None => format!("{len} bytes at {address:#x}, which no live allocation is near"),
        };
        Fault::new(FaultKind::OutOfBounds, message)
    }
}

fn starts_nothing(what: &str, address: u64) -> Fault {
    Fault::new(FaultKind::OutOfBounds, format!("no {what} starts at {address:#x}"))
}

/// Takes a lock whose contents are sound even if a thread panicked with it.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(|poisoned| poisoned.into_inner())
}
