//! The collectives of batch norm and of a linear layer that sends no gradient, and their bytes.

use super::layer::Kind;
use super::link::Collective;
use super::step::Step;
use super::{Reduce, SyncMode};
use crate::comm::{Algorithm, Fabric};
use crate::ops::Slices;

/// The communicator chooses how batch norm's totals are summed.
const ALL_REDUCE: Reduce = Reduce::AllReduce(Algorithm::Auto);

/// One collective over the rows of a part.
#[derive(Clone, Copy)]
pub(super) enum Transfer {
    /// Every rank gets all rows of this width.
    Gather(usize),
    /// Each rank swaps its rows of every column for every row of its columns.
    ToSlices(Slices),
    /// The other way.
    ToRows(Slices),
    /// Each rank gets its own rows of a sum of this width, which travels as `f32`.
    Sum(usize),
    /// Every rank gets this many `f64` from each, however many rows they have.
    Moments(usize),
    /// An all-reduce of this many `f32`.
    Totals(usize),
}

impl Step<'_> {
    /// Those of the forward pass, and those of the backward pass.
    pub fn transfers(&self, index: usize, mode: SyncMode) -> [Vec<Transfer>; 2] {
        let (inputs, outputs) = match self.layers[index].kind {
            Kind::Linear { inputs, outputs } if self.ranks > 1 => (inputs, outputs),
            Kind::BatchNorm(op) if self.ranks > 1 => {
                let totals = self.needs_input_gradient(index).then_some(2 * op.channels);
                let moments = vec![Transfer::Moments(op.moments_len())];
                return [moments, Vec::from_iter(totals.map(Transfer::Totals))];
            }
            _ => return Default::default(),
        };
        let slices = Slices::new(inputs.max(outputs), self.ranks);
        let (forward, backward, for_input) = match mode {
            SyncMode::Dense => return Default::default(),
            SyncMode::Factors => {
                return [vec![], vec![Transfer::Gather(inputs), Transfer::Gather(outputs)]];
            }
            SyncMode::Shard if inputs >= outputs => (
                [Transfer::ToSlices(slices), Transfer::Sum(outputs)],
                Transfer::Gather(outputs),
                Transfer::ToRows(slices),
            ),
            SyncMode::Shard => (
                [Transfer::Gather(inputs), Transfer::ToRows(slices)],
                Transfer::ToSlices(slices),
                Transfer::Sum(inputs),
            ),
        };
        let for_input = self.needs_input_gradient(index).then_some(for_input);
        [forward.into(), [backward].into_iter().chain(for_input).collect()]
    }

    /// The bytes that `rank` sends, for a part of `rows`.
    pub fn sent(&self, transfer: Transfer, rows: usize, rank: usize) -> f64 {
        let (all, own) = (rows as f64, self.share(rows, rank));
        let elements = match transfer {
            Transfer::Gather(width) if self.figures.link.fabric == Fabric::Memory => {
                own * (self.ranks - 1) as f64 * width as f64
            }
            // Round a ring, a rank passes on all but what the next one started with.
            Transfer::Gather(width) => {
                (all - self.share(rows, (rank + 1) % self.ranks)) * width as f64
            }
            Transfer::ToSlices(slices) => own * (slices.width - slices.of(rank).len()) as f64,
            Transfer::ToRows(slices) => (all - own) * slices.of(rank).len() as f64,
            Transfer::Sum(width) => (all - own) * width as f64,
            Transfer::Moments(len) => (self.ranks - 1) as f64 * len as f64,
            Transfer::Totals(len) => len as f64 * self.arrays_sent(len, ALL_REDUCE, rank),
        };
        elements * self.element_bytes(transfer)
    }

    /// Its seconds, for a part of `rows`.
    pub fn transfer_time(&self, transfer: Transfer, rows: usize) -> f64 {
        let (all, most, least) = (rows as f64, self.share(rows, 0), (rows / self.ranks) as f64);
        let whole = |width: usize| [(all - least) * width as f64, all * width as f64];
        let (call, elements) = match transfer {
            Transfer::Gather(width) => (Collective::AllGather, whole(width)),
            Transfer::Sum(width) => (Collective::ReduceScatter, whole(width)),
            Transfer::Moments(len) => (
                Collective::AllGather,
                [self.ranks - 1, self.ranks].map(|it| it as f64 * len as f64),
            ),
            Transfer::Totals(len) => return self.bucket_cost(len, ALL_REDUCE).link,
            Transfer::ToSlices(slices) | Transfer::ToRows(slices) => {
                let (width, len) = (slices.width as f64, slices.of(0).len() as f64);
                let busiest = f64::max(most * (width - len), (all - least) * len);
                (Collective::AllToAll, [busiest, most * width])
            }
        };
        let bytes = elements.map(|elements| elements * self.element_bytes(transfer));
        self.figures.link.time(call, bytes, self.ranks)
    }

    fn element_bytes(&self, transfer: Transfer) -> f64 {
        let bytes = match transfer {
            Transfer::Sum(_) | Transfer::Totals(_) => size_of::<f32>(),
            Transfer::Moments(_) => size_of::<f64>(),
            _ => self.figures.float_bytes,
        };
        bytes as f64
    }
}
