//! Dense gradients: the buckets that they lie in, and what becomes of each.

use super::link::Collective;
use super::step::Step;
use super::{Layer, SyncMode};
use crate::comm::{Algorithm, Fabric, Speed};

/// The elements at which a bucket of gradients closes: enough to make a collective's latency
/// negligible, and few enough to still be in a processor's cache for their update.
pub(crate) const BUCKET_LEN: usize = 1 << 20;
/// The most elements of a scattered bucket that a rank updates in one round.
pub(crate) const SCATTER_SHARE: usize = 1 << 20;
/// Each layer's tensors start on a cache line, and so does each of the optimizer's moments.
pub(crate) const ALIGNMENT: usize = 16;
/// The choices are made at each power of two up to this one. A larger bucket changes no rate.
const LARGEST_TRIED: u32 = 32;

/// What becomes of a bucket of dense gradients.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Reduce {
    /// Every rank gets the sum, and updates all of it.
    AllReduce(Algorithm),
    /// Each rank gets a slice of the sum and updates that, and then the weights are gathered.
    Scatter,
}

/// The choice for a bucket of any length.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Buckets {
    /// Buckets of at least this many elements are scattered.
    pub scatter_from: Option<usize>,
    /// Each algorithm, after the least elements that it is for, in rising order of those. Where none
    /// applies, the communicator chooses.
    pub algorithms: Vec<(usize, Algorithm)>,
}

impl Buckets {
    pub fn all_reduced(algorithm: Algorithm) -> Self {
        let algorithms = (algorithm != Algorithm::Auto).then_some((0, algorithm));
        Self { scatter_from: None, algorithms: algorithms.into_iter().collect() }
    }

    pub fn reduce(&self, len: usize) -> Reduce {
        if self.scatter_from.is_some_and(|least| len >= least) {
            return Reduce::Scatter;
        }
        let chosen = self.algorithms.iter().rfind(|&&(least, _)| len >= least);
        Reduce::AllReduce(chosen.map_or(Algorithm::Auto, |&(_, algorithm)| algorithm))
    }
}

/// The dense layers whose gradients travel together.
pub(crate) struct Bucket<T> {
    /// Each with the place where it starts. The last completes the bucket.
    pub layers: Vec<(T, usize)>,
    pub len: usize,
}

/// Lays layers of these lengths out in buckets, each of which closes once it has `least` elements.
/// They come in the order of the backward pass.
pub(crate) fn pack<T>(layers: impl Iterator<Item = (T, usize)>, least: usize) -> Vec<Bucket<T>> {
    let (mut buckets, mut is_open) = (Vec::new(), false);
    for (layer, len) in layers {
        let new = || Bucket { layers: Vec::new(), len: 0 };
        let mut bucket = buckets.pop_if(|_| is_open).unwrap_or_else(new);
        let end = bucket.len.saturating_add(len);
        bucket.layers.push((layer, bucket.len));
        (bucket.len, is_open) = (end.div_ceil(ALIGNMENT).saturating_mul(ALIGNMENT), end < least);
        buckets.push(bucket);
    }
    buckets
}

/// The seconds of a bucket's exchange and update.
#[derive(Clone, Copy)]
pub(super) struct BucketCost {
    pub link: f64,
    pub update: f64,
}

impl BucketCost {
    pub fn total(self) -> f64 {
        self.link + self.update
    }
}

impl Step<'_> {
    /// The fastest way for each length. An `algorithm` other than `Auto` is for every bucket.
    pub fn choose_buckets(&self, algorithm: Algorithm) -> Buckets {
        if self.ranks == 1 || algorithm != Algorithm::Auto {
            return Buckets::all_reduced(algorithm);
        }
        let mut buckets = Buckets::default();
        for power in 0..=LARGEST_TRIED.min(usize::BITS - 3) {
            let (len, least) = (1 << power, if power == 0 { 0 } else { 1 << power });
            let bytes = len * size_of::<f32>();
            let fastest = self.figures.link.speed(bytes as f64).fastest(bytes, self.ranks);
            if buckets.algorithms.last().map_or(Algorithm::Auto, |last| last.1) != fastest {
                buckets.algorithms.push((least, fastest));
            }
            let [whole, scattered] = [Reduce::AllReduce(fastest), Reduce::Scatter]
                .map(|reduce| self.bucket_cost(len, reduce).total());
            buckets.scatter_from =
                buckets.scatter_from.or(Some(least)).filter(|_| scattered < whole);
        }
        buckets
    }

    /// In the order that the backward pass completes them.
    pub fn buckets(&self, modes: &[SyncMode]) -> Vec<Bucket<usize>> {
        let lens = self.layers.iter().map(Layer::parameters).enumerate().rev();
        pack(lens.filter(|&(index, len)| modes[index] == SyncMode::Dense && len > 0), BUCKET_LEN)
    }

    pub fn bucket_cost(&self, len: usize, reduce: Reduce) -> BucketCost {
        let (Self { figures, ranks, states, weights, .. }, link) = (*self, &self.figures.link);
        let bytes = len as f64 * size_of::<f32>() as f64;
        let Reduce::AllReduce(algorithm) = reduce else {
            let rounds = len.div_ceil(ranks * SCATTER_SHARE) as f64;
            let (own, sent) = (len.div_ceil(ranks) as f64, bytes - bytes / ranks as f64);
            let calls = [Collective::ReduceScatter, Collective::SharedGather]
                .map(|call| link.time(call, [sent / rounds, bytes], ranks));
            // Every weight and gradient still passes through the caches, but only a share of state.
            let crowd = weights * (2.0 + states / ranks as f64) / (2.0 + states);
            return BucketCost {
                link: rounds * (calls[0] + calls[1]),
                update: figures.update(own, states, crowd) + rounds * figures.pass(own / rounds),
            };
        };
        let algorithm = self.resolved(algorithm, len);
        let link = link.speed(bytes).all_reduce(algorithm, bytes, ranks);
        let update = figures.update(len as f64, states, weights);
        BucketCost { link: if ranks == 1 { 0.0 } else { link }, update }
    }

    /// The times that `rank` sends a whole bucket in a step.
    pub fn arrays_sent(&self, len: usize, reduce: Reduce, rank: usize) -> f64 {
        let algorithm = match reduce {
            Reduce::AllReduce(algorithm) => self.resolved(algorithm, len),
            Reduce::Scatter => Algorithm::Ring,
        };
        self.figures.link.arrays_sent(algorithm, rank, self.ranks)
    }

    /// What the communicator takes `Auto` for.
    fn resolved(&self, algorithm: Algorithm, len: usize) -> Algorithm {
        let bytes = len.saturating_mul(size_of::<f32>());
        match (algorithm, self.figures.link.fabric) {
            (Algorithm::Auto, Fabric::Memory) => Speed::CORES.fastest(bytes, self.ranks),
            (Algorithm::Auto, _) => {
                self.figures.link.speed(bytes as f64).fastest(bytes, self.ranks)
            }
            (chosen, _) => chosen,
        }
    }
}
