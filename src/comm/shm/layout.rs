//! What lies where in shared memory. Every field is an atomic that starts as zero, and those that
//! different ranks write are on different cache lines.

use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64, Ordering};

use super::memory_error;
use crate::Result;
use crate::comm::MAX_RANKS;
use crate::sys::shared::{GRANULE, Mapping, SharedFile};

/// Says that the header is as below up to its `version`, which tells the rest.
pub(super) const PROTOCOL: u64 = u64::from_le_bytes(*b"gradw002");

/// The most bytes in one message: enough to hide a flag's latency, and few enough that a round's
/// chunks stay in the L2 cache.
pub(super) const SLOT_BYTES: usize = 256 << 10;

/// The messages that a rank may have unread, which lets it run ahead of a slower receiver.
pub(super) const SLOTS: usize = 4;

/// The longest error message that reaches the peers whole.
pub(super) const MESSAGE_BYTES: usize = 16 << 10;

/// The start of the file. The first lane follows, at [`GRANULE`].
#[repr(C)]
pub(super) struct Header {
    pub protocol: AtomicU64,
    pub size: AtomicU64,
    /// The end of what is reserved in the file.
    pub end: AtomicU64,
    /// The lane in which the group failed, or a value that `group` gives a meaning.
    pub failed_lane: AtomicU64,
    pub failure: Failure,
    /// Rank 0's, padded with zeros.
    pub version: [AtomicU8; 64],
    pub members: [Member; MAX_RANKS],
}

const _: () = assert!(size_of::<Header>() <= GRANULE);

/// The group's first error.
#[repr(C)]
pub(super) struct Failure {
    pub claimed: AtomicU32,
    /// Zero until the message is whole.
    pub kind: AtomicU32,
    pub len: AtomicU32,
    pub message: [AtomicU8; MESSAGE_BYTES],
}

#[repr(C)]
pub(super) struct Member {
    pub claimed: AtomicU32,
    /// Zero until the rank has joined and set its mark on the file.
    pub pid: AtomicU32,
    /// The lanes that it has open. A rank that goes while it has any has died.
    pub lanes: AtomicU32,
    /// Counts up for as long as a thread of the rank watches its GPU.
    pub pulse: AtomicU32,
}

/// Two cache lines, since processors fetch them in pairs.
#[repr(C, align(128))]
pub(super) struct Line<T>(pub T);

/// One rank's state in one lane.
#[repr(C)]
pub(super) struct Seat {
    /// One more than the rank that this one sleeps for, or zero. It is the futex.
    pub bell: Line<AtomicU32>,
    pub progress: Line<Progress>,
    /// Where the rank last ran. It seldom changes, so peers read it from their own caches.
    pub core: Line<AtomicU32>,
    /// A rank is at most one call ahead of another, so even and odd calls take turns.
    pub entries: [Line<Entry>; 2],
}

#[repr(C)]
pub(super) struct Progress {
    /// The last call that the rank completed.
    pub finished: AtomicU64,
    /// When it last woke in a wait, in milliseconds of the wall clock.
    pub heartbeat: AtomicU64,
    pub left: AtomicU32,
}

/// A rank's announcement of a call.
#[repr(C)]
pub(super) struct Entry {
    /// The call's number, from 1. It is written last.
    pub sequence: AtomicU64,
    pub call: [AtomicU64; 2],
    pub counts: [AtomicU64; MAX_RANKS],
    pub expected: [AtomicU64; MAX_RANKS],
}

/// The messages from one rank to another.
#[repr(C)]
pub(super) struct Channel {
    pub outbox: Line<Outbox>,
    /// How many the receiver has finished reading.
    pub taken: Line<AtomicU64>,
}

#[repr(C)]
pub(super) struct Outbox {
    pub posted: AtomicU64,
    /// Where message `n` lies in the file, at `n % SLOTS`.
    pub places: [AtomicU64; SLOTS],
}

/// A lane's block: two shared words, seats, channels and staging slots.
pub(super) struct LaneMemory {
    map: Mapping,
    /// The block's place in the file, which also names the lane.
    pub offset: u64,
    size: usize,
}

impl LaneMemory {
    const SEATS: usize = size_of::<Line<AtomicU64>>();

    fn channels_start(size: usize) -> usize {
        Self::SEATS + size * size_of::<Seat>()
    }

    fn slots_start(size: usize) -> usize {
        (Self::channels_start(size) + size * size * size_of::<Channel>()).next_multiple_of(GRANULE)
    }

    pub fn bytes(size: usize) -> usize {
        Self::slots_start(size) + size * SLOTS * SLOT_BYTES
    }

    pub fn map(file: &SharedFile, offset: u64, size: usize) -> Result<Self> {
        Ok(Self { map: file.map(offset, Self::bytes(size)).map_err(memory_error)?, offset, size })
    }

    /// The complement of the number of the first call that cannot complete, so zero means none.
    pub fn not_first_void(&self) -> &AtomicU64 {
        // SAFETY: the mapping starts with this word.
        unsafe { &*self.map.base().cast() }
    }

    /// Counts this rank out. The last to go gives the pages back, so nothing here may be used after.
    pub fn leave(&self) {
        // SAFETY: this is the second word of the mapping's first line.
        let gone = unsafe { &*self.map.base().cast::<AtomicU64>().add(1) };
        if gone.fetch_add(1, Ordering::AcqRel) + 1 == self.size as u64 {
            // SAFETY: every rank has left the block.
            unsafe { self.map.discard(0..self.map.len()) };
        }
    }

    pub fn seat(&self, rank: usize) -> &Seat {
        assert!(rank < self.size);
        // SAFETY: the seat is in the mapping and aligned, and holds only atomics.
        unsafe { &*self.map.base().add(Self::SEATS).cast::<Seat>().add(rank) }
    }

    pub fn channel(&self, from: usize, to: usize) -> &Channel {
        assert!(from < self.size && to < self.size);
        let channels = self.map.base().wrapping_add(Self::channels_start(self.size));
        // SAFETY: the channel is in the mapping and aligned, and holds only atomics.
        unsafe { &*channels.cast::<Channel>().add(from * self.size + to) }
    }

    /// A staging slot's place in the file, and its address.
    pub fn slot(&self, rank: usize, slot: usize) -> (u64, *mut u8) {
        assert!(rank < self.size && slot < SLOTS);
        let start = Self::slots_start(self.size) + (rank * SLOTS + slot) * SLOT_BYTES;
        (self.offset + start as u64, self.map.base().wrapping_add(start))
    }

    /// The address of `len` bytes at `place` in the file, if they are in this block.
    pub fn address(&self, place: u64, len: usize) -> Option<*mut u8> {
        let start = usize::try_from(place.checked_sub(self.offset)?).ok()?;
        (start.checked_add(len)? <= self.map.len()).then(|| self.map.base().wrapping_add(start))
    }
}
