//! Global memory during a launch: the allocations that it has touched, and the checks on each.

mod crossing;
mod data;
mod flags;
mod stores;

use std::collections::BTreeMap;
use std::time::Duration;

pub(super) use self::data::Bytes;
use self::stores::Stores;
use super::access::Addresses;
use super::block::Block;
use super::order::Stamp;
use super::{Step, fault};
use crate::ledger::{self, Actor, Clock, Ticket, Watch};
use crate::memory::Mapping;
use crate::program::Program;
use crate::registers::{LANES, Mask, first};
use crate::{Fault, FaultKind, Health, Link, Memory};

/// The lanes of a warp that make an access, each of `len` aligned bytes.
#[derive(Clone, Copy)]
pub(super) struct Lanes<'a> {
    pub first_thread: usize,
    pub mask: Mask,
    pub addresses: &'a Addresses,
    pub len: usize,
}

impl Lanes<'_> {
    #[inline(always)]
    fn thread(&self, lane: usize) -> Stamp {
        (self.first_thread + lane) as Stamp
    }

    fn bytes(&self) -> u64 {
        u64::from(self.mask.count_ones()) * self.len as u64
    }
}

/// An allocation that the launch has touched.
struct Window {
    mapping: Mapping,
    /// The launch's stores, where no ledger records them.
    stores: Stores,
    /// Those of the launch's blocks in its ledger.
    tickets: Vec<Ticket>,
    /// The flags in it that were polled since the last nap.
    watch: Option<Watch>,
    stored: u64,
    loaded: u64,
    flags: u64,
}

impl Window {
    #[inline(always)]
    fn offset(&self, address: u64) -> usize {
        (address - self.mapping.base) as usize
    }

    #[inline(always)]
    fn is_broken(&self) -> bool {
        self.mapping.health == Health::Broken
    }
}

pub(super) struct Global<'a> {
    memory: &'a Memory,
    /// The launch's number on its device.
    pub launch: u32,
    /// When it began, by [`ledger::now`].
    began: u64,
    /// What the device's finished launches knew of other devices, and what this one has added.
    inherited: Clock,
    pub learned: Clock,
    windows: Vec<Window>,
    /// The kernel's smallest access.
    grain: usize,
    /// Whether a relaxed load may turn out to acquire.
    has_fences: bool,
}

impl<'a> Global<'a> {
    pub fn new(program: &Program, memory: &'a Memory) -> Self {
        let (launch, inherited) = memory.begin_launch();
        Self {
            memory,
            launch,
            began: ledger::now(),
            inherited,
            learned: Clock::default(),
            windows: Vec::new(),
            grain: program.smallest_global,
            has_fences: program.has_fences,
        }
    }

    /// The bytes that the launch moved to and from each other GPU and the host.
    pub fn links(&self) -> Vec<Link> {
        let mut links = BTreeMap::new();
        for window in &self.windows {
            let Some(gpu) = window.mapping.owner else { continue };
            let link = links.entry(gpu).or_insert(Link { gpu, stored: 0, loaded: 0, flags: 0 });
            link.stored += window.stored;
            link.loaded += window.loaded;
            link.flags += window.flags;
        }
        links.into_values().collect()
    }

    /// Checks that all that the launch has touched is still there.
    pub fn check_mapped(&self) -> Result<(), Fault> {
        self.windows.iter().try_for_each(|Window { mapping, .. }| {
            let (base, len) = (mapping.base, mapping.region.len);
            self.memory.check(base, len).map_err(|_| {
                let message = format!("the {len} bytes at {base:#x} were freed while it ran");
                Fault::new(FaultKind::OutOfBounds, message)
            })
        })
    }

    /// How many allocations that others can write were polled since the watches were last cleared.
    pub fn watched(&self) -> usize {
        self.windows.iter().filter(|window| window.watch.is_some()).count()
    }

    pub fn clear_watches(&mut self) {
        self.windows.iter_mut().for_each(|window| window.watch = None);
    }

    /// Sleeps on the first of them, and says whether a store cut that short.
    pub fn sleep(&self, timeout: Duration) -> bool {
        let mut watches = self
            .windows
            .iter()
            .filter_map(|window| Some((window.mapping.region.ledger.get()?, window.watch?)));
        watches.next().is_some_and(|(ledger, watch)| ledger.sleep(watch, timeout))
    }

    fn actor(&self, block: &Block) -> Actor {
        Actor { device: self.memory.device.id, launch: self.launch, block: block.number }
    }

    /// Takes out of `left` the lanes that are in the same window as its first, and gives that too.
    #[inline(always)]
    fn take<'l>(&mut self, left: &mut Lanes<'l>) -> Step<(usize, Lanes<'l>)> {
        let (lane, len) = (first(left.mask), left.len);
        let address = left.addresses[lane];
        let index = match self.windows.iter().position(|w| w.mapping.holds(address, len)) {
            Some(index) => index,
            None => self.open(lane, address, len)?,
        };
        let mapping = &self.windows[index].mapping;
        let (base, last) = (mapping.base, (mapping.region.len - len) as u64);
        // An offset is within bounds if neither it nor what is left after it is negative.
        let outside = |lane: usize| {
            let offset = left.addresses[lane].wrapping_sub(base);
            offset | last.wrapping_sub(offset)
        };
        let mut mask = left.mask;
        if (0..LANES).fold(0, |any, lane| any | outside(lane)) >> 63 != 0 {
            mask &=
                (0..LANES).fold(0, |mask, lane| mask | ((!outside(lane) >> 63) as Mask) << lane);
        }
        left.mask &= !mask;
        Ok((index, Lanes { mask, ..*left }))
    }

    #[cold]
    fn open(&mut self, lane: usize, address: u64, len: usize) -> Step<usize> {
        let mapping = in_lane(lane, self.memory.find(address, len))?;
        if mapping.owner.is_some() {
            share(lane, &mapping)?;
        }
        self.windows.push(Window {
            stores: Stores::new(mapping.region.len, self.grain),
            mapping,
            tickets: Vec::new(),
            watch: None,
            stored: 0,
            loaded: 0,
            flags: 0,
        });
        Ok(self.windows.len() - 1)
    }
}

impl Drop for Global<'_> {
    fn drop(&mut self) {
        self.memory.end_launch(&self.learned);
        let time = ledger::now();
        for window in &self.windows {
            if let Some(ledger) = window.mapping.region.ledger.get() {
                window.tickets.iter().for_each(|&ticket| ledger.dismiss(ticket, time));
            }
        }
    }
}

/// Gives a region a ledger.
fn share(lane: usize, mapping: &Mapping) -> Step {
    mapping.region.share().map(drop).or_else(|error| {
        fault(lane, FaultKind::LaunchLimit, format!("the host cannot share memory: {error}"))
    })
}

#[inline(always)]
fn in_lane<T>(lane: usize, outcome: Result<T, Fault>) -> Step<T> {
    outcome.or_else(|Fault { kind, message, .. }| fault(lane, kind, message))
}
