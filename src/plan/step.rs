//! A whole step: its parts, its time, and what each rank sends in it.

use super::cost::Cost;
use super::{Buckets, Figures, Layer, SyncMode};
use crate::comm::Fabric;

/// A model's step on a machine.
#[derive(Clone, Copy)]
pub(super) struct Step<'a> {
    pub figures: &'a Figures,
    pub layers: &'a [Layer],
    pub ranks: usize,
    pub batch: usize,
    /// No more than the batch.
    pub accumulate: usize,
    /// The elements of the optimizer's state for each weight.
    pub states: f64,
    /// The parameters of all layers.
    pub weights: f64,
    pub first_trained: usize,
}

/// `count` parts of a step, which each have `rows` over all ranks.
pub(super) struct Part {
    pub rows: usize,
    pub count: f64,
    pub is_last: bool,
}

/// Seconds.
pub(super) struct Timing {
    pub step: f64,
    /// What of the step the link adds.
    pub link: f64,
}

impl Step<'_> {
    /// Near-equal ones, the larger first.
    pub fn parts(&self) -> impl Iterator<Item = Part> {
        let (rows, larger) = (self.batch / self.accumulate, self.batch % self.accumulate);
        let smaller = self.accumulate - larger - 1;
        [(rows.saturating_add(1), larger, false), (rows, smaller, false), (rows, 1, true)]
            .into_iter()
            .filter(|&(_, count, _)| count > 0)
            .map(|(rows, count, is_last)| Part { rows, count: count as f64, is_last })
    }

    /// The rows that `rank` takes of a part's. Rank 0 has most.
    pub fn share(&self, rows: usize, rank: usize) -> f64 {
        (rows / self.ranks + usize::from(rank < rows % self.ranks)) as f64
    }

    pub fn needs_input_gradient(&self, index: usize) -> bool {
        index > self.first_trained && self.layers[index].follows_parameters
    }

    /// `costs` are those of `modes`.
    pub fn timing(&self, modes: &[SyncMode], costs: &[Cost], choices: &Buckets) -> Timing {
        let buckets = self.buckets(modes).into_iter().map(|bucket| {
            (
                bucket.layers.last().map(|&(index, _)| index),
                self.bucket_cost(bucket.len, choices.reduce(bucket.len)),
            )
        });
        let buckets: Vec<_> = buckets.collect();
        // With the link's time multiplied by `link`, 1 or 0.
        let run = |link: f64| {
            let saved = |cost: &Cost| (1.0 - link) * cost.link;
            let mut compute: f64 = costs.iter().map(|cost| cost.before - saved(cost)).sum();
            let (mut exchange, mut waiting) = (compute, buckets.iter().peekable());
            for (index, cost) in costs.iter().enumerate().rev() {
                // Collectives run in one order, so a layer's own wait for the buckets before them.
                // Between the GPUs of a host, batch norm's have a lane of their own.
                let has_lane =
                    !self.layers[index].is_linear() && self.figures.link.fabric == Fabric::Gpus;
                if !self.figures.overlaps || (cost.link > 0.0 && !has_lane) {
                    compute = compute.max(exchange);
                }
                compute += cost.backward;
                if let Some((_, bucket)) = waiting.next_if(|bucket| bucket.0 == Some(index)) {
                    exchange = exchange.max(compute) + link * bucket.link + bucket.update;
                }
            }
            compute.max(exchange)
        };
        let step = run(1.0);
        Timing { step, link: step - run(0.0) }
    }

    /// Each layer's own seconds, with its share of its bucket's.
    pub fn layer_times(&self, modes: &[SyncMode], costs: &[Cost], choices: &Buckets) -> Vec<f64> {
        let mut times: Vec<_> = costs.iter().map(|cost| cost.total()).collect();
        self.share_buckets(modes, &mut times, |len| {
            self.bucket_cost(len, choices.reduce(len)).total()
        });
        times
    }

    /// The bytes that the busiest rank sends for each layer.
    pub fn layer_bytes(&self, modes: &[SyncMode], choices: &Buckets) -> Vec<f64> {
        let transfers = modes.iter().enumerate().map(|(index, &mode)| self.transfers(index, mode));
        let transfers: Vec<_> = transfers.map(|both| both.concat()).collect();
        let of_rank = |rank| {
            let in_part = |transfers: &[_], part: Part| -> f64 {
                transfers.iter().map(|&it| part.count * self.sent(it, part.rows, rank)).sum()
            };
            let own = |it: &Vec<_>| self.parts().map(|part| in_part(it, part)).sum();
            let mut bytes: Vec<f64> = transfers.iter().map(own).collect();
            self.share_buckets(modes, &mut bytes, |len| {
                len as f64
                    * size_of::<f32>() as f64
                    * self.arrays_sent(len, choices.reduce(len), rank)
            });
            (bytes.iter().sum::<f64>(), bytes)
        };
        let busiest = (0..self.ranks).rev().map(of_rank).max_by(|a, b| a.0.total_cmp(&b.0));
        busiest.map(|(_, bytes)| bytes).unwrap_or_default()
    }

    /// Adds an amount for each bucket's length to its layers, by their parameters.
    fn share_buckets(&self, modes: &[SyncMode], sums: &mut [f64], amount: impl Fn(usize) -> f64) {
        let parameters = |&(index, _): &(usize, usize)| self.layers[index].parameters() as f64;
        for bucket in self.buckets(modes) {
            let each = amount(bucket.len) / bucket.layers.iter().map(parameters).sum::<f64>();
            for layer in &bucket.layers {
                sums[layer.0] += each * parameters(layer);
            }
        }
    }
}
