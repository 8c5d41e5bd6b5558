//! Sums over steps, whose size does not grow with them.

use super::{Cost, Digest, Phase};

#[derive(Clone, Debug)]
pub(super) struct Totals {
    pub steps: u64,
    pub ranks: Vec<RankTotals>,
    /// A row for each label, summed over the ranks.
    pub costs: Vec<Cost>,
    /// The seconds that the others waited for each step's latest rank, as the mean over them.
    pub held: Sum,
    /// The ranks' mean seconds of data.
    pub data: Sum,
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct RankTotals {
    pub sum: Digest,
    /// Over the steps in which it was the latest: its own phases, less the mean of the others'.
    pub excess: Digest,
}

impl RankTotals {
    /// How much longer the others waited than it did, in those steps.
    pub fn blame(&self) -> f64 {
        -self.excess[Phase::Waiting]
    }
}

/// A sum that remembers its largest term, so that one stall need not count as a habit.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Sum {
    pub all: f64,
    pub largest: f64,
}

impl Sum {
    fn add(&mut self, all: f64, largest: f64) {
        *self = Self { all: self.all + all, largest: self.largest.max(largest) };
    }

    /// Its share of `seconds`, had its largest term not happened.
    pub fn steady_share(&self, seconds: f64) -> f64 {
        (self.all - self.largest) / (seconds - self.largest).max(f64::MIN_POSITIVE)
    }
}

impl Totals {
    pub fn new(ranks: usize, rows: usize) -> Self {
        let (ranks, costs) = (vec![RankTotals::default(); ranks], vec![Cost::default(); rows]);
        Self { steps: 0, ranks, costs, held: Sum::default(), data: Sum::default() }
    }

    /// Takes each rank's digest, and gives their mean.
    pub fn add_step<'a>(&mut self, ranks: impl Iterator<Item = &'a Digest> + Clone) -> Digest {
        let count = self.ranks.len() as f64;
        let mean = Digest::mean(ranks.clone(), count);
        self.steps += 1;
        self.data.add(mean[Phase::Data], mean[Phase::Data]);
        self.ranks.iter_mut().zip(ranks.clone()).for_each(|(all, own)| all.sum.add(own, 1.0));

        let waiting = |(_, own): &(usize, &Digest)| own[Phase::Waiting];
        let latest = ranks.enumerate().min_by(|a, b| waiting(a).total_cmp(&waiting(b)));
        if let Some((rank, own)) = latest.filter(|_| count > 1.0) {
            let mut others = Digest::default();
            others.add(&mean, count / (count - 1.0));
            others.add(own, -1.0 / (count - 1.0));
            self.held.add(others[Phase::Waiting], others[Phase::Waiting]);
            self.ranks[rank].excess.add(own, 1.0);
            self.ranks[rank].excess.add(&others, -1.0);
        }
        mean
    }

    pub fn add_costs(&mut self, costs: &[Cost]) {
        self.costs.iter_mut().zip(costs).for_each(|(sum, term)| sum.add(term, 1.0));
    }

    pub fn add(&mut self, other: &Self) {
        self.steps += other.steps;
        for (sum, term) in self.ranks.iter_mut().zip(&other.ranks) {
            sum.sum.add(&term.sum, 1.0);
            sum.excess.add(&term.excess, 1.0);
        }
        self.add_costs(&other.costs);
        self.held.add(other.held.all, other.held.largest);
        self.data.add(other.data.all, other.data.largest);
    }

    /// One step of one rank.
    pub fn mean(&self) -> Digest {
        Digest::mean(self.ranks.iter().map(|rank| &rank.sum), self.rank_steps())
    }

    /// Each label's cost in one step of one rank.
    pub fn mean_costs(&self) -> Vec<Cost> {
        let detailed = self.mean().detailed;
        let each = |sum| {
            let mut mean = Cost::mean([sum], self.rank_steps());
            mean[Phase::Compute] /= if detailed > 0.0 { detailed } else { 1.0 };
            mean
        };
        self.costs.iter().map(each).collect()
    }

    fn rank_steps(&self) -> f64 {
        self.steps as f64 * self.ranks.len() as f64
    }
}
