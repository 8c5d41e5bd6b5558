//! Batch norm whose statistics span every rank's share of a part.
//!
//! Each way takes one small collective. Forward, ranks gather each other's counts, means and squared
//! deviations, and all merge them in the same order, so their running statistics keep the same bits.
//! Backward, they add up two sums for each channel.

use std::ops::Range;

use super::stage::{Flow, Op, Operands, Slot};
use super::{Blueprint, Exchange, Rank, Rows};
use crate::Result;
use crate::backend::{Backend, NormalizedOn};
use crate::ops::{BatchNorm, Normalized};
use crate::profile::Phase;

/// Where a forward pass takes batch norm's statistics from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Mode {
    /// From the batch, which also updates the running ones.
    Training,
    /// The running ones, which need no other rank.
    Evaluation,
}

#[derive(Debug)]
pub(crate) struct Norm {
    /// For one sample.
    pub op: BatchNorm,
    /// The bucket of its running means and variances, and their place in it. A part's statistics
    /// have the same place in the [`NormStore`].
    pub bucket: usize,
    pub offset: usize,
}

/// What batch norms keep for the backward pass, and what each in its turn exchanges.
pub(super) struct NormStore<B: Backend> {
    statistics: B::Buffer<f32>,
    own_moments: B::Buffer<f64>,
    all_moments: B::Buffer<f64>,
    sums: B::Buffer<f32>,
}

/// The lengths of a [`NormStore`]'s buffers.
#[derive(Default)]
pub(crate) struct NormLens {
    statistics: usize,
    own_moments: usize,
    all_moments: usize,
    sums: usize,
}

impl NormLens {
    pub fn new(blueprint: &Blueprint, ranks: usize) -> Self {
        let mut lens = Self::default();
        for stage in &blueprint.stages {
            if let Op::BatchNorm(norm) = &stage.op {
                lens.statistics = norm.statistics().end;
                lens.own_moments = lens.own_moments.max(norm.op.moments_len());
                lens.sums = lens.sums.max(norm.sums().end);
            }
        }
        let own_moments = if ranks > 1 { lens.own_moments } else { 0 };
        Self { own_moments, all_moments: own_moments.saturating_mul(ranks), ..lens }
    }

    pub fn bytes(&self) -> f64 {
        let moments = self.own_moments as f64 + self.all_moments as f64;
        (self.statistics + self.sums) as f64 * size_of::<f32>() as f64
            + moments * size_of::<f64>() as f64
    }
}

impl<B: Backend> NormStore<B> {
    pub fn new(backend: &mut B, lens: &NormLens) -> Result<Self> {
        Ok(Self {
            statistics: backend.alloc(lens.statistics)?,
            own_moments: backend.alloc(lens.own_moments)?,
            all_moments: backend.alloc(lens.all_moments)?,
            sums: backend.alloc(lens.sums)?,
        })
    }
}

impl Norm {
    /// The blueprint gives it its place.
    pub fn new(op: BatchNorm) -> Self {
        Self { op, bucket: 0, offset: 0 }
    }

    pub fn statistics(&self) -> Range<usize> {
        self.offset..self.offset + self.op.statistics_len()
    }

    fn running(&self) -> Range<usize> {
        self.offset..self.offset + 2 * self.op.channels
    }

    fn sums(&self) -> Range<usize> {
        0..2 * self.op.channels
    }

    pub fn with_batch(&self, rows: usize) -> Result<BatchNorm> {
        self.op.with_pixels(rows.saturating_mul(self.op.pixels))
    }

    /// In training, every rank calls this.
    pub(super) fn forward<'a, B: Exchange>(
        &self,
        rank: &mut Rank<'_, B>,
        (rows, mode): (&Rows, Mode),
        store: &'a mut NormStore<B>,
        (slot, weights): (&Slot, &'a mut [B::Buffer<f32>]),
        Operands { x, addend, y }: Operands<'a, B>,
    ) -> Result<()> {
        // A batch with fewer samples than parts leaves some with none, and those are not batches.
        if rows.part.is_empty() {
            return Ok(());
        }
        let (op, len) = (&self.with_batch(rows.own().len())?, self.op.moments_len());
        let NormStore { statistics, own_moments, all_moments, .. } = store;
        let gathered = 0..rows.ranks * len;
        if mode == Mode::Training && rows.ranks > 1 {
            let own = B::view_mut(own_moments, 0..len);
            rank.timed(Phase::Compute, |backend| backend.batch_norm_moments(op, x, own))?;
            let all = B::view_mut(all_moments, gathered.clone());
            rank.gather_at_once(len, B::view(own_moments, 0..len), all)?;
        }
        rank.timed(Phase::Compute, move |backend| {
            let (to, bucket) =
                (B::view_mut(statistics, self.statistics()), &mut weights[self.bucket]);
            if mode == Mode::Evaluation {
                backend.batch_norm_running_statistics(op, B::view(bucket, self.running()), to)?;
            } else {
                let running = Some(B::view_mut(bucket, self.running()));
                match rows.ranks {
                    1 => backend.batch_norm_local_statistics(op, x, running, to),
                    _ => backend.batch_norm_statistics(
                        op,
                        B::view(all_moments, gathered),
                        running,
                        to,
                    ),
                }?;
            }
            backend.batch_norm_forward(op, self.input::<B>(x, statistics, slot, weights), addend, y)
        })
    }

    /// Every rank calls this.
    pub(super) fn backward<'a, B: Exchange>(
        &self,
        rank: &mut Rank<'_, B>,
        rows: &Rows,
        NormStore { statistics, sums, .. }: &'a mut NormStore<B>,
        (slot, weights): (&Slot, &'a [B::Buffer<f32>]),
        ([x, y], flow): ([B::View<'a, B::Float>; 2], Flow<'_, B>),
    ) -> Result<()> {
        if rows.part.is_empty() {
            return Ok(());
        }
        let Flow { dy, dx, d_addend, buckets, accumulate } = flow;
        let op = &self.with_batch(rows.own().len())?;
        let y = op.needs_output().then_some(y);
        let input = Normalized { y, ..self.input::<B>(x, statistics, slot, weights) };
        // These are this rank's terms, which their bucket adds up as it does any gradient's.
        let gradients = Some(slot.gradients::<B>(buckets, accumulate));
        rank.timed(Phase::Compute, |backend| {
            backend.batch_norm_sums(op, input, dy, B::view_mut(sums, self.sums()), gradients)
        })?;
        if dx.is_none() && d_addend.is_none() {
            return Ok(());
        }
        if rows.ranks > 1 && dx.is_some() {
            rank.sum_at_once(B::view_mut(sums, self.sums()))?;
        }
        rank.timed(Phase::Compute, |backend| {
            backend.batch_norm_backward(op, input, dy, B::view(sums, self.sums()), dx, d_addend)
        })
    }

    fn input<'a, B: Backend>(
        &self,
        x: B::View<'a, B::Float>,
        statistics: &'a B::Buffer<f32>,
        slot: &Slot,
        weights: &'a [B::Buffer<f32>],
    ) -> NormalizedOn<'a, B> {
        let statistics = B::view(statistics, self.statistics());
        Normalized { x, parameters: slot.parameters::<B>(weights), statistics, y: None }
    }
}
