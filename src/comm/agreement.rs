//! Whether all ranks mean the same call, wherever they have announced it.

use super::call::{Call, Counts};
use crate::{Error, Result};

/// What each rank has said about the current call.
pub(super) trait Entries {
    fn ranks(&self) -> usize;
    /// Its call, encoded.
    fn words(&self, rank: usize) -> [u64; 2];
    /// What it gives as another rank's share, or sends to it.
    fn count(&self, rank: usize, other: usize) -> u64;
    /// What it expects from another rank.
    fn expected(&self, rank: usize, other: usize) -> u64;
}

/// Names the first difference, which is the same for whoever looks.
pub(super) fn check(
    entries: &impl Entries,
    call: Call,
    counts: Counts,
    sequence: u64,
) -> Result<()> {
    let difference = differing_call(entries).or_else(|| match counts {
        Counts::Shares(_) => differing_share(entries, call),
        Counts::Pairs { .. } => differing_pair(entries, call),
        Counts::None | Counts::Own(_) => None,
    });
    difference.map_or(Ok(()), |difference| {
        Err(Error::input(format!(
            "ranks disagree in collective {sequence}: {difference}; every rank must make the same \
             calls in the same order"
        )))
    })
}

fn differing_call(entries: &impl Entries) -> Option<String> {
    let rank = (1..entries.ranks()).find(|&rank| entries.words(rank) != entries.words(0))?;
    let [first, other] = [0, rank].map(|rank| {
        Call::decode(entries.words(rank)).map_or("something unknown".into(), |it| it.to_string())
    });
    Some(format!("rank 0 called {first}, but rank {rank} called {other}"))
}

fn differing_share(entries: &impl Entries, call: Call) -> Option<String> {
    pairs(entries.ranks()).find_map(|(rank, owner)| {
        let [first, other] = [0, rank].map(|rank| entries.count(rank, owner));
        (first != other).then(|| {
            format!("in {call}, counts[{owner}] is {first} on rank 0, but {other} on rank {rank}")
        })
    })
}

fn differing_pair(entries: &impl Entries, call: Call) -> Option<String> {
    pairs(entries.ranks()).find_map(|(from, to)| {
        let (sent, expected) = (entries.count(from, to), entries.expected(to, from));
        (sent != expected).then(|| {
            format!("in {call}, rank {from} sends {sent} to rank {to}, which expects {expected}")
        })
    })
}

fn pairs(size: usize) -> impl Iterator<Item = (usize, usize)> {
    (0..size).flat_map(move |first| (0..size).map(move |second| (first, second)))
}
