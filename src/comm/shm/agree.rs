//! The start of every call: each rank announces it, waits for the others, and compares.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::lane::Lane;
use super::layout::Entry;
use crate::comm::call::{Call, Counts};
use crate::{Error, Result};

impl Lane {
    /// Returns once every rank has entered this call. All read the same entries, so if there is a
    /// difference, all report the same one.
    pub(super) fn agree(&mut self, call: Call, counts: Counts) -> Result<()> {
        self.announce(call, counts);
        for peer in self.others(0..self.size()) {
            let waited = self.wait(peer, |lane| lane.has_entered(peer))?;
            self.waited += waited;
        }
        let difference = self.differing_call().or_else(|| match counts {
            Counts::Shares(_) => self.differing_share(call),
            Counts::Pairs { .. } => self.differing_pair(call),
            Counts::None | Counts::Own(_) => None,
        });
        difference.map_or(Ok(()), |difference| {
            Err(Error::input(format!(
                "ranks disagree in collective {}: {difference}; every rank must make the same \
                 calls in the same order",
                self.sequence
            )))
        })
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

    fn differing_call(&self) -> Option<String> {
        let words = |rank| self.entry(rank).call.each_ref().map(|word| word.load(Relaxed));
        let rank = (1..self.size()).find(|&rank| words(rank) != words(0))?;
        let [first, other] = [0, rank].map(|rank| {
            Call::decode(words(rank)).map_or("something unknown".into(), |call| call.to_string())
        });
        Some(format!("rank 0 called {first}, but rank {rank} called {other}"))
    }

    fn differing_share(&self, call: Call) -> Option<String> {
        self.pairs().find_map(|(rank, owner)| {
            let [first, other] = [0, rank].map(|rank| self.entry(rank).counts[owner].load(Relaxed));
            (first != other).then(|| {
                format!(
                    "in {call}, counts[{owner}] is {first} on rank 0, but {other} on rank {rank}"
                )
            })
        })
    }

    fn differing_pair(&self, call: Call) -> Option<String> {
        self.pairs().find_map(|(from, to)| {
            let sent = self.entry(from).counts[to].load(Relaxed);
            let expected = self.entry(to).expected[from].load(Relaxed);
            (sent != expected).then(|| {
                format!(
                    "in {call}, rank {from} sends {sent} to rank {to}, which expects {expected}"
                )
            })
        })
    }

    fn pairs(&self) -> impl Iterator<Item = (usize, usize)> {
        let size = self.size();
        (0..size).flat_map(move |first| (0..size).map(move |second| (first, second)))
    }
}
