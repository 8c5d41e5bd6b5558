//! The record of who used memory that several devices can reach, in a file that they all map.
//!
//! It holds the last store and the last load of each 16 bytes, the blocks that made them, and what
//! each flag was released with. Nothing in it is ever locked, since any process may stop or die.
//! Where it forgets, it errs towards "ordered", so that a sound program is never accused.

mod bell;
mod clock;
mod flags;

use std::fs::File;
use std::io;
use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

pub(crate) use self::bell::{Watch, now};
pub(crate) use self::clock::{Actor, Clock, Device, Point};
pub(crate) use self::flags::Writer;
use crate::memory::{CHUNK, Pages};

/// The blocks that it remembers. Older ones are taken to have finished.
const VISITS: usize = 4096;
const VISIT_WORDS: usize = 4;
const TICKET_BITS: u32 = 23;

/// Where each part of the file starts. Its pages cost nothing until they are touched.
const BELL: usize = 0;
const SLEEPERS: usize = 4;
const NEXT_TICKET: usize = 64;
const VISIT_TABLE: usize = 4096;
const FLAG_TABLE: usize = VISIT_TABLE + VISITS * VISIT_WORDS * 8;
const CELLS: usize = FLAG_TABLE + flags::TABLE_BYTES;
/// Every process gives the file this length, so that none shrinks it under another.
const FILE_BYTES: u64 = 1 << 42;

/// The number of a block's visit. Zero stands for none.
pub(crate) type Ticket = u32;

/// The block behind a ticket.
#[derive(Clone, Copy)]
pub(crate) struct Visitor {
    pub actor: Actor,
    /// That of its device.
    pub ordinal: usize,
    /// When its launch ended, by [`now`].
    pub ended: Option<u64>,
}

/// One thread's load or store, packed into a word.
#[derive(Clone, Copy)]
pub(crate) struct Entry(u64);

impl Entry {
    pub fn ticket(self) -> Ticket {
        (self.0 >> (64 - TICKET_BITS)) as Ticket
    }

    /// The time within its block, above the thread's number.
    pub fn stamp(self) -> u32 {
        self.0 as u32
    }

    pub fn is_flag(self) -> bool {
        self.0 >> 40 & 1 == 1
    }
}

/// The last store and load in the 16 bytes round an access.
pub(crate) struct Cell<'a> {
    words: &'a [AtomicU64],
    /// The first and last bytes of the access among those 16.
    first: u64,
    last: u64,
}

impl Cell<'_> {
    /// The last store, if it overlaps this access.
    #[inline]
    pub fn last_store(&self) -> Option<Entry> {
        self.overlapping(&self.words[0])
    }

    #[inline]
    pub fn last_load(&self) -> Option<Entry> {
        self.overlapping(&self.words[1])
    }

    #[inline]
    pub fn note_store(&self, ticket: Ticket, stamp: u32, flag: bool) {
        self.words[0].store(self.pack(ticket, stamp) | u64::from(flag) << 40, Release);
    }

    #[inline]
    pub fn note_load(&self, ticket: Ticket, stamp: u32) {
        self.words[1].store(self.pack(ticket, stamp), Release);
    }

    #[inline]
    fn pack(&self, ticket: Ticket, stamp: u32) -> u64 {
        let ticket = u64::from(ticket) << (64 - TICKET_BITS);
        ticket | self.last << 36 | self.first << 32 | u64::from(stamp)
    }

    #[inline]
    fn overlapping(&self, word: &AtomicU64) -> Option<Entry> {
        let word = word.load(Acquire);
        let (first, last) = (word >> 32 & 15, word >> 36 & 15);
        (word != 0 && first <= self.last && self.first <= last).then_some(Entry(word))
    }
}

pub(crate) struct Ledger {
    pub file: File,
    pages: Pages,
    /// Where its region starts among all the bytes that the file speaks of.
    origin: usize,
}

impl Ledger {
    /// Maps a ledger, or an empty file, for a range of the bytes that it speaks of.
    pub fn new(file: File, range: Range<usize>) -> io::Result<Self> {
        file.set_len(FILE_BYTES)?;
        let pages = Pages::of_file(&file, CELLS + range.end.next_multiple_of(CHUNK))?;
        Ok(Self { file, pages, origin: range.start })
    }

    /// The cell of an aligned access.
    #[inline]
    pub fn cell(&self, offset: usize, len: usize) -> Cell<'_> {
        let (at, first) = (self.origin + offset, (self.origin + offset) % CHUNK);
        let words = self.pages.words(CELLS + at - first, 2);
        Cell { words, first: first as u64, last: (first + len - 1) as u64 }
    }

    /// Forgets all use of a range, which the host has overwritten.
    pub fn forget(&self, range: Range<usize>) {
        if self.pages.word::<AtomicU64>(NEXT_TICKET).load(Relaxed) == 0 {
            return;
        }
        let (start, end) = (self.origin + range.start, self.origin + range.end);
        let chunks = start / CHUNK..end.div_ceil(CHUNK);
        let words = self.pages.words::<AtomicU64>(CELLS + chunks.start * CHUNK, 2 * chunks.len());
        words.iter().for_each(|word| word.store(0, Relaxed));
        self.forget_flags(start..end);
    }

    /// Gives a block the ticket that its accesses are noted under.
    pub fn admit(&self, actor: Actor, ordinal: usize) -> Ticket {
        let number = self.pages.word::<AtomicU64>(NEXT_TICKET).fetch_add(1, Relaxed);
        let ticket = (number % ((1 << TICKET_BITS) - 1)) as Ticket + 1;
        let [holder, launch, block, ended] = self.visit(ticket);
        holder.store(0, Release);
        launch.store(pair(actor.device, actor.launch), Release);
        block.store(pair(ordinal as u32, actor.block), Release);
        ended.store(0, Release);
        holder.store(ticket.into(), Release);
        ticket
    }

    /// Notes that the launch of a ticket's block has ended.
    pub fn dismiss(&self, ticket: Ticket, time: u64) {
        let [holder, _, _, ended] = self.visit(ticket);
        if holder.load(Acquire) == u64::from(ticket) {
            ended.store(time, Release);
        }
    }

    /// The block behind a ticket, unless that is long ago.
    #[inline]
    pub fn visitor(&self, ticket: Ticket) -> Option<Visitor> {
        let [holder, launch, block, ended] = self.visit(ticket);
        let ((device, launch), (ordinal, block)) = (halves(launch), halves(block));
        let ended = Some(ended.load(Acquire)).filter(|&time| time != 0);
        let actor = Actor { device, launch, block };
        let visitor = Visitor { actor, ordinal: ordinal as usize, ended };
        (holder.load(Acquire) == u64::from(ticket)).then_some(visitor)
    }

    #[inline]
    fn visit(&self, ticket: Ticket) -> &[AtomicU64; VISIT_WORDS] {
        let table = self.pages.words(VISIT_TABLE, VISITS * VISIT_WORDS);
        &table.as_chunks().0[ticket as usize % VISITS]
    }
}

fn pair(high: u32, low: u32) -> u64 {
    u64::from(high) << 32 | u64::from(low)
}

#[inline]
fn halves(word: &AtomicU64) -> (u32, u32) {
    let word = word.load(Acquire);
    ((word >> 32) as u32, word as u32)
}

/// Spreads the offsets of flags, which tend to differ by a power of two, over the upper bits.
fn scatter(offset: usize) -> u64 {
    (offset as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15)
}
