//! The memory through which the kernels of one host talk, laid out as `cuda/comm/link.cuh` says:
//! each rank's inbox in its GPU's memory, or all of them in the host's.

#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::time::{Duration, Instant};
use std::{mem, thread};

use super::roster::Roster;
use crate::backend::cuda::driver::{Import, IpcHandle, Registration};
use crate::backend::cuda::params::{COUNTER_BYTES, MOST_GPUS, PROBE_WORDS, SLOT_BYTES, SLOTS};
use crate::comm::shm::{Commons, Sentry, TICK};
use crate::comm::{Communicator, gather};
use crate::cuda::{Buffer, Device};
use crate::{Error, Result};

pub(super) const MOST_RANKS: usize = MOST_GPUS as usize;
pub(super) const PROBE_BYTES: usize = PROBE_WORDS as usize * size_of::<u32>();

/// The most blocks over peer memory. NCCL fills NVLink with about as many.
const PEER_BLOCKS: usize = 16;
/// A few fill PCIe, and each costs pinned memory.
const HOST_BLOCKS: usize = 4;
/// Blocks take at most one multiprocessor in this many, and leave the rest to compute.
const SHARE_OF_GPU: usize = 8;
/// How long a drop waits for other processes to close an inbox, before it leaves that to a thread.
const CLOSING: Duration = Duration::from_secs(1);

/// An inbox holds what each peer's probe wrote, then the counters, and then the slots.
#[derive(Clone, Copy, Debug)]
pub(super) struct Layout {
    pub blocks: usize,
    pub ranks: usize,
}

impl Layout {
    pub const COUNTERS: usize = MOST_RANKS * PROBE_BYTES;

    /// The blocks come in pairs, one for each tree.
    fn new(roster: &Roster, most_blocks: usize) -> Self {
        let blocks = (roster.fewest_multiprocessors() / SHARE_OF_GPU).clamp(2, most_blocks);
        Self { blocks: blocks / 2 * 2, ranks: roster.local.len() }
    }

    pub fn slots(self) -> usize {
        Self::COUNTERS + self.channels() * 2 * COUNTER_BYTES as usize
    }

    fn bytes(self) -> usize {
        self.slots() + self.channels() * (SLOTS * SLOT_BYTES) as usize
    }

    fn channels(self) -> usize {
        self.blocks * (self.ranks - 1)
    }
}

/// Every kernel that uses them must finish before they are dropped.
pub(super) struct Inboxes {
    pub layout: Layout,
    /// By local rank, where this GPU sees each, or why it cannot.
    pub addresses: Vec<Result<u64>>,
    local_rank: usize,
    memory: Memory,
}

enum Memory {
    Peer(PeerMemory),
    /// The registration goes first.
    Host(#[expect(dead_code, reason = "it is only held")] Option<Registration>, Commons),
}

impl Inboxes {
    /// Opens each peer's GPU memory. This is a collective, for hosts of up to [`MOST_RANKS`].
    pub fn on_gpus(comm: &mut Communicator, device: &Device, roster: &Roster) -> Result<Self> {
        let (layout, local_rank) = (Layout::new(roster, PEER_BLOCKS), comm.local_rank());
        let (closed, sentry) = (comm.commons(MOST_RANKS * size_of::<u32>())?, comm.sentry()?);
        let (mut inbox, mut stream) = (device.uninitialised(layout.bytes())?, device.stream()?);
        stream.zero(inbox.view_mut().slice(..layout.slots())?)?;
        stream.synchronize()?;

        let (own, handle) = (inbox.as_raw(), inbox.export());
        let cards = || roster.local.iter().map(|&rank| roster.cards[rank]);
        let mut memory = PeerMemory {
            imports: Vec::new(),
            is_foreign: cards().map(|card| card.process != roster.own.process).collect(),
            lent: Some(Lent { inbox, closed, sentry, local_rank, ranks: layout.ranks }),
        };
        let places = gather(comm, own)?;
        let handles: Vec<IpcHandle> = gather(comm, handle.unwrap_or_default())?;
        let mut open = |rank: usize| {
            let card = roster.cards[rank];
            if card.process != roster.own.process {
                if handles[rank] == IpcHandle::default() {
                    return Err(Error::runtime("the driver cannot export the peer's memory"));
                }
                let import = Import::open(device, handles[rank])?;
                return Ok(memory.imports.push_mut(import).address());
            }
            // A process cannot open its own handles, and its addresses mean the same on every GPU.
            if card.gpu != roster.own.gpu {
                device.reach(&Device::open(card.ordinal as usize)?)?;
            }
            Ok(places[rank])
        };
        let addresses = roster.local.iter().map(|&rank| open(rank)).collect();
        Ok(Self { layout, addresses, local_rank, memory: Memory::Peer(memory) })
    }

    /// Pins memory that the host's ranks share. This is a collective, as above.
    pub fn on_host(comm: &mut Communicator, device: &Device, roster: &Roster) -> Result<Self> {
        let (layout, local_rank) = (Layout::new(roster, HOST_BLOCKS), comm.local_rank());
        let commons = comm.commons(layout.ranks * layout.bytes())?;
        // SAFETY: they are whole pages, and `Memory::Host` drops them after the registration.
        let pinned = unsafe { Registration::new(device, commons.bytes()) };
        let start = pinned.as_ref().map(Registration::address).map_err(Error::clone);
        let address = |rank| start.clone().map(|start| start + (rank * layout.bytes()) as u64);
        let addresses = (0..layout.ranks).map(address).collect();
        Ok(Self { layout, addresses, local_rank, memory: Memory::Host(pinned.ok(), commons) })
    }

    pub fn are_on_gpus(&self) -> bool {
        matches!(self.memory, Memory::Peer(_))
    }

    /// What the peers' probes have left in this rank's inbox, in order of local rank.
    pub fn probed_words(&self) -> Result<Vec<u32>> {
        self.read(0..Layout::COUNTERS)
    }

    /// For each block, and in it for each peer, the low half of the count of this rank's messages
    /// that the peer has taken.
    pub fn taken_counts(&self) -> Result<Vec<u32>> {
        let counters = self.read(Layout::COUNTERS..self.layout.slots())?;
        let counts = counters.into_iter().step_by(COUNTER_BYTES as usize / size_of::<u32>());
        Ok(counts.skip(1).step_by(2).collect())
    }

    /// These bytes of this rank's inbox.
    fn read(&self, bytes: Range<usize>) -> Result<Vec<u32>> {
        let len = bytes.len() / size_of::<u32>();
        match &self.memory {
            Memory::Peer(PeerMemory { lent, .. }) => {
                let mut words = vec![0; len];
                if let Some(Lent { inbox, .. }) = lent {
                    inbox
                        .device()
                        .stream()?
                        .inspect(inbox.view().slice(bytes)?.cast(), &mut words)?;
                }
                Ok(words)
            }
            Memory::Host(_, commons) => {
                let start =
                    (self.local_rank * self.layout.bytes() + bytes.start) / size_of::<u32>();
                Ok(commons.words()[start..][..len].iter().map(|word| word.load(Acquire)).collect())
            }
        }
    }
}

struct PeerMemory {
    imports: Vec<Import>,
    /// By local rank, whether it is another process.
    is_foreign: Vec<bool>,
    /// Taken only by the drop.
    lent: Option<Lent>,
}

/// This rank's inbox, which it must not free while a peer has it open.
struct Lent {
    inbox: Buffer<u8>,
    /// A word for each local rank, which that rank sets once it has closed every peer's inbox.
    closed: Commons,
    sentry: Sentry,
    local_rank: usize,
    ranks: usize,
}

impl Lent {
    fn is_held_by(&self, rank: usize) -> bool {
        self.closed.words()[rank].load(Acquire) == 0 && !self.sentry.has_gone(rank)
    }

    fn is_held(&self) -> bool {
        (0..self.ranks).any(|rank| self.is_held_by(rank))
    }
}

impl Drop for PeerMemory {
    /// Ranks drop their communicators when they like, so this cannot wait for long.
    fn drop(&mut self) {
        self.imports.clear();
        let Some(lent) = self.lent.take() else { return };
        lent.closed.words()[lent.local_rank].store(1, Release);
        // This process may be about to exit, which would free the inbox.
        let start = Instant::now();
        let is_held_abroad =
            || (0..lent.ranks).any(|it| self.is_foreign[it] && lent.is_held_by(it));
        while is_held_abroad() && lent.sentry.check().is_ok() && start.elapsed() < CLOSING {
            thread::sleep(Duration::from_millis(1));
        }
        if lent.is_held() {
            // Without a thread, it is better kept for ever than freed under a peer.
            let lent = mem::ManuallyDrop::new(lent);
            let _ = thread::Builder::new().name("gradwire-inbox".into()).spawn(move || {
                let lent = mem::ManuallyDrop::into_inner(lent);
                while lent.is_held() {
                    thread::sleep(TICK);
                }
            });
        }
    }
}
