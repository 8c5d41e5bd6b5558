//! The bytes of one allocation, which knows of each whether it was ever written.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU16, AtomicU32, AtomicU64};
use std::sync::{OnceLock, RwLock, RwLockReadGuard};

use super::file;
use super::pages::Pages;
use crate::ledger::Ledger;
use crate::{Fault, FaultKind};

/// Bytes for each word of the written-map. An aligned access by a thread lies within one.
pub(crate) const CHUNK: usize = 16;

/// The names of the files of an allocation's bytes and of its ledger.
pub(super) const BYTES: &str = "bytes";
pub(super) const LEDGER: &str = "ledger";

/// Held to write while a region moves into a file, and to read by whatever stores to any region.
pub(super) static MOVING: RwLock<()> = RwLock::new(());

/// Keeps every region where it is, so that no store is lost.
pub(crate) fn hold_still() -> RwLockReadGuard<'static, ()> {
    MOVING.read().unwrap_or_else(|poisoned| poisoned.into_inner())
}

pub(crate) struct Region {
    pub len: usize,
    /// The bytes, and then the written-map.
    pub(super) pages: Pages,
    /// Where the written-map starts. Host memory has none, as the host's stores go unseen.
    map: Option<usize>,
    /// It gets one when a second GPU may use it.
    pub ledger: OnceLock<Ledger>,
    /// The file that holds it, once it is exported or if it is imported.
    pub(super) file: OnceLock<File>,
}

impl Region {
    /// Device memory that was never written.
    pub(super) fn new(len: usize) -> io::Result<Self> {
        Ok(Self::of_device(Pages::anonymous(Self::footprint(len))?, len))
    }

    pub(super) fn of_device(pages: Pages, len: usize) -> Self {
        Self { map: Some(len.next_multiple_of(CHUNK)), ..Self::of_host(pages, len) }
    }

    pub(super) fn of_host(pages: Pages, len: usize) -> Self {
        Self { len, pages, map: None, ledger: OnceLock::new(), file: OnceLock::new() }
    }

    /// The bytes that `len` of device memory take, with their written-map.
    pub(super) fn footprint(len: usize) -> usize {
        len.div_ceil(CHUNK).saturating_mul(CHUNK + size_of::<u16>())
    }

    /// Starts to keep a ledger, unless it has one.
    pub fn share(&self) -> io::Result<&Ledger> {
        if let Some(ledger) = self.ledger.get() {
            return Ok(ledger);
        }
        let ledger = Ledger::new(file::create(LEDGER)?, 0..self.len)?;
        Ok(self.ledger.get_or_init(|| ledger))
    }

    /// Copies bytes out, whether they were written or not.
    #[inline(always)]
    pub fn read(&self, offset: usize, bytes: &mut [u8]) {
        self.pages.read(offset, bytes);
    }

    /// Copies bytes in, and leaves it to the caller to mark them as written.
    #[inline(always)]
    pub fn write(&self, offset: usize, bytes: &[u8]) {
        self.pages.write(offset, bytes);
    }

    /// Loads an aligned flag of 4 or 8 bytes in one piece.
    pub fn load_flag(&self, offset: usize, len: usize) -> u64 {
        match len {
            4 => self.pages.word::<AtomicU32>(offset).load(Acquire).into(),
            _ => self.pages.word::<AtomicU64>(offset).load(Acquire),
        }
    }

    pub fn store_flag(&self, offset: usize, len: usize, value: u64) {
        self.mark_written(offset..offset + len);
        match len {
            4 => self.pages.word::<AtomicU32>(offset).store(value as u32, Release),
            _ => self.pages.word::<AtomicU64>(offset).store(value, Release),
        }
    }

    #[inline(always)]
    pub fn written(&self) -> Written<'_> {
        Written(self.map.map_or(&[], |map| self.pages.words(map, map / CHUNK)))
    }

    pub fn mark_written(&self, range: Range<usize>) {
        let written = self.written();
        chunks(range).for_each(|(chunk, bits)| written.mark(chunk, bits));
    }

    pub(super) fn mark_unwritten(&self, offset: usize) {
        if let Some(word) = self.written().0.get(offset / CHUNK) {
            word.fetch_and(!bits(offset, 1), Relaxed);
        }
    }

    /// The offsets in a range that were never written.
    pub(super) fn unwritten(&self, range: Range<usize>) -> impl Iterator<Item = usize> {
        let written = self.written();
        chunks(range.clone())
            .filter(move |&(chunk, bits)| !written.has(chunk, bits))
            .flat_map(|(chunk, _)| chunk * CHUNK..(chunk + 1) * CHUNK)
            .filter(move |&at| range.contains(&at) && !written.has(at / CHUNK, bits(at, 1)))
    }

    pub fn check_written(&self, range: Range<usize>) -> Result<(), Fault> {
        self.unwritten(range).next().map_or(Ok(()), |offset| {
            let size = self.len;
            let message = format!("nothing has written byte {offset} of a {size}-byte allocation");
            Err(Fault::new(FaultKind::Uninitialized, message))
        })
    }
}

/// A bit for each byte. Where it is empty, all count as written.
#[derive(Clone, Copy)]
pub(crate) struct Written<'a>(&'a [AtomicU16]);

impl Written<'_> {
    #[inline(always)]
    pub fn has(self, chunk: usize, bits: u16) -> bool {
        self.0.get(chunk).is_none_or(|word| word.load(Relaxed) & bits == bits)
    }

    /// Only a part of a chunk needs the slow atomic, as another GPU may be marking the rest.
    #[inline(always)]
    pub fn mark(self, chunk: usize, bits: u16) {
        match self.0.get(chunk) {
            Some(word) if bits == u16::MAX => word.store(bits, Relaxed),
            Some(word) if word.load(Relaxed) & bits != bits => drop(word.fetch_or(bits, Relaxed)),
            _ => {}
        }
    }
}

/// The bits of the written-map for `len` bytes at `offset`, which lie within one chunk.
#[inline(always)]
pub(crate) fn bits(offset: usize, len: usize) -> u16 {
    (((1u32 << len) - 1) << (offset % CHUNK)) as u16
}

/// The words of the written-map that a range touches, each with the bits that it covers.
fn chunks(range: Range<usize>) -> impl Iterator<Item = (usize, u16)> {
    (range.start / CHUNK..range.end.div_ceil(CHUNK)).map(move |chunk| {
        let start = range.start.max(chunk * CHUNK);
        (chunk, bits(start, range.end.min((chunk + 1) * CHUNK) - start))
    })
}
