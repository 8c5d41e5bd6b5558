//! What a ledger holds of each flag: who writes it, and the clock of its last release.

use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};

use super::{Actor, Clock, Device, FLAG_TABLE, Ledger, Point, halves, pair, scatter};

/// The most flags in one ledger.
const FLAGS: usize = 1 << 14;
/// The words of a flag: its writer, a count of releases, and two clocks, each after its length.
const RECORD_WORDS: usize = 1024;
const POINT_WORDS: usize = 3;
const CLOCK_WORDS: usize = (RECORD_WORDS - 2) / 2;
const MOST_POINTS: usize = (CLOCK_WORDS - 1) / POINT_WORDS;
/// A hash table of offsets, and then a record for each of its slots.
pub(super) const TABLE_BYTES: usize = FLAGS * (1 + RECORD_WORDS) * 8;

/// The device that stores to a flag.
#[derive(Clone, Copy)]
pub(crate) struct Writer {
    pub device: Device,
    /// Whether its last store had system scope.
    pub system: bool,
}

pub(crate) struct Flag<'a>(&'a [AtomicU64]);

impl Flag<'_> {
    pub fn writer(&self) -> Option<Writer> {
        Self::unpack(self.0[0].load(Acquire))
    }

    /// Names its writer, and gives the one before.
    pub fn claim(&self, Writer { device, system }: Writer) -> Option<Writer> {
        let word = pair(device.id, (device.ordinal as u32) << 1 | u32::from(system));
        Self::unpack(self.0[0].swap(word, AcqRel))
    }

    /// Replaces its clock. A reader meanwhile copies the other of the two.
    pub fn publish(&self, clock: &Clock) {
        if clock.points().len() > MOST_POINTS {
            return self.write(&clock.rounded_up());
        }
        self.write(clock);
    }

    /// The clock of its last release.
    pub fn clock(&self) -> Clock {
        loop {
            let version = self.0[1].load(Acquire);
            let (len, points) = self.buffer(version);
            let mut clock = Clock::default();
            clock.extend(points.iter().take(len.load(Acquire) as usize).map(|words| {
                let [(device, launch), (block, before), (_, thread)] = words.each_ref().map(halves);
                let actor = Actor { device, launch, block };
                Point { actor, thread: u16::try_from(thread).ok(), before }
            }));
            if self.0[1].load(Acquire) == version {
                return clock;
            }
        }
    }

    fn write(&self, clock: &Clock) {
        let version = self.0[1].load(Acquire) + 1;
        let (len, points) = self.buffer(version);
        for (words, &Point { actor, thread, before }) in points.iter().zip(clock.points()) {
            words[0].store(pair(actor.device, actor.launch), Release);
            words[1].store(pair(actor.block, before), Release);
            words[2].store(thread.map_or(u64::MAX, u64::from), Release);
        }
        len.store(clock.points().len() as u64, Release);
        self.0[1].store(version, Release);
    }

    fn buffer(&self, version: u64) -> (&AtomicU64, &[[AtomicU64; POINT_WORDS]]) {
        let words = &self.0[2 + version as usize % 2 * CLOCK_WORDS..][..CLOCK_WORDS];
        (&words[0], words[1..].as_chunks().0)
    }

    fn unpack(word: u64) -> Option<Writer> {
        let device = Device { id: (word >> 32) as u32, ordinal: (word as u32 >> 1) as usize };
        (word != 0).then_some(Writer { device, system: word & 1 == 1 })
    }
}

impl Ledger {
    /// The flag at an offset, if a kernel has ever stored to it.
    pub fn flag(&self, offset: usize) -> Option<Flag<'_>> {
        let (key, slots) = self.probe(offset);
        let mut held = slots.map(|slot| (slot, self.keys()[slot].load(Acquire)));
        let (slot, found) = held.find(|&(_, held)| held == key || held == 0)?;
        (found == key).then(|| self.record(slot))
    }

    /// The flag at an offset, which is added if it is new. Gives `None` if there is no room.
    pub fn add_flag(&self, offset: usize) -> Option<Flag<'_>> {
        let (key, mut slots) = self.probe(offset);
        let take = |&slot: &usize| {
            let taken = self.keys()[slot].compare_exchange(0, key, AcqRel, Acquire);
            taken.is_ok() || taken == Err(key)
        };
        slots.find(take).map(|slot| self.record(slot))
    }

    /// Frees the flags among some of the file's bytes for a new writer.
    pub(super) fn forget_flags(&self, range: Range<usize>) {
        for (slot, key) in self.keys().iter().enumerate() {
            if (key.load(Acquire) as usize).checked_sub(1).is_some_and(|at| range.contains(&at)) {
                let flag = self.record(slot);
                flag.0[0].store(0, Release);
                flag.write(&Clock::default());
            }
        }
    }

    /// An offset's key, and the slots where it may be, in order.
    fn probe(&self, offset: usize) -> (u64, impl Iterator<Item = usize>) {
        let start = (scatter(self.origin + offset) >> (64 - FLAGS.ilog2())) as usize;
        ((self.origin + offset) as u64 + 1, (start..FLAGS).chain(0..start))
    }

    fn keys(&self) -> &[AtomicU64] {
        self.pages.words(FLAG_TABLE, FLAGS)
    }

    fn record(&self, slot: usize) -> Flag<'_> {
        Flag(self.pages.words(FLAG_TABLE + (FLAGS + slot * RECORD_WORDS) * 8, RECORD_WORDS))
    }
}
