//! A buffer of parameters that are updated together, and this rank's part in that.

use std::ops::Range;

use crate::ops::Slices;
use crate::plan::{Reduce, SCATTER_SHARE};

/// The elements between a factored weight's two moments: half a page and a cache line. Layers' sizes
/// are often powers of two, and arrays that far apart compete for the same places in a cache.
pub(super) const MOMENT_GAP: usize = 528;
/// Only a bucket of terabytes has more, and describing one must not itself exhaust memory.
const MOST_TURNS: usize = 1 << 18;

#[derive(Debug)]
pub(crate) struct Bucket {
    pub len: usize,
    /// How its gradients are summed. A factored layer's bucket has none.
    pub reduce: Option<Reduce>,
    pub turns: Vec<Turn>,
}

/// Consecutive parameters that one call of the optimizer updates.
#[derive(Debug)]
pub(crate) struct Turn {
    pub all: Range<usize>,
    /// Those that this rank updates, and keeps state for.
    pub own: Range<usize>,
    /// The room for state that earlier turns take, in parameters.
    before: usize,
    /// The unused elements between its moments.
    gap: usize,
}

impl Bucket {
    pub fn dense(len: usize, reduce: Reduce, rank: usize, ranks: usize) -> Self {
        let turns = match reduce {
            Reduce::AllReduce(_) => vec![Turn::whole(0..len)],
            Reduce::Scatter => {
                let (round, mut before) = ((SCATTER_SHARE * ranks).max(len / MOST_TURNS), 0);
                let turn = |start: usize| {
                    let all = start..len.min(start + round);
                    let own = Slices::new(all.len(), ranks).of(rank);
                    let turn =
                        Turn { own: start + own.start..start + own.end, all, before, gap: 0 };
                    before += own.len();
                    turn
                };
                (0..len).step_by(round).map(turn).collect()
            }
        };
        Self { len, reduce: Some(reduce), turns }
    }

    /// A factored layer's weight, and its bias at least [`MOMENT_GAP`] later.
    pub fn factored(weight: Range<usize>, bias: Option<Range<usize>>) -> Self {
        let len = bias.as_ref().unwrap_or(&weight).end;
        let weight = Turn { gap: MOMENT_GAP, ..Turn::whole(weight) };
        Self {
            len,
            reduce: None,
            turns: [weight].into_iter().chain(bias.map(Turn::whole)).collect(),
        }
    }

    /// Running statistics, which have neither gradients nor state.
    pub fn untrained(len: usize) -> Self {
        Self { len, reduce: None, turns: Vec::new() }
    }

    pub fn gradient_len(&self) -> usize {
        if self.reduce.is_some() { self.len } else { 0 }
    }

    /// For an optimizer that keeps this many numbers for each parameter.
    pub fn state_len(&self, moments: usize) -> usize {
        self.turns.last().map_or(0, |turn| turn.state(moments).end)
    }

    /// The most of its gradients that a rank is sent at once, apart from the bucket's own.
    pub fn share_len(&self, ranks: usize) -> usize {
        match (self.reduce, self.turns.first()) {
            (Some(Reduce::Scatter), Some(turn)) => Slices::new(turn.all.len(), ranks).len,
            _ => 0,
        }
    }

    /// Where the state that this rank keeps for some of the parameters lies.
    pub fn state_of(
        &self,
        parameters: Range<usize>,
        moments: usize,
    ) -> impl Iterator<Item = Range<usize>> {
        self.turns.iter().flat_map(move |turn| {
            let [start, end] = [parameters.start, parameters.end]
                .map(|edge| edge.clamp(turn.own.start, turn.own.end) - turn.own.start);
            let first =
                move |moment| turn.state(moments).start + moment * (turn.own.len() + turn.gap);
            (0..moments).map(first).map(move |at| at + start..at + end).filter(|it| !it.is_empty())
        })
    }
}

impl Turn {
    fn whole(all: Range<usize>) -> Self {
        Self { own: all.clone(), before: all.start, all, gap: 0 }
    }

    pub fn state(&self, moments: usize) -> Range<usize> {
        let start = moments * self.before;
        start..start + moments * self.own.len() + self.gaps(moments)
    }

    pub fn gaps(&self, moments: usize) -> usize {
        moments.saturating_sub(1) * self.gap
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_share_a_scattered_buckets_parameters_and_state() {
        let len = 3 * SCATTER_SHARE + 7;
        let buckets = [0, 1, 2].map(|rank| Bucket::dense(len, Reduce::Scatter, rank, 3));
        let last = buckets.each_ref().map(|it| it.turns[1].own.start - 3 * SCATTER_SHARE);
        assert_eq!(last, [0, 3, 6]);
        assert_eq!(buckets.iter().map(|it| it.state_len(2)).sum::<usize>(), 2 * len);

        // Rank 2 has the last parameter of each round.
        let state: Vec<_> = buckets[2].state_of(len - 8..len, 2).map(|it| it.end).collect();
        let share = SCATTER_SHARE;
        assert_eq!(state, [share, 2 * share, 2 * share + 1, 2 * share + 2]);
    }
}
