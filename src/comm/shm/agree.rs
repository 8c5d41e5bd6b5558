//! The start of every call: each rank announces it, waits for the others, and compares.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::lane::Lane;
use super::layout::Entry;
use crate::Result;
use crate::comm::agreement::{self, Entries};
use crate::comm::call::{Call, Counts};

impl Lane {
    /// Returns once every rank has entered this call. All read the same entries, so if there is a
    /// difference, all report the same one.
    pub(super) fn agree(&mut self, call: Call, counts: Counts) -> Result<()> {
        self.announce(call, counts);
        for peer in self.others(0..self.size()) {
            let waited = self.wait(peer, |lane| lane.has_entered(peer))?;
            self.waited += waited;
        }
        agreement::check(self, call, counts, self.sequence)
    }

    pub(super) fn has_entered(&self, rank: usize) -> bool {
        self.entry(rank).sequence.load(Acquire) == self.sequence
    }

    /// The number that a rank gave as [`Counts::Own`] in this call.
    pub(super) fn own_count(&self, rank: usize) -> u64 {
        self.entry(rank).counts[0].load(Relaxed)
    }

    fn entry(&self, rank: usize) -> &Entry {
        &self.memory.seat(rank).entries[self.sequence as usize % 2].0
    }

    fn announce(&self, call: Call, counts: Counts) {
        let entry = self.entry(self.rank());
        let store = |shared: &[AtomicU64], counts: &[usize]| {
            shared.iter().zip(counts).for_each(|(to, &count)| to.store(count as u64, Relaxed));
        };
        match counts {
            Counts::None => {}
            Counts::Shares(shares) => store(&entry.counts, shares),
            Counts::Pairs { send, receive } => {
                store(&entry.counts, send);
                store(&entry.expected, receive);
            }
            Counts::Own(count) => entry.counts[0].store(count, Relaxed),
        }
        entry.call.iter().zip(call.encode()).for_each(|(to, word)| to.store(word, Relaxed));
        entry.sequence.store(self.sequence, Release);
        self.wake(0..self.size());
    }
}

impl Entries for Lane {
    fn ranks(&self) -> usize {
        self.size()
    }

    fn words(&self, rank: usize) -> [u64; 2] {
        self.entry(rank).call.each_ref().map(|word| word.load(Relaxed))
    }

    fn count(&self, rank: usize, other: usize) -> u64 {
        self.entry(rank).counts[other].load(Relaxed)
    }

    fn expected(&self, rank: usize, other: usize) -> u64 {
        self.entry(rank).expected[other].load(Relaxed)
    }
}
