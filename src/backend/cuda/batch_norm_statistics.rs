//! A batch norm's moments, and the statistics that follow from them.

use super::call::Call;
use super::params::{Access, BLOCK_THREADS, MomentsParams, Statistics, StatisticsParams};
use super::tensor::check_sizes;
use super::{Gpu, View, ViewMut};
use crate::Result;
use crate::backend::checks;
use crate::ops::BatchNorm;
use crate::tensor::Float;

impl Gpu {
    /// Writes this rank's [moments](BatchNorm::moments_len) of `x`. With no pixels they are zeros.
    pub fn batch_norm_moments<T: Float>(
        &mut self,
        op: &BatchNorm,
        x: View<'_, T>,
        moments: ViewMut<'_, f64>,
    ) -> Result<()> {
        checks::batch_norm_moments(op, [x.len(), moments.len()])?;
        let mut call = self.call::<T>(0)?;
        let moments = call.stream.output(&moments)?;
        // SAFETY: the lengths are checked.
        unsafe { call.moments("batch_norm_moments", op, x, moments, Statistics::default()) }
    }

    /// Joins every rank's moments into the statistics of the whole batch, and updates `running`,
    /// as [on the CPU](crate::Cpu::batch_norm_statistics).
    pub fn batch_norm_statistics(
        &mut self,
        op: &BatchNorm,
        moments: View<'_, f64>,
        running: Option<ViewMut<'_, f32>>,
        statistics: ViewMut<'_, f32>,
    ) -> Result<()> {
        const NAME: &str = "batch_norm_statistics";
        let ranks = checks::batch_norm_ranks(op, moments.len())?;
        let lens = [None, running.as_ref().map(ViewMut::len)];
        checks::batch_norm_statistics(NAME, op, lens, statistics.len())?;
        check_sizes(NAME, &[("the moments' length", moments.len())])?;
        let mut call = self.call::<f32>(0)?;
        let running = call.optional_output(running.as_ref())?;
        let to = call.statistics(op, running, &statistics)?;
        let params =
            StatisticsParams { moments: call.stream.input(moments)?, ranks: ranks as u32, to };
        // SAFETY: the lengths are checked.
        unsafe { call.launch(NAME, op.channels.div_ceil(BLOCK_THREADS as usize), &params) }
    }

    /// [`Self::batch_norm_moments`] and [`Self::batch_norm_statistics`] with a launch fewer, where
    /// `x` is the whole batch.
    pub fn batch_norm_local_statistics<T: Float>(
        &mut self,
        op: &BatchNorm,
        x: View<'_, T>,
        running: Option<ViewMut<'_, f32>>,
        statistics: ViewMut<'_, f32>,
    ) -> Result<()> {
        const NAME: &str = "batch_norm_local_statistics";
        let lens = [Some(x.len()), running.as_ref().map(ViewMut::len)];
        checks::batch_norm_statistics(NAME, op, lens, statistics.len())?;
        let mut call = self.call::<T>(0)?;
        let running = call.optional_output(running.as_ref())?;
        let to = call.statistics(op, running, &statistics)?;
        // SAFETY: the lengths are checked.
        unsafe { call.moments(NAME, op, x, 0, to) }
    }

    /// The statistics for evaluation, from the running means and variances.
    pub fn batch_norm_running_statistics(
        &mut self,
        op: &BatchNorm,
        running: View<'_, f32>,
        statistics: ViewMut<'_, f32>,
    ) -> Result<()> {
        const NAME: &str = "batch_norm_running_statistics";
        checks::batch_norm_statistics(NAME, op, [None, Some(running.len())], statistics.len())?;
        check_sizes(NAME, &[("the statistics' length", statistics.len())])?;
        let mut call = self.call::<f32>(0)?;
        let running = call.stream.input(running)?;
        let to = call.statistics(op, running, &statistics)?;
        let blocks = op.channels.div_ceil(BLOCK_THREADS as usize);
        let params = StatisticsParams { moments: 0, ranks: 0, to };
        // SAFETY: the lengths are checked, and with no ranks the kernel only reads `running`.
        unsafe { call.launch("batch_norm_statistics", blocks, &params) }
    }
}

impl Call<'_> {
    fn statistics(
        &mut self,
        op: &BatchNorm,
        running: u64,
        statistics: &ViewMut<'_, f32>,
    ) -> Result<Statistics> {
        let BatchNorm { eps, momentum, channels, .. } = *op;
        let statistics = self.stream.output(statistics)?;
        Ok(Statistics { statistics, running, eps, momentum, channels: channels as u32 })
    }

    /// # Safety
    ///
    /// `x` has the operation's length, and so has `moments`, or if that is 0, all in `to`.
    unsafe fn moments<T: Float>(
        &mut self,
        name: &str,
        op: &BatchNorm,
        x: View<'_, T>,
        moments: u64,
        to: Statistics,
    ) -> Result<()> {
        let x = self.stream.input(x)?;
        let strips = self.sum_strips(name, op, Access::of::<T>(op.channels, &[x]))?;
        let kernels = ["batch_norm_moments", "batch_norm_moments_total"];
        // SAFETY: passed on to the caller.
        unsafe { self.launch_sum(kernels, &strips, &MomentsParams { strips, x, moments, to }) }
    }
}
