//! Each channel's mean and sum of squared deviations, and the statistics that follow from them.
//!
//! One pass, bound by memory. Nothing subtracts the square of a large mean: a block of rows is
//! measured from its first row in `f32`, and joins `f64` sums that are measured from the first pixel.

use std::ops::Range;

use super::channels::{BAND, BLOCK_ROWS, Band, Totals, block_sums};
use super::isa::Kernel;
use super::pool::blocks;
use super::vector::Vector;
use super::{Cpu, Engine};
use crate::Result;
use crate::backend::checks;
use crate::ops::BatchNorm;
use crate::tensor::Float;

impl Cpu<'_> {
    /// Writes this rank's [moments](BatchNorm::moments_len) of `x`. With no pixels they are zeros.
    pub fn batch_norm_moments<T: Float>(
        &mut self,
        op: &BatchNorm,
        x: &[T],
        moments: &mut [f64],
    ) -> Result<()> {
        checks::batch_norm_moments(op, [x.len(), moments.len()])?;
        let (engine, scratch, _) = self.prepare(0)?;
        moments[0] = op.pixels as f64;
        for band in blocks(0..op.channels, BAND) {
            let of = engine.moments(op, x, band.clone(), scratch);
            for channel in band {
                let Moments { mean, squares, .. } = of(channel);
                (moments[1 + channel], moments[1 + op.channels + channel]) = (mean, squares);
            }
        }
        Ok(())
    }

    /// Joins every rank's moments, which lie end to end, into the
    /// [statistics](BatchNorm::statistics_len) of the whole batch.
    ///
    /// `running` holds each channel's mean and then each one's unbiased variance, and takes a step
    /// towards this batch's. A batch of one pixel has no such variance, and leaves that half alone.
    pub fn batch_norm_statistics(
        &mut self,
        op: &BatchNorm,
        moments: &[f64],
        running: Option<&mut [f32]>,
        statistics: &mut [f32],
    ) -> Result<()> {
        checks::batch_norm_ranks(op, moments.len())?;
        let lens = [None, running.as_deref().map(<[f32]>::len)];
        checks::batch_norm_statistics("batch_norm_statistics", op, lens, statistics.len())?;
        let of = |channel: usize| {
            let ranks = moments.chunks(op.moments_len()).map(|rank| Moments {
                count: rank[0],
                mean: rank[1 + channel],
                squares: rank[1 + op.channels + channel],
            });
            ranks.filter(|rank| rank.count != 0.0).fold(Moments::default(), Moments::join)
        };
        self.engine.conclude(op, 0..op.channels, &of, [running.unwrap_or_default(), statistics]);
        Ok(())
    }

    /// [`Self::batch_norm_moments`] and [`Self::batch_norm_statistics`] in one call, where `x` is
    /// the whole batch.
    pub fn batch_norm_local_statistics<T: Float>(
        &mut self,
        op: &BatchNorm,
        x: &[T],
        running: Option<&mut [f32]>,
        statistics: &mut [f32],
    ) -> Result<()> {
        let lens = [Some(x.len()), running.as_deref().map(<[f32]>::len)];
        checks::batch_norm_statistics("batch_norm_local_statistics", op, lens, statistics.len())?;
        let (engine, scratch, _) = self.prepare(0)?;
        let running = running.unwrap_or_default();
        for band in blocks(0..op.channels, BAND) {
            let of = engine.moments(op, x, band.clone(), scratch);
            engine.conclude(op, band, &of, [running, statistics]);
        }
        Ok(())
    }

    /// The statistics for evaluation, from the running means and variances.
    pub fn batch_norm_running_statistics(
        &mut self,
        op: &BatchNorm,
        running: &[f32],
        statistics: &mut [f32],
    ) -> Result<()> {
        let lens = [None, Some(running.len())];
        checks::batch_norm_statistics("batch_norm_running_statistics", op, lens, statistics.len())?;
        self.engine.pool.split(1, 1, [statistics], |_, _, [statistics]| {
            for channel in 0..op.channels {
                let [mean, variance] = [running[channel], running[op.channels + channel]];
                write(op, channel, [mean.into(), variance.into(), 0.0], statistics);
            }
        });
        Ok(())
    }
}

/// One channel's.
#[derive(Clone, Copy, Default)]
struct Moments {
    count: f64,
    mean: f64,
    squares: f64,
}

impl Moments {
    /// The pairwise update of Chan, Golub and LeVeque.
    fn join(self, other: Self) -> Self {
        let count = self.count + other.count;
        let (distance, share) = (other.mean - self.mean, other.count / count);
        let between = distance * distance * self.count * share;
        let squares = self.squares + other.squares + between;
        Self { count, mean: self.mean + distance * share, squares }
    }
}

fn write(op: &BatchNorm, channel: usize, [mean, variance, share]: [f64; 3], to: &mut [f32]) {
    to[channel] = mean as f32;
    to[op.channels + channel] = (variance + op.eps).sqrt().recip() as f32;
    to[2 * op.channels] = share as f32;
}

impl Engine {
    /// Reads a band of `x`, and gives the moments of each of its channels.
    fn moments<'a, T: Float>(
        &self,
        op: &BatchNorm,
        x: &'a [T],
        band: Range<usize>,
        scratch: &'a mut [f32],
    ) -> impl Fn(usize) -> Moments + Sync + use<'a, T> {
        let [squares, sums] = self.band_totals([op.pixels, band.len()], scratch, |rows, totals| {
            let kernel = Deviations { x, channels: op.channels, band: band.clone(), rows, totals };
            // SAFETY: the caller has checked that `x` has all these rows.
            unsafe { self.isa.run(kernel) }
        });
        let count = op.pixels as f64;
        move |channel| {
            let Some(origin) = x.get(channel) else { return Moments::default() };
            let (sum, squares) = (sums[channel - band.start], squares[channel - band.start]);
            // Rounding may leave the squares just under 0. NaN stays.
            let squares = (squares - sum * sum / count).clamp(0.0, f64::INFINITY);
            Moments { count, mean: f64::from(origin.to_f32()) + sum / count, squares }
        }
    }

    /// Writes these channels' statistics, and updates their running ones unless those are empty.
    fn conclude(
        &self,
        op: &BatchNorm,
        channels: Range<usize>,
        moments: &(dyn Fn(usize) -> Moments + Sync),
        outputs: [&mut [f32]; 2],
    ) {
        self.pool.split(1, 1, outputs, |_, _, [running, statistics]| {
            let mut track = |at: usize, value: f64| {
                if let Some(old) = running.get_mut(at) {
                    *old = (op.momentum * value + (1.0 - op.momentum) * f64::from(*old)) as f32;
                }
            };
            for channel in channels.clone() {
                let Moments { count, mean, squares } = moments(channel);
                let share = if count > 0.0 { count.recip() } else { 0.0 };
                write(op, channel, [mean, squares * share, share], statistics);
                if count > 0.0 {
                    track(channel, mean);
                }
                if count > 1.0 {
                    track(op.channels + channel, squares / (count - 1.0));
                }
            }
        });
    }
}

/// Adds the squares of some rows' distances from the first pixel, and those distances, to `totals`.
/// `x` must have the rows.
struct Deviations<'a, T> {
    x: &'a [T],
    channels: usize,
    band: Range<usize>,
    rows: Range<usize>,
    totals: &'a mut Totals,
}

impl<T: Float> Kernel for Deviations<'_, T> {
    type Output = ();

    #[inline(always)]
    unsafe fn run<V: Vector>(self) {
        let Self { x, channels, band, rows, totals: [all_squares, all_sums] } = self;
        let (width, mut block) = (band.len().min(BAND), [Band::ZERO; 2]);
        let mut back = Band::ZERO;
        for rows in blocks(rows, BLOCK_ROWS) {
            let origin = &x[band.start..][..width];
            let shift = &x[rows.start * channels + band.start..][..width];
            back.0.iter_mut().zip(shift).for_each(|(back, shift)| *back = -shift.to_f32());
            // SAFETY: the rows lie in `x`, and the band in each row.
            unsafe {
                block_sums(
                    rows.clone(),
                    width,
                    &mut block,
                    #[inline(always)]
                    |row, at, lanes| {
                        let from = x.as_ptr().add(row * channels + band.start + at);
                        [V::load_up_to(from, lanes).add(back.get(at)); 2]
                    },
                );
            }
            let count = rows.len() as f64;
            for at in 0..width {
                let offset = f64::from(shift[at].to_f32()) - f64::from(origin[at].to_f32());
                let (squares, sum) = (f64::from(block[0].0[at]), f64::from(block[1].0[at]));
                all_squares[at] += squares + offset * (2.0 * sum + count * offset);
                all_sums[at] += sum + count * offset;
            }
        }
    }
}
