//! Which samples a rank gets, and when.

use std::ops::Range;

use super::array::reserve;
use crate::Result;
use crate::error::ensure;
use crate::nn::cut;
use crate::random::Random;

/// One rank's way through a dataset.
///
/// An epoch uses each sample once, and its last batch may be short. Each global batch is cut into
/// `accumulate` consecutive parts, and each part into one share for each rank. Any may be empty.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Schedule {
    /// The global batch.
    pub batch: usize,
    pub accumulate: usize,
    pub rank: usize,
    pub ranks: usize,
    /// The seed of each epoch's order, or none for file order.
    pub shuffle: Option<u64>,
    /// Steps run on across epochs.
    pub steps: u64,
}

impl Schedule {
    /// The most samples in any one share of any rank, for a dataset of `samples`.
    pub fn largest_share(&self, samples: usize) -> usize {
        self.batch.min(samples).div_ceil(self.accumulate.max(1)).div_ceil(self.ranks.max(1))
    }
}

/// The samples that one rank takes of one part of a step.
pub(super) struct Share<'a> {
    pub samples: &'a [usize],
    pub epoch: u64,
    /// The number of samples in the step's global batch.
    pub step_rows: usize,
    /// The place of the part, of which this is a share, in that batch.
    pub part: Range<usize>,
}

pub(super) struct Sampler {
    schedule: Schedule,
    order: Vec<usize>,
    /// The epoch that `order` is shuffled for.
    epoch: Option<u64>,
}

impl Sampler {
    pub fn new(schedule: Schedule, samples: usize) -> Result<Self> {
        let Schedule { batch, accumulate, rank, ranks, .. } = schedule;
        ensure!(batch > 0 && accumulate > 0, "batch and accumulate must be at least 1");
        ensure!(rank < ranks, "there is no rank {rank} among {ranks}");
        ensure!(samples > 0, "there are no samples");
        let mut order = reserve(samples)?;
        order.extend(0..samples);
        Ok(Self { schedule, order, epoch: None })
    }

    /// Steps count from 0, and may be asked for in any order.
    pub fn share(&mut self, step: u64, part: usize) -> Share<'_> {
        let Schedule { batch, accumulate, rank, ranks, .. } = self.schedule;
        let steps_per_epoch = self.order.len().div_ceil(batch) as u64;
        let epoch = step / steps_per_epoch;
        self.arrange(epoch);
        let start = (step % steps_per_epoch) as usize * batch;
        let step_rows = batch.min(self.order.len() - start);
        let part = cut(0..step_rows, part, accumulate);
        let samples = &self.order[start..][cut(part.clone(), rank, ranks)];
        Share { samples, epoch, step_rows, part }
    }

    /// Fisher and Yates's shuffle, from file order, so that no epoch depends on the one before.
    fn arrange(&mut self, epoch: u64) {
        let Some(seed) = self.schedule.shuffle else { return };
        if self.epoch.replace(epoch) == Some(epoch) {
            return;
        }
        let random = Random::new(seed, "shuffle").fork(epoch);
        for sample in 0..self.order.len() {
            self.order[sample] = sample;
            self.order.swap(sample, random.below(sample as u64, sample + 1));
        }
    }
}
